//! The word of shared memory on which a rank sleeps until a peer wakes it.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use allring_os::{Mapping, futex};

/// It is 1 while its rank sleeps.
pub(crate) struct Doorbell {
    word: *const AtomicU32,
    mapping: Arc<Mapping>,
}

// SAFETY: the word is an atomic, in a mapping that belongs to no thread.
unsafe impl Send for Doorbell {}

impl Doorbell {
    pub(super) fn at(mapping: &Arc<Mapping>, offset: usize) -> Self {
        assert!(offset.is_multiple_of(4) && offset + 4 <= mapping.bytes());
        Self { word: mapping.at(offset).cast(), mapping: Arc::clone(mapping) }
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: `at` has checked that it is within the mapping, and aligned.
        unsafe { &*self.word }
    }

    #[inline]
    pub(super) fn ring(&self) {
        ring(self.word());
    }

    /// Says that this rank is about to sleep.
    pub(crate) fn arm(&self) -> WeakDoorbell {
        self.word().store(1, Relaxed);
        fence(SeqCst);
        let offset = self.word.addr() - self.mapping.at(0).addr();
        WeakDoorbell { mapping: Arc::downgrade(&self.mapping), offset }
    }

    pub(crate) fn wait(&self, timeout: Duration) {
        futex::wait(self.word(), 1, timeout);
    }
}

/// Wakes the word's rank if it sleeps. There is no fence before the check, so a rank that is just falling asleep can
/// be missed; its first sleep is short for that reason.
#[inline]
pub(super) fn ring(word: &AtomicU32) {
    if word.load(Relaxed) != 0 {
        word.store(0, Release);
        futex::wake_all(word);
    }
}

pub(crate) struct WeakDoorbell {
    mapping: Weak<Mapping>,
    offset: usize,
}

impl WeakDoorbell {
    pub(crate) fn upgrade(&self) -> Option<Doorbell> {
        Some(Doorbell::at(&self.mapping.upgrade()?, self.offset))
    }
}

impl PartialEq for WeakDoorbell {
    fn eq(&self, other: &Self) -> bool {
        self.mapping.ptr_eq(&other.mapping) && self.offset == other.offset
    }
}
