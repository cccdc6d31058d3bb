//! What an executor does with GPU memory between calls: windows, and suspending.

use std::os::fd::OwnedFd;

use allring_base::{InternalError, Rank};

use super::DeviceExecutor;
use crate::collectives::Collectives;
use crate::driver::RelaxedCapture;
use crate::fifo::Connections;
use crate::suspension::{self, MappedSet, Suspension};
use crate::windows::{self, PendingWindow, WindowPart, Windows};

impl DeviceExecutor {
    /// What the other ranks must know of this one's part of a window, and a descriptor if they can map it.
    pub fn offer_window(
        &self,
        start: u64,
        bytes: usize,
    ) -> Result<(WindowPart, Option<OwnedFd>), InternalError> {
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        windows::offer(&self.device, self.windows.as_ref(), start, bytes)
    }

    /// Returns the rank that it waits for, until the window is registered. An error is fatal to the communicator.
    pub fn register_window(
        &mut self,
        window: &mut PendingWindow,
    ) -> Result<Option<Rank>, InternalError> {
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        self.start_watchdog()?;
        let windows = match &mut self.windows {
            Some(windows) => windows,
            none => none.insert(Windows::new(&self.device)?),
        };
        windows.register(&self.device, window)
    }

    /// Returns `false` until the streams have passed every call so far. Until then it does nothing, except that after
    /// a failure it stops the peers' puts.
    pub fn deregister_window(&mut self, key: u64, has_failed: bool) -> Result<bool, InternalError> {
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        let is_idle = self.is_idle()?;
        if let Some(windows) = self.windows.as_mut().filter(|_| is_idle || has_failed) {
            windows.deregister(key, self.device.group.rank(), is_idle)?;
        }
        Ok(is_idle)
    }

    /// The first step of suspending.
    pub fn refuse_calls(&mut self) {
        self.suspension.get_or_insert_default();
    }

    /// Frees what it can. Every rank's calls must have ended. An error is fatal to the communicator.
    pub fn suspend(&mut self) -> Result<(), InternalError> {
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        let mut suspension = Suspension::default();
        suspension.completed = Some(self.completed()?);
        let outcome = suspension.free(&self.device, &self.mapped_sets());
        self.suspension = Some(suspension);
        outcome
    }

    /// Returns the rank that it waits for, until calls can be made again. An error is fatal to the communicator.
    pub fn resume(&mut self) -> Result<Option<Rank>, InternalError> {
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        let Some(mut suspension) = self.suspension.take() else { return Ok(None) };
        let awaited = suspension.restore(&self.device, &self.mapped_sets());
        self.suspension = (awaited != Ok(None)).then_some(suspension);
        awaited
    }

    fn mapped_sets(&self) -> Vec<MappedSet<'_>> {
        let staging = match &self.collectives {
            Collectives::Mapped(peers) => Some(peers.mapped_set()),
            _ => None,
        };
        let fifos =
            self.connections.iter().flat_map(|all| all.mapped_sets(self.device.group.rank()));
        staging.into_iter().chain(fifos).collect()
    }

    /// The GPU memory that suspending frees, and that which stays.
    pub fn device_bytes(&self) -> [usize; 2] {
        let scratch = match &self.collectives {
            Collectives::Scheduled(scheduled) => scheduled.scratch.bytes(),
            _ => 0,
        };
        let staying = scratch
            + self.workspace.bytes()
            + self.connections.as_ref().map_or(0, Connections::private_bytes)
            + self.windows.as_ref().map_or(0, Windows::own_bytes);
        [suspension::own_bytes(&self.mapped_sets(), self.device.group.rank()), staying]
    }
}
