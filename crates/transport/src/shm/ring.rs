//! The FIFO protocol of one direction of a shared-memory link, apart from the memory, so that loom can
//! run it.
//!
//! Message `n` is announced in *cell* `n % CELLS`, one cache line that holds its signature, its length
//! and a *stamp* of `n + 1`, written last. A short payload sits in the cell too, so that it costs one
//! cache miss. Longer ones follow each other round the *payload area*; both ends work out the same
//! offsets from the lengths. The consumer publishes how many messages it has *released*, and the
//! producer looks at that only when it seems to be out of room. Messages that took only a cell are published
//! several at a time.
//!
//! A line of the area crosses between the cores twice for each message: to be read, and to be written
//! again. So a link also has a few *bounce buffers*, which belong to neither direction. A payload goes
//! into one if its sender has one. The receiver keeps it for a message of its own, since it already
//! owns those cache lines. Where traffic flows both ways, every crossing then carries data.
//!
//! A rank's *multicast ring* works alike, with all the other ranks of its host as consumers. A message on a link says
//! how many multicasts its sender had made, so that the receiver can take both kinds in the order of sending.

use std::sync::atomic::Ordering::{self, Acquire, Release};

use allring_base::Signature;
use allring_plan::DEPTH;

/// The longest payload that fits in a cell.
pub const MAX_INLINE_BYTES: usize = 32;

/// Payloads start on a cache line of their own.
pub const ALIGNMENT: usize = 64;

/// The bounce buffers of a link: for each end, one for every tile under way and one to reduce into.
pub const BOUNCE_BUFFERS: usize = 2 * (DEPTH + 1);

/// A header's word holds the length, from this bit up the lowest byte of the sender's count of multicasts, and from
/// the next a tag that says where the payload is: zero for the ring, then the bounce buffers, then [`REFERENCE`].
const MULTICASTS_SHIFT: u32 = 20;
const TAG_SHIFT: u32 = 28;

/// The payload is still in the sender's buffer, and the cell says where.
const REFERENCE: usize = 1 + BOUNCE_BUFFERS;

pub const MAX_LEN: usize = (1 << MULTICASTS_SHIFT) - 1;

/// The shared state. Headers are plain memory, ordered by the stamps and the released count.
pub trait RingMemory {
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32;
    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering);
    fn load_released(&self, order: Ordering) -> u32;
    fn store_released(&self, count: u32, order: Ordering);
    fn read_header(&self, cell: usize) -> (Signature, u32);
    fn write_header(&self, cell: usize, signature: &Signature, len: u32);
}

/// Where a payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadLocation {
    Cell(usize),
    Area(usize),
    BounceBuffer(usize),
}

/// What a received message's cell says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub signature: Signature,
    /// As the sender claims it.
    pub len: usize,
    pub is_reference: bool,
}

/// A ring's payload area.
#[derive(Clone, Copy)]
pub struct Area {
    pub capacity: usize,
    /// Bytes that stay unused after each payload.
    pub gap: usize,
}

/// The bounce buffers that one end holds. They form a stack, since the newest is still in the cache.
#[derive(Default)]
pub struct BounceBuffers {
    stack: [u8; BOUNCE_BUFFERS],
    held: usize,
}

impl BounceBuffers {
    /// What end 0 or 1 of a link starts with.
    pub fn of_side(side: usize) -> Self {
        let stack = std::array::from_fn(|index| (2 * index + side) as u8);
        Self { stack, held: BOUNCE_BUFFERS / 2 }
    }

    #[inline]
    fn take(&mut self) -> Option<usize> {
        self.held = self.held.checked_sub(1)?;
        Some(self.stack[self.held].into())
    }

    /// Only a peer that breaks the format can hand over more than there are.
    #[inline]
    fn keep(&mut self, bounce_buffer: usize) {
        if let Some(top) = self.stack.get_mut(self.held) {
            *top = bounce_buffer as u8;
            self.held += 1;
        }
    }
}

/// How far one end has come.
#[derive(Clone, Copy)]
struct Position {
    messages: u32,
    /// Bytes of the payload area used so far, counting what wrapping round has skipped.
    used: u64,
    offset: usize,
}

impl Position {
    const START: Self = Self { messages: 0, used: 0, offset: 0 };

    /// Where the next message goes, and the position after it.
    #[inline]
    fn place(
        self,
        len: usize,
        bounce_buffer: Option<usize>,
        cells: usize,
        Area { capacity, gap }: Area,
    ) -> (PayloadLocation, Self) {
        let messages = self.messages.wrapping_add(1);
        if let Some(bounce_buffer) = bounce_buffer {
            return (PayloadLocation::BounceBuffer(bounce_buffer), Self { messages, ..self });
        }
        if len <= MAX_INLINE_BYTES {
            return (
                PayloadLocation::Cell(self.messages as usize % cells),
                Self { messages, ..self },
            );
        }
        let len = len.next_multiple_of(ALIGNMENT) + gap;
        let fits = self.offset + len <= capacity;
        let (start, skipped) = if fits { (self.offset, 0) } else { (0, capacity - self.offset) };
        let used = self.used + (skipped + len) as u64;
        (PayloadLocation::Area(start), Self { messages, used, offset: start + len })
    }
}

/// `CELLS` must be a power of two, so that counts can wrap.
pub struct Producer<const CELLS: usize> {
    area: Area,
    position: Position,
    /// `Position::used` after the latest message in each cell.
    used_after: [u64; CELLS],
    /// The consumer's count when we last looked, and the bytes that it had then freed.
    released: u32,
    freed: u64,
    /// The bounce buffer for the next message that needs one.
    bounce_buffer: Option<usize>,
    /// Whether room in the area has been promised, which a bounce buffer must not then replace.
    promised: bool,
}

impl<const CELLS: usize> Producer<CELLS> {
    pub fn new(area: Area) -> Self {
        Self {
            area,
            position: Position::START,
            used_after: [0; CELLS],
            released: 0,
            freed: 0,
            bounce_buffer: None,
            promised: false,
        }
    }

    #[inline]
    pub fn reserve(
        &mut self,
        memory: &impl RingMemory,
        bounce_buffers: &mut BounceBuffers,
        len: usize,
    ) -> Option<PayloadLocation> {
        if len > MAX_INLINE_BYTES && self.bounce_buffer.is_none() && !self.promised {
            self.bounce_buffer = bounce_buffers.take();
        }
        let bounce_buffer = self.bounce_buffer.filter(|_| len > MAX_INLINE_BYTES);
        let (location, after) = self.position.place(len, bounce_buffer, CELLS, self.area);
        if !self.fits(after) {
            let released = memory.load_released(Acquire);
            if released != self.released {
                self.released = released;
                self.freed = self.used_after[released.wrapping_sub(1) as usize % CELLS];
            }
        }
        let fits = self.fits(after);
        self.promised |= fits && matches!(location, PayloadLocation::Area(_));
        fits.then_some(location)
    }

    #[inline]
    fn fits(&self, after: Position) -> bool {
        after.messages.wrapping_sub(self.released) as usize <= CELLS
            && after.used - self.freed <= self.area.capacity as u64
    }

    /// Where a message of `len` bytes would go next, room or not, if there were no bounce buffers.
    #[inline]
    pub fn next_location(&self, len: usize) -> PayloadLocation {
        self.position.place(len, None, CELLS, self.area).0
    }

    #[inline]
    pub fn commit(
        &mut self,
        memory: &impl RingMemory,
        signature: &Signature,
        len: usize,
        multicasts: u32,
    ) {
        let bounce_buffer = self.bounce_buffer.take_if(|_| len > MAX_INLINE_BYTES);
        let after = self.position.place(len, bounce_buffer, CELLS, self.area).1;
        let tag = bounce_buffer.map_or(0, |bounce_buffer| 1 + bounce_buffer);
        self.publish(memory, signature, header_word(len, multicasts, tag), after);
    }

    /// As `commit`, for a payload that stays where it is. It needs only a cell.
    pub fn send_reference(
        &mut self,
        memory: &impl RingMemory,
        signature: &Signature,
        len: usize,
        multicasts: u32,
    ) {
        let after = self.position.place(0, None, CELLS, self.area).1;
        self.publish(memory, signature, header_word(len, multicasts, REFERENCE), after);
    }

    #[inline]
    fn publish(
        &mut self,
        memory: &impl RingMemory,
        signature: &Signature,
        word: u32,
        after: Position,
    ) {
        let cell = self.position.messages as usize % CELLS;
        (self.position, self.promised) = (after, false);
        memory.write_header(cell, signature, word);
        memory.store_stamp(cell, after.messages, Release);
        self.used_after[cell] = after.used;
    }

    /// The cell `lead` after the next message's, if it is known to be free.
    #[inline]
    pub fn free_cell(&self, lead: u32) -> Option<usize> {
        let number = self.position.messages.wrapping_add(lead);
        ((number.wrapping_sub(self.released) as usize) < CELLS).then_some(number as usize % CELLS)
    }

    /// How many messages have been sent. It wraps.
    pub fn sent(&self) -> u32 {
        self.position.messages
    }

    /// Whether the consumer has released the message after which `sent` gave `number`.
    pub fn is_released(&self, memory: &impl RingMemory, number: u32) -> bool {
        self.sent().wrapping_sub(number) >= self.sent().wrapping_sub(memory.load_released(Acquire))
    }
}

#[inline]
fn header_word(len: usize, multicasts: u32, tag: usize) -> u32 {
    len as u32 | u32::from(multicasts as u8) << MULTICASTS_SHIFT | (tag as u32) << TAG_SHIFT
}

pub struct Consumer<const CELLS: usize> {
    area: Area,
    position: Position,
    /// The position after the message that was last located.
    next: Position,
    /// The bounce buffer of the message that was last seen.
    bounce_buffer: Option<usize>,
    /// Whether the producer may be waiting for the release of the message that was last located.
    is_awaited: bool,
}

impl<const CELLS: usize> Consumer<CELLS> {
    pub fn new(area: Area) -> Self {
        Self {
            area,
            position: Position::START,
            next: Position::START,
            bounce_buffer: None,
            is_awaited: false,
        }
    }

    /// The cell of the next message.
    #[inline]
    pub fn cell(&self) -> usize {
        self.position.messages as usize % CELLS
    }

    #[inline]
    pub fn has_message(&self, memory: &impl RingMemory) -> bool {
        memory.load_stamp(self.cell(), Acquire) == self.position.messages.wrapping_add(1)
    }

    /// Whether the sender's next message is on its multicast ring, and not on this one. `None` if it is on neither.
    #[inline]
    pub fn is_multicast_next(
        &self,
        memory: &impl RingMemory,
        multicasts: &Self,
        multicast_memory: &impl RingMemory,
    ) -> Option<bool> {
        // Read first: whatever was sent here before that multicast is then visible below.
        let has_multicast = multicasts.has_message(multicast_memory);
        if !self.has_message(memory) {
            return has_multicast.then_some(true);
        }
        let made_before = memory.read_header(self.cell()).1 >> MULTICASTS_SHIFT;
        Some(made_before as u8 != multicasts.position.messages as u8)
    }

    /// An invalid tag counts as length.
    #[inline]
    pub fn peek(&mut self, memory: &impl RingMemory) -> Option<Header> {
        let (signature, word) =
            self.has_message(memory).then(|| memory.read_header(self.cell()))?;
        let tag = (word >> TAG_SHIFT) as usize;
        self.bounce_buffer =
            tag.checked_sub(1).filter(|&bounce_buffer| bounce_buffer < BOUNCE_BUFFERS);
        let len = if tag <= REFERENCE { word as usize & MAX_LEN } else { word as usize };
        Some(Header { signature, len, is_reference: tag == REFERENCE })
    }

    /// Finds the next message's payload, or the cell of a reference, given a length that is known to fit the area.
    #[inline]
    pub fn locate(&mut self, header: &Header) -> PayloadLocation {
        let location;
        let in_ring = if header.is_reference { 0 } else { header.len };
        (location, self.next) = self.position.place(in_ring, self.bounce_buffer, CELLS, self.area);
        self.is_awaited = header.is_reference || header.len > MAX_INLINE_BYTES;
        location
    }

    #[inline]
    pub fn release(&mut self, memory: &impl RingMemory, bounce_buffers: &mut BounceBuffers) {
        if let Some(bounce_buffer) = self.bounce_buffer.take() {
            bounce_buffers.keep(bounce_buffer);
        }
        self.position = self.next;
        if self.is_awaited || (self.position.messages as usize).is_multiple_of(CELLS.div_ceil(4)) {
            memory.store_released(self.position.messages, Release);
        }
    }
}
