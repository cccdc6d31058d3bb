//! Calls on CUDA memory: waits on the host until a call is enqueued, or until its stream has passed it.

mod dropping;
pub(crate) mod exit;
mod gpu_direct;
mod group_launch;
mod proxy;
mod queue;
mod setup;
mod synchronize;
mod windows;

pub(crate) use dropping::{defer_drop, take_ended};
pub(crate) use group_launch::{GroupLaunch, enqueue_one, no_device};
pub(crate) use queue::{DeviceQueue, GRACE};
pub(crate) use setup::resume;
pub(crate) use synchronize::{synchronize, synchronize_unless};
pub(crate) use windows::{deregister_window, register_window};
