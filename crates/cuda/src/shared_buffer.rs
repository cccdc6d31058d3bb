//! Memory that the GPUs of several ranks map: one rank's GPU memory, or pinned host memory.

use std::os::fd::{AsFd, OwnedFd};

use allring_base::InternalError;
use allring_os::{Mapping, shared_memory};

use crate::Gpu;
use crate::driver::fault;
use crate::memory::Registered;
use crate::toolkit::Stream;
use crate::virtual_memory::VirtualMapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Peer,
    Pinned,
}

impl MemoryKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Peer => "peer memory",
            Self::Pinned => "shared pinned memory",
        }
    }
}

/// One rank's mapping. Its functions need the context to be current.
pub(crate) enum SharedBuffer {
    Peer(VirtualMapping),
    Pinned(Registered),
}

fn system(error: std::io::Error) -> InternalError {
    InternalError::system("mapping shared memory", error)
}

impl SharedBuffer {
    /// Makes a buffer of at least `bytes`, of which the first `zeroed` are zero, and its descriptor.
    pub(crate) fn create(
        gpu: &'static Gpu,
        kind: MemoryKind,
        bytes: usize,
        zeroed: usize,
    ) -> Result<(Self, OwnedFd), InternalError> {
        match kind {
            MemoryKind::Peer if !gpu.info.shareable => {
                Err(fault("its GPU has no virtual memory calls"))
            }
            MemoryKind::Peer => VirtualMapping::create(gpu, bytes, zeroed)
                .map(|(buffer, descriptor)| (Self::Peer(buffer), descriptor)),
            MemoryKind::Pinned => {
                let descriptor = shared_memory().map_err(system)?;
                Ok((Self::import(gpu, kind, &descriptor, bytes)?, descriptor))
            }
        }
    }

    /// `bytes` is what the buffer's maker says that it has.
    pub(crate) fn import(
        gpu: &'static Gpu,
        kind: MemoryKind,
        descriptor: &OwnedFd,
        bytes: usize,
    ) -> Result<Self, InternalError> {
        match kind {
            MemoryKind::Peer => VirtualMapping::import(gpu, descriptor, bytes).map(Self::Peer),
            MemoryKind::Pinned => {
                Registered::new(gpu, Mapping::new(descriptor.as_fd(), bytes).map_err(system)?)
                    .map(Self::Pinned)
            }
        }
    }

    /// Its address on this rank's GPU.
    pub(crate) fn start(&self) -> u64 {
        match self {
            Self::Peer(buffer) => buffer.start,
            Self::Pinned(memory) => memory.on_device,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Peer(buffer) => buffer.bytes,
            Self::Pinned(memory) => memory.mapping.bytes(),
        }
    }

    /// Reads bytes that no kernel is writing.
    pub(crate) fn read(
        &self,
        stream: &Stream,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), InternalError> {
        assert!(offset + into.len() <= self.bytes());
        match self {
            Self::Peer(buffer) => return stream.read_into(buffer.start + offset as u64, into),
            // SAFETY: the range is mapped.
            Self::Pinned(memory) => unsafe {
                memory.mapping.at(offset).copy_to(into.as_mut_ptr(), into.len())
            },
        }
        Ok(())
    }
}
