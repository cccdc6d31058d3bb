//! Copies that bypass the cache. Writing a buffer larger than the cache this way saves reading it
//! first, and leaves the staging memory cached. Also a copy for memory that another core has cached.

use std::ptr::copy_nonoverlapping;

pub(crate) const LINE: usize = 64;

/// How far ahead loops ask for memory. The processor does so itself only within a page.
pub const AHEAD: usize = 2048;

#[inline(always)]
pub(crate) fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line.cast());
    }
}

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
            if offset + AHEAD < end {
                prefetch(from.add(offset + AHEAD));
            }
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

/// Like [`copy_nonoverlapping`], for a destination that another core has just read. Taking each line back
/// is slow, so this asks for them well ahead.
///
/// # Safety
/// As for `copy_nonoverlapping`.
pub unsafe fn copy_reclaiming(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
            let early = bytes.saturating_sub(AHEAD) / LINE * LINE;
            // SAFETY: every access is within `bytes`, and a prefetch changes nothing.
            unsafe {
                for line in 0..early / LINE {
                    let (from, to) = (from.add(line * LINE), to.add(line * LINE));
                    std::arch::asm!("prefetchw [{}]", in(reg) to.add(AHEAD), options(nostack, preserves_flags, readonly));
                    prefetch(from.add(AHEAD));
                    copy_nonoverlapping(from, to, LINE);
                }
                copy_nonoverlapping(from.add(early), to.add(early), bytes - early);
            }
        }
        // SAFETY: the processor has AVX2, and the caller's requirements are the same.
        return unsafe { copy(from, to, bytes) };
    }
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
