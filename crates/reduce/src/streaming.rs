//! Copies that bypass the cache. Writing a buffer larger than the cache this way saves reading it
//! first, and leaves the staging memory cached.

use std::ptr::copy_nonoverlapping;

pub(crate) const LINE: usize = 64;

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
    use std::arch::x86_64::{__m128i, _mm_stream_si128};

    // A line that is only partly streamed costs a trip to memory of its own.
    let start = to.align_offset(LINE).min(bytes);
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the three parts divide `bytes`, and the middle one is aligned in `to`.
    unsafe {
        if start > 0 || end < bytes {
            copy_nonoverlapping(from, to, start);
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
        for line in 0..(end - start) / LINE {
            let offset = start + line * LINE;
            let parts = from.add(offset).cast::<[__m128i; 4]>().read_unaligned();
            for (index, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(to.add(offset).cast::<__m128i>().add(index), part);
            }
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
