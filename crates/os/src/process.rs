//! Processes: where this one runs, its signals and its exit, and another's memory.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;

/// Equal for processes that run on one kernel.
pub fn boot_id() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
}

/// Equal for threads of one kernel that share a network namespace.
pub fn network_namespace() -> io::Result<u64> {
    Ok(std::fs::metadata("/proc/thread-self/ns/net")?.ino())
}

/// Keeps all signals from this thread, and from those that it starts.
pub fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: the first call fills the set that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Makes `exit` run `handler`, before those that were registered earlier.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and cannot unwind.
    unsafe { libc::atexit(handler) };
}

/// Whether a seccomp filter, which may end the process for any system call, applies to this thread.
pub fn has_seccomp_filter() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) > 0 }
}

/// Copies each `(address, to, len)` in turn out of the process `pid`, where the system lets this one trace it.
///
/// # Safety
/// Each `to` must be writable for its `len`.
pub unsafe fn read_memory<const N: usize>(
    pid: u32,
    parts: [(u64, *mut u8, usize); N],
) -> io::Result<()> {
    let theirs = parts.map(|(at, _, iov_len)| libc::iovec { iov_base: at as _, iov_len });
    let ours = parts.map(|(_, to, iov_len)| libc::iovec { iov_base: to.cast(), iov_len });
    // SAFETY: the caller vouches for our side, and the kernel checks the other.
    let read = unsafe {
        libc::process_vm_readv(pid as _, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0)
    };
    match usize::try_from(read).map_err(|_| io::Error::last_os_error())? {
        read if read == parts.iter().map(|part| part.2).sum() => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}
