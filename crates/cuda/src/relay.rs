//! The host's side of kernels/relay.cu.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allring_plan::{Collective, ErrorKind, Fault, Layout, Rank, Signature};

use crate::abi::{RELAY_BLOCKS, RELAY_SLOT, RelayCall, RelayDesk, Side, UNEVEN_PARTS};
use crate::memory::Pinned;
use crate::{DeviceCall, Gpu};

/// Fails for a call that the relay cannot describe.
pub(crate) fn check(call: &DeviceCall, size: usize) -> Result<(), Fault> {
    if call.collective.pattern() == call.collective || size <= UNEVEN_PARTS {
        return Ok(());
    }
    let text = format!("on CUDA memory, {} takes at most {UNEVEN_PARTS} ranks", call.collective);
    Err(Fault::new(ErrorKind::Unsupported, text))
}

pub(crate) fn plan(job: &DeviceCall, rank: Rank, size: usize) -> RelayCall {
    let element = job.data_type.size();
    let even = |start: u64, parts: usize, len: usize| Side {
        start,
        part_bytes: (len * element) as u64,
        parts: if start == 0 { 0 } else { parts as u32 },
        ..Side::default()
    };
    let uneven = |start, bounds: &[usize]| {
        let bound = |part| bounds.get(part).map_or(0, |bound| (bound * element) as u64);
        Side {
            start,
            parts: size as u32,
            uneven: 1,
            bounds: std::array::from_fn(bound),
            ..Side::default()
        }
    };
    let (input, output, own) = (job.input, job.output, || job.layout.extent(rank).len);
    let (input, output) = match &job.layout {
        // The root's input stays as it is, even on failure.
        Layout::Split { count, .. } if job.collective == Collective::Broadcast => match rank
            == job.root
        {
            true => {
                (even(input, 1, *count), even(if input == output { 0 } else { output }, 1, *count))
            }
            false => (Side::default(), even(output, 1, *count)),
        },
        Layout::Split { count, .. } => (even(input, 1, *count), even(output, 1, *count)),
        Layout::Gathering { count } => (even(input, 1, *count), even(output, size, *count)),
        Layout::Scattering { count } => (even(input, size, *count), even(output, 1, *count)),
        Layout::Exchanging { count, .. } => (even(input, size, *count), even(output, size, *count)),
        Layout::GatheringUneven { bounds } => (even(input, 1, own()), uneven(output, bounds)),
        Layout::ScatteringUneven { bounds } => (uneven(input, bounds), even(output, 1, own())),
        Layout::ExchangingUneven { inputs, outputs, .. } => {
            (uneven(input, inputs), uneven(output, outputs))
        }
    };
    let parts = if matches!(job.layout, Layout::Split { .. }) { 1 } else { size };
    let tile = RELAY_SLOT / parts / 128 * 128;
    RelayCall {
        signature: job.signature,
        scalar: u64::from_ne_bytes(job.scalar),
        scalar_bytes: if job.scalar_on_device { element as u32 } else { 0 },
        rank: rank as u32,
        tile: tile as u64,
        chunks: (job.layout.longest() * element).div_ceil(tile).max(1) as u64,
        input,
        output,
        ..RelayCall::default()
    }
}

/// Where a host thread takes a communicator's relayed collectives.
pub struct RelayPort {
    desk: Pinned<RelayDesk>,
    /// How many every launch has.
    pub(crate) blocks: usize,
}

/// A call that a kernel has begun.
pub struct RelayedCall(RelayCall);

impl RelayPort {
    /// The context must be current.
    pub(crate) fn new(gpu: &'static Gpu, most_blocks: usize) -> Result<Self, Fault> {
        // SAFETY: all zeros is a desk with no call yet.
        let desk = unsafe { Pinned::zeroed(gpu, 4 * RELAY_SLOT) }?;
        Ok(Self { desk, blocks: RELAY_BLOCKS.min(most_blocks) })
    }

    pub(crate) fn address(&self) -> u64 {
        self.desk.address()
    }

    /// The input and the room for the output of the next chunk, once the kernel has staged all of it.
    pub fn chunk(&self) -> Option<[*mut u8; 2]> {
        let returned = self.desk.returned.load(Relaxed);
        let slot = |way: usize| {
            self.desk.room().wrapping_add((2 * way + returned as usize % 2) * RELAY_SLOT)
        };
        self.desk.staged[..self.blocks]
            .iter()
            .all(|block| block.load(Acquire) > returned)
            .then(|| [slot(0), slot(1)])
    }

    /// The call that the chunk belongs to.
    pub fn call(&self) -> RelayedCall {
        RelayedCall(self.desk.call.read())
    }

    pub fn return_chunk(&self) {
        self.desk.returned.fetch_add(1, Release);
    }
}

impl RelayedCall {
    pub fn signature(&self) -> Signature {
        self.0.signature
    }

    pub fn scalar(&self) -> [u8; 8] {
        self.0.scalar.to_ne_bytes()
    }

    /// How many chunks this rank's kernel will stage.
    pub fn chunks(&self) -> u32 {
        self.0.chunks as u32
    }

    /// The bytes that each part of the input, and of the output, has in a chunk.
    pub fn parts(&self, chunk: u32) -> [Vec<usize>; 2] {
        [&self.0.input, &self.0.output].map(|side| {
            let bytes = |part: usize| {
                if side.uneven == 0 {
                    side.part_bytes
                } else {
                    side.bounds[part + 1] - side.bounds[part]
                }
            };
            let in_chunk = |part| {
                bytes(part).saturating_sub(u64::from(chunk) * self.0.tile).min(self.0.tile) as usize
            };
            (0..side.parts as usize).map(in_chunk).collect()
        })
    }
}
