//! The host's side of kernels/fused.cu: which fused calls its kernels take, and how those are cut into chunks.

use allring_base::CollectiveArgs;

use super::launch::{KernelPlan, MAX_EARLY_LAUNCH_TILES, MAX_ONE_SHOT_BYTES};
use crate::abi::{
    ChunkedSpan, DataFlow, MAX_STRIPES, NormParams, Protocol, SEGMENT, STRIPE, VECTOR,
};
use crate::norm;
use crate::topology::LocalTopology;

/// If the call has a norm that a fused kernel can apply, makes the plan of its all-reduce one for that kernel. All
/// ranks get the same chunks.
pub(super) fn adapt(plan: &mut KernelPlan, args: &CollectiveArgs, topology: &LocalTopology) {
    let Some((row, norm)) = norm::short_row(args).zip(norm::params(args)) else { return };
    let (KernelPlan { call, grid, fused, .. }, size) = (plan, topology.size);
    // The kernels run all their stages in one launch, and need slots, which threads on one GPU lack.
    let ranks_fit = matches!(size, 2 | 4 | 8) && !topology.time_sliced && !topology.one_context;
    let rows_fit = row.is_multiple_of(SEGMENT) && !args.signature.has_wide_input();
    // An LL call is quicker with each row split among blocks.
    if !ranks_fit || !rows_fit || call.protocol == Protocol::LL {
        return;
    }
    let (rows, max_blocks) = (norm.rows as usize, topology.blocks.min(args.signature.max_blocks()));
    let tiles = rows.div_ceil(max_blocks * (MAX_STRIPES * STRIPE / row));
    let chunk_rows = rows.div_ceil(max_blocks * tiles);
    let (bytes, chunk) = (rows * row, chunk_rows * row);
    // In one shot a block has all the ranks' vectors in its registers.
    let one_shot = tiles == 1
        && bytes * (size - 1) <= MAX_ONE_SHOT_BYTES
        && chunk <= if size == 2 { 4 * STRIPE } else { 2 * STRIPE };
    // Where one shot lacks the room, two would be slower than the all-reduce and then a norm.
    let staged = if one_shot { size * chunk } else { chunk.next_multiple_of(STRIPE) };
    if staged > (size - 1) * topology.buffer_layout.tile as usize {
        return;
    }

    let stripes = if one_shot { 2 * chunk.div_ceil(2 * STRIPE) } else { MAX_STRIPES };
    *fused = Some((args.data_type, stripes));
    call.flow = if one_shot { DataFlow::Reduce } else { DataFlow::TwoShot };
    (call.tiles, call.chunk_rows, call.buffered) = (tiles as u32, chunk_rows as u32, 0);
    call.blocks = rows.div_ceil(chunk_rows).min(max_blocks) as u32;
    (grid.blocks, grid.shared_bytes) = (call.blocks, row as u32);
    grid.early = call.tiles <= MAX_EARLY_LAUNCH_TILES;
    let span = |start| ChunkedSpan { start, bytes: bytes as u64, chunk: chunk as u32, padding: 0 };
    let [input, output] = args.addresses();
    for peer in &mut call.peers[..size] {
        (peer.send, peer.receive) = (span(input), ChunkedSpan::default());
    }
    call.peers[call.rank as usize].receive = span(output);

    // The addresses are this rank's alone. If they are not aligned it stages, and its header makes the peers do so.
    let normalizes = norm::is_aligned(&norm) && norm.scales.is_multiple_of(4);
    call.norm = if normalizes { norm } else { NormParams { residual: 0, quantized: 0, ..norm } };
    if !normalizes || !input.is_multiple_of(VECTOR as u64) {
        call.protocol = Protocol::Simple;
    }
}
