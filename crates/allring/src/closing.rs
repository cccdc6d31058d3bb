//! A clean end of a communicator, when it is dropped or the process exits: what was sent is delivered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allring_base::{InternalError, Stopwatch, TrafficClass, lock};
use allring_control::{Cause, Wait};
use allring_transport::Interest;

use crate::comm_state::{CommState, never_drop, try_lock};
use crate::completion::Finished;
use crate::drive::{DriverGuard, activate, drain};
use crate::pacer::Pacer;
use crate::{device, progress};

/// How long a collective that nobody waited for may wait for a peer's program.
const COLLECTIVE_TIMEOUT: Duration = Duration::from_secs(5);
/// Nothing holds a queue for this long but a blocking call, or the very thread that a signal handler exits from.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// For a communicator that is being dropped.
pub(crate) fn close(state: &Arc<CommState>) {
    let info = &*state.info;
    if std::thread::panicking() && state.outstanding() > 0 {
        info.cancel("panicked with calls outstanding");
    }
    if info.begin_closing() {
        finish_calls(state);
        state.collectives.lock().links().close(info);
        lock(&state.p2p).close(info);
    }
    lock(&state.p2p).cancel_receives();
    if device::defer_drop(state) {
        return;
    }
    if state.device.is_some() {
        device::take_ended().iter().for_each(close);
    }
    state.progress_handle.withdraw();
    drain(state);
}

/// Receives stay posted, since other threads may be waiting for them, and must not wake up to an error now.
pub(crate) fn close_all_at_exit() {
    let mut states = progress::all_states();
    states.retain(|state| state.info.begin_closing());
    // One communicator's collective may be what a peer waits for before it comes to another's.
    states.iter().for_each(activate);
    for state in &states {
        finish_calls(state);
        let is_in_a_call =
            state.info.group.call_log().recorder(TrafficClass::Collective).running().is_some();
        if let Some(mut queue) =
            (!is_in_a_call).then(|| with_timeout(|| state.collectives.try_lock())).flatten()
        {
            queue.links().close(&state.info);
        }
        if let Some(mut queue) = with_timeout(|| try_lock(&state.p2p)) {
            queue.close(&state.info);
        }
    }
    // Another thread may have dropped its communicator meanwhile, and its endpoint must outlive the goodbye.
    never_drop(states);
}

fn with_timeout<Guard>(try_lock: impl Fn() -> Option<Guard>) -> Option<Guard> {
    let start = Instant::now();
    loop {
        match try_lock() {
            None if start.elapsed() < LOCK_TIMEOUT => Interest::nap(start.elapsed()),
            outcome => return outcome,
        }
    }
}

/// Runs sends and collectives to their end. Once the links have asked for it, the peers' libraries take all
/// that we send, so only a collective that needs a peer's data can be held up by its program.
fn finish_calls(state: &CommState) {
    let (info, states) = (&*state.info, [state]);
    let _driver = DriverGuard::new(&states);
    let (mut pacer, mut stalled, mut wait) =
        (Pacer::new(info.oversubscribed), Stopwatch::default(), Wait::default());
    loop {
        let mut finished = Finished::default();
        let moved = state.progress(&mut finished);
        if moved {
            (stalled, wait) = Default::default();
        }
        if state
            .collectives
            .try_lock()
            .is_some_and(|mut queue| queue.links().awaits_only_draining())
        {
            stalled = Stopwatch::default();
        }
        let is_overdue = stalled.elapsed() >= COLLECTIVE_TIMEOUT;
        if is_overdue {
            let fault = InternalError::cancelled(info.rank(), "ended before the call could finish");
            state.with_collectives(&mut finished, |queue, finished| {
                queue.abandon(info, &Cause { reporter: None, fault }, finished);
                false
            });
        }
        drop(finished);
        let busy =
            with_timeout(|| try_lock(&state.p2p)).map_or_else(Vec::new, |queue| queue.busy_peers());
        match busy.is_empty() {
            true if is_overdue || state.posted_collectives() == 0 => return,
            true => {}
            false => info.check_deadline(
                &mut wait,
                TrafficClass::Setup,
                &"the last delivery",
                &busy,
                false,
            ),
        }
        pacer.after_poll(moved, |interest| state.prepare_to_sleep(interest));
    }
}
