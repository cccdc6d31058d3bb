//! The protocol of one direction of a shared-memory link, apart from the memory, so that loom can
//! run it.
//!
//! Message `n` is announced in *cell* `n % CELLS`, one cache line that holds its signature, its length
//! and a *stamp* of `n + 1`, written last. A short payload sits in the cell too, so that it costs one
//! cache miss. Longer ones follow each other round the *payload area*; both ends work out the same
//! offsets from the lengths. The consumer publishes how many messages it has *released*, and the
//! producer looks at that only when it seems to be out of room.

use std::sync::atomic::Ordering::{self, Acquire, Release};

use allring_plan::Signature;

/// The longest payload that fits in a cell.
pub const INLINE: usize = 32;

/// Payloads start on a cache line of their own.
pub const ALIGNMENT: usize = 64;

/// The shared state. Headers are plain memory, ordered by the stamps and the released count.
pub trait Memory {
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32;
    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering);
    fn load_released(&self, order: Ordering) -> u32;
    fn store_released(&self, count: u32, order: Ordering);
    fn read_header(&self, cell: usize) -> (Signature, u32);
    fn write_header(&self, cell: usize, signature: &Signature, len: u32);
}

/// Where a payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spot {
    Cell(usize),
    Area(usize),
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
    fn place(self, len: usize, cells: usize, capacity: usize) -> (Spot, Self) {
        let messages = self.messages.wrapping_add(1);
        if len <= INLINE {
            return (Spot::Cell(self.messages as usize % cells), Self { messages, ..self });
        }
        let len = len.next_multiple_of(ALIGNMENT);
        let fits = self.offset + len <= capacity;
        let (start, skipped) = if fits { (self.offset, 0) } else { (0, capacity - self.offset) };
        let used = self.used + (skipped + len) as u64;
        (Spot::Area(start), Self { messages, used, offset: start + len })
    }
}

/// `CELLS` must be a power of two, so that counts can wrap.
pub struct Producer<const CELLS: usize> {
    capacity: usize,
    position: Position,
    /// `Position::used` after the latest message in each cell.
    used_after: [u64; CELLS],
    /// The consumer's count when we last looked, and the bytes that it had then freed.
    released: u32,
    freed: u64,
}

impl<const CELLS: usize> Producer<CELLS> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, position: Position::START, used_after: [0; CELLS], released: 0, freed: 0 }
    }

    #[inline]
    pub fn reserve(&mut self, memory: &impl Memory, len: usize) -> Option<Spot> {
        let (spot, after) = self.position.place(len, CELLS, self.capacity);
        if !self.fits(after) {
            let released = memory.load_released(Acquire);
            if released != self.released {
                self.released = released;
                self.freed = self.used_after[released.wrapping_sub(1) as usize % CELLS];
            }
        }
        self.fits(after).then_some(spot)
    }

    #[inline]
    fn fits(&self, after: Position) -> bool {
        after.messages.wrapping_sub(self.released) as usize <= CELLS
            && after.used - self.freed <= self.capacity as u64
    }

    #[inline]
    pub fn commit(&mut self, memory: &impl Memory, signature: &Signature, len: usize) {
        let cell = self.position.messages as usize % CELLS;
        self.position = self.position.place(len, CELLS, self.capacity).1;
        memory.write_header(cell, signature, len as u32);
        memory.store_stamp(cell, self.position.messages, Release);
        self.used_after[cell] = self.position.used;
    }
}

pub struct Consumer<const CELLS: usize> {
    capacity: usize,
    position: Position,
    /// The position after the message that was last located.
    next: Position,
}

impl<const CELLS: usize> Consumer<CELLS> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, position: Position::START, next: Position::START }
    }

    /// The next message's signature and claimed length.
    #[inline]
    pub fn peek(&self, memory: &impl Memory) -> Option<(Signature, usize)> {
        let cell = self.position.messages as usize % CELLS;
        let arrived = memory.load_stamp(cell, Acquire) == self.position.messages.wrapping_add(1);
        arrived.then(|| memory.read_header(cell)).map(|(signature, len)| (signature, len as usize))
    }

    /// Finds the next message's payload, given a length that is known to fit the area.
    #[inline]
    pub fn locate(&mut self, len: usize) -> Spot {
        let spot;
        (spot, self.next) = self.position.place(len, CELLS, self.capacity);
        spot
    }

    #[inline]
    pub fn release(&mut self, memory: &impl Memory) {
        self.position = self.next;
        memory.store_released(self.position.messages, Release);
    }
}
