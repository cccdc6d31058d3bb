//! The instruction sets for which every loop is compiled.

use crate::codec::{Codec, F16, SimdBatch, map};
use crate::kernels::{CombineLoop, UnaryLoop};

/// An instruction set that this processor supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(crate) IsaLevel);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsaLevel {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl InstructionSet {
    /// Every supported set, slowest first.
    pub fn available() -> Vec<Self> {
        let mut found = vec![Self(IsaLevel::Portable)];
        #[cfg(target_arch = "aarch64")]
        found.push(Self(IsaLevel::Neon));
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            found.push(Self(IsaLevel::Avx2));
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
            {
                found.push(Self(IsaLevel::Avx512));
            }
        }
        found
    }

    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(IsaLevel::Portable))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            IsaLevel::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512 => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            IsaLevel::Neon => "NEON",
        }
    }
}

/// Every method is unsafe because the processor must support the set; the loops also have the
/// requirements of [`CombineLoop::run`] and [`UnaryLoop::run`].
pub(crate) trait Isa {
    unsafe fn combine<L: CombineLoop, const N: usize>(
        sources: [*const u8; N],
        to: *mut u8,
        copy: *mut u8,
        counts: [usize; 2],
    );
    unsafe fn unary<L: UnaryLoop>(from: *const u8, to: *mut u8, count: usize, argument: u64);
    /// `work` must be inlined always, to be compiled for the set.
    unsafe fn run(work: impl FnOnce());

    /// Stores a batch at `to`, which is aligned to its size or to a line, past the cache where the set can.
    #[inline(always)]
    unsafe fn stream<T>(to: *mut u8, batch: SimdBatch<T>) {
        // SAFETY: the caller vouches for `to`.
        unsafe { to.cast::<SimdBatch<T>>().write_unaligned(batch) }
    }

    #[inline(always)]
    unsafe fn widen_f16(stored: SimdBatch<u16>) -> SimdBatch<f32> {
        map(stored, F16::widen)
    }

    #[inline(always)]
    unsafe fn narrow_f16(wide: SimdBatch<f32>) -> SimdBatch<u16> {
        map(wide, F16::narrow)
    }
}

macro_rules! loops {
    ($(#[$features:meta])?) => {
        $(#[$features])?
        unsafe fn combine<L: CombineLoop, const N: usize>(sources: [*const u8; N], to: *mut u8, copy: *mut u8, counts: [usize; 2]) {
            // SAFETY: the caller's requirements are the same.
            unsafe { L::run::<Self, N>(sources, to, copy, counts) }
        }

        $(#[$features])?
        unsafe fn unary<L: UnaryLoop>(from: *const u8, to: *mut u8, count: usize, argument: u64) {
            // SAFETY: the caller's requirements are the same.
            unsafe { L::run::<Self>(from, to, count, argument) }
        }

        $(#[$features])?
        unsafe fn run(work: impl FnOnce()) {
            work();
        }
    };
}

pub(crate) struct Portable;

impl Isa for Portable {
    loops!();
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{CombineLoop, Isa, SimdBatch, UnaryLoop, map};
    use crate::arithmetic::Accumulate;

    /// Converts a batch as `$count` pairs of `$half` and `$single` registers.
    macro_rules! f16_conversions {
        ($count:literal, $half:ty, $single:ty, $widen:ident, $narrow:ident) => {
            #[inline(always)]
            unsafe fn widen_f16(stored: SimdBatch<u16>) -> SimdBatch<f32> {
                // SAFETY: the arrays are plain bits of equal size, and the caller vouches for the set.
                unsafe {
                    let halves = transmute::<SimdBatch<u16>, [$half; $count]>(stored);
                    let mut singles = transmute::<SimdBatch<f32>, [$single; $count]>([0.0; _]);
                    for index in 0..$count {
                        singles[index] = $widen(halves[index]);
                    }
                    transmute(singles)
                }
            }

            #[inline(always)]
            unsafe fn narrow_f16(wide: SimdBatch<f32>) -> SimdBatch<u16> {
                // SAFETY: as above.
                unsafe {
                    let singles =
                        transmute::<SimdBatch<f32>, [$single; $count]>(map(wide, f32::canonical));
                    let mut halves = transmute::<SimdBatch<u16>, [$half; $count]>([0; _]);
                    for index in 0..$count {
                        halves[index] = $narrow::<_MM_FROUND_TO_NEAREST_INT>(singles[index]);
                    }
                    transmute(halves)
                }
            }
        };
    }

    macro_rules! streaming {
        ($register:ty, $stream:ident) => {
            #[inline(always)]
            unsafe fn stream<T>(to: *mut u8, batch: SimdBatch<T>) {
                let (from, bytes) = (batch.as_ptr().cast::<u8>(), size_of::<SimdBatch<T>>());
                // SAFETY: a batch is whole registers, or else one of 32 bytes. The caller vouches for `to` and
                // the set.
                unsafe {
                    if bytes < size_of::<$register>() {
                        _mm256_stream_si256(to.cast(), from.cast::<__m256i>().read_unaligned());
                    }
                    for index in 0..bytes / size_of::<$register>() {
                        let part = from.cast::<$register>().add(index).read_unaligned();
                        $stream(to.cast::<$register>().add(index), part);
                    }
                }
            }
        };
    }

    pub(crate) struct Avx2;

    impl Isa for Avx2 {
        loops!(#[target_feature(enable = "avx2,f16c")]);
        streaming!(__m256i, _mm256_stream_si256);
        f16_conversions!(4, __m128i, __m256, _mm256_cvtph_ps, _mm256_cvtps_ph);
    }

    pub(crate) struct Avx512;

    impl Isa for Avx512 {
        loops!(#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]);
        streaming!(__m512i, _mm512_stream_si512);
        f16_conversions!(2, __m256i, __m512, _mm512_cvtph_ps, _mm512_cvtps_ph);
    }
}

#[cfg(target_arch = "aarch64")]
pub(crate) mod arm {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::arch::asm;
    use std::mem::transmute;

    use super::{CombineLoop, Isa, SimdBatch, UnaryLoop, map};
    use crate::arithmetic::Accumulate;

    /// Every AArch64 processor has it. The intrinsics for f16 are newer than our oldest compiler.
    pub(crate) struct Neon;

    impl Isa for Neon {
        loops!();

        #[inline(always)]
        unsafe fn widen_f16(stored: SimdBatch<u16>) -> SimdBatch<f32> {
            // SAFETY: the arrays are plain bits of equal size, and the instructions touch only their registers.
            unsafe {
                let halves = transmute::<SimdBatch<u16>, [uint16x8_t; 4]>(stored);
                let mut singles = transmute::<SimdBatch<f32>, [[float32x4_t; 2]; 4]>([0.0; _]);
                for (half, [low, high]) in halves.into_iter().zip(&mut singles) {
                    asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h",
                        out(vreg) *low, lateout(vreg) *high, in(vreg) half, options(pure, nomem, nostack));
                }
                transmute(singles)
            }
        }

        #[inline(always)]
        unsafe fn narrow_f16(wide: SimdBatch<f32>) -> SimdBatch<u16> {
            // SAFETY: as above.
            unsafe {
                let singles =
                    transmute::<SimdBatch<f32>, [[float32x4_t; 2]; 4]>(map(wide, f32::canonical));
                let mut halves = transmute::<SimdBatch<u16>, [uint16x8_t; 4]>([0; _]);
                for ([low, high], half) in singles.into_iter().zip(&mut halves) {
                    asm!("fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s",
                        out(vreg) *half, in(vreg) low, in(vreg) high, options(pure, nomem, nostack));
                }
                transmute(halves)
            }
        }
    }
}
