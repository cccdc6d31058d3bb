//! The layout of a link's memory: a half for each direction.

use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use allring_os::Mapping;

use super::buffer_ref::BufferRefFlags;
use super::cells::{CELLS, Cell, MappedRing};
use super::doorbell::Doorbell;
use super::ring::{BOUNCE_BUFFERS, PayloadLocation};

/// What the producer of a half tells the other end. Rarely written, so reading them costs no cache miss. Processors
/// fetch lines in pairs.
#[repr(C, align(128))]
pub(super) struct Flags {
    doorbell: AtomicU32,
    /// It has dropped the link.
    pub closed: AtomicU32,
    pub references: BufferRefFlags,
}

#[repr(C, align(128))]
struct Released(AtomicU32);

/// The start of a half. Its payload area follows, then a spare buffer, and then half of the bounce buffers.
#[repr(C)]
struct Control {
    cells: [Cell; CELLS],
    released: Released,
    flags: Flags,
}

pub(super) struct LinkMemory {
    mapping: Arc<Mapping>,
    start: *mut u8,
    half_bytes: usize,
    buffer_bytes: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for LinkMemory {}

impl LinkMemory {
    pub(super) fn map(
        memory: BorrowedFd<'_>,
        capacity: usize,
        buffer_bytes: usize,
    ) -> io::Result<Self> {
        let buffers = (BOUNCE_BUFFERS / 2 + 1) * buffer_bytes;
        let half_bytes = (size_of::<Control>() + capacity + buffers).next_multiple_of(4096);
        let mapping = Arc::new(Mapping::new(memory, 2 * half_bytes)?);
        Ok(Self { start: mapping.at(0), mapping, half_bytes, buffer_bytes })
    }

    #[inline]
    fn at(&self, side: usize, offset: usize) -> *mut u8 {
        self.start.wrapping_add(side % 2 * self.half_bytes + offset)
    }

    /// The direction that `side` produces.
    ///
    /// # Safety
    /// It must not outlive this.
    pub(super) unsafe fn ring(&self, side: usize) -> MappedRing {
        let [cells, released, area] =
            [0, offset_of!(Control, released), size_of::<Control>()].map(|at| self.at(side, at));
        // SAFETY: they are parts of the half's `Control`.
        unsafe { MappedRing::new(cells, released, area) }
    }

    #[inline]
    pub(super) fn flags(&self, side: usize) -> &Flags {
        // SAFETY: the half is mapped for as long as `self` lives, and flags are atomics.
        unsafe { &*self.at(side, offset_of!(Control, flags)).cast() }
    }

    pub(super) fn doorbell(&self, side: usize) -> Doorbell {
        Doorbell::at(&self.mapping, side * self.half_bytes + offset_of!(Control, flags.doorbell))
    }

    #[inline]
    fn buffer(&self, index: usize) -> *mut u8 {
        self.at(index, self.half_bytes - (index / 2 + 1) * self.buffer_bytes)
    }

    /// Room for one payload that `side` has sent by reference.
    pub(super) fn spare(&self, side: usize) -> *mut u8 {
        self.buffer(BOUNCE_BUFFERS + side)
    }

    #[inline]
    pub(super) fn payload(&self, ring: &MappedRing, location: PayloadLocation) -> *mut u8 {
        match location {
            PayloadLocation::Cell(cell) => ring.inline(cell),
            PayloadLocation::Area(offset) => ring.area.wrapping_add(offset),
            PayloadLocation::BounceBuffer(index) => self.buffer(index),
        }
    }
}
