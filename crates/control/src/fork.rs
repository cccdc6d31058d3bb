//! Keeps our sockets out of forked children. A child that held them would hide its parent's death.

use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A bit for each marked descriptor, up to Linux's default ceiling. A child of a threaded process may
/// take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Differs in a child from what it was in the parent, once anything has been marked.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// While this lives, a child gets a dummy in place of the descriptor. Drop it before closing that.
pub struct Mark(RawFd);

impl Mark {
    pub fn on(descriptor: RawFd) -> Self {
        static HOOKED: Once = Once::new();
        // SAFETY: registers a function that makes only system calls, and never unwinds.
        HOOKED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        MARKED
            .get(descriptor as usize / 64)
            .map(|word| word.fetch_or(1 << (descriptor % 64), SeqCst));
        Self(descriptor)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        MARKED.get(self.0 as usize / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), SeqCst));
    }
}

/// A descriptor with its [`Mark`].
pub struct Private<T> {
    _mark: Mark,
    inner: T,
}

impl<T: AsRawFd> Private<T> {
    pub fn new(inner: T) -> Self {
        Self { _mark: Mark::on(inner.as_raw_fd()), inner }
    }

    pub(crate) fn into_inner(self) -> T {
        self.inner
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

/// The numbers stay taken, since their owners were copied into the child too.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: makes a descriptor.
    let dummy = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
    for (index, word) in MARKED.iter().enumerate().filter(|word| word.1.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a marked descriptor is ours, and no thread that uses it exists here.
            unsafe { libc::dup3(dummy, index as RawFd * 64 + bit, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: closes what was made above.
    unsafe { libc::close(dummy) };
}
