//! What processors and links cost. Times are in nanoseconds. Only shared memory and TCP were measured.

use allring_base::{Rank, Transport};

use crate::{DEPTH, Schedule, Topology, WINDOW};

/// For one rank to be scheduled on a core that it shares.
pub(super) const CONTEXT_SWITCH: f64 = 1500.0;

/// For a core to combine a byte, or to read or write one of the rank's own memory.
pub(super) const OWN_BYTE: f64 = 0.005;

/// A call's first bytes in shared memory cost this many times more, since no prefetch runs ahead of them.
pub(super) const COLD_SURCHARGE: f64 = 4.0;
pub(super) const COLD_BYTES: f64 = 2048.0;

/// For a GPU's thread block to begin and end a step, and to move a byte.
pub const GPU_STEP: f64 = 2000.0;
pub const GPU_BYTE: f64 = 0.04;

/// In Gbit/s, between a GPU and pinned memory.
const PCIE_SPEED: f64 = 160.0;

/// A message between two rails crosses more switches, which other rails' messages share.
const OFF_RAIL: f64 = 2.0;

/// The share of the time that a TCP link idles when hosts fill it at once, batch after batch, for each
/// sender after the first. Measured with BBR on 4 to 12 hosts; Reno idles less.
pub(super) const STALLS: f64 = 0.05;

/// The same when they fill it steadily. Measured with BBR and with Reno on 16 hosts.
pub(super) const SHARING: f64 = 0.008;

pub struct TransportCosts {
    /// From a send's end to the message being visible.
    pub latency: f64,
    /// Processor time to send, or to receive, a message.
    pub message: f64,
    /// Processor time to send, or to receive, a byte.
    pub byte: f64,
}

pub fn costs(transport: Transport) -> TransportCosts {
    match transport {
        Transport::Shm => TransportCosts { latency: 200.0, message: 30.0, byte: 0.04 },
        // The NIC moves the data, from and to a registered buffer.
        Transport::Verbs | Transport::Plugin => {
            TransportCosts { latency: 3000.0, message: 500.0, byte: 0.05 }
        }
        _ => TransportCosts { latency: 6000.0, message: 2500.0, byte: 0.15 },
    }
}

/// A link that can be the bottleneck, as one end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    /// A host, and the place of the NIC among that host's.
    Nic(usize, usize),
    /// From a GPU to the others of its island.
    Peers(Rank),
    /// From a GPU to pinned memory.
    Pcie(Rank),
}

/// The port of `rank` that its messages to and from `peer` cross, and the time of a byte there. Shared
/// memory has none, since it is only processor time.
pub fn port(topology: &Topology, rank: Rank, peer: Rank) -> Option<(Port, f64)> {
    let (host, nic) = (topology.host_of(rank), topology.nic_of(rank));
    if host != topology.host_of(peer) {
        let detour = if nic == topology.nic_of(peer) { 1.0 } else { OFF_RAIL };
        Some((Port::Nic(host, nic), detour * 8.0 / topology.nic_speed(rank)))
    } else if !topology.on_gpus() {
        None
    } else if topology.placement(rank).island == topology.placement(peer).island {
        Some((Port::Peers(rank), 8.0 / topology.peer_speed))
    } else {
        Some((Port::Pcie(rank), 8.0 / PCIE_SPEED))
    }
}

/// The channels that run a schedule side by side, and the tiles of each, if a block has `block_bytes` before
/// it is widened.
pub fn tiling(
    topology: &Topology,
    schedule: &Schedule,
    widening: usize,
    block_bytes: f64,
) -> [u64; 2] {
    /// A GPU starts a channel only for this many bytes of a block.
    const MIN_TILE_BYTES: f64 = 32768.0;
    let most = if topology.on_gpus() { topology.gpu_channels() as f64 } else { 1.0 };
    let (widest, wanted) =
        (block_bytes * widening as f64, (block_bytes / MIN_TILE_BYTES).clamp(1.0, most).floor());
    let message = schedule.message_bytes((widest / wanted) as usize, message_limit(topology));
    let tiles = (widest * schedule.width as f64 / message as f64).ceil().max(wanted);
    [tiles.min(most) as u64, (tiles / most).ceil() as u64]
}

/// The most bytes in one message. Larger messages spread fixed costs; smaller ones stay in cache and
/// keep the links to all peers within a fixed budget.
pub fn message_limit(topology: &Topology) -> usize {
    const BUDGET: usize = 48 << 20;
    const MIN_BYTES: usize = 32 << 10;
    let preferred = match topology.slowest_transport() {
        _ if topology.on_gpus() => return 252 << 10,
        Transport::Shm => 64 << 10,
        _ => 256 << 10,
    };
    // Each direction of a shared-memory link has a ring and bounce buffers, and the peer has a
    // multicast ring.
    let affordable = BUDGET / ((2 * (WINDOW + 1 + DEPTH + 1) + WINDOW) * topology.size());
    (1 << affordable.max(1).ilog2()).clamp(MIN_BYTES, preferred)
}

/// The smallest TCP message at which the processors keep up with the links, if many connections share each.
pub(crate) fn affordable_message(topology: &Topology) -> usize {
    /// Processor time for such a message at both ends, with its pacing timers and wake-ups, and the share
    /// of a core that this may take.
    const MESSAGE: f64 = 38_000.0;
    const SHARE: f64 = 1.0 / 3.0;
    let bytes = MESSAGE / SHARE * topology.oversubscription * topology.slowest_nic() / 8.0;
    (bytes as usize).clamp(32 << 10, 1 << 30).next_power_of_two()
}
