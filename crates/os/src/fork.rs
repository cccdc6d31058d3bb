//! What a forked child must not inherit: our sockets, which would hide its parent's death, and our locks,
//! which a thread that does not exist there may hold.

use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

/// A bit for each marked descriptor, up to Linux's default ceiling. A child of a threaded process may
/// take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Differs in a child from what it was in the parent, once anything has been marked.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

fn hook_fork() {
    static HOOKED: Once = Once::new();
    // SAFETY: registers a function that makes only system calls, and never unwinds.
    HOOKED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// A static that a forked child initialises again. The parent's value is leaked there.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        // SAFETY: it is null, or a box that is never freed.
        match unsafe { self.0.load(Acquire).as_ref() } {
            Some((made_in, value)) if *made_in == generation() => value,
            _ => self.initialise(),
        }
    }

    #[cold]
    fn initialise(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            if let Some((made_in, value)) = unsafe { known.as_ref() }
                && *made_in == generation()
            {
                return value;
            }
            hook_fork();
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            if self.0.compare_exchange(known, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// While this lives, a child gets a dummy in place of the descriptor. Drop it before closing that.
pub struct CloseOnFork(RawFd);

impl CloseOnFork {
    pub fn on(descriptor: RawFd) -> Self {
        hook_fork();
        MARKED
            .get(descriptor as usize / 64)
            .map(|word| word.fetch_or(1 << (descriptor % 64), SeqCst));
        Self(descriptor)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        MARKED.get(self.0 as usize / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), SeqCst));
    }
}

/// A descriptor with its [`CloseOnFork`].
pub struct ForkPrivate<T> {
    _mark: CloseOnFork,
    inner: T,
}

impl<T: AsRawFd> ForkPrivate<T> {
    pub fn new(inner: T) -> Self {
        Self { _mark: CloseOnFork::on(inner.as_raw_fd()), inner }
    }

    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<T> Deref for ForkPrivate<T> {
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
