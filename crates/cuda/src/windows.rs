//! A communicator's windows of CUDA memory. The ranks of an island map each other's parts, and each other's table of
//! windows. Its functions need the context to be current.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

use allring_base::{CollectiveArgs, ErrorKind, InternalError, Rank, Topic, log};

use crate::abi::{
    MAX_PEERS, MAX_WINDOWS, RetireParams, SIGNAL_COUNTS_BYTES, WINDOW_ENTRIES, WINDOW_ENTRY_BYTES,
    WINDOW_TABLE_BYTES,
};
use crate::context::DeviceContext;
use crate::driver::fault;
use crate::gpu::{Gpu, Grid};
use crate::handle_exchange::{ExchangeState, HandleExchange, Refusal, receive, send_to_all};
use crate::memory::inspect;
use crate::paths::report_fallback;
use crate::shared_buffer::{MemoryKind, SharedBuffer};
use crate::toolkit::{Buffer, Stream};
use crate::virtual_memory::{self, VirtualMapping};
use crate::workspace::store_words;

/// What a rank tells the others of its part of a window.
#[derive(Clone, Copy, Default)]
pub struct WindowPart {
    pub bytes: usize,
    /// Its address in that rank's process, and its entry in that rank's table.
    pub start: u64,
    pub entry: usize,
    /// Where it is in its allocation, and that one's size.
    pub offset: usize,
    pub allocated: usize,
}

impl WindowPart {
    pub fn to_words(self) -> [i64; 5] {
        [self.bytes, self.start as usize, self.entry, self.offset, self.allocated]
            .map(|word| word as i64)
    }

    pub fn from_words(words: [i64; 5]) -> Self {
        let [bytes, start, entry, offset, allocated] = words.map(|word| word as usize);
        Self { bytes, start: start as u64, entry, offset, allocated }
    }
}

pub(crate) struct DeviceWindow {
    /// It counts from 1, and is the same on all ranks.
    pub number: u64,
    pub parts: Vec<WindowPart>,
    rank: Rank,
    /// The parts of the island's other ranks, or why they could not be mapped.
    mappings: BTreeMap<Rank, Result<VirtualMapping, InternalError>>,
    /// Whether every rank's part is in reach.
    is_mapped: bool,
}

impl DeviceWindow {
    /// Where this rank finds the part of a rank of its island.
    pub(crate) fn address(&self, peer: Rank) -> Result<u64, InternalError> {
        match self.mappings.get(&peer) {
            None => Ok(self.parts[peer].start),
            Some(Ok(mapping)) => Ok(mapping.start + self.parts[peer].offset as u64),
            Some(Err(why)) => {
                let text = format!("rank {peer}'s part of the window cannot be mapped: {why}");
                Err(InternalError::new(ErrorKind::Unsupported, text).blaming([peer]))
            }
        }
    }

    /// What turns a rank's own address in its part into ours.
    pub(crate) fn shift(&self, peer: Rank) -> u64 {
        self.address(peer).map_or(0, |ours| ours.wrapping_sub(self.parts[peer].start))
    }

    fn holds(&self, start: u64, bytes: usize) -> bool {
        let own = &self.parts[self.rank];
        start.checked_sub(own.start).is_some_and(|offset| offset + bytes as u64 <= own.bytes as u64)
    }
}

/// A window whose parts are being mapped.
pub struct PendingWindow {
    key: u64,
    parts: Vec<WindowPart>,
    /// This rank's descriptor, if it has one, until that has been sent.
    unsent: Option<Option<OwnedFd>>,
    mappings: BTreeMap<Rank, Result<VirtualMapping, InternalError>>,
}

impl PendingWindow {
    /// `key` is how calls will name it.
    pub fn new(key: u64, parts: Vec<WindowPart>, export: Option<OwnedFd>) -> Self {
        Self { key, parts, unsent: Some(export), mappings: BTreeMap::new() }
    }
}

enum Tables {
    Exchanging(HandleExchange),
    /// In the order of the island's ranks.
    Shared(Vec<SharedBuffer>),
    /// This rank's alone.
    Private(Buffer),
}

pub(crate) struct Windows {
    gpu: &'static Gpu,
    /// The ranks that are in reach, this one included.
    island: Vec<Rank>,
    tables: Tables,
    /// For each rank.
    signal_counts: Buffer,
    /// By key.
    windows: BTreeMap<u64, DeviceWindow>,
    registered: u64,
}

/// What the others must know of this rank's memory, and a descriptor if they can map it.
pub(crate) fn offer(
    device: &DeviceContext,
    windows: Option<&Windows>,
    start: u64,
    bytes: usize,
) -> Result<(WindowPart, Option<OwnedFd>), InternalError> {
    let (rank, mut is_taken) = (device.group.rank(), [false; MAX_WINDOWS]);
    inspect("memory", start, false)?;
    for window in windows.iter().flat_map(|windows| windows.windows.values()) {
        is_taken[window.parts[rank].entry] = true;
    }
    let full = || {
        InternalError::invalid(format!(
            "a communicator has at most {MAX_WINDOWS} windows of CUDA memory"
        ))
    };
    let part = WindowPart {
        bytes,
        start,
        entry: is_taken.iter().position(|taken| !taken).ok_or_else(full)?,
        ..WindowPart::default()
    };
    Ok(match virtual_memory::export(start) {
        Ok((descriptor, all)) if start + bytes as u64 <= all.end => {
            let (offset, allocated) =
                ((start - all.start) as usize, (all.end - all.start) as usize);
            (WindowPart { offset, allocated, ..part }, Some(descriptor))
        }
        _ => (part, None),
    })
}

impl Windows {
    pub(crate) fn new(device: &DeviceContext) -> Result<Self, InternalError> {
        let (gpu, group) = (device.gpu, &device.group);
        let is_near = |&peer: &Rank| {
            device.is_local(peer)
                && device.gpus[peer].is_some_and(|other| other.island == gpu.info.island)
        };
        let mut island: Vec<_> = (0..group.size()).filter(is_near).collect();
        let tables = if (2..=MAX_PEERS).contains(&island.len()) {
            let sizes = [WINDOW_TABLE_BYTES; 2];
            Tables::Exchanging(HandleExchange::start(
                device,
                Topic::CudaWindow,
                MemoryKind::Peer,
                island.clone(),
                sizes,
            )?)
        } else {
            island = vec![group.rank()];
            Tables::Private(Buffer::zeroed(gpu, WINDOW_TABLE_BYTES)?)
        };
        let signal_counts = Buffer::zeroed(gpu, group.size() * SIGNAL_COUNTS_BYTES)?;
        Ok(Self { gpu, island, tables, signal_counts, windows: BTreeMap::new(), registered: 0 })
    }

    /// Returns the rank that it waits for, until the window is registered.
    pub(crate) fn register(
        &mut self,
        device: &DeviceContext,
        pending: &mut PendingWindow,
    ) -> Result<Option<Rank>, InternalError> {
        let (group, rank) = (&device.group, device.group.rank());
        if let Tables::Exchanging(exchange) = &mut self.tables {
            self.tables = match exchange.poll(device)? {
                ExchangeState::Waiting(peer) => return Ok(Some(peer)),
                ExchangeState::Mapped { buffers, .. } => Tables::Shared(buffers),
                ExchangeState::Refused(refusal) => {
                    if let (Refusal::Failed(why), true) = (refusal, rank == self.island[0]) {
                        report_fallback([rank, self.island[1]], "proxy threads", &why);
                    }
                    self.island = vec![rank];
                    Tables::Private(Buffer::zeroed(self.gpu, WINDOW_TABLE_BYTES)?)
                }
            };
        }
        if let Some(descriptor) = pending.unsent.take() {
            send_to_all(group, Topic::CudaWindow, &self.island, &(), descriptor.as_ref())?;
        }
        for &peer in self.island.iter().filter(|&&peer| peer != rank).skip(pending.mappings.len()) {
            let Some(((), descriptor)) = receive(group, Topic::CudaWindow, peer)? else {
                return Ok(Some(peer));
            };
            let mapping = match descriptor {
                Some(descriptor) => {
                    VirtualMapping::import(self.gpu, &descriptor, pending.parts[peer].allocated)
                }
                None => Err(fault(
                    "it is not within one allocation of ncclMemAlloc, CudaBuffer or allring.empty",
                )),
            };
            if let Err(why) = &mapping {
                log!(
                    Info,
                    Alloc,
                    rank,
                    "collectives on a window will be staged, because of rank {peer}'s part: {why}"
                );
            }
            pending.mappings.insert(peer, mapping);
        }

        self.registered += 1;
        let (own, stream) = (pending.parts[rank], Stream::new(self.gpu)?);
        let entry = self.table(rank).unwrap_or_default()
            + (WINDOW_ENTRIES + own.entry * WINDOW_ENTRY_BYTES) as u64;
        // SAFETY: `offer` chose an entry of the table, which outlives the wait.
        unsafe {
            store_words(
                self.gpu,
                entry,
                &[self.registered, own.start, own.bytes as u64],
                stream.raw,
            )
        }?;
        stream.synchronize()?;
        let (parts, mappings) =
            (std::mem::take(&mut pending.parts), std::mem::take(&mut pending.mappings));
        let is_mapped = own.allocated > 0
            && self.island.len() == group.size()
            && mappings.values().all(Result::is_ok);
        self.windows.insert(
            pending.key,
            DeviceWindow { number: self.registered, parts, rank, mappings, is_mapped },
        );
        Ok(None)
    }

    /// The peers' parts stay mapped unless this rank's calls have ended.
    pub(crate) fn deregister(
        &mut self,
        key: u64,
        rank: Rank,
        is_idle: bool,
    ) -> Result<(), InternalError> {
        let Some(entry) = self.windows.get(&key).map(|window| window.parts[rank].entry) else {
            return Ok(());
        };
        self.retire(rank, entry..entry + 1)?;
        if is_idle {
            self.windows.remove(&key);
        }
        Ok(())
    }

    /// After this no put writes the windows that have these entries.
    fn retire(&self, rank: Rank, entries: Range<usize>) -> Result<(), InternalError> {
        let (table, stream) = (self.table(rank).unwrap_or_default(), Stream::new(self.gpu)?);
        let params = RetireParams { table, first: entries.start as u32, end: entries.end as u32 };
        // SAFETY: the table outlives the wait.
        unsafe { self.gpu.retire_windows.launch(&params, Grid::of(1), stream.raw) }?;
        stream.synchronize()
    }

    /// For a rank whose kernels will do no more.
    pub(crate) fn depart(&self, device: &DeviceContext) {
        let rank = device.group.rank();
        for &peer in self.island.iter().filter(|&&peer| peer != rank) {
            device.group.out_of_band().send(peer, Topic::CudaDeparture, Vec::new(), None);
        }
        if !self.windows.is_empty() && self.island.len() > 1 {
            // If the driver has failed, so has all that could use the memory.
            let _ = self.retire(rank, 0..MAX_WINDOWS);
        }
    }

    pub(crate) fn get(&self, key: u64) -> Result<&DeviceWindow, InternalError> {
        self.windows.get(&key).ok_or_else(InternalError::unknown_window)
    }

    /// `None` for a rank that is out of reach.
    pub(crate) fn place(&self, rank: Rank) -> Option<usize> {
        self.island.binary_search(&rank).ok()
    }

    pub(crate) fn table(&self, rank: Rank) -> Option<u64> {
        match (&self.tables, self.place(rank)?) {
            (Tables::Shared(tables), place) => Some(tables[place].start()),
            (Tables::Private(table), _) => Some(table.start() as u64),
            (Tables::Exchanging(_), _) => None,
        }
    }

    pub(crate) fn own_bytes(&self) -> usize {
        let table = match &self.tables {
            Tables::Shared(tables) => tables[0].bytes(),
            _ => WINDOW_TABLE_BYTES,
        };
        table + self.signal_counts.capacity()
    }

    pub(crate) fn signal_counts(&self, peer: Rank) -> u64 {
        self.signal_counts.start() as u64 + (peer * SIGNAL_COUNTS_BYTES) as u64
    }

    /// The mapped windows that hold a collective's input and its output. One that it lacks goes with the other.
    pub(crate) fn around(&self, call: &CollectiveArgs) -> Option<[&DeviceWindow; 2]> {
        let ([input, output], [input_len, output_len]) = (call.addresses(), call.lens);
        let (input, output) =
            ((input, input_len * call.input_size()), (output, output_len * call.data_type.size()));
        let find = |buffer: (u64, usize), other| {
            let (start, bytes) = if buffer.0 == 0 { other } else { buffer };
            self.windows.values().find(|window| window.is_mapped && window.holds(start, bytes))
        };
        Some([find(input, output)?, find(output, input)?])
    }
}
