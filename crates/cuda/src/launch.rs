//! Turns a call into a kernel's parameters: which bytes go to which rank, by which protocol.

use allring_plan::{Collective, Layout, Rank};

use crate::DeviceCall;
use crate::abi::{Call, Cut, Protocol, Shape};
use crate::gpu::Grid;
use crate::team::Team;

/// Up to this many bytes sent, one trip with twice the bytes beats a fence.
const INLINE_UP_TO: usize = 256 << 10;
/// Up to this many bytes sent, a staged all-reduce sends everything to everybody, to save a stage.
const ONE_SHOT_UP_TO: usize = 2 << 20;
/// A block is only worth starting for this many bytes of a piece.
const BYTES_PER_BLOCK: usize = 8 << 10;
/// An inline block is quickest with a vector of some rank for each thread of its first half.
const INLINE_BYTES_PER_BLOCK: usize = 4 << 10;
/// A launch that overlaps the kernel before it saves half a microsecond, but its blocks may be packed on
/// the few multiprocessors that are free, which a long call would pay for.
const EARLY_UP_TO_TILES: u32 = 8;
const VECTOR: usize = 16;
const CACHE_LINE: usize = 128;
/// What a warp copies at a time.
const BATCH: usize = 4 << 10;

pub(crate) struct Plan {
    pub call: Call,
    pub grid: Grid,
    /// The last stage, as far as the host knows.
    pub stages: u32,
}

pub(crate) fn plan(job: &DeviceCall, team: &Team, rank: Rank) -> Plan {
    let (size, element) = (team.size, job.data_type.size());
    let pairwise = job.collective == Collective::AllToAllUneven;
    // Where pairs have their own counts no rank knows the others', so the choice cannot depend on them.
    let known = if pairwise { usize::MAX } else { job.layout.longest() * element };
    let sent = known.saturating_mul(size - 1);
    let line_capacity = team.geometry.line_capacity as usize;
    let protocol = match size > 1 && sent <= INLINE_UP_TO && known <= team.blocks * line_capacity {
        true => Protocol::Inline,
        false if team.may_go_direct() => Protocol::Direct,
        false => Protocol::Staged,
    };
    let tile = team.geometry.tile as usize;
    let one_shot = match protocol {
        Protocol::Inline => true,
        // No amount of data that fits the slots costs as much as another context switch.
        Protocol::Staged if team.stepped => known <= team.blocks * tile,
        Protocol::Staged => sent <= ONE_SHOT_UP_TO,
        Protocol::Direct => false,
    };
    let shape = match job.collective {
        Collective::AllReduce if !one_shot => Shape::Share,
        collective if collective.reduces() => Shape::Reduce,
        _ => Shape::Move,
    };
    let split = Layout::split(job.layout.longest(), size);
    let layout = if shape == Shape::Share { &split } else { &job.layout };

    let longest = layout.longest() * element;
    let per_block = match protocol {
        Protocol::Inline => INLINE_BYTES_PER_BLOCK / size.next_power_of_two(),
        _ => BYTES_PER_BLOCK,
    };
    let blocks =
        if pairwise { team.blocks } else { longest.div_ceil(per_block).clamp(1, team.blocks) };
    let tiles = |bytes: usize| bytes.div_ceil(blocks * tile).max(1);
    let chunk = |bytes: usize| {
        let grain = if tiles(bytes) > 1 { BATCH } else { CACHE_LINE };
        bytes.div_ceil(blocks * tiles(bytes)).next_multiple_of(grain)
    };
    let line_width = chunk(longest).div_ceil(VECTOR).next_power_of_two();
    let mut call = Call {
        signature: job.signature,
        scalar: u64::from_ne_bytes(job.scalar),
        scalar_on_device: job.scalar_on_device.into(),
        rank: rank as u32,
        ranks: size as u32,
        shape,
        protocol,
        pairwise: pairwise.into(),
        spreads: (job.collective.pattern() == Collective::AllGather).into(),
        element_shift: element.ilog2(),
        line_shift: line_width.ilog2(),
        tiles: tiles(longest) as u32,
        last_stage: u32::MAX,
        geometry: team.geometry,
        ..Call::default()
    };
    for (peer, dealings) in call.each[..size].iter_mut().enumerate() {
        let (sent, received) =
            (block(job, shape, size, rank, peer), block(job, shape, size, peer, rank));
        let piece = |start: u64, offset: usize, len: usize| Cut {
            start: start + (offset * element) as u64,
            bytes: (len * element) as u64,
            chunk: chunk(len * element) as u32,
            padding: 0,
        };
        if let Some(extent) = sent.map(|block| layout.extent(block)) {
            dealings.send = piece(job.input, extent.input, extent.len);
        }
        let received = match shape {
            Shape::Move => received,
            Shape::Reduce => received.filter(|_| peer == rank),
            Shape::Share => sent,
        };
        if let Some(extent) = received.map(|block| layout.extent(block)) {
            dealings.receive = piece(job.output, extent.output, extent.len);
        }
    }
    // Data that is already in place is neither copied nor, on failure, overwritten.
    let own = &mut call.each[rank];
    if shape == Shape::Move && own.send == own.receive {
        (own.send.bytes, own.receive.bytes) = (0, 0);
    }
    let stages = match protocol {
        Protocol::Direct => 2,
        Protocol::Staged if !pairwise => call.tiles << u32::from(shape == Shape::Share),
        _ => 1,
    };
    let gathers_lines = protocol == Protocol::Inline && shape == Shape::Reduce;
    let grid = Grid {
        blocks: blocks as u32,
        shared_bytes: if gathers_lines { (size * line_width * VECTOR) as u32 } else { 0 },
        early: !team.stepped && call.tiles <= EARLY_UP_TO_TILES,
    };
    Plan { call, grid, stages }
}

/// The block of the layout that one rank sends another, if any.
fn block(job: &DeviceCall, shape: Shape, size: usize, from: Rank, to: Rank) -> Option<usize> {
    match job.collective.pattern() {
        Collective::AllReduce if shape == Shape::Share => Some(to),
        Collective::Broadcast => (from == job.root).then_some(0),
        Collective::Reduce => (to == job.root).then_some(0),
        Collective::AllGather => Some(from),
        Collective::ReduceScatter => Some(to),
        Collective::Gather => (to == job.root).then_some(from),
        Collective::Scatter => (from == job.root).then_some(to),
        Collective::AllToAll => Some(from * size + to),
        _ => Some(0),
    }
}
