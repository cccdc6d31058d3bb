//! A page of host memory that a team's ranks share. It says who has left, and holds *bells* for ranks
//! whose kernels cannot run together: a stream rings its peers' bells and waits for its own, which frees
//! the GPU. Two sets are used in turn, and each call rings an even number of times, so the values are
//! constants that a graph can hold.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allring_plan::Fault;
use rustix::fs::{SealFlags, fcntl_add_seals, ftruncate};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::Gpu;
use crate::abi::MAX_PEERS;
use crate::driver::{RelaxedCapture, cu, sys};

/// A stream waits until the two words, read as one, are not zero.
#[repr(C, align(8))]
struct Bell {
    rung: AtomicU32,
    /// Set by the host, for good, so that the stream stops waiting for this peer.
    released: AtomicU32,
}

#[repr(C, align(128))]
struct Seat {
    departed: AtomicU32,
    /// By set, then by the rank that rings.
    bells: [[Bell; MAX_PEERS]; 2],
}

const BYTES: usize = size_of::<[Seat; MAX_PEERS]>().next_multiple_of(64 << 10);

pub(crate) struct Board {
    seats: *mut [Seat; MAX_PEERS],
    seat: usize,
    size: usize,
    /// Set if streams can reach the bells, with their address on the device.
    registered: Option<(&'static Gpu, u64)>,
}

// SAFETY: the page holds only atomics.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

impl Board {
    /// Maps `memory`, an empty memfd that all `size` ranks have. `gpu`'s context must be current.
    pub(crate) fn map(
        memory: &OwnedFd,
        seat: usize,
        size: usize,
        bells_for: Option<&'static Gpu>,
    ) -> Result<Self, Fault> {
        let map = || {
            fcntl_add_seals(memory, SealFlags::SHRINK)?;
            ftruncate(memory, BYTES as u64)?;
            // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
            unsafe {
                mmap(
                    ptr::null_mut(),
                    BYTES,
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::SHARED,
                    memory.as_fd(),
                    0,
                )
            }
        };
        let start = map().map_err(|error| Fault::system("mapping shared memory", error))?;
        let mut board = Self { seats: start.cast(), seat, size, registered: None };
        if let Some(gpu) = bells_for {
            // SAFETY: the range is mapped until the drop, which unregisters it first.
            unsafe {
                cu!(cuMemHostRegister_v2(start, BYTES, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
                cu!(cuMemHostGetDevicePointer_v2(
                    &mut board.registered.insert((gpu, 0)).1,
                    start,
                    0
                ))?;
            }
        }
        Ok(board)
    }

    fn seat(&self, seat: usize) -> &Seat {
        // SAFETY: the page is mapped, and all zeros is a valid seat.
        unsafe { &(*self.seats)[seat] }
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.seat)
    }

    pub(crate) fn depart(&self) {
        self.seat(self.seat).departed.store(1, Release);
    }

    pub(crate) fn has_departed(&self, peer: usize) -> bool {
        self.seat(peer).departed.load(Acquire) != 0
    }

    /// Ends our stream's waits for `peer`, present and future. The kernels then see why.
    pub(crate) fn release(&self, peer: usize) {
        self.seat(self.seat).bells.iter().for_each(|set| set[peer].released.store(1, Release));
    }

    /// Whether our stream has rung `peer`, and waits for it to ring back.
    pub(crate) fn awaits(&self, peer: usize) -> bool {
        let rung =
            |at: usize, set: usize, by: usize| self.seat(at).bells[set][by].rung.load(Relaxed) != 0;
        peer != self.seat
            && (0..2).any(|set| rung(peer, set, self.seat) && !rung(self.seat, set, peer))
    }

    fn device_address(&self, bell: &Bell) -> u64 {
        self.registered
            .map_or(0, |(_, start)| start + (ptr::from_ref(bell).addr() - self.seats.addr()) as u64)
    }

    /// Makes `stream` ring every peer's bell for the `number`th time in a call.
    ///
    /// # Safety
    /// The context must be current and the stream valid, and the board must outlive the stream's work.
    pub(crate) unsafe fn ring(&self, number: u32, stream: sys::CUstream) -> Result<(), Fault> {
        let bell =
            |peer| self.device_address(&self.seat(peer).bells[number as usize % 2][self.seat]);
        // SAFETY: the caller's requirements are the same.
        unsafe { submit(self.peers().map(|peer| write(bell(peer), 1)).collect(), stream) }
    }

    /// Makes `stream` wait for the peers' `number`th rings, and reset its bells.
    ///
    /// # Safety
    /// As for [`Self::ring`].
    pub(crate) unsafe fn listen(&self, number: u32, stream: sys::CUstream) -> Result<(), Fault> {
        let bells = || {
            self.peers().map(|peer| {
                self.device_address(&self.seat(self.seat).bells[number as usize % 2][peer])
            })
        };
        // SAFETY: the caller's requirements are the same.
        unsafe {
            submit(bells().map(wait).chain(bells().map(|bell| write(bell, 0))).collect(), stream)
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner has waited for the streams that use it.
        unsafe {
            if let Some((gpu, _)) = self.registered {
                let _guards = (gpu.enter(), RelaxedCapture::enter());
                let _ = sys::cuMemHostUnregister(self.seats.cast());
            }
            let _ = munmap(self.seats.cast(), BYTES);
        }
    }
}

type Operation = sys::CUstreamBatchMemOpParams;

fn write(address: u64, value: u32) -> Operation {
    let mut operation = Operation { pad: [0; 6] };
    operation.writeValue.operation = sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
    operation.writeValue.address = address;
    operation.writeValue.__bindgen_anon_1.value = value;
    operation
}

/// No flags means "at least".
fn wait(address: u64) -> Operation {
    let mut operation = Operation { pad: [0; 6] };
    operation.waitValue.operation = sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
    operation.waitValue.address = address;
    operation.waitValue.__bindgen_anon_1.value64 = 1;
    operation
}

unsafe fn submit(mut operations: Vec<Operation>, stream: sys::CUstream) -> Result<(), Fault> {
    // SAFETY: the driver copies the array, and the caller vouches for the stream and the addresses.
    unsafe {
        cu!(cuStreamBatchMemOp_v2(stream, operations.len() as u32, operations.as_mut_ptr(), 0))
    }
}
