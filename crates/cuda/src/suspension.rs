//! Frees the staging buffers and FIFOs in GPU memory, and brings them back. Their contents wait in host memory, and
//! their addresses stay reserved, so captured graphs work afterwards. Its functions need the context to be current.

use allring_base::{InternalError, Rank, Topic};

use crate::context::DeviceContext;
use crate::driver::fault;
use crate::handle_exchange::{receive, send_to_all};
use crate::shared_buffer::SharedBuffer;
use crate::toolkit::Stream;
use crate::virtual_memory::VirtualMapping;

/// Buffers that some ranks have mapped, one of each. Two ranks list the sets that they share in the same order.
pub(crate) struct MappedSet<'a> {
    pub ranks: Vec<Rank>,
    pub buffers: &'a [SharedBuffer],
}

/// Each buffer in GPU memory, with its owner and the ranks that map it.
fn mappings<'a>(
    sets: &'a [MappedSet<'_>],
) -> impl Iterator<Item = (Rank, &'a [Rank], &'a VirtualMapping)> {
    sets.iter().flat_map(|set| {
        set.ranks.iter().zip(set.buffers).filter_map(|(&owner, buffer)| match buffer {
            SharedBuffer::Peer(mapping) => Some((owner, &set.ranks[..], mapping)),
            SharedBuffer::Pinned(_) => None,
        })
    })
}

/// What suspending frees of this rank's GPU.
pub(crate) fn own_bytes(sets: &[MappedSet<'_>], rank: Rank) -> usize {
    mappings(sets).filter(|entry| entry.0 == rank).map(|entry| entry.2.bytes).sum()
}

#[derive(Default)]
pub(crate) struct Suspension {
    /// The contents of this rank's buffers, until they are back on the GPU.
    saved: Vec<Vec<u8>>,
    /// How many of the peers' buffers have been mapped again.
    remapped: usize,
    /// The count of collectives, which is in the memory that is freed.
    pub completed: Option<u64>,
}

impl Suspension {
    /// No rank's kernels may be running. The driver frees a buffer once all its ranks have done this.
    pub(crate) fn free(
        &mut self,
        device: &DeviceContext,
        sets: &[MappedSet<'_>],
    ) -> Result<(), InternalError> {
        let stream = Stream::new(device.gpu)?;
        for (owner, _, mapping) in mappings(sets) {
            if owner == device.group.rank() {
                let mut contents = vec![0; mapping.bytes];
                stream.read_into(mapping.start, &mut contents)?;
                self.saved.push(contents);
            }
            mapping.unmap()?;
        }
        Ok(())
    }

    /// Returns the rank that it waits for, until everything is back.
    pub(crate) fn restore(
        &mut self,
        device: &DeviceContext,
        sets: &[MappedSet<'_>],
    ) -> Result<Option<Rank>, InternalError> {
        let (group, rank) = (&device.group, device.group.rank());
        let own = mappings(sets).filter(|entry| entry.0 == rank);
        for ((_, ranks, mapping), contents) in own.zip(std::mem::take(&mut self.saved)) {
            send_to_all(group, Topic::CudaResume, ranks, &(), Some(&mapping.refill(&contents)?))?;
        }
        let theirs = mappings(sets).filter(|entry| entry.0 != rank);
        for (owner, _, mapping) in theirs.skip(self.remapped) {
            let Some(((), descriptor)) = receive(group, Topic::CudaResume, owner)? else {
                return Ok(Some(owner));
            };
            mapping.import_again(
                &descriptor.ok_or_else(|| fault("a buffer came without its descriptor"))?,
            )?;
            self.remapped += 1;
        }
        Ok(None)
    }
}
