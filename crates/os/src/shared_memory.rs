//! A memfd that several ranks map.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::process::{Resource, getrlimit};

/// No link's memory is larger.
const MAX_LINK_BYTES: usize = 8 << 20;

/// Growing a file past the limit would end the process with a signal.
fn check_file_size_limit(bytes: usize) -> io::Result<()> {
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
        let mebibytes = bytes.div_ceil(1 << 20);
        return Err(io::Error::other(format!(
            "the limit on file size (ulimit -f) is under {mebibytes} MiB"
        )));
    }
    Ok(())
}

/// An empty memfd.
pub fn shared_memory() -> io::Result<OwnedFd> {
    check_file_size_limit(MAX_LINK_BYTES)?;
    Ok(memfd_create("allring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

pub struct Mapping(MmapRaw);

impl Mapping {
    /// Every rank gives the same size. The memory starts as zeros.
    pub fn new(memory: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        Self::of_part(memory, bytes, 0..bytes)
    }

    /// Maps all of a memfd that a peer has mapped.
    pub fn of_peer(memory: BorrowedFd<'_>) -> io::Result<Self> {
        fcntl_add_seals(memory, SealFlags::SHRINK)?;
        MmapRaw::map_raw(&memory).map(Self)
    }

    /// Maps whole pages of a memfd that others may have mapped. It grows to `file_bytes` first.
    pub fn of_part(
        memory: BorrowedFd<'_>,
        file_bytes: usize,
        part: Range<usize>,
    ) -> io::Result<Self> {
        check_file_size_limit(file_bytes)?;
        // Sealed first, so that a peer can never cut the file short under our mapping.
        fcntl_add_seals(memory, SealFlags::SHRINK)?;
        ftruncate(memory, file_bytes as u64)?;
        MmapOptions::new().offset(part.start as u64).len(part.len()).map_raw(&memory).map(Self)
    }

    /// Memory that no other process can map.
    pub fn private(bytes: usize) -> io::Result<Self> {
        MmapMut::map_anon(bytes).map(|mapping| Self(mapping.into()))
    }

    /// A forked child will have nothing at its address, and so must not drop it.
    pub fn keep_from_children(&self) -> io::Result<()> {
        self.0.advise(Advice::DontFork)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(offset)
    }
}
