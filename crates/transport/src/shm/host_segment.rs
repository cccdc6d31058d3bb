//! The memory that all ranks of a host map. Each has a multicast ring there, on which it writes a message once for
//! all the others, and the one doorbell on which it sleeps for any of them.
//!
//! First come the doorbells. Then each rank has a row of counts, of the messages that it has released on each ring,
//! so that releasing writes only its own cache lines. In the place of its own ring it says that it has joined. The
//! rings come last.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, Relaxed};

use allring_base::Signature;
use allring_os::Mapping;
use allring_plan::WINDOW;
use allring_reduce::{AHEAD, LINE, prefetch_start_for_write};

use super::cells::{CELLS, Cell, MappedRing};
use super::doorbell::{self, Doorbell};
use super::ring::{
    ALIGNMENT, Area, BounceBuffers, Consumer, PayloadLocation, Producer, RingMemory,
};
use crate::Message;
use crate::link::too_long;

/// Processors fetch lines in pairs.
const LINE_PAIR: usize = 2 * LINE;
const CELL_BYTES: usize = CELLS * size_of::<Cell>();

#[derive(Clone, Copy)]
struct SegmentLayout {
    members: usize,
    limit: usize,
    row_bytes: usize,
    ring_bytes: usize,
    area: Area,
}

impl SegmentLayout {
    fn new(members: usize, limit: usize) -> Self {
        // Readers prefetch past a payload's end, which must not take the lines of the next from its writer.
        let gap = AHEAD + LINE_PAIR;
        // A payload never wraps round, which can waste up to one message's length.
        let capacity = (WINDOW + 1) * (limit.next_multiple_of(ALIGNMENT) + gap);
        // The rings start at different places in a page, so that their cells do not share a set of the cache.
        let ring_bytes = (CELL_BYTES + capacity).next_multiple_of(4096) + 3 * LINE_PAIR;
        let row_bytes = (4 * members).next_multiple_of(LINE_PAIR);
        Self { members, limit, row_bytes, ring_bytes, area: Area { capacity, gap } }
    }

    #[inline]
    fn released(&self, reader: usize, writer: usize) -> usize {
        (1 + reader) * self.row_bytes + 4 * writer
    }

    fn ring(&self, writer: usize) -> usize {
        self.released(self.members, 0) + writer * self.ring_bytes
    }
}

/// One rank's view. Ranks go by their places among the host's.
pub struct HostSegment {
    mapping: Arc<Mapping>,
    layout: SegmentLayout,
    own: usize,
    /// How many multicasts this rank has made.
    sent: AtomicU32,
}

impl HostSegment {
    /// Maps `memory`, an empty memfd, for a host's `members`. `limit` is that of their links.
    pub fn create(memory: BorrowedFd<'_>, members: usize, limit: usize) -> io::Result<Mapping> {
        Mapping::new(memory, SegmentLayout::new(members, limit).ring(members))
    }

    /// No rank may multicast until all have done this.
    pub fn join(mapping: Mapping, own: usize, members: usize, limit: usize) -> io::Result<Self> {
        let layout = SegmentLayout::new(members, limit);
        if own >= members || mapping.bytes() != layout.ring(members) {
            let text = "the host's shared memory has the wrong size";
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        let segment = Self { mapping: Arc::new(mapping), layout, own, sent: 0.into() };
        segment.has_joined(own).store(1, Relaxed);
        Ok(segment)
    }

    fn has_joined(&self, member: usize) -> &AtomicU32 {
        &self.words()[self.layout.released(member, member) / 4]
    }

    pub fn have_all_joined(&self) -> bool {
        (0..self.layout.members).all(|member| self.has_joined(member).load(Relaxed) != 0)
    }

    /// The doorbells, and then each rank's row.
    #[inline]
    fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping starts with that many words, which are only used as atomics.
        unsafe { std::slice::from_raw_parts(self.mapping.at(0).cast(), self.layout.ring(0) / 4) }
    }

    pub(super) fn doorbells(&self, peer: usize) -> [Doorbell; 2] {
        [self.own, peer].map(|member| Doorbell::at(&self.mapping, 4 * member))
    }

    #[inline]
    pub(super) fn sent(&self) -> u32 {
        self.sent.load(Relaxed)
    }

    /// # Safety
    /// It must not outlive this.
    unsafe fn ring(&self, writer: usize) -> MappedRing {
        assert!(writer < self.layout.members);
        let start = self.layout.ring(writer);
        let [cells, released, area] =
            [start, self.layout.released(self.own, writer), start + CELL_BYTES]
                .map(|offset| self.mapping.at(offset));
        // SAFETY: `join` has checked the mapping's size, and the offsets are aligned.
        unsafe { MappedRing::new(cells, released, area) }
    }
}

#[inline]
fn payload(ring: &MappedRing, location: PayloadLocation) -> Option<*mut u8> {
    match location {
        PayloadLocation::Cell(cell) => Some(ring.inline(cell)),
        PayloadLocation::Area(offset) => Some(ring.area.wrapping_add(offset)),
        PayloadLocation::BounceBuffer(_) => None,
    }
}

/// This rank's ring as its producer sees it: a message is released once all the others have released it.
struct OwnRing {
    ring: MappedRing,
    segment: Arc<HostSegment>,
}

impl OwnRing {
    /// Each other rank, with the number of messages that it has yet to release.
    fn unreleased(&self, order: Ordering) -> impl Iterator<Item = (usize, u32)> {
        let segment = &*self.segment;
        let (layout, words, sent) = (segment.layout, segment.words(), segment.sent());
        let readers = (0..layout.members).filter(|&reader| reader != segment.own);
        readers.map(move |reader| {
            let released = words[layout.released(reader, segment.own) / 4].load(order);
            (reader, sent.wrapping_sub(released))
        })
    }
}

impl RingMemory for OwnRing {
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32 {
        self.ring.load_stamp(cell, order)
    }

    #[inline]
    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering) {
        self.ring.store_stamp(cell, stamp, order);
    }

    fn load_released(&self, order: Ordering) -> u32 {
        let most = self.unreleased(order).map(|reader| reader.1).max();
        self.segment.sent().wrapping_sub(most.unwrap_or(0))
    }

    fn store_released(&self, _: u32, _: Ordering) {
        unreachable!("a rank does not read its own ring")
    }

    fn read_header(&self, cell: usize) -> (Signature, u32) {
        self.ring.read_header(cell)
    }

    #[inline]
    fn write_header(&self, cell: usize, signature: &Signature, word: u32) {
        self.ring.write_header(cell, signature, word);
    }
}

/// Sends messages to all the other ranks of the host. They arrive on their [links](super::ShmLink).
pub struct MulticastSender {
    memory: OwnRing,
    producer: Producer<CELLS>,
}

impl MulticastSender {
    pub fn new(segment: HostSegment) -> Self {
        // SAFETY: the ring is kept with the segment.
        let ring = unsafe { segment.ring(segment.own) };
        let producer = Producer::new(segment.layout.area);
        Self { memory: OwnRing { ring, segment: Arc::new(segment) }, producer }
    }

    pub fn segment(&self) -> &Arc<HostSegment> {
        &self.memory.segment
    }

    /// As [`Link::reserve`](crate::Link::reserve).
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        assert!(len <= self.segment().layout.limit);
        let location = self.producer.reserve(&self.memory, &mut BounceBuffers::default(), len)?;
        payload(&self.memory.ring, location)
    }

    /// The rank that has released the fewest messages.
    pub fn slowest(&self) -> usize {
        self.memory.unreleased(Relaxed).max_by_key(|reader| reader.1).map_or(0, |reader| reader.0)
    }

    /// Sends the message that was written into the reserved room.
    #[inline]
    pub fn commit(&mut self, signature: &Signature, len: usize) {
        self.producer.commit(&self.memory, signature, len, 0);
        let segment = &*self.memory.segment;
        segment.sent.store(self.producer.sent(), Relaxed);
        for (member, word) in segment.words()[..segment.layout.members].iter().enumerate() {
            if member != segment.own {
                doorbell::ring(word);
            }
        }
        self.memory.ring.prefetch_for(&self.producer);
        // A small message is likely to be followed by another, whose lines can be taken from the readers meanwhile.
        if len <= AHEAD
            && let PayloadLocation::Area(offset) = self.producer.next_location(len)
        {
            prefetch_start_for_write(self.memory.ring.area.wrapping_add(offset), len);
        }
    }
}

/// Reads one peer's ring.
pub(super) struct MulticastReceiver {
    pub ring: MappedRing,
    pub consumer: Consumer<CELLS>,
    pub segment: Arc<HostSegment>,
    limit: usize,
}

impl MulticastReceiver {
    pub(super) fn new(segment: &Arc<HostSegment>, peer: usize) -> Self {
        // SAFETY: the ring is kept with the segment.
        let ring = unsafe { segment.ring(peer) };
        let SegmentLayout { area, limit, .. } = segment.layout;
        Self { ring, consumer: Consumer::new(area), segment: Arc::clone(segment), limit }
    }

    #[inline(always)]
    pub(super) fn peek(&mut self) -> io::Result<Option<Message>> {
        let Some(header) = self.consumer.peek(&self.ring) else { return Ok(None) };
        if header.len > self.limit {
            return Err(too_long(header.len, self.limit));
        }
        match payload(&self.ring, self.consumer.locate(&header)) {
            Some(payload) if !header.is_reference => {
                Ok(Some(Message { signature: header.signature, payload, len: header.len }))
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    #[inline]
    pub(super) fn release(&mut self) {
        self.consumer.release(&self.ring, &mut BounceBuffers::default());
        self.ring.prefetch_after(&self.consumer);
    }
}
