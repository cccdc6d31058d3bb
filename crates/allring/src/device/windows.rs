//! Registers and deregisters windows of CUDA memory, which waits for peers or for streams.

use std::any::Any;
use std::os::fd::OwnedFd;

use allring_base::{Collective, lock};
use allring_control::Cause;
use allring_cuda::{PendingWindow, WindowPart};
use allring_transport::{Interest, Waiter};

use super::setup::exchange_handles;
use crate::comm_state::{CommState, try_lock};

/// Maps the peers' parts. A failure revokes the communicator.
pub(crate) fn register_window(
    state: &CommState,
    key: u64,
    parts: Vec<WindowPart>,
    export: Option<OwnedFd>,
) -> Result<(), Cause> {
    let mut window = PendingWindow::new(key, parts, export);
    exchange_handles(state, &Collective::RegisterWindow, |executor| {
        executor.register_window(&mut window)
    })
}

/// After a failure this waits only for peers' puts, since a stream may be held. This rank's kernels may then have yet
/// to run, so `owner` stays until the communicator is dropped.
pub(crate) fn deregister_window(
    state: &CommState,
    key: u64,
    owner: &mut Option<Box<dyn Any + Send + Sync>>,
) {
    let (info, Some(queue)) = (&state.info, &state.device) else { return };
    let mut waiter = Waiter::new(info.oversubscribed);
    loop {
        let has_failed = info.check().is_err();
        let removed =
            try_lock(queue).map(|mut queue| queue.executor.deregister_window(key, has_failed));
        let removed = removed.transpose().map_err(|fault| info.group.revoke(fault));
        match removed {
            Ok(Some(true)) if info.check().is_ok() => return,
            Ok(None) => {}
            Ok(Some(false)) if !has_failed => {}
            _ => return lock(&state.window_owners).extend(owner.take()),
        }
        waiter.after_poll(false, Interest::add_polled_source);
    }
}
