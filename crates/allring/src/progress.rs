//! The process's progress thread, which drives requests while their callers compute. It runs only while
//! there are some, and for a moment after.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use allring_control::lock;
use allring_plan::Fault;
use allring_transport::{Interest, Waiter};

use crate::completion::Finished;
use crate::core::Core;
use crate::job::Job;

const LINGER: Duration = Duration::from_secs(1);

struct Roll {
    /// The process that the thread runs in, if it runs. A forked child has no such thread.
    running_in: Option<u32>,
    cores: Vec<Arc<Core>>,
}

static ROLL: Mutex<Roll> = Mutex::new(Roll { running_in: None, cores: Vec::new() });
static ENROLLED: Condvar = Condvar::new();

/// Has the thread drive `core` until it has nothing outstanding. With no thread, its calls fail.
pub(crate) fn enrol(core: &Arc<Core>) {
    if let Err(error) = try_to_enrol(core) {
        core.member.group.revoke(Fault::system("starting the progress thread", error));
        core.drain();
    }
}

fn try_to_enrol(core: &Arc<Core>) -> std::io::Result<()> {
    let mut roll = lock(&ROLL);
    if roll.running_in != Some(std::process::id()) {
        if roll.running_in.is_some() {
            std::mem::forget(std::mem::take(&mut roll.cores));
        }
        std::thread::Builder::new().name("allring-progress".into()).spawn(run)?;
        roll.running_in = Some(std::process::id());
    }
    if !roll.cores.iter().any(|known| Arc::ptr_eq(known, core)) {
        roll.cores.push(Arc::clone(core));
        ENROLLED.notify_one();
    }
    Ok(())
}

/// Lets the token of a CUDA job that is on its stream, if it has one, cancel it.
pub(crate) fn watch_token(core: &Arc<Core>, job: &Job) {
    if job.stream.is_some() && job.cancel.is_some() {
        core.post(job.clone(), Arc::default());
        enrol(core);
    }
}

/// After this the thread holds no reference to `core`, so the caller's drop is the one that closes it.
pub(crate) fn withdraw(core: &Arc<Core>) {
    lock(&ROLL).cores.retain(|known| !Arc::ptr_eq(known, core));
}

fn run() {
    // It shares cores with the computing that it is meant to overlap, so it never spins.
    let mut waiter = Waiter::new(true);
    loop {
        let mut roll = lock(&ROLL);
        roll.cores.retain(|core| core.outstanding() > 0);
        roll = ENROLLED
            .wait_timeout_while(roll, LINGER, |roll| roll.cores.is_empty())
            .unwrap_or_else(PoisonError::into_inner)
            .0;
        if roll.cores.is_empty() {
            roll.running_in = None;
            return;
        }
        let mut finished = Finished::default();
        let mut unattended = roll.cores.iter().filter(|core| !core.is_driven()).peekable();
        let idle = unattended.peek().is_none();
        let moved = unattended.fold(false, |moved, core| core.progress(&mut finished) | moved);
        drop(roll);
        drop(finished);
        if idle {
            Interest::nap(Duration::from_millis(1));
            continue;
        }
        waiter.after_poll(moved, |interest| {
            interest.add_silent();
            lock(&ROLL)
                .cores
                .iter()
                .filter(|core| !core.is_driven())
                .for_each(|core| core.prepare_to_sleep(interest));
        });
    }
}
