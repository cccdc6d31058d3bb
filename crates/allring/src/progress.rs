//! The process's progress thread. It drives requests while their callers compute, and drains the links of peers
//! that are closing. It runs only while there is such work, and for a moment after.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use allring_base::lock;
use allring_os::fork::PerProcess;
use allring_transport::Interest;

use crate::comm_state::{CommState, ProgressHandle};
use crate::completion::Finished;
use crate::pacer::Pacer;

const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct ProgressRegistry {
    all: Mutex<Vec<Weak<ProgressHandle>>>,
    queue: Mutex<ActivationQueue>,
    activated: Condvar,
}

#[derive(Default)]
struct ActivationQueue {
    thread_runs: bool,
    /// Not yet taken by the thread.
    activated: Vec<Arc<ProgressHandle>>,
}

static REGISTRY: PerProcess<ProgressRegistry> = PerProcess::new();

pub(crate) fn register(state: &Arc<CommState>) {
    let progress_handle = Arc::clone(&state.progress_handle);
    *lock(&progress_handle.state) = Arc::downgrade(state);
    let mut all = lock(&REGISTRY.get().all);
    all.retain(|known| known.strong_count() > 0);
    all.push(Arc::downgrade(&progress_handle));
    drop(all);
    state.info.group.closing().on_request(move || {
        progress_handle.draining.store(true, SeqCst);
        let _ = progress_handle.activate();
    });
}

/// This process's communicators that have not been dropped.
pub(crate) fn all_states() -> Vec<Arc<CommState>> {
    let all: Vec<_> = lock(&REGISTRY.get().all).iter().filter_map(Weak::upgrade).collect();
    all.iter().filter_map(|known| known.with_state(Arc::clone)).collect()
}

impl ProgressHandle {
    pub(crate) fn activate(self: &Arc<Self>) -> std::io::Result<()> {
        if self.active.swap(true, SeqCst) {
            return Ok(());
        }
        let registry = REGISTRY.get();
        let mut queue = lock(&registry.queue);
        if !queue.thread_runs {
            let thread = std::thread::Builder::new().name("allring-progress".into());
            thread.spawn(|| run(registry)).inspect_err(|_| self.active.store(false, SeqCst))?;
            queue.thread_runs = true;
        }
        queue.activated.push(Arc::clone(self));
        registry.activated.notify_one();
        Ok(())
    }

    /// After this the thread holds no reference to the state, so the caller's drop is the one that closes it.
    pub(crate) fn withdraw(&self) {
        self.withdrawn.store(true, SeqCst);
        *lock(&self.state) = Weak::new();
    }

    fn with_state<T>(&self, work: impl FnOnce(&Arc<CommState>) -> T) -> Option<T> {
        let state = (!self.withdrawn.load(SeqCst)).then(|| lock(&self.state))?;
        state.upgrade().map(|state| work(&state))
    }

    /// A flag is cleared before the last look at its reason, so that a new reason is never missed.
    fn stays_active(&self, state: &CommState) -> bool {
        if self.draining.swap(false, SeqCst) && state.info.group.closing().has_any_peers() {
            self.draining.store(true, SeqCst);
        }
        let has_work = || state.needs_polling() || self.draining.load(SeqCst);
        has_work() || {
            self.active.store(false, SeqCst);
            has_work() && !self.active.swap(true, SeqCst)
        }
    }

    /// Says whether anything moved, unless a caller drives the communicator and there is nothing else to do.
    fn poll(&self, state: &CommState, finished: &mut Finished) -> Option<bool> {
        let drained = self
            .draining
            .load(SeqCst)
            .then(|| state.receive_puts(finished) || state.drain_links(&mut Interest::default()));
        let moved = (!state.is_driven()).then(|| state.progress(finished));
        drained.max(moved)
    }

    fn prepare_to_sleep(&self, state: &CommState, interest: &mut Interest) {
        if self.draining.load(SeqCst) {
            state.drain_links(interest);
        }
        if !state.is_driven() {
            state.prepare_to_sleep(interest);
        }
    }
}

fn run(registry: &ProgressRegistry) {
    // It shares cores with the computing that it is meant to overlap, so it never spins.
    let (mut pacer, mut active) = (Pacer::new(true), Vec::new());
    loop {
        let is_idle = |queue: &mut ActivationQueue| active.is_empty() && queue.activated.is_empty();
        let waited = registry.activated.wait_timeout_while(lock(&registry.queue), LINGER, is_idle);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        if active.is_empty() {
            pacer = Pacer::new(true);
        }
        active.append(&mut queue.activated);
        if active.is_empty() {
            queue.thread_runs = false;
            return;
        }
        drop(queue);
        let mut moved = None;
        active.retain(|progress_handle| {
            // Dropped outside the lock, since that runs the user's code.
            let mut finished = Finished::default();
            let poll = |state: &Arc<CommState>| {
                moved = moved.max(progress_handle.poll(state, &mut finished));
                progress_handle.stays_active(state)
            };
            progress_handle.with_state(poll) == Some(true)
        });
        match moved {
            _ if active.is_empty() => {}
            None => Interest::nap(Duration::from_millis(1)),
            Some(moved) => pacer.after_poll(moved, |interest| {
                interest.add_polled_source();
                for progress_handle in &active {
                    progress_handle
                        .with_state(|state| progress_handle.prepare_to_sleep(state, interest));
                }
            }),
        }
    }
}
