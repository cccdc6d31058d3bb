//! Copies that bypass the cache. Writing a buffer larger than the cache this way saves reading it
//! first, and leaves the staging memory cached. Also a copy for memory that another core has cached.

use std::ptr::copy_nonoverlapping;

pub const LINE: usize = 64;

/// How far ahead loops ask for memory. The processor does so itself only within a page.
pub const AHEAD: usize = 2048;

/// Asks for a cache line, at any address.
#[inline(always)]
pub fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address changes nothing.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// Asks for a cache line that is about to be written, at any address.
#[inline(always)]
pub fn prefetch_for_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address changes nothing.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// Asks for the first lines of `bytes` that are about to be written. Stores would wait for them one by one.
#[inline(always)]
pub fn prefetch_start_for_write(start: *const u8, bytes: usize) {
    (0..bytes.min(AHEAD))
        .step_by(LINE)
        .for_each(|line| prefetch_for_write(start.wrapping_add(line)));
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
    use std::arch::x86_64::*;

    /// Defines a loop over whole lines, which must be aligned in `to`. Wider stores are half again as fast.
    macro_rules! lines {
        ($name:ident, $feature:literal, $register:ty, $stream:ident) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name(from: *const u8, to: *mut u8, bytes: usize) {
                for line in (0..bytes).step_by(LINE) {
                    prefetch(from.wrapping_add(line + AHEAD));
                    for part in (line..line + LINE).step_by(size_of::<$register>()) {
                        // SAFETY: the register is within `bytes`, and aligned in `to`.
                        unsafe {
                            $stream(
                                to.add(part).cast(),
                                from.add(part).cast::<$register>().read_unaligned(),
                            )
                        };
                    }
                }
            }
        };
    }
    lines!(by_16, "sse2", __m128i, _mm_stream_si128);
    lines!(by_32, "avx", __m256i, _mm256_stream_si256);
    lines!(by_64, "avx512f", __m512i, _mm512_stream_si512);
    let lines = match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx")) {
        (true, _) => by_64,
        (_, true) => by_32,
        _ => by_16,
    };

    // A line that is only partly streamed costs a trip to memory of its own.
    let start = to.align_offset(LINE).min(bytes);
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the three parts divide `bytes`, the middle one is aligned in `to`, and the processor has its loop.
    unsafe {
        if start > 0 || end < bytes {
            copy_nonoverlapping(from, to, start);
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
        lines(from.add(start), to.add(start), end - start);
    }
}

/// Arm's server cores bypass the cache by themselves when they see whole lines being written.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) unsafe fn copy_unfenced(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's requirements are the same.
    unsafe { copy_nonoverlapping(from, to, bytes) }
}

/// Like [`copy_nonoverlapping`], for a destination that another core has just read. Taking each line back
/// is slow, so this asks for them ahead. It copies in several places at once, which draws a quarter more
/// from memory.
///
/// # Safety
/// As for `copy_nonoverlapping`.
pub unsafe fn copy_reclaiming(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
            const WAYS: usize = 4;
            const NEAR: usize = AHEAD / WAYS;
            let way = bytes / (WAYS * LINE) * LINE;
            // SAFETY: every access is within `bytes`.
            unsafe {
                for line in (0..way).step_by(LINE) {
                    for offset in (0..WAYS).map(|index| index * way + line) {
                        let (from, to) = (from.add(offset), to.add(offset));
                        prefetch_for_write(to.wrapping_add(NEAR));
                        prefetch(from.wrapping_add(NEAR));
                        copy_nonoverlapping(from, to, LINE);
                    }
                }
                copy_nonoverlapping(from.add(WAYS * way), to.add(WAYS * way), bytes - WAYS * way);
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
