//! Turns a call into a kernel's parameters: which bytes go to which rank, by which protocol.

use allring_base::{Collective, CollectiveArgs, DataType, Layout, Rank};

use crate::abi::{ChunkedSpan, CollectiveParams, DataFlow, Protocol, VECTOR};
use crate::gpu::Grid;
use crate::topology::LocalTopology;

/// Up to this many bytes sent, one trip with twice the bytes beats a fence.
const MAX_LL_BYTES: usize = 256 << 10;
/// Up to this many bytes sent, a call is one-shot: every rank that needs the result gets all the data, to
/// save a stage.
pub(super) const MAX_ONE_SHOT_BYTES: usize = 2 << 20;
/// A block is only worth starting for this many bytes of a span.
const BYTES_PER_BLOCK: usize = 8 << 10;
/// An LL block is quickest with a vector of some rank for each thread of its first half.
const LL_BYTES_PER_BLOCK: usize = 4 << 10;
/// A launch that overlaps the kernel before it saves half a microsecond, but its blocks may be packed on
/// the few multiprocessors that are free, which a long call would pay for.
pub(super) const MAX_EARLY_LAUNCH_TILES: u32 = 8;
/// A block of a one-shot all-reduce may have to keep its chunk in shared memory.
const MAX_BUFFERED_BYTES: usize = 32 << 10;
const CACHE_LINE: usize = 128;
/// What a warp copies at a time.
const BATCH: usize = 4 << 10;

pub(crate) struct KernelPlan {
    pub call: CollectiveParams,
    pub grid: Grid,
    /// The last stage, as far as the host knows.
    pub stages: u32,
    /// If a fused kernel runs it, the type and the stripes of that kernel.
    pub fused: Option<(DataType, usize)>,
}

/// `in_windows` is about this rank's buffers alone, so it changes nothing that the ranks must agree on.
pub(crate) fn plan(
    args: &CollectiveArgs,
    topology: &LocalTopology,
    rank: Rank,
    in_windows: bool,
) -> KernelPlan {
    let (size, element) = (topology.size, args.input_size());
    let narrowing = u32::from(args.signature.has_wide_input());
    let max_blocks = topology.blocks.min(args.signature.max_blocks());
    let pairwise = args.collective == Collective::AllToAllUneven;
    // Where pairs have their own counts no rank knows the others', so the choice cannot depend on them.
    let known = if pairwise { usize::MAX } else { args.layout.longest() * element };
    let sent = known.saturating_mul(size - 1);
    let line_capacity = topology.buffer_layout.line_capacity as usize;
    let tile = topology.buffer_layout.tile as usize;
    let is_all_reduce = args.collective.pattern() == Collective::AllReduce;
    let fits_one_shot = || {
        let chunk = known.div_ceil(max_blocks * CACHE_LINE) * CACHE_LINE;
        size > 1 && sent <= MAX_ONE_SHOT_BYTES && chunk <= tile.min(MAX_BUFFERED_BYTES)
    };
    let is_small = size > 1 && sent <= MAX_LL_BYTES && known <= max_blocks * line_capacity;
    let protocol = match is_small {
        true => Protocol::LL,
        false if topology.may_go_direct() => Protocol::Direct,
        false => Protocol::Simple,
    };
    let one_shot = match protocol {
        Protocol::LL => true,
        // No amount of data that fits the slots costs as much as another context switch.
        Protocol::Simple if topology.time_sliced => known <= max_blocks * tile,
        // Between threads, two shots are quicker.
        Protocol::Direct => false,
        Protocol::Simple if is_all_reduce => fits_one_shot(),
        Protocol::Simple => sent <= MAX_ONE_SHOT_BYTES,
    };
    let goes_direct = protocol == Protocol::Simple && in_windows && !topology.time_sliced;
    let protocol = if goes_direct { Protocol::Direct } else { protocol };
    let flow = match args.collective.pattern() {
        Collective::AllReduce if !one_shot => DataFlow::TwoShot,
        Collective::Reduce if !one_shot && size > 2 => DataFlow::ReduceGather,
        Collective::Broadcast if !one_shot && size > 2 => DataFlow::ScatterAllGather,
        _ if args.collective.reduces() => DataFlow::Reduce,
        _ => DataFlow::Move,
    };
    let has_two_phases = !matches!(flow, DataFlow::Move | DataFlow::Reduce);
    let split = Layout::split(
        args.layout.longest(),
        size - usize::from(flow == DataFlow::ScatterAllGather),
    );
    let layout = if has_two_phases { &split } else { &args.layout };

    let longest = layout.longest() * element;
    let per_block = match protocol {
        Protocol::LL => LL_BYTES_PER_BLOCK / size.next_power_of_two(),
        _ => BYTES_PER_BLOCK,
    };
    let blocks =
        if pairwise { max_blocks } else { longest.div_ceil(per_block).clamp(1, max_blocks) };
    let tiles = |bytes: usize| bytes.div_ceil(blocks * tile).max(1);
    let chunk = |bytes: usize| {
        let grain = if tiles(bytes) > 1 { BATCH } else { CACHE_LINE };
        bytes.div_ceil(blocks * tiles(bytes)).next_multiple_of(grain)
    };
    let line_width = chunk(longest).div_ceil(VECTOR).next_power_of_two();
    let is_broadcast_root = args.collective == Collective::Broadcast && rank == args.root;
    let mut call = CollectiveParams {
        signature: args.signature,
        scalar: u64::from_ne_bytes(args.scalar),
        scalar_on_device: args.scalar_on_device.into(),
        rank: rank as u32,
        ranks: size as u32,
        flow,
        protocol,
        pairwise: pairwise.into(),
        multicast: (args.collective.pattern() == Collective::AllGather).into(),
        element_shift: args.data_type.size().ilog2(),
        line_shift: line_width.ilog2(),
        tiles: tiles(longest) as u32,
        last_stage: u32::MAX,
        root: args.root as u32,
        blocks: blocks as u32,
        only_sends: u32::from(
            protocol == Protocol::LL && is_broadcast_root && !topology.time_sliced,
        ),
        buffered: u32::from(protocol == Protocol::Direct && is_all_reduce && one_shot),
        buffer_layout: topology.buffer_layout,
        ..CollectiveParams::default()
    };
    let [input, output] = args.addresses();
    for (peer, peer_args) in call.peers[..size].iter_mut().enumerate() {
        let [sent, received] = blocks_with(args, flow, size, rank, peer);
        let span = |start: u64, offset: usize, len: usize, shift: u32| ChunkedSpan {
            start: start + ((offset * element) >> shift) as u64,
            bytes: ((len * element) >> shift) as u64,
            chunk: (chunk(len * element) >> shift) as u32,
            padding: 0,
        };
        if let Some(extent) = sent.map(|block| layout.extent(block)) {
            peer_args.send = span(input, extent.input, extent.len, 0);
        }
        if let Some(extent) = received.map(|block| layout.extent(block)) {
            peer_args.receive = span(output, extent.output, extent.len, narrowing);
        }
    }
    // Data that is already in place is neither copied nor, on failure, overwritten.
    let own = &mut call.peers[rank];
    if flow == DataFlow::Move && own.send == own.receive {
        (own.send.bytes, own.receive.bytes) = (0, 0);
    }
    let stages = match protocol {
        Protocol::Direct => 2,
        Protocol::Simple if !pairwise => call.tiles << u32::from(has_two_phases),
        _ => 1,
    };
    let shared_bytes = match protocol {
        Protocol::LL if flow == DataFlow::Reduce => size * line_width * VECTOR,
        _ if call.buffered != 0 => chunk(longest),
        _ => 0,
    };
    let grid = Grid {
        blocks: blocks as u32,
        shared_bytes: shared_bytes as u32,
        early: !topology.time_sliced && call.tiles <= MAX_EARLY_LAUNCH_TILES,
    };
    KernelPlan { call, grid, stages, fused: None }
}

/// The blocks of the layout that `rank` sends `peer`, and that its output gets from `peer`.
fn blocks_with(
    args: &CollectiveArgs,
    flow: DataFlow,
    size: usize,
    rank: Rank,
    peer: Rank,
) -> [Option<usize>; 2] {
    let between = |from, to| args.collective.block(size, args.root, from, to);
    let is_root = rank == args.root;
    match flow {
        DataFlow::Move => [between(rank, peer), between(peer, rank)],
        DataFlow::Reduce => [between(rank, peer), between(peer, rank).filter(|_| peer == rank)],
        DataFlow::TwoShot => [Some(peer); 2],
        DataFlow::ReduceGather => [Some(peer), is_root.then_some(peer)],
        DataFlow::ScatterAllGather => {
            // The root passes nothing on, so it has no block of its own.
            let block = ((peer + size - args.root) % size).checked_sub(1);
            let has_it = is_root && std::ptr::eq(args.input, args.output);
            [block.filter(|_| is_root), block.filter(|_| !has_it)]
        }
    }
}
