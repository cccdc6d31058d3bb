//! Turns a call into a kernel's parameters: which bytes go to which rank, by which protocol.

use allring_plan::{Collective, Layout, Rank};

use crate::DeviceCall;
use crate::abi::{Call, Piece, Protocol, Shape};
use crate::team::Team;

/// Up to this many bytes sent, one trip with twice the bytes beats a fence.
const INLINE_UP_TO: usize = 256 << 10;
/// Up to this many bytes sent, a staged all-reduce sends everything to everybody, to save a stage.
const ONE_SHOT_UP_TO: usize = 2 << 20;
/// A block is only worth starting for this many bytes of a piece.
const BYTES_PER_BLOCK: usize = 8 << 10;

pub(crate) struct Plan {
    pub call: Call,
    pub blocks: u32,
    pub shared_bytes: u32,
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
    let one_shot =
        protocol == Protocol::Inline || protocol == Protocol::Staged && sent <= ONE_SHOT_UP_TO;
    let shape = match job.collective {
        Collective::AllReduce if !one_shot => Shape::Share,
        collective if collective.reduces() => Shape::Reduce,
        _ => Shape::Move,
    };
    let split = Layout::split(job.layout.longest(), size);
    let layout = if shape == Shape::Share { &split } else { &job.layout };

    let longest = layout.longest() * element;
    let per_block = if protocol == Protocol::Inline { line_capacity } else { BYTES_PER_BLOCK };
    let blocks =
        if pairwise { team.blocks } else { longest.div_ceil(per_block).clamp(1, team.blocks) };
    let tiles =
        longest.div_ceil(blocks).next_multiple_of(128).div_ceil(team.geometry.tile as usize).max(1)
            as u32;
    let mut call = Call {
        signature: job.signature,
        scalar: u64::from_ne_bytes(job.scalar),
        scalar_on_device: job.scalar_on_device.into(),
        rank: rank as u32,
        ranks: size as u32,
        shape,
        protocol,
        pairwise: pairwise.into(),
        element: element as u32,
        tiles,
        last_stage: u32::MAX,
        geometry: team.geometry,
        ..Call::default()
    };
    for peer in 0..size {
        let (sent, received) =
            (block(job, shape, size, rank, peer), block(job, shape, size, peer, rank));
        let piece = |start: u64, offset: usize, len: usize| Piece {
            start: start + (offset * element) as u64,
            bytes: (len * element) as u64,
        };
        if let Some(extent) = sent.map(|block| layout.extent(block)) {
            call.send[peer] = piece(job.input, extent.input, extent.len);
        }
        let received = match shape {
            Shape::Move => received,
            Shape::Reduce => received.filter(|_| peer == rank),
            Shape::Share => sent,
        };
        if let Some(extent) = received.map(|block| layout.extent(block)) {
            call.receive[peer] = piece(job.output, extent.output, extent.len);
        }
    }
    // Data that is already in place is neither copied nor, on failure, overwritten.
    if shape == Shape::Move && call.send[rank] == call.receive[rank] {
        (call.send[rank].bytes, call.receive[rank].bytes) = (0, 0);
    }
    let stages = match protocol {
        Protocol::Direct => 2,
        Protocol::Staged if !pairwise => tiles << u32::from(shape == Shape::Share),
        _ => 1,
    };
    let shared_bytes = if protocol == Protocol::Inline && shape == Shape::Reduce {
        size * line_capacity
    } else {
        0
    };
    Plan { call, blocks: blocks as u32, shared_bytes: shared_bytes as u32, stages }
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
