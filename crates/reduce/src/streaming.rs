//! Copies that bypass the cache. Writing a buffer larger than the cache this way saves reading it
//! first, and leaves the staging memory cached.

use std::ptr::copy_nonoverlapping;

/// Like [`copy_nonoverlapping`], for a destination that will not be read soon.
///
/// # Safety
/// As for `copy_nonoverlapping`.
pub unsafe fn copy_streaming(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's requirements are the same, and the fence follows.
    unsafe { copy_unfenced(from, to, bytes) };
    fence();
}

/// # Safety
/// As for `copy_nonoverlapping`, and [`fence`] must follow before anything else uses `to`.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(crate) unsafe fn copy_unfenced(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};

    let start = to.align_offset(16).min(bytes);
    let end = bytes - (bytes - start) % 16;
    // SAFETY: the three parts divide `bytes`, and the middle one is aligned in `to`.
    unsafe {
        if start > 0 || end < bytes {
            copy_nonoverlapping(from, to, start);
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
        for offset in (start..end).step_by(16) {
            _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
        }
    }
}

/// # Safety
/// As for `copy_nonoverlapping`.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) unsafe fn copy_unfenced(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's requirements are the same.
    unsafe { copy_nonoverlapping(from, to, bytes) }
}

#[inline]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
