//! Turns a call into a kernel's parameters: which bytes go to which rank, by which protocol.

use allring_base::{Collective, CollectiveArgs, Layout, Rank};

use crate::abi::{ChunkedSpan, CollectiveParams, DataFlow, NormParams, Protocol};
use crate::gpu::Grid;
use crate::norm;
use crate::topology::LocalTopology;

/// Up to this many bytes sent, one trip with twice the bytes beats a fence.
const MAX_LL_BYTES: usize = 256 << 10;
/// Up to this many bytes sent, a Simple all-reduce is one-shot: it sends everything to everybody, to
/// save a stage.
const MAX_ONE_SHOT_BYTES: usize = 2 << 20;
/// A block is only worth starting for this many bytes of a span.
const BYTES_PER_BLOCK: usize = 8 << 10;
/// An LL block is quickest with a vector of some rank for each thread of its first half.
const LL_BYTES_PER_BLOCK: usize = 4 << 10;
/// A launch that overlaps the kernel before it saves half a microsecond, but its blocks may be packed on
/// the few multiprocessors that are free, which a long call would pay for.
const MAX_EARLY_LAUNCH_TILES: u32 = 8;
/// With more than this for each block, a norm is quicker in a kernel of its own, which has the whole GPU.
const MAX_FUSED_TILE_BYTES: usize = 64 << 10;
const VECTOR: usize = 16;
const CACHE_LINE: usize = 128;
/// What a warp copies at a time.
const BATCH: usize = 4 << 10;

pub(crate) struct KernelPlan {
    pub call: CollectiveParams,
    pub grid: Grid,
    /// The last stage, as far as the host knows.
    pub stages: u32,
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
    let protocol = match size > 1 && sent <= MAX_LL_BYTES && known <= max_blocks * line_capacity {
        true => Protocol::LL,
        false if topology.may_go_direct() => Protocol::Direct,
        false => Protocol::Simple,
    };
    let tile = topology.buffer_layout.tile as usize;
    let one_shot = match protocol {
        Protocol::LL => true,
        // No amount of data that fits the slots costs as much as another context switch.
        Protocol::Simple if topology.time_sliced => known <= max_blocks * tile,
        Protocol::Simple => sent <= MAX_ONE_SHOT_BYTES,
        Protocol::Direct => false,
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
    if protocol == Protocol::Direct && !topology.time_sliced && size > 1 {
        share_tiles(&mut call, args);
    }
    let stages = match protocol {
        Protocol::Direct => 2,
        Protocol::Simple if !pairwise => call.tiles << u32::from(has_two_phases),
        _ => 1,
    };
    let gathers_lines = protocol == Protocol::LL && flow == DataFlow::Reduce;
    let grid = Grid {
        blocks: blocks as u32,
        shared_bytes: if gathers_lines { (size * line_width * VECTOR) as u32 } else { 0 },
        early: !topology.time_sliced && call.tiles <= MAX_EARLY_LAUNCH_TILES,
    };
    KernelPlan { call, grid, stages }
}

/// Has the ranks of a Direct all-reduce share each tile, where the spans will not do: a norm needs whole rows, and in
/// one shot a rank would overwrite an input that its peers are reading.
fn share_tiles(call: &mut CollectiveParams, args: &CollectiveArgs) {
    let (blocks, total) = (call.blocks as usize, args.lens[1] * args.data_type.size());
    let fused = norm::params(args).and_then(|norm| {
        let row = norm.hidden as usize * args.data_type.size();
        let tile = row * (norm.rows as usize).div_ceil(blocks);
        (row.is_multiple_of(VECTOR) && tile <= MAX_FUSED_TILE_BYTES).then_some((norm, tile))
    });
    let tile = match fused {
        Some((norm, tile)) => {
            let addresses = norm.data | norm.residual | norm.weight | norm.quantized;
            let weight = if addresses.is_multiple_of(VECTOR as u64) { norm.weight } else { 0 };
            call.norm = NormParams { weight, ..norm };
            tile
        }
        None if call.flow == DataFlow::Reduce
            && args.collective.pattern() == Collective::AllReduce =>
        {
            call.peers[call.rank as usize].receive.chunk as usize
        }
        None => return,
    };
    (call.shared_tiles, call.shared_tile_bytes) =
        (total.div_ceil(blocks * tile).max(1) as u32, tile as u32);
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
