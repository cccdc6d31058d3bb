//! Combines any number of operands in a given order.

use std::mem::MaybeUninit;

use allring_base::{DataType, MAX_RANKS, Operator};

use crate::float_mode::DefaultFloatMode;
use crate::kernels::{Kernels, lookup};
use crate::{InstructionSet, streaming};

/// Operands are combined a strip at a time, so that intermediate results stay in the nearest cache.
const STRIP_BYTES: usize = 2048;

/// The deepest that the stack of operands gets.
const STACK: usize = MAX_RANKS.ilog2() as usize + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The call's own type.
    Element,
    /// The call's own type, still to be multiplied by this rank's scalar.
    Unscaled,
    /// [`DataType::accumulator`].
    Accumulator,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub data: *const u8,
    pub encoding: Encoding,
    /// After pushing this operand, combine the top two values of the stack this many times.
    pub merges: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub data: *mut u8,
    /// Null, or a second place for the result, which is always cached.
    pub copy: *mut u8,
    /// Whether to store accumulators rather than elements.
    pub wide: bool,
    /// Whether every rank is now included, so that an average is due its division.
    pub finished: bool,
    /// Whether to bypass the cache.
    pub streaming: bool,
}

impl Target {
    #[inline]
    fn copy_at(&self, offset: usize) -> *mut u8 {
        if self.copy.is_null() { self.copy } else { self.copy.wrapping_add(offset) }
    }
}

#[derive(Clone, Copy)]
pub struct Reducer {
    kernels: &'static Kernels,
    data_type: DataType,
    /// What a finished result is divided by.
    divisor: u64,
    /// An element, in the first bytes.
    scalar: [u8; 8],
}

#[repr(align(64))]
struct Strip(#[allow(dead_code, reason = "reached through pointers")] [u8; STRIP_BYTES]);

impl Reducer {
    /// Returns `None` if the operator does not accept the type.
    #[inline]
    pub fn new(
        set: InstructionSet,
        data_type: DataType,
        operator: Operator,
        ranks: usize,
        scalar: [u8; 8],
    ) -> Option<Self> {
        let divisor = if operator == Operator::Avg { ranks as u64 } else { 1 };
        Some(Self { kernels: lookup(set, data_type, operator)?, data_type, divisor, scalar })
    }

    /// Bytes for each element of the call's type, or for each accumulator.
    #[inline]
    pub fn size(&self, wide: bool) -> usize {
        if wide { self.data_type.accumulator().size() } else { self.data_type.size() }
    }

    /// Combines `count` elements of each operand into `target`. The operands' merges must leave
    /// exactly one value.
    ///
    /// # Safety
    /// Each pointer must be valid for `count` values in its encoding, at any alignment. The target
    /// may equal operands whose values have its size, and must not otherwise overlap any. Its copy overlaps nothing.
    #[inline]
    pub unsafe fn reduce(&self, operands: &[Operand], target: Target, count: usize) {
        let _mode = DefaultFloatMode::enter();
        let bytes = count * self.size(target.wide);
        if bytes > streaming::LINE {
            if !target.streaming {
                streaming::prefetch_start_for_write(target.data, bytes);
            }
            if !target.copy.is_null() {
                streaming::prefetch_start_for_write(target.copy, bytes);
            }
        }
        let (left, right) = match operands {
            [left, right]
                if left.encoding == right.encoding
                    && left.encoding != Encoding::Unscaled
                    && !self.divides(target) =>
            {
                (left, right)
            }
            // SAFETY: the caller's requirements are the same.
            _ => return unsafe { self.reduce_in_strips(operands, target, count) },
        };
        let wide = left.encoding == Encoding::Accumulator;
        let combine = self.kernels.combine[usize::from(wide)][usize::from(target.wide)];
        let mut cached = count;
        if target.streaming
            && !wide
            && !target.wide
            && target.data.addr().is_multiple_of(self.size(false))
        {
            let skip = target.data.align_offset(streaming::LINE).min(count * self.size(false));
            cached = skip / self.size(false);
            // SAFETY: the rest of each range starts `skip` bytes in, where the target is aligned.
            unsafe {
                (self.kernels.combine_streaming)(
                    [left.data.add(skip), right.data.add(skip)],
                    target.data.add(skip),
                    target.copy_at(skip),
                    [count - cached; 2],
                )
            };
            streaming::fence();
        }
        // SAFETY: the caller's requirements are the same.
        unsafe { combine([left.data, right.data], target.data, target.copy, [cached; 2]) }
    }

    fn divides(&self, target: Target) -> bool {
        target.finished && self.divisor != 1
    }

    /// # Safety
    /// As for [`Self::reduce`].
    #[inline(never)]
    unsafe fn reduce_in_strips(&self, operands: &[Operand], target: Target, count: usize) {
        let mut strips = MaybeUninit::<[Strip; STACK + 1]>::uninit();
        let strips = strips.as_mut_ptr().cast::<Strip>();
        let staging = strips.wrapping_add(STACK).cast::<u8>();
        let (per_strip, target_size) = (STRIP_BYTES / self.size(true), self.size(target.wide));
        let mut start = 0;
        while start < count {
            let to = target.data.wrapping_add(start * target_size);
            // Strips end on the target's cache lines.
            let len = (per_strip - to.addr() % streaming::LINE / target_size).min(count - start);
            let copy = target.copy_at(start * target_size);
            let (data, copy) = match target.streaming {
                true => (if copy.is_null() { staging } else { copy }, std::ptr::null_mut()),
                false => (to, copy),
            };
            // SAFETY: the strip is within `count` and fits each of `strips`; the fence follows.
            unsafe {
                self.reduce_strip(
                    operands,
                    start,
                    [len, count - start],
                    strips,
                    Target { data, copy, ..target },
                );
                if target.streaming {
                    streaming::copy_unfenced(data, to, len * target_size);
                }
            }
            start += len;
        }
        if target.streaming {
            streaming::fence();
        }
    }

    /// Runs the stack machine on `len` elements from `start`. The value at each depth of the stack is
    /// either an untouched operand, or lives in that depth's strip.
    ///
    /// # Safety
    /// As for [`Self::reduce`], and `strips` must hold `STACK` strips that fit `len` accumulators.
    #[inline(always)]
    unsafe fn reduce_strip(
        &self,
        operands: &[Operand],
        start: usize,
        counts @ [len, _]: [usize; 2],
        strips: *mut Strip,
        target: Target,
    ) {
        let kernels = self.kernels;
        let strip = |depth: usize| strips.wrapping_add(depth).cast::<u8>();
        let has_accumulator = self.size(true) != self.size(false);
        let mut stack = [(std::ptr::null(), false); STACK];
        let (mut depth, mut rest) = (0, operands);
        // Moves a value that is still an operand's elements into its strip, as accumulators.
        let widened = |(data, wide): (*const u8, bool), depth| {
            if wide || !has_accumulator {
                return data;
            }
            // SAFETY: the operand and the strip both hold `len` values.
            unsafe { (kernels.widen)(data, strip(depth), len, 0) };
            strip(depth).cast_const()
        };
        // Where a value goes, unless it is the last.
        let place = |is_last: bool, depth| match is_last && !self.divides(target) {
            true => (target.data, target.copy, target.wide),
            false => (strip(depth), std::ptr::null_mut(), true),
        };
        while let [operand, others @ ..] = rest {
            let wide = operand.encoding == Encoding::Accumulator;
            let at_start = |operand: &Operand| operand.data.wrapping_add(start * self.size(wide));
            let mut merges = operand.merges;
            if let (Some(combine), Some((four, others))) =
                (kernels.combine_four, rest.split_first_chunk())
                && are_two_pairs(four)
            {
                (merges, rest) = (four[3].merges - 2, others);
                let (to, copy, to_wide) = place(merges == 0 && rest.is_empty(), depth);
                // SAFETY: all hold `len` values, and `to` can only equal a source of its size.
                unsafe {
                    combine[usize::from(to_wide)](four.each_ref().map(at_start), to, copy, counts)
                };
                if to == target.data {
                    return;
                }
                stack[depth] = (to, true);
            } else if operand.encoding == Encoding::Unscaled {
                let scalar = u64::from_ne_bytes(self.scalar);
                // SAFETY: as in `widened`.
                unsafe { (kernels.widen_and_scale)(at_start(operand), strip(depth), len, scalar) };
                (stack[depth], rest) = ((strip(depth).cast_const(), true), others);
            } else {
                (stack[depth], rest) = ((at_start(operand), wide), others);
            }
            for remaining in (0..merges).rev() {
                let (left, right) = (stack[depth - 1], stack[depth]);
                let wide = left.1 || right.1;
                let left = if wide { widened(left, depth - 1) } else { left.0 };
                let right = if wide { widened(right, depth) } else { right.0 };
                depth -= 1;
                let (to, copy, to_wide) = place(remaining == 0 && rest.is_empty(), depth);
                let combine = kernels.combine[usize::from(wide)][usize::from(to_wide)];
                // SAFETY: as above.
                unsafe { combine([left, right], to, copy, counts) };
                if to == target.data {
                    return;
                }
                stack[depth] = (to, true);
            }
            depth += 1;
        }
        let result = widened(stack[0], 0);
        // SAFETY: the result and the target both hold `len` values.
        unsafe {
            match target.wide {
                true => std::ptr::copy(result, target.data, len * self.size(true)),
                false if self.divides(target) => {
                    (kernels.divide_and_narrow)(result, target.data, len, self.divisor);
                }
                false => (kernels.narrow)(result, target.data, len, 0),
            }
            if !target.copy.is_null() {
                target.copy.copy_from_nonoverlapping(target.data, len * self.size(target.wide));
            }
        }
    }
}

#[inline(always)]
fn are_two_pairs(operands: &[Operand; 4]) -> bool {
    matches!(operands.map(|operand| operand.merges), [0, 1, 0, 2..=u8::MAX])
        && operands.iter().all(|operand| operand.encoding == Encoding::Element)
}
