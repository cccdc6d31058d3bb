//! Lets a front end look for interruptions, such as Python's Ctrl-C, while its thread waits.

use std::cell::Cell;

thread_local!(static HOOK: Cell<Option<*const dyn Fn()>> = const { Cell::new(None) });

/// Runs `body`. Each time that it is about to sleep, which is at least every 20 ms of a wait, `hook` runs
/// first. The hook may run under a communicator's locks, so it must make no call on one.
pub fn before_each_sleep<T>(hook: &dyn Fn(), body: impl FnOnce() -> T) -> T {
    struct Restore(Option<*const dyn Fn()>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOOK.set(self.0);
        }
    }

    // SAFETY: changes only the lifetime, and the pointer is taken away again before this returns.
    let hook = unsafe { std::mem::transmute::<&dyn Fn(), *const dyn Fn()>(hook) };
    let _restore = Restore(HOOK.replace(Some(hook)));
    body()
}

pub(crate) fn run_hook() {
    if let Some(hook) = HOOK.get() {
        // SAFETY: it is set only while `before_each_sleep` borrows it.
        unsafe { (*hook)() };
    }
}
