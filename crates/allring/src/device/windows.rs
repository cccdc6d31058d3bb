//! Registers and deregisters windows of CUDA memory, which waits for peers or for streams.

use std::any::Any;
use std::os::fd::OwnedFd;

use allring_base::{Collective, TrafficClass, lock};
use allring_control::{Cause, Wait};
use allring_cuda::{PendingWindow, WindowPart};
use allring_transport::{Interest, Waiter};

use crate::comm_state::{CommState, try_lock};

/// Maps the peers' parts. A failure revokes the communicator.
pub(crate) fn register_window(
    state: &CommState,
    key: u64,
    parts: Vec<WindowPart>,
    export: Option<OwnedFd>,
) -> Result<(), Cause> {
    let (info, queue) = (&state.info, state.device.as_ref().expect("it has made an offer"));
    let (mut waiter, mut wait) = (Waiter::new(info.oversubscribed), Wait::default());
    let mut window = PendingWindow::new(key, parts, export);
    loop {
        info.check()?;
        let awaited = lock(queue).executor.register_window(&mut window);
        let Some(peer) = awaited.map_err(|fault| info.group.revoke(fault))? else { return Ok(()) };
        waiter.after_poll(false, |interest| {
            interest.add_polled_source();
            info.check_deadline(
                &mut wait,
                TrafficClass::Setup,
                &Collective::RegisterWindow,
                &[peer],
                true,
            );
        });
    }
}

/// After a failure a stream may be held, or a peer's kernel at work, so the window stays, and `owner` with it, until the
/// communicator is dropped.
pub(crate) fn deregister_window(
    state: &CommState,
    key: u64,
    owner: &mut Option<Box<dyn Any + Send + Sync>>,
) {
    let (info, Some(queue)) = (&state.info, &state.device) else { return };
    let mut waiter = Waiter::new(info.oversubscribed);
    while info.check().is_ok() {
        let removed = try_lock(queue).map(|mut queue| queue.executor.deregister_window(key));
        match removed.transpose() {
            Ok(Some(true)) => return,
            Ok(_) => waiter.after_poll(false, Interest::add_polled_source),
            Err(fault) => drop(info.group.revoke(fault)),
        }
    }
    lock(&state.window_owners).extend(owner.take());
}
