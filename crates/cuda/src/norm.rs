//! The host's side of kernels/norm.cuh.

use allring_base::{CollectiveArgs, InternalError};

use crate::abi::NormParams;
use crate::context::DeviceContext;
use crate::driver::sys;
use crate::gpu::Grid;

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

/// Applies the call's norm, if it has one, in a kernel of its own.
///
/// # Safety
/// The context must be current, and the stream and the call's buffers valid until the stream is done.
pub(crate) unsafe fn enqueue(
    DeviceContext { gpu, max_blocks, .. }: &DeviceContext,
    call: &CollectiveArgs,
    stream: sys::CUstream,
) -> Result<(), InternalError> {
    let Some(params) = params(call) else { return Ok(()) };
    let limits = [2 * gpu.info.multiprocessors, *max_blocks, call.signature.max_blocks()];
    let blocks = limits.into_iter().fold(params.rows as usize, usize::min) as u32;
    // SAFETY: the caller's requirements are the same.
    unsafe {
        gpu.rms_norm.launch(&params, Grid { early: gpu.launches_early, ..Grid::of(blocks) }, stream)
    }
}
