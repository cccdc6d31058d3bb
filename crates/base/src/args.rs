//! A call as every executor takes it, on the host and on a GPU.

use std::ffi::c_void;
use std::sync::Arc;

use crate::{CancelToken, Collective, DataType, Layout, Operator, Rank, Signature};

/// Stands for the line of a Python program that made a call. The default is an unknown line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallerId(pub u32);

/// What follows the sum in a fused all-reduce. docs/numerics.md has its arithmetic.
#[derive(Clone, Copy, Debug)]
pub struct NormArgs {
    /// The length of a row, and of the weight.
    pub hidden: usize,
    pub epsilon: f32,
    pub residual: *mut u8,
    pub weight: *const u8,
    /// Null unless the result is quantised.
    pub quantized: *mut u8,
    /// One f32 to read, or with `per_row` one to write for each row.
    pub scales: *mut u8,
    pub per_row: bool,
}

// SAFETY: the pointers stand for buffers that the call has borrowed.
unsafe impl Send for NormArgs {}
// SAFETY: as above.
unsafe impl Sync for NormArgs {}

/// Where a put goes.
#[derive(Clone, Copy, Debug)]
pub struct PutTarget {
    /// The window, by a number that is unique in this process.
    pub window: u64,
    /// In bytes.
    pub offset: usize,
}

/// The arguments that few calls have.
#[derive(Debug)]
pub enum ExtraArgs {
    Norm(NormArgs),
    Put(PutTarget),
}

/// A call's validated arguments. Its pointers are good for as long as the call's buffers are borrowed.
#[derive(Clone)]
pub struct CollectiveArgs {
    pub collective: Collective,
    pub data_type: DataType,
    pub operator: Operator,
    /// The factor of a PreMulSum in the first bytes, or its address on the device.
    pub scalar: [u8; 8],
    pub scalar_on_device: bool,
    /// The root, or the peer of a send or receive.
    pub root: Rank,
    pub any_source: bool,
    /// Null where this rank has none.
    pub input: *const u8,
    pub output: *mut u8,
    /// The lengths of the input and the output, in elements.
    pub lens: [usize; 2],
    pub stream: Option<*mut c_void>,
    /// `Split` with one block where an algorithm may cut the data as it likes.
    pub layout: Layout,
    /// The size of the larger buffer on a rank that has both.
    pub bytes: usize,
    pub signature: Signature,
    pub extra: Option<Arc<ExtraArgs>>,
    pub cancel: Option<CancelToken>,
    pub caller: CallerId,
}

// SAFETY: the pointers stand for the call's `Buffers`, which are `Send`.
unsafe impl Send for CollectiveArgs {}

impl CollectiveArgs {
    #[inline]
    pub fn is_point_to_point(&self) -> bool {
        self.collective.is_point_to_point()
    }

    #[inline]
    pub fn norm(&self) -> Option<&NormArgs> {
        if let Some(ExtraArgs::Norm(norm)) = self.extra.as_deref() { Some(norm) } else { None }
    }

    pub fn put_target(&self) -> Option<PutTarget> {
        if let Some(&ExtraArgs::Put(target)) = self.extra.as_deref() { Some(target) } else { None }
    }

    /// The bytes of one of the input's elements.
    #[inline]
    pub fn input_size(&self) -> usize {
        self.data_type.size() << u32::from(self.signature.has_wide_input())
    }

    /// Whether each rank's own contribution travels in the accumulator's type. Rounding it for the trip would make it
    /// differ from the one that its sender keeps.
    #[inline]
    pub fn has_wide_leaves(&self) -> bool {
        self.operator == Operator::PreMulSum || self.signature.has_wide_input()
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    /// The other end of a send or receive, if it is known.
    pub fn peer(&self) -> Option<Rank> {
        (self.is_point_to_point() && !self.any_source).then_some(self.root)
    }

    /// The input and the output as a kernel takes them: 0 where there is nothing to read or write.
    #[inline]
    pub fn addresses(&self) -> [u64; 2] {
        let used = |start: *const u8, len| if len == 0 { 0 } else { start as u64 };
        [used(self.input, self.lens[0]), used(self.output, self.lens[1])]
    }
}
