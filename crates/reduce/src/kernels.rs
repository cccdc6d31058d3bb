//! The loops, and the table of them for each instruction set, type and operator.

use std::marker::PhantomData;

use allring_base::{DataType, Operator};

use crate::arithmetic::{Accumulate, And, Combine, Max, Min, Or, Prod, Sum, Xor};
use crate::codec::{Bf16, Codec, F8E4M3, F8E5M2, F16, LANES, Plain, SimdBatch, map};
use crate::isa::{InstructionSet, Isa, IsaLevel, Portable};
use crate::streaming::{AHEAD, LINE, prefetch, prefetch_for_write};

/// Combines two sources, or four as two pairs. `counts` are `count`, and how many elements may be prefetched.
pub(crate) trait CombineLoop {
    /// # Safety
    /// The processor must support `I`, and each pointer must be valid for `count` elements, at any
    /// alignment. `to` may equal a source whose elements have its size, and must not otherwise overlap.
    /// `copy` is null, or gets the result too and overlaps nothing.
    unsafe fn run<I: Isa, const N: usize>(
        sources: [*const u8; N],
        to: *mut u8,
        copy: *mut u8,
        counts: [usize; 2],
    );
}

pub(crate) trait UnaryLoop {
    /// # Safety
    /// As for [`CombineLoop::run`].
    unsafe fn run<I: Isa>(from: *const u8, to: *mut u8, count: usize, argument: u64);
}

/// Reads a `T` that starts `index` elements of `C` after `base`, which must be valid for it.
#[inline(always)]
unsafe fn load<C: Codec, T>(base: *const u8, index: usize) -> T {
    // SAFETY: the caller vouches for the range.
    unsafe { base.cast::<C::Stored>().add(index).cast::<T>().read_unaligned() }
}

/// The counterpart of [`load`].
#[inline(always)]
unsafe fn store<C: Codec, T>(base: *mut u8, index: usize, value: T) {
    // SAFETY: the caller vouches for the range.
    unsafe { base.cast::<C::Stored>().add(index).cast::<T>().write_unaligned(value) }
}

/// Asks for the lines of a later batch of each array, if it has one among its `total` elements. What follows an array
/// may be a block that another core is writing.
///
/// It also keeps the compiler from vectorising across batches, which it would do with gathers, five times slower.
#[inline(always)]
fn prefetch_ahead<C: Codec>(arrays: &[*const u8], index: usize, total: usize, ask: fn(*const u8)) {
    std::hint::black_box(());
    let size = size_of::<C::Stored>();
    if index + AHEAD / size < total {
        for array in arrays {
            for line in 0..(LANES * size).div_ceil(LINE) {
                ask(array.wrapping_add(index * size + AHEAD + line * LINE));
            }
        }
    }
}

/// With `STREAM`, `to` must be aligned to a cache line, and a fence must follow.
struct Zip<From, To, O, const STREAM: bool = false>(PhantomData<(From, To, O)>);

impl<From: Codec, To: Codec<Wide = From::Wide>, O: Combine<From::Wide>, const STREAM: bool>
    CombineLoop for Zip<From, To, O, STREAM>
{
    #[inline(always)]
    unsafe fn run<I: Isa, const N: usize>(
        sources: [*const u8; N],
        to: *mut u8,
        copy: *mut u8,
        [count, total]: [usize; 2],
    ) {
        let mut index = 0;
        while index + LANES <= count {
            prefetch_ahead::<From>(&sources, index, total, prefetch);
            if !STREAM {
                prefetch_ahead::<To>(&[to], index, total, prefetch_for_write);
            }
            if !copy.is_null() {
                prefetch_ahead::<To>(&[copy], index, total, prefetch_for_write);
            }
            // SAFETY: the batch is within `count`, and is read whole before it is written.
            unsafe {
                let mut result = combine_pair::<I, From, O>(sources[0], sources[1], index);
                if let [_, _, left, right] = sources[..] {
                    result = zip::<_, O>(result, combine_pair::<I, From, O>(left, right, index));
                }
                let result = To::narrow_batch::<I>(result);
                match STREAM {
                    true => I::stream(to.add(index * size_of::<To::Stored>()), result),
                    false => store::<To, _>(to, index, result),
                }
                if !copy.is_null() {
                    store::<To, _>(copy, index, result);
                }
            }
            index += LANES;
        }
        for index in index..index + count % LANES {
            // Vectorising this would cost the smallest calls a check for overlap.
            std::hint::black_box(());
            // SAFETY: the element is within `count`.
            unsafe {
                let value = |source: usize| From::widen(load::<From, _>(sources[source], index));
                let mut result = O::combine(value(0), value(1));
                if N == 4 {
                    result = O::combine(result, O::combine(value(2), value(3)));
                }
                let result = To::narrow(result);
                store::<To, _>(to, index, result);
                if !copy.is_null() {
                    store::<To, _>(copy, index, result);
                }
            }
        }
    }
}

#[inline(always)]
fn zip<L: Copy, O: Combine<L>>(mut left: SimdBatch<L>, right: SimdBatch<L>) -> SimdBatch<L> {
    for lane in 0..LANES {
        left[lane] = O::combine(left[lane], right[lane]);
    }
    left
}

/// # Safety
/// The processor must support `I`, and both arrays must have a batch at `index`.
#[inline(always)]
unsafe fn combine_pair<I: Isa, C: Codec, O: Combine<C::Wide>>(
    left: *const u8,
    right: *const u8,
    index: usize,
) -> SimdBatch<C::Wide> {
    // SAFETY: the caller's requirements are the same.
    unsafe {
        let left = C::widen_batch::<I>(load::<C, _>(left, index));
        zip::<_, O>(left, C::widen_batch::<I>(load::<C, _>(right, index)))
    }
}

const CONVERT: u8 = 0;
/// Multiplies by the argument, which holds an element of the source's type.
const SCALE: u8 = 1;
const DIVIDE: u8 = 2;

struct Map<From, To, const ACTION: u8>(PhantomData<(From, To)>);

impl<From: Codec, To: Codec<Wide = From::Wide>, const ACTION: u8> UnaryLoop
    for Map<From, To, ACTION>
{
    #[inline(always)]
    unsafe fn run<I: Isa>(from: *const u8, to: *mut u8, count: usize, argument: u64) {
        // SAFETY: no element is larger than the argument, and any bits are a valid element.
        let factor = From::widen(unsafe { load::<From, _>(argument.to_ne_bytes().as_ptr(), 0) });
        let act = |value: From::Wide| match ACTION {
            SCALE => value.multiply(factor),
            DIVIDE => value.divide(argument),
            _ => value,
        };
        let mut index = 0;
        while index + LANES <= count {
            prefetch_ahead::<From>(&[from], index, count + AHEAD, prefetch);
            // SAFETY: the batch is within `count`, and is read whole before it is written.
            unsafe {
                let wide = From::widen_batch::<I>(load::<From, SimdBatch<_>>(from, index));
                store::<To, _>(to, index, To::narrow_batch::<I>(map(wide, act)));
            }
            index += LANES;
        }
        for index in index..index + count % LANES {
            // SAFETY: the element is within `count`.
            unsafe {
                store::<To, _>(
                    to,
                    index,
                    To::narrow(act(From::widen(load::<From, _>(from, index)))),
                )
            }
        }
    }
}

type Combiner<const N: usize> = unsafe fn([*const u8; N], *mut u8, *mut u8, [usize; 2]);
pub(crate) type Unary = unsafe fn(*const u8, *mut u8, usize, u64);

pub(crate) struct Kernels {
    /// By whether the sources are accumulators, then whether the result is.
    pub combine: [[Combiner<2>; 2]; 2],
    /// From elements, by whether the result is accumulators. Only sums are common enough to have it.
    pub combine_four: Option<[Combiner<4>; 2]>,
    /// Elements to elements, past the cache.
    pub combine_streaming: Combiner<2>,
    pub widen: Unary,
    pub widen_and_scale: Unary,
    pub narrow: Unary,
    pub divide_and_narrow: Unary,
}

fn table<I: Isa, C: Codec, O: Combine<C::Wide>>() -> &'static Kernels {
    &const {
        Kernels {
            combine: [
                [I::combine::<Zip<C, C, O>, _>, I::combine::<Zip<C, Plain<C::Wide>, O>, _>],
                [
                    I::combine::<Zip<Plain<C::Wide>, C, O>, _>,
                    I::combine::<Zip<Plain<C::Wide>, Plain<C::Wide>, O>, _>,
                ],
            ],
            combine_four: match O::IS_SUM {
                true => Some([
                    I::combine::<Zip<C, C, O>, _>,
                    I::combine::<Zip<C, Plain<C::Wide>, O>, _>,
                ]),
                false => None,
            },
            combine_streaming: I::combine::<Zip<C, C, O, true>, _>,
            widen: I::unary::<Map<C, Plain<C::Wide>, CONVERT>>,
            widen_and_scale: I::unary::<Map<C, Plain<C::Wide>, SCALE>>,
            narrow: I::unary::<Map<Plain<C::Wide>, C, CONVERT>>,
            divide_and_narrow: I::unary::<Map<Plain<C::Wide>, C, DIVIDE>>,
        }
    }
}

#[inline]
fn arithmetic<I: Isa, C: Codec>(operator: Operator) -> Option<&'static Kernels> {
    match operator {
        Operator::Sum | Operator::Avg | Operator::PreMulSum => Some(table::<I, C, Sum>()),
        Operator::Prod => Some(table::<I, C, Prod>()),
        Operator::Min => Some(table::<I, C, Min>()),
        Operator::Max => Some(table::<I, C, Max>()),
        Operator::And | Operator::Or | Operator::Xor => None,
    }
}

#[inline]
fn for_isa<I: Isa>(data_type: DataType, operator: Operator) -> Option<&'static Kernels> {
    macro_rules! integer {
        ($type:ty, $bits:ty) => {
            match operator {
                Operator::And => Some(table::<I, Plain<$bits>, And>()),
                Operator::Or => Some(table::<I, Plain<$bits>, Or>()),
                Operator::Xor => Some(table::<I, Plain<$bits>, Xor>()),
                _ => arithmetic::<I, Plain<$type>>(operator),
            }
        };
    }
    match data_type {
        DataType::I8 => integer!(i8, u8),
        DataType::U8 => integer!(u8, u8),
        DataType::I16 => integer!(i16, u16),
        DataType::U16 => integer!(u16, u16),
        DataType::I32 => integer!(i32, u32),
        DataType::U32 => integer!(u32, u32),
        DataType::I64 => integer!(i64, u64),
        DataType::U64 => integer!(u64, u64),
        DataType::F32 => arithmetic::<I, Plain<f32>>(operator),
        DataType::F64 => arithmetic::<I, Plain<f64>>(operator),
        DataType::F16 => arithmetic::<I, F16>(operator),
        DataType::Bf16 => arithmetic::<I, Bf16>(operator),
        DataType::F8E4M3 => arithmetic::<I, F8E4M3>(operator),
        DataType::F8E5M2 => arithmetic::<I, F8E5M2>(operator),
        _ => None,
    }
}

pub(crate) fn lookup(
    set: InstructionSet,
    data_type: DataType,
    operator: Operator,
) -> Option<&'static Kernels> {
    match set.0 {
        IsaLevel::Portable => for_isa::<Portable>(data_type, operator),
        #[cfg(target_arch = "x86_64")]
        IsaLevel::Avx2 => for_isa::<crate::isa::x86::Avx2>(data_type, operator),
        #[cfg(target_arch = "x86_64")]
        IsaLevel::Avx512 => for_isa::<crate::isa::x86::Avx512>(data_type, operator),
        #[cfg(target_arch = "aarch64")]
        IsaLevel::Neon => for_isa::<crate::isa::arm::Neon>(data_type, operator),
    }
}
