//! A mutex that costs its usual thread no atomic instruction. Such an instruction waits for all earlier stores, and
//! after a message those are waiting for another core.
//!
//! A thread that locks it many times in a row gets the *bias*: it then only sets a flag, and checks that it still has
//! the bias. Any other thread takes the bias away, and has the kernel put a fence on every core (`membarrier`). After
//! that, either the owner sees that it has lost the bias, or the other thread sees its flag.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::fork::PerProcess;
use crate::futex;

/// Taking the bias away costs about as much as this many locks save.
const LOCKS_FOR_BIAS: u32 = 1024;

/// The owner of a mutex that is never to be biased again.
const NOBODY: usize = 1;

/// The states of the lock that is taken without the bias. The standard mutex's guard is slow to return.
const FREE: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

#[derive(Default)]
pub struct BiasedMutex<T> {
    /// The only thread that can ever have the bias, once there is one.
    owner: AtomicUsize,
    is_biased: AtomicBool,
    /// Whether the owner holds it by its bias.
    is_held: AtomicBool,
    state: AtomicU32,
    /// The thread that took that lock last, and how many times in a row.
    latest: AtomicUsize,
    streak: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of a guard reaches the value.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

/// No two running threads have the same, and it is not zero.
#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() as usize }
}

/// Registering waits for every core to pass through the scheduler, so a thread does it.
fn can_fence_all_cores() -> bool {
    static STARTED: PerProcess<AtomicBool> = PerProcess::new();
    static REGISTERED: PerProcess<AtomicBool> = PerProcess::new();
    if !STARTED.get().swap(true, Relaxed) {
        let register = || {
            let registered = membarrier(MembarrierCommand::RegisterPrivateExpedited);
            REGISTERED.get().store(registered.is_ok(), Release);
        };
        let _ = std::thread::Builder::new().name("allring-setup".into()).spawn(register);
    }
    REGISTERED.get().load(Acquire)
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        let (owner, is_biased, is_held, state, latest, streak) = Default::default();
        Self { owner, is_biased, is_held, state, latest, streak, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        if self.is_biased.load(Relaxed)
            && self.owner.load(Relaxed) == this_thread()
            && !self.is_held.load(Relaxed)
        {
            self.is_held.store(true, Relaxed);
            compiler_fence(SeqCst);
            if self.is_biased.load(Acquire) {
                return Some(BiasedGuard { mutex: self, by_bias: true, value: PhantomData });
            }
            self.is_held.store(false, Release);
        }
        self.try_lock_unbiased().then(|| self.unbiased_guard())
    }

    #[inline(never)]
    fn try_lock_unbiased(&self) -> bool {
        if self.state.compare_exchange(FREE, LOCKED, Acquire, Relaxed).is_err() {
            return false;
        }
        let is_ours = self.take_bias();
        if !is_ours {
            self.release();
        }
        is_ours
    }

    pub fn lock(&self) -> BiasedGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| {
            while self.state.swap(CONTENDED, Acquire) != FREE {
                futex::wait(&self.state, CONTENDED, Duration::from_secs(1));
            }
            let mut pause = Duration::from_micros(10);
            while !self.take_bias() {
                std::thread::sleep(pause);
                pause = Duration::min(pause * 2, Duration::from_millis(5));
            }
            self.unbiased_guard()
        })
    }

    /// For the holder of `state`. Says whether the owner is outside, where it then stays.
    fn take_bias(&self) -> bool {
        if self.is_biased.load(Relaxed) {
            self.is_biased.store(false, SeqCst);
            if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                // A filter has come since the registration. No store stays in a core's buffer this long.
                std::thread::sleep(Duration::from_millis(20));
                self.owner.store(NOBODY, Relaxed);
            }
        }
        !self.is_held.load(Acquire)
    }

    #[inline(always)]
    fn unbiased_guard(&self) -> BiasedGuard<'_, T> {
        BiasedGuard { mutex: self, by_bias: false, value: PhantomData }
    }

    #[inline(never)]
    fn unlock_unbiased(&self) {
        let thread = this_thread();
        let before =
            if self.latest.load(Relaxed) == thread { self.streak.load(Relaxed) } else { 0 };
        self.latest.store(thread, Relaxed);
        self.streak.store((before + 1) % LOCKS_FOR_BIAS, Relaxed);
        if before + 1 == LOCKS_FOR_BIAS
            && [0, thread].contains(&self.owner.load(Relaxed))
            && can_fence_all_cores()
        {
            self.owner.store(thread, Relaxed);
            self.is_biased.store(true, Release);
        }
        self.release();
    }

    fn release(&self) {
        if self.state.swap(FREE, Release) == CONTENDED {
            futex::wake_all(&self.state);
        }
    }
}

pub struct BiasedGuard<'a, T> {
    mutex: &'a BiasedMutex<T>,
    by_bias: bool,
    /// It must stay on its thread.
    value: PhantomData<*mut T>,
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mutex is held.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the mutex is held.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.by_bias {
            self.mutex.is_held.store(false, Release)
        } else {
            self.mutex.unlock_unbiased()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    /// The count is not atomic, so a second thread inside would lose some of it.
    #[test]
    fn no_two_threads_are_inside_however_often_the_bias_is_taken() {
        let (mutex, done) = (BiasedMutex::new(0u64), AtomicBool::new(false));
        let add = |mut count: BiasedGuard<'_, u64>| {
            let before = std::hint::black_box(*count);
            std::hint::spin_loop();
            *count = before + 1;
        };
        let total = std::thread::scope(|threads| {
            let owner = threads.spawn(|| {
                std::iter::repeat_with(|| add(mutex.lock()))
                    .take_while(|()| !done.load(Relaxed))
                    .count()
                    + 1
            });
            let (start, mut taken) = (Instant::now(), 0);
            while taken < 2000 && start.elapsed() < Duration::from_secs(5) {
                if mutex.is_biased.load(Relaxed) {
                    add(mutex.try_lock().unwrap_or_else(|| mutex.lock()));
                    taken += 1;
                }
            }
            done.store(true, Relaxed);
            assert!(taken > 0 || !can_fence_all_cores());
            owner.join().unwrap() + taken
        });
        assert_eq!(*mutex.lock(), total as u64);
    }

    #[test]
    fn its_holder_cannot_lock_it_again() {
        let mutex = BiasedMutex::new(());
        for _ in 0..1000 {
            (0..2 * LOCKS_FOR_BIAS).for_each(|_| drop(mutex.lock()));
            let _held = mutex.lock();
            assert!(mutex.try_lock().is_none());
        }
    }
}
