//! What follows the sum in a fused all-reduce: adds the residual, applies RMSNorm, and may quantise. docs/numerics.md
//! has the arithmetic, which crates/cuda/kernels/norm.cuh follows too.

use std::marker::PhantomData;

use allring_base::{DataType, NormArgs};

use crate::arithmetic::Accumulate;
use crate::codec::{Bf16, Codec, F8E4M3, F16, LANES, Plain, SimdBatch, map};
use crate::float_mode::DefaultFloatMode;
use crate::isa::{InstructionSet, Isa, IsaLevel, Portable};

const LARGEST_E4M3: f32 = 448.0;
/// Keeps a row of zeros from being divided by zero.
const MIN_SCALE: f32 = 1.0 / (LARGEST_E4M3 * 512.0);

/// One row of one array.
struct Row<I, C> {
    start: *mut u8,
    len: usize,
    kind: PhantomData<(I, C)>,
}

impl<I: Isa, C: Codec<Wide = f32>> Row<I, C> {
    /// # Safety
    /// The processor must support `I`. While this lives the row must be readable, and writable if it is stored to.
    #[inline(always)]
    unsafe fn new(array: *const u8, row: usize, len: usize) -> Self {
        let start = array.wrapping_add(row * len * size_of::<C::Stored>()).cast_mut();
        Self { start, len, kind: PhantomData }
    }

    /// A batch's address, and how many of its bytes are within the row.
    #[inline(always)]
    fn locate(&self, batch: usize) -> (*mut u8, usize) {
        let (first, size) = (batch * LANES, size_of::<C::Stored>());
        (self.start.wrapping_add(first * size), self.len.saturating_sub(first).min(LANES) * size)
    }

    /// Elements past the row's end are zero.
    #[inline(always)]
    fn load(&self, batch: usize) -> SimdBatch<f32> {
        let ((from, bytes), mut stored) = (self.locate(batch), [C::Stored::default(); LANES]);
        // SAFETY: `new`'s caller vouches for those bytes and for the set, and any bits are valid elements.
        unsafe {
            match bytes == size_of_val(&stored) {
                true => stored = from.cast::<SimdBatch<C::Stored>>().read_unaligned(),
                false => from.copy_to_nonoverlapping(stored.as_mut_ptr().cast(), bytes),
            }
            C::widen_batch::<I>(stored)
        }
    }

    /// Returns the values as they were rounded.
    #[inline(always)]
    fn store(&self, batch: usize, values: SimdBatch<f32>) -> SimdBatch<f32> {
        let (to, bytes) = self.locate(batch);
        // SAFETY: `new`'s caller vouches for those bytes and for the set.
        unsafe {
            let stored = C::narrow_batch::<I>(values);
            match bytes == size_of_val(&stored) {
                true => to.cast::<SimdBatch<C::Stored>>().write_unaligned(stored),
                false => to.copy_from_nonoverlapping(stored.as_ptr().cast(), bytes),
            }
            C::widen_batch::<I>(stored)
        }
    }
}

#[inline(always)]
fn zip(
    mut left: SimdBatch<f32>,
    right: SimdBatch<f32>,
    combine: fn(f32, f32) -> f32,
) -> SimdBatch<f32> {
    for lane in 0..LANES {
        left[lane] = combine(left[lane], right[lane]);
    }
    left
}

/// Adds neighbours, and then their sums, down to one. The length must be a power of two.
#[inline(always)]
fn tree_sum(values: &mut [f32]) -> f32 {
    let mut len = values.len();
    while len > 1 {
        len /= 2;
        for index in 0..len {
            values[index] = values[2 * index] + values[2 * index + 1];
        }
    }
    values[0]
}

/// # Safety
/// As for [`rms_norm`], and the processor must support `I`.
#[inline(always)]
unsafe fn normalize<I: Isa, C: Codec<Wide = f32>>(data: *mut u8, rows: usize, norm: &NormArgs) {
    let NormArgs { hidden, epsilon, per_row, .. } = *norm;
    let batches = hidden.div_ceil(LANES);
    let mut sums = vec![0.0; batches.next_power_of_two()];
    for row in 0..rows {
        // SAFETY: the caller vouches for the arrays.
        let [data, residual, weight] =
            [(data.cast_const(), row), (norm.residual, row), (norm.weight, 0)]
                .map(|(array, row)| unsafe { Row::<I, C>::new(array, row, hidden) });
        sums[batches..].fill(0.0);
        for (batch, sum) in sums[..batches].iter_mut().enumerate() {
            let x = residual.store(batch, zip(data.load(batch), residual.load(batch), f32::add));
            *sum = tree_sum(&mut zip(x, x, f32::multiply));
        }
        let factor = 1.0 / (tree_sum(&mut sums) / hidden as f32 + epsilon).sqrt();
        // Magnitudes are ordered as their bits are, with NaN on top.
        let mut largest = 0;
        for batch in 0..batches {
            let normed = map(residual.load(batch), |x| x * factor);
            let y = data.store(batch, zip(normed, weight.load(batch), f32::multiply));
            if per_row {
                let in_row = &y[..LANES.min(hidden - batch * LANES)];
                largest = in_row.iter().fold(largest, |largest, y| largest.max(y.abs().to_bits()));
            }
        }
        if norm.quantized.is_null() {
            continue;
        }
        // SAFETY: as above.
        let (quantized, scale) = unsafe {
            let scale = Row::<I, Plain<f32>>::new(norm.scales, if per_row { row } else { 0 }, 1);
            (Row::<I, F8E4M3>::new(norm.quantized, row, hidden), scale)
        };
        if per_row {
            scale.store(
                0,
                [Accumulate::maximum(f32::from_bits(largest) / LARGEST_E4M3, MIN_SCALE); LANES],
            );
        }
        let inverse = 1.0 / scale.load(0)[0];
        for batch in 0..batches {
            quantized.store(batch, map(data.load(batch), |y| y * inverse));
        }
    }
}

/// # Safety
/// As for [`normalize`].
unsafe fn with_isa<I: Isa>(data_type: DataType, data: *mut u8, rows: usize, norm: &NormArgs) {
    // SAFETY: the caller's requirements are the same.
    unsafe {
        I::run(
            #[inline(always)]
            || match data_type {
                DataType::Bf16 => normalize::<I, Bf16>(data, rows, norm),
                DataType::F16 => normalize::<I, F16>(data, rows, norm),
                _ => normalize::<I, Plain<f32>>(data, rows, norm),
            },
        );
    }
}

/// Turns the `len` sums in `data` into the call's result. The type is bf16, f16 or f32.
///
/// # Safety
/// `data` and the arrays of `norm` must be valid for that many elements, in rows, and must not overlap.
#[inline(never)]
pub unsafe fn rms_norm(
    set: InstructionSet,
    data_type: DataType,
    data: *mut u8,
    len: usize,
    norm: &NormArgs,
) {
    let (_mode, rows) = (DefaultFloatMode::enter(), len / norm.hidden);
    // SAFETY: the caller vouches for the arrays, and the processor has the set.
    unsafe {
        match set.0 {
            IsaLevel::Portable => with_isa::<Portable>(data_type, data, rows, norm),
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2 => with_isa::<crate::isa::x86::Avx2>(data_type, data, rows, norm),
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512 => with_isa::<crate::isa::x86::Avx512>(data_type, data, rows, norm),
            #[cfg(target_arch = "aarch64")]
            IsaLevel::Neon => with_isa::<crate::isa::arm::Neon>(data_type, data, rows, norm),
        }
    }
}
