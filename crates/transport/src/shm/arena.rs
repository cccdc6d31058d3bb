//! Shared buffers: memory that the program gets from the library, and that peers on the host can map. All of a
//! process's are parts of one memfd, its *arena*, so a peer needs one mapping however many there are.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use allring_os::fork::{self, PerProcess};
use allring_os::{Mapping, page_size, shared_memory};
use rustix::fs::{FallocateFlags, fallocate, fstat};

#[derive(Default)]
struct Arena {
    memory: Option<OwnedFd>,
    /// It doubles as needed, and never shrinks. Only the pages that buffers have touched take memory.
    bytes: usize,
    /// The end of each buffer in the memfd, by its start there.
    ends: BTreeMap<usize, usize>,
    /// Each buffer's place in the memfd, by its address.
    places: BTreeMap<usize, Range<usize>>,
}

static ARENA: PerProcess<RwLock<Arena>> = PerProcess::new();
/// Spares the calls of a program that has no shared buffers the lock.
static BUFFERS: AtomicUsize = AtomicUsize::new(0);

fn arena() -> RwLockReadGuard<'static, Arena> {
    ARENA.get().read().unwrap_or_else(PoisonError::into_inner)
}

fn arena_mut() -> RwLockWriteGuard<'static, Arena> {
    ARENA.get().write().unwrap_or_else(PoisonError::into_inner)
}

impl Arena {
    /// The start of the first gap of `bytes`.
    fn find_room(&self, bytes: usize) -> usize {
        let mut free = 0;
        for (&start, &end) in &self.ends {
            if start - free >= bytes {
                break;
            }
            free = end;
        }
        free
    }

    fn allocate(&mut self, bytes: usize) -> io::Result<Mapping> {
        let start = self.find_room(bytes);
        let (place, file_bytes) =
            (start..start + bytes, self.bytes.max((start + bytes).next_power_of_two()));
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => none.insert(shared_memory()?),
        };
        let mapped = Mapping::of_part(memory.as_fd(), file_bytes, place.clone());
        // It may have grown even if the mapping has failed.
        self.bytes = fstat(&*memory)?.st_size as usize;
        let mapping = mapped?;
        // A child's writes would reach this process, and any buffer that takes this one's place.
        mapping.keep_from_children()?;
        self.ends.insert(place.start, place.end);
        self.places.insert(mapping.at(0).addr(), place);
        BUFFERS.fetch_add(1, Relaxed);
        Ok(mapping)
    }

    /// Frees the pages in every process that maps them. They read as zeros again.
    fn free(&mut self, address: usize) {
        let (Some(place), Some(memory)) = (self.places.remove(&address), &self.memory) else {
            return;
        };
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(memory, hole, place.start as u64, place.len() as u64).is_ok() {
            self.ends.remove(&place.start);
        }
        BUFFERS.fetch_sub(1, Relaxed);
    }
}

/// One shared buffer. It starts as zeros, on a page boundary. A forked child does not have it.
pub struct SharedPages {
    /// `None` only during the drop.
    mapping: Option<Mapping>,
    start: *mut u8,
    generation: u32,
}

// SAFETY: the mapping belongs to no thread, and this hands out only raw pointers.
unsafe impl Send for SharedPages {}
// SAFETY: as above.
unsafe impl Sync for SharedPages {}

impl SharedPages {
    /// Where the arena cannot grow, as under a limit on file size, the memory is ordinary.
    pub fn new(bytes: usize) -> io::Result<Self> {
        // The kernel would map any amount, and end the process once it had touched too much.
        let machine = rustix::system::sysinfo();
        let most = (machine.totalram + machine.totalswap) as usize * machine.mem_unit as usize;
        if bytes > most {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let bytes = bytes.max(1).next_multiple_of(page_size());
        let mapping = arena_mut().allocate(bytes).or_else(|_| Mapping::private(bytes))?;
        Ok(Self { start: mapping.at(0), mapping: Some(mapping), generation: fork::generation() })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        match self.generation == fork::generation() {
            true => arena_mut().free(self.start.addr()),
            // Something else may be at this address.
            false => std::mem::forget(self.mapping.take()),
        }
    }
}

/// Where `bytes` at `start` are in the arena, if they are within one shared buffer.
#[inline]
pub fn arena_offset(start: *const u8, bytes: usize) -> Option<usize> {
    let find = || {
        let arena = arena();
        let (address, place) = arena.places.range(..=start.addr()).next_back()?;
        let offset = place.start.checked_add(start.addr() - address)?;
        (offset.checked_add(bytes)? <= place.end).then_some(offset)
    };
    if BUFFERS.load(Relaxed) == 0 { None } else { find() }
}

/// A descriptor of the arena for a peer, and the arena's size.
pub(super) fn export() -> Option<(OwnedFd, usize)> {
    let arena = arena();
    Some((arena.memory.as_ref()?.try_clone().ok()?, arena.bytes))
}
