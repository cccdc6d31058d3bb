//! The host's side of kernels/norm.cu.

use allring_base::{CollectiveArgs, InternalError};

use crate::abi::{NormParams, STRIPE, VECTOR};
use crate::context::DeviceContext;
use crate::driver::sys;
use crate::gpu::Grid;

const SECTION: usize = 2 * STRIPE;
const MAX_BLOCKS: usize = i32::MAX as usize;

/// `None` unless it is a fused call.
pub(crate) fn params(call: &CollectiveArgs) -> Option<NormParams> {
    call.norm().filter(|_| call.lens[1] > 0).map(|norm| NormParams {
        data: call.output as u64,
        residual: norm.residual as u64,
        weight: norm.weight as u64,
        quantized: norm.quantized as u64,
        scales: norm.scales as u64,
        rows: (call.lens[1] / norm.hidden) as u64,
        hidden: norm.hidden as u32,
        epsilon: norm.epsilon,
        data_type: call.data_type as u32,
        per_row: norm.per_row.into(),
    })
}

/// The bytes of a fused call's rows, if they are short enough to stay in registers, and are whole vectors.
pub(crate) fn short_row(call: &CollectiveArgs) -> Option<usize> {
    let row = call.norm()?.hidden * call.data_type.size();
    (row <= SECTION && row.is_multiple_of(VECTOR)).then_some(row)
}

pub(crate) fn is_aligned(norm: &NormParams) -> bool {
    (norm.data | norm.residual | norm.weight | norm.quantized).is_multiple_of(VECTOR as u64)
}

/// Applies the call's norm, if it has one, in a kernel of its own.
///
/// # Safety
/// The context must be current, and the stream and the call's buffers valid until the stream is done. The call's
/// all-reduce must be the latest launch on the stream.
pub(crate) unsafe fn enqueue(
    DeviceContext { gpu, max_blocks, .. }: &DeviceContext,
    call: &CollectiveArgs,
    stream: sys::CUstream,
) -> Result<(), InternalError> {
    let Some(params) = params(call) else { return Ok(()) };
    let blocks =
        (params.rows as usize).min(*max_blocks).min(call.signature.max_blocks()).min(MAX_BLOCKS);
    let grid = Grid { early: gpu.launches_early, ..Grid::of(blocks as u32) };
    let is_short = short_row(call).is_some() && is_aligned(&params);
    let kernel = if is_short { &gpu.short_rms_norm } else { &gpu.rms_norm };
    // SAFETY: the caller's requirements are the same.
    unsafe { kernel.launch(&params, grid, stream) }
}
