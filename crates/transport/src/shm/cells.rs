//! A ring's cells in mapped memory. Only pointer-free `repr(C)` types live there, and all zeros is the initial state,
//! so no rank has to set it up for another.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering};

use allring_base::Signature;
use allring_reduce::{prefetch, prefetch_for_write};

use super::ring::{Consumer, MAX_INLINE_BYTES, Producer, RingMemory};

pub(super) const CELLS: usize = 64;

/// A producer takes a cell's line this many messages early, so that its store need not wait. A consumer fetches one
/// earlier still, which helps if it is behind, and otherwise leaves the producer the time to take it back.
const WRITE_LEAD: u32 = 1;
const READ_LEAD: usize = 6;

#[repr(C, align(64))]
pub(super) struct Cell {
    stamp: AtomicU32,
    word: UnsafeCell<u32>,
    signature: UnsafeCell<Signature>,
    payload: UnsafeCell<[u8; MAX_INLINE_BYTES]>,
}

const _: () = assert!(size_of::<Cell>() == 64);

/// One end's view of a ring. It must not outlive the mapping.
pub(super) struct MappedRing {
    cells: *const [Cell; CELLS],
    /// The consumer's count.
    released: *const AtomicU32,
    pub area: *mut u8,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for MappedRing {}

impl MappedRing {
    /// # Safety
    /// The cells and the count must be aligned, and stay mapped while this lives.
    pub(super) unsafe fn new(cells: *mut u8, released: *mut u8, area: *mut u8) -> Self {
        Self { cells: cells.cast(), released: released.cast(), area }
    }

    #[inline]
    fn cell(&self, cell: usize) -> &Cell {
        // SAFETY: the cells are mapped, and every field is an atomic or an `UnsafeCell`.
        unsafe { &(*self.cells)[cell % CELLS] }
    }

    #[inline]
    fn released(&self) -> &AtomicU32 {
        // SAFETY: it is mapped.
        unsafe { &*self.released }
    }

    #[inline]
    pub(super) fn prefetch_for(&self, producer: &Producer<CELLS>) {
        producer.free_cell(WRITE_LEAD).inspect(|&cell| prefetch_for_write(self.inline(cell)));
    }

    #[inline]
    pub(super) fn prefetch_after(&self, consumer: &Consumer<CELLS>) {
        prefetch(self.inline(consumer.cell() + READ_LEAD));
    }

    /// The payload that a cell holds.
    #[inline]
    pub(super) fn inline(&self, cell: usize) -> *mut u8 {
        self.cell(cell).payload.get().cast()
    }
}

impl RingMemory for MappedRing {
    #[inline]
    fn load_stamp(&self, cell: usize, order: Ordering) -> u32 {
        self.cell(cell).stamp.load(order)
    }

    #[inline]
    fn store_stamp(&self, cell: usize, stamp: u32, order: Ordering) {
        self.cell(cell).stamp.store(stamp, order);
    }

    #[inline]
    fn load_released(&self, order: Ordering) -> u32 {
        self.released().load(order)
    }

    #[inline]
    fn store_released(&self, count: u32, order: Ordering) {
        self.released().store(count, order);
    }

    #[inline]
    fn read_header(&self, cell: usize) -> (Signature, u32) {
        let cell = self.cell(cell);
        // SAFETY: the ring gives the consumer this cell. The word is read once, and checked after.
        unsafe { (cell.signature.get().read(), cell.word.get().read_volatile()) }
    }

    #[inline]
    fn write_header(&self, cell: usize, signature: &Signature, word: u32) {
        let cell = self.cell(cell);
        // SAFETY: the ring gives the producer this cell until it stores the stamp.
        unsafe {
            cell.signature.get().write(*signature);
            cell.word.get().write(word);
        }
    }
}
