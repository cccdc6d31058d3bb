//! Giving up a communicator's GPU memory for a while.

use std::sync::atomic::Ordering::Relaxed;

use allring_base::{Collective, InternalError, lock};

use crate::error::CallSite;
use crate::{Communicator, Result, device};

/// A communicator's memory on its GPU, in bytes. It grows as calls first need it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What [`suspend`](Communicator::suspend) frees, or has freed.
    pub suspendable: usize,
    /// What stays.
    pub persistent: usize,
    /// Whether the communicator is suspended.
    pub is_suspended: bool,
}

impl Communicator {
    /// Waits for the CUDA calls so far, and frees most of the communicator's GPU memory. Every rank must call this.
    /// Until [`resume`](Self::resume), CUDA calls are refused, and graphs that hold some must not be replayed.
    #[track_caller]
    pub fn suspend(&self) -> Result<()> {
        let call_site = CallSite::caller("suspend");
        let state = self.comm_state(None, call_site)?;
        if state.is_suspended.swap(true, Relaxed) {
            let fault = InternalError::invalid("the communicator is already suspended");
            return Err(call_site.error(self.origin(), fault));
        }
        let failed = |cause| call_site.awaited(self.origin(), cause);
        state.device.iter().for_each(|queue| lock(queue).executor.refuse_calls());
        device::synchronize(state).map_err(failed)?;
        // A peer's kernel may use our buffers until then.
        self.all_gather_metadata(Collective::Suspend, [0])?;
        let freed = state.device.as_ref().map_or(Ok(()), |queue| lock(queue).executor.suspend());
        freed.map_err(|fault| failed(state.info.group.revoke(fault)))?;
        // The memory is free only when no peer maps it.
        self.all_gather_metadata(Collective::Suspend, [0]).map(drop)
    }

    /// Brings the memory back, at the same addresses, so graphs that were captured before work again. Every rank must
    /// call this. If there is no room, the communicator is revoked.
    #[track_caller]
    pub fn resume(&self) -> Result<()> {
        let call_site = CallSite::caller("resume");
        let state = self.comm_state(None, call_site)?;
        if !state.is_suspended.load(Relaxed) {
            let fault = InternalError::invalid("the communicator is not suspended");
            return Err(call_site.error(self.origin(), fault));
        }
        device::resume(state).map_err(|cause| call_site.awaited(self.origin(), cause))?;
        state.is_suspended.store(false, Relaxed);
        // A kernel that waits for a peer could keep that from mapping its memory.
        self.all_gather_metadata(Collective::Suspend, [0]).map(drop)
    }

    /// All zeros without a GPU, and until init has succeeded.
    pub fn memory_stats(&self) -> MemoryStats {
        let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("memory_stats")) else {
            return MemoryStats::default();
        };
        let bytes = state.device.as_ref().map(|queue| lock(queue).executor.device_bytes());
        let [suspendable, persistent] = bytes.unwrap_or_default();
        MemoryStats { suspendable, persistent, is_suspended: state.is_suspended.load(Relaxed) }
    }
}
