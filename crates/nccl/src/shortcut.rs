//! Finds a blocking communicator that has no GPU with no atomic instruction, which a small call would feel. Handles
//! take the shortcuts in turn, and one that finds its own in use goes without.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use allring::Communicator;
use allring_os::BiasedMutex;
use allring_os::fork::PerProcess;

use crate::handle::{NcclComm, NcclHandle};

/// No handle is even.
const FREE: NcclHandle = 0;
const REMOVED: NcclHandle = 2;

#[derive(Default)]
#[repr(align(128))]
struct Shortcut {
    handle: AtomicUsize,
    nccl_comm: BiasedMutex<Option<Arc<NcclComm>>>,
}

impl Shortcut {
    #[inline(always)]
    fn of(handle: NcclHandle) -> &'static Self {
        static SHORTCUTS: PerProcess<[Shortcut; 32]> = PerProcess::new();
        let shortcuts = SHORTCUTS.get();
        &shortcuts[handle / 2 % shortcuts.len()]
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
    let shortcut = Shortcut::of(handle);
    if nccl_comm.blocking
        && nccl_comm.device.is_none()
        && shortcut.handle.load(SeqCst) == FREE
        && let Some(mut held) = shortcut.nccl_comm.try_lock().filter(|held| held.is_none())
    {
        *held = Some(Arc::clone(nccl_comm));
        shortcut.handle.store(handle, SeqCst);
    }
}

pub(crate) fn remove(handle: NcclHandle) {
    let shortcut = Shortcut::of(handle);
    if shortcut.handle.compare_exchange(handle, REMOVED, SeqCst, SeqCst).is_ok() {
        shortcut.free_if_removed();
    }
}

/// Calls `act` if the handle has a shortcut that no other thread is using.
#[inline(always)]
pub(crate) fn with<T>(
    handle: NcclHandle,
    act: impl FnOnce(&Communicator) -> Option<T>,
) -> Option<T> {
    let shortcut = Shortcut::of(handle);
    let is_ours = || shortcut.handle.load(Relaxed) == handle && handle % 2 == 1;
    let held = is_ours().then(|| shortcut.nccl_comm.try_lock())??;
    let comm = held.as_ref().filter(|_| is_ours()).and_then(|nccl_comm| nccl_comm.comm().ok());
    let outcome = match comm {
        Some(comm) => act(comm),
        None => None,
    };
    drop(held);
    // With the handle removed, no other thread holds it for long.
    while shortcut.handle.load(SeqCst) == REMOVED {
        shortcut.free_if_removed();
    }
    outcome
}
