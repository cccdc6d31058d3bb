//! The host's side of kernels/schedule.cu: collectives between ranks that cannot all map each other's memory. They
//! run the planner's schedules, over FIFOs.

mod program;
mod tiles;

use std::collections::HashMap;

use allring_base::{Collective, CollectiveArgs, FifoSet, InternalError, Layout, Rank, log};
use allring_plan::Schedule;

use self::tiles::Tiling;
use crate::abi::{PartedBuffer, ScheduleParams, ScheduledCall};
use crate::context::DeviceContext;
use crate::driver::RelaxedCapture;
use crate::fifo::{AGGREGATOR_THREAD, Connections};
use crate::gpu::Grid;
use crate::memory::Pinned;
use crate::packed::Packed;
use crate::workspace::Workspace;

/// A longer program is read where it is, in pinned memory.
const MAX_COPIED_BYTES: usize = 32 << 10;
/// Programs share allocations of at least this size.
const PAGE_BYTES: usize = 64 << 10;

/// A call's schedule. In one that uses the aggregator, that is the peer after the last rank.
pub struct ChosenSchedule<'a> {
    /// The same for each call that has this schedule.
    pub id: usize,
    pub schedule: &'a Schedule,
    /// Whether partial results are kept in the accumulator's type.
    pub wide_partials: bool,
    pub aggregated: bool,
}

/// Chooses each call's schedule. All ranks must choose alike.
pub trait SchedulePlanner: Send {
    fn choose(&mut self, call: &CollectiveArgs) -> Result<ChosenSchedule<'_>, InternalError>;
}

struct Program {
    address: u64,
    bytes: usize,
    operands: usize,
    /// Its proxied connections, and how many of their channels calls have used.
    proxied: Vec<(FifoSet, Rank)>,
    channels_used: usize,
}

pub(crate) struct ScheduledLaunch {
    pub params: ScheduleParams,
    pub arguments: Packed,
    pub grid: Grid,
}

/// Its functions need the context to be current.
#[derive(Default)]
pub(crate) struct ScheduledCollectives {
    programs: HashMap<(usize, FifoSet), Program>,
    /// The programs are in pinned memory, which the host can write without waiting for any stream.
    pages: Vec<Pinned<()>>,
    /// The unused end of the last page.
    free: std::ops::Range<usize>,
    pub scratch: Workspace,
}

impl ScheduledCollectives {
    /// One launch for all of `calls`. The ranks of this host must have agreed on their paths.
    pub(crate) fn plan(
        &mut self,
        device: &DeviceContext,
        connections: &mut Connections,
        planner: &mut dyn SchedulePlanner,
        calls: &[CollectiveArgs],
    ) -> Result<ScheduledLaunch, InternalError> {
        let (rank, size) = (device.group.rank(), device.group.size());
        let mut params = ScheduleParams {
            rank: rank as u32,
            ranks: size as u32,
            calls: calls.len() as u32,
            ..Default::default()
        };
        let (mut arguments, mut blocks, mut max_copied) = (Packed::default(), 1, 0);
        let table = arguments.reserve::<ScheduledCall>(calls.len());
        for (index, call) in calls.iter().enumerate() {
            let ChosenSchedule { id, schedule, wide_partials, aggregated } =
                planner.choose(call)?;
            let tiling = Tiling::new(call, schedule, wide_partials, aggregated, &device.shapes)?;
            let Tiling { set, channels, tile_len, .. } = tiling;
            if !self.programs.contains_key(&(id, set)) {
                let program = self.compile(device, connections, schedule, call.collective, set)?;
                self.programs.insert((id, set), program);
            }
            let program = self.programs.get_mut(&(id, set)).expect("it has been compiled");
            if program.channels_used < channels {
                program.channels_used = channels;
                program
                    .proxied
                    .iter()
                    .for_each(|&(set, peer)| connections.use_channels(set, peer, channels));
                let (call, blocks) = (
                    call.signature,
                    channels.min(device.fifo_blocks()).min(call.signature.max_blocks()),
                );
                log!(
                    Info,
                    Tuning,
                    rank,
                    "{call} runs its schedule in {channels} channels, on {blocks} blocks"
                );
            }
            for &(set, _) in &program.proxied {
                params.proxies |= match set {
                    FifoSet::Aggregator => 1 << AGGREGATOR_THREAD,
                    _ => connections.demand.threads_of(channels),
                };
            }
            let scratch_bytes =
                (schedule.cells * schedule.depth * tile_len * tiling.widest).next_multiple_of(128);
            let copied_bytes = if program.bytes <= MAX_COPIED_BYTES { program.bytes } else { 0 };
            params.scratch_bytes = params.scratch_bytes.max(scratch_bytes as u64);
            params.operands = params.operands.max(program.operands as u32);
            (blocks, max_copied) = (blocks.max(channels), max_copied.max(copied_bytes));

            let [input, output] = buffers(call, &tiling.layout, size, &mut arguments);
            let scheduled = ScheduledCall {
                signature: call.signature,
                scalar: u64::from_ne_bytes(call.scalar),
                program: program.address,
                input,
                output,
                copied_bytes: copied_bytes as u32,
                scalar_on_device: call.scalar_on_device.into(),
                element_shift: call.data_type.size().ilog2(),
                wide_forms: tiling.wide_forms,
                pairwise: (call.collective == Collective::AllToAllUneven).into(),
                tile_len: tile_len as u32,
                tiles: tiling.tiles as u32,
                channels: channels as u32,
            };
            arguments.set(table, index, &[scheduled]);
        }
        let limits = calls.iter().map(|call| call.signature.max_blocks());
        let blocks = limits.fold(blocks.min(device.fifo_blocks()), usize::min);
        params.scratch =
            self.scratch.reserve(device.gpu, blocks * params.scratch_bytes as usize)?;
        let shared_bytes = 8 * params.operands.next_multiple_of(2) + max_copied as u32;
        Ok(ScheduledLaunch {
            params,
            arguments,
            grid: Grid { shared_bytes, ..Grid::of(blocks as u32) },
        })
    }

    #[cold]
    fn compile(
        &mut self,
        device: &DeviceContext,
        connections: &mut Connections,
        schedule: &Schedule,
        collective: Collective,
        set: FifoSet,
    ) -> Result<Program, InternalError> {
        let (rank, size, mut proxied) = (device.group.rank(), device.group.size(), Vec::new());
        let connect = |peer: Rank| {
            let (set, peer) = match set {
                _ if peer == size => (FifoSet::Aggregator, rank),
                FifoSet::Aggregator => (FifoSet::Bulk, peer),
                set => (set, peer),
            };
            let connection = connections.get(device, set, peer)?;
            proxied.extend((connection.proxied != 0).then_some((set, peer)));
            Ok(connection)
        };
        let (program, operands) = program::compile(schedule, collective, (rank, size), connect)?;
        let bytes = program.bytes().next_multiple_of(16);
        if self.free.len() < bytes {
            let (_relaxed, room) = (RelaxedCapture::enter()?, bytes.max(PAGE_BYTES));
            // SAFETY: the context is current.
            self.pages.push(unsafe { Pinned::zeroed(device.gpu, room) }?);
            self.free = 0..room;
        }
        let start = self.pages[self.pages.len() - 1].room().wrapping_add(self.free.start);
        self.free.start += bytes;
        // SAFETY: that part of the page was free, and is long enough.
        unsafe { start.copy_from(program.words().as_ptr().cast(), program.bytes()) };
        Ok(Program { address: start as u64, bytes, operands, proxied, channels_used: 0 })
    }
}

/// The input and the output. The bounds of uneven parts are added to `arguments`.
fn buffers(
    call: &CollectiveArgs,
    layout: &Layout,
    size: usize,
    arguments: &mut Packed,
) -> [PartedBuffer; 2] {
    let even = |len: usize, stride: usize| PartedBuffer {
        len: len as u64,
        stride: stride as u64,
        ..Default::default()
    };
    let mut uneven = |bounds: &[usize]| {
        let bounds: Vec<_> = bounds.iter().map(|&bound| bound as u64).collect();
        PartedBuffer { bounds: arguments.push(&bounds).into(), ..Default::default() }
    };
    let [input, output] = match *layout {
        Layout::Split { count, stride } => [even(count, stride); 2],
        Layout::Gathering { count }
        | Layout::Scattering { count }
        | Layout::Exchanging { count, .. } => [even(count * size, count); 2],
        Layout::GatheringUneven { ref bounds } | Layout::ScatteringUneven { ref bounds } => {
            [uneven(bounds); 2]
        }
        Layout::ExchangingUneven { ref inputs, ref outputs, .. } => {
            [uneven(inputs), uneven(outputs)]
        }
    };
    [
        PartedBuffer { start: call.input as u64, ..input },
        PartedBuffer { start: call.output as u64, ..output },
    ]
}
