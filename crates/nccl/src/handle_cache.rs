//! Finds a blocking communicator that has no GPU with no atomic instruction, which a small call would feel. Handles
//! take the cache's entries in turn, and one that finds its own in use goes without.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use allring::Communicator;
use allring_os::BiasedMutex;
use allring_os::fork::PerProcess;

use crate::handle::{NcclComm, NcclHandle};

/// No handle is even.
const FREE: NcclHandle = 0;
const REMOVED: NcclHandle = 2;

#[derive(Default)]
#[repr(align(128))]
struct CacheEntry {
    handle: AtomicUsize,
    nccl_comm: BiasedMutex<Option<Arc<NcclComm>>>,
}

impl CacheEntry {
    #[inline(always)]
    fn of(handle: NcclHandle) -> &'static Self {
        static ENTRIES: PerProcess<[CacheEntry; 32]> = PerProcess::new();
        let entries = ENTRIES.get();
        &entries[handle / 2 % entries.len()]
    }

    /// If another thread holds it, that one will find it removed afterwards.
    #[cold]
    fn free_if_removed(&self) {
        let mut freed = None;
        if let Some(mut held) = self.nccl_comm.try_lock()
            && self.handle.load(SeqCst) == REMOVED
        {
            freed = held.take();
            self.handle.store(FREE, SeqCst);
        }
        drop(freed);
    }
}

pub(crate) fn add(handle: NcclHandle, nccl_comm: &Arc<NcclComm>) {
    let entry = CacheEntry::of(handle);
    if nccl_comm.blocking
        && nccl_comm.device.is_none()
        && entry.handle.load(SeqCst) == FREE
        && let Some(mut held) = entry.nccl_comm.try_lock().filter(|held| held.is_none())
    {
        *held = Some(Arc::clone(nccl_comm));
        entry.handle.store(handle, SeqCst);
    }
}

pub(crate) fn remove(handle: NcclHandle) {
    let entry = CacheEntry::of(handle);
    if entry.handle.compare_exchange(handle, REMOVED, SeqCst, SeqCst).is_ok() {
        // Either this thread sees the lock free, or its holder sees the removal.
        fence(SeqCst);
        entry.free_if_removed();
    }
}

/// Calls `act` if the handle has an entry that no other thread is using.
#[inline(always)]
pub(crate) fn with<T>(
    handle: NcclHandle,
    act: impl FnOnce(&Communicator) -> Option<T>,
) -> Option<T> {
    let entry = CacheEntry::of(handle);
    let is_ours = || entry.handle.load(Relaxed) == handle && handle % 2 == 1;
    let held = is_ours().then(|| entry.nccl_comm.try_lock())?;
    let comm = held
        .as_deref()
        .and_then(Option::as_ref)
        .filter(|_| is_ours())
        .and_then(|nccl_comm| nccl_comm.comm().ok());
    let outcome = match comm {
        Some(comm) => act(comm),
        None => None,
    };
    drop(held);
    // With the handle removed, no other thread holds it for long.
    while entry.handle.load(SeqCst) == REMOVED {
        entry.free_if_removed();
    }
    outcome
}
