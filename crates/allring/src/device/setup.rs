//! Waits on the host while ranks exchange the handles of GPU memory.

use std::fmt::Display;

use allring_base::{InternalError, Rank, TrafficClass, lock};
use allring_control::{Cause, Wait};
use allring_cuda::DeviceExecutor;
use allring_transport::Waiter;

use crate::comm_state::CommState;

/// Polls `step` until it waits for no rank. A failure revokes the communicator.
pub(super) fn exchange_handles(
    state: &CommState,
    what: &dyn Display,
    mut step: impl FnMut(&mut DeviceExecutor) -> Result<Option<Rank>, InternalError>,
) -> Result<(), Cause> {
    let info = &state.info;
    let (mut waiter, mut wait) = (Waiter::new(info.oversubscribed), Wait::default());
    loop {
        info.check()?;
        let awaited =
            state.device.as_ref().map_or(Ok(None), |queue| step(&mut lock(queue).executor));
        let Some(peer) = awaited.map_err(|fault| info.group.revoke(fault))? else { return Ok(()) };
        waiter.after_poll(false, |interest| {
            interest.add_polled_source();
            info.check_deadline(&mut wait, TrafficClass::Setup, what, &[peer], true);
        });
    }
}

pub(crate) fn resume(state: &CommState) -> Result<(), Cause> {
    exchange_handles(state, &"resume", DeviceExecutor::resume)
}
