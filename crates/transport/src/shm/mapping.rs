//! A memfd that several ranks map.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{SealFlags, fcntl_add_seals, ftruncate};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

pub(super) struct Mapping {
    base: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread, and this type only hands out addresses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Every rank gives the same size. The memory starts as zeros.
    pub(super) fn new(memory: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        // Sealed first, so that a peer can never cut the file short under our mapping.
        fcntl_add_seals(memory, SealFlags::SHRINK)?;
        ftruncate(memory, bytes as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let base =
            unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, memory, 0)? };
        Ok(Self { base: base.cast(), bytes })
    }

    #[inline]
    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        self.base.wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its owner no longer uses it.
        let _ = unsafe { munmap(self.base.cast(), self.bytes) };
    }
}
