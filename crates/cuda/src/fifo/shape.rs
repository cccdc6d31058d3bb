//! How many channels a connection has, and how large their slots are. Every rank works out the same.

use allring_base::FifoSet;
use allring_plan::Topology;

use crate::GpuInfo;
use crate::abi::{FIFO_SLOTS, FifoState};
use crate::shared_buffer::MemoryKind;
use crate::topology::BLOCKS_ALONE;

/// Enough thread blocks to fill PCIe.
const PINNED_MESSAGE_CHANNELS: usize = 4;
const MAX_MESSAGE_CHANNELS: usize = 32;

/// A rank's memory for one set of FIFOs, if it has them with all the peers that it could.
const BUDGET: usize = 128 << 20;

const MAX_SLOT: usize = 256 << 10;
const MIN_SLOT: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FifoShape {
    pub channels: usize,
    pub slot_bytes: usize,
}

impl FifoShape {
    /// A slot is a page short of `room`, so that a buffer with its states fits the driver's 2 MiB granules.
    fn new(channels: usize, room: usize) -> Self {
        Self { channels, slot_bytes: room - 4096 }
    }

    /// One end of one channel.
    pub(crate) fn channel_bytes(self) -> usize {
        size_of::<FifoState>() + FIFO_SLOTS * self.slot_bytes
    }

    /// One end of a connection.
    pub(crate) fn bytes(self) -> usize {
        self.channels * self.channel_bytes()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FifoShapes {
    /// Blocks that every rank can keep resident, if all that share a GPU do so at once.
    pub(crate) blocks: usize,
    bulk: FifoShape,
    /// For proxied FIFOs that a rank may have with every other.
    narrow: FifoShape,
    peer_messages: FifoShape,
}

impl FifoShapes {
    pub fn new(topology: &Topology, gpus: &[Option<GpuInfo>]) -> Self {
        let mut gpus: Vec<_> =
            gpus.iter().flatten().map(|gpu| (gpu.uuid, gpu.multiprocessors)).collect();
        gpus.sort_unstable();
        let share = |sharers: &[(u128, usize)]| match sharers.len() {
            1 => sharers[0].1.min(BLOCKS_ALONE),
            ranks => (sharers[0].1 / ranks).max(1),
        };
        let blocks = gpus.chunk_by(PartialEq::eq).map(share).min().unwrap_or(1);

        let local_peers = topology.hosts().iter().map(|ranks| ranks.len() - 1).fold(1, usize::max);
        let local_channels = (BUDGET / (local_peers * FIFO_SLOTS * MAX_SLOT)).max(1);
        let channels = topology.gpu_channels().min(blocks).min(local_channels);

        // A proxied connection has both its ends here. Its slots shrink before its channels do.
        let row = BUDGET / (2 * FIFO_SLOTS * (topology.size() - 1).max(1));
        let room = usize::clamp(1 << (row / channels).max(1).ilog2(), MIN_SLOT, MAX_SLOT);
        let message_channels = (blocks / 2).clamp(1, MAX_MESSAGE_CHANNELS).min(local_channels);
        Self {
            blocks,
            bulk: FifoShape::new(channels, MAX_SLOT),
            narrow: FifoShape::new((row / room).clamp(1, channels), room),
            peer_messages: FifoShape::new(message_channels, MAX_SLOT),
        }
    }

    /// Of a connection through a proxy thread.
    pub fn proxied(&self, set: FifoSet) -> FifoShape {
        match set {
            FifoSet::Bulk => self.bulk,
            FifoSet::Narrow | FifoSet::Messages => self.narrow,
            FifoSet::Puts => FifoShape { channels: 1, ..self.narrow },
            FifoSet::Aggregator => FifoShape { channels: 1, ..self.bulk },
        }
    }

    /// Of a connection within a host. All collectives share one.
    pub(crate) fn mapped(&self, set: FifoSet, kind: MemoryKind) -> FifoShape {
        let FifoShape { channels, slot_bytes } = self.peer_messages;
        match (set, kind) {
            (FifoSet::Messages, MemoryKind::Peer) => self.peer_messages,
            (FifoSet::Messages, MemoryKind::Pinned) => {
                FifoShape { channels: channels.min(PINNED_MESSAGE_CHANNELS), slot_bytes }
            }
            _ => self.bulk,
        }
    }

    /// The most channels that any connection of a set has.
    pub(crate) fn max_channels(&self, set: FifoSet) -> usize {
        let mapped = matches!(set, FifoSet::Bulk | FifoSet::Messages)
            .then(|| self.mapped(set, MemoryKind::Peer));
        self.proxied(set).channels.max(mapped.map_or(0, |shape| shape.channels))
    }
}

#[cfg(test)]
mod tests {
    use allring_base::Transport;

    use super::*;

    #[test]
    fn a_set_of_fifos_with_every_peer_keeps_to_the_budget_up_to_512_ranks() {
        for (hosts, each) in [(1, 2), (1, 32), (2, 1), (2, 8), (16, 8), (64, 8)] {
            let mut topology = Topology::of_hosts((0..hosts * each).map(|rank| rank / each));
            topology.remote_transport = Transport::Verbs;
            let gpu = |uuid: u64| {
                Some(GpuInfo { uuid: uuid.into(), multiprocessors: 132, ..GpuInfo::default() })
            };
            let shapes = FifoShapes::new(&topology, &Vec::from_iter((0..hosts * each).map(gpu)));
            let (peers, local_peers) = (topology.size() - 1, each as usize - 1);
            assert!(2 * peers * shapes.proxied(FifoSet::Narrow).bytes() <= BUDGET, "{shapes:?}");
            for set in [FifoSet::Bulk, FifoSet::Messages] {
                assert!(
                    local_peers * shapes.mapped(set, MemoryKind::Peer).bytes() <= BUDGET,
                    "{shapes:?}"
                );
            }
            // A narrow call also runs over the mapped connections.
            assert!(shapes.narrow.channels <= shapes.bulk.channels, "{shapes:?}");
        }
    }
}
