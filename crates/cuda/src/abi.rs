//! What the host and the kernels share. kernels/abi.cuh describes each field.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;

use allring_plan::Signature;

pub(crate) const MAX_PEERS: usize = 16;
pub(crate) const THREADS: u32 = 512;
pub(crate) const HELLO_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Shape {
    #[default]
    Move,
    Reduce,
    Share,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Protocol {
    #[default]
    Inline,
    Staged,
    Direct,
}

pub(crate) mod verdict {
    pub(crate) const SUCCEEDED: u32 = 0;
    pub(crate) const MISMATCHED: u32 = 2;
    pub(crate) const TIMED_OUT: u32 = 3;
}

#[repr(C)]
pub(crate) struct Status {
    pub abort: AtomicU32,
    pub departed: AtomicU32,
    pub verdict: AtomicU32,
    pub peer: AtomicU32,
    pub ours: DeviceWritten<Signature>,
    pub theirs: DeviceWritten<Signature>,
    pub waiting_in: DeviceWritten<Signature>,
    pub waited_ms: [AtomicU32; MAX_PEERS],
    pub launches: AtomicU32,
    pub stopped: AtomicU32,
}

/// A value that only the GPU writes, and for which any bits are valid.
#[repr(transparent)]
pub(crate) struct DeviceWritten<T>(UnsafeCell<T>);

// SAFETY: the host only reads it.
unsafe impl<T: Copy> Sync for DeviceWritten<T> {}

impl<T: Copy> DeviceWritten<T> {
    pub(crate) fn read(&self) -> T {
        // SAFETY: the memory is ours, and a torn value is still a valid one.
        unsafe { self.0.get().read_volatile() }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Geometry {
    pub counters: u32,
    pub flags: u32,
    pub hellos: u32,
    pub lines: u32,
    pub slots: u32,
    pub line_capacity: u32,
    pub tile: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Piece {
    pub start: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Call {
    pub status: u64,
    pub timeout_ns: u64,
    pub signature: Signature,
    pub scalar: u64,
    pub scalar_on_device: u32,
    pub rank: u32,
    pub ranks: u32,
    pub shape: Shape,
    pub protocol: Protocol,
    pub reachable: u32,
    pub pairwise: u32,
    pub element: u32,
    pub tiles: u32,
    pub first_stage: u32,
    pub last_stage: u32,
    pub padding: u32,
    pub geometry: Geometry,
    pub arenas: [u64; MAX_PEERS],
    pub send: [Piece; MAX_PEERS],
    pub receive: [Piece; MAX_PEERS],
}
