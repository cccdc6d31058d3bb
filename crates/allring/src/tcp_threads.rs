//! How many threads move a rank's data over TCP.

use std::sync::Arc;

use allring_base::Rank;
use allring_control::{Group, MAX_ADDRESSES};
use allring_cuda::MAX_PROXY_THREADS;
use allring_plan::{Topology, message_limit};
use allring_transport::Helpers;

/// What one thread sends and receives at once, in Gbit/s, while it also reduces.
const THREAD_SPEED: f64 = 12.5;
/// A smaller piece costs more in system calls than a thread gains.
const MIN_PIECE: usize = 32 << 10;

/// How many proxy threads share a GPU's channels, from `NCCL_SOCKET_NTHREADS` and the rank's share of the cores. Each
/// should have a core, besides the caller's.
pub(crate) fn proxy_threads(chosen: Option<usize>, cores: usize) -> usize {
    /// More gain little.
    const MAX_DEFAULT: usize = 4;
    chosen.unwrap_or(cores.saturating_sub(1).min(MAX_DEFAULT)).clamp(1, MAX_PROXY_THREADS)
}

/// What every rank knows of one rank's means.
struct TcpMeans {
    /// `NCCL_SOCKET_NTHREADS`.
    chosen: Option<usize>,
    /// Its share of its interfaces' speed in Gbit/s, if they report one.
    speed: Option<f64>,
    streams: usize,
    /// Its share of the machine's cores.
    cores: usize,
}

impl TcpMeans {
    /// The caller counts as one. Half of the cores are left for the computing that a call may overlap.
    fn threads(&self, message_limit: usize) -> usize {
        let wanted =
            self.speed.map_or(self.streams, |speed| (speed / THREAD_SPEED).ceil() as usize);
        let threads = self.chosen.unwrap_or(wanted.min(self.cores / 2));
        threads.min(message_limit / MIN_PIECE).clamp(1, MAX_ADDRESSES)
    }
}

/// For large messages of host memory.
pub(crate) struct TcpThreads {
    /// By rank.
    counts: Vec<u8>,
    own: u8,
    pub helpers: Arc<Helpers>,
}

impl TcpThreads {
    /// `chosen` is each rank's setting, and `cores` gives a rank's share of its machine's.
    pub(crate) fn new(
        group: &Group,
        topology: &Topology,
        chosen: &[Option<usize>],
        cores: impl Fn(Rank) -> usize,
    ) -> Self {
        let count = |rank: Rank| {
            let (nic, peer_info) = (topology.placement(rank).nic, group.peer_info(rank));
            let neighbours = topology.hosts()[topology.host_of(rank)].iter();
            let sharers =
                neighbours.filter(|&&other| topology.placement(other).nic.id == nic.id).count();
            let allowed = peer_info.cores.iter().map(|word| word.count_ones() as usize).sum();
            let means = TcpMeans {
                chosen: chosen[rank],
                speed: nic.speed.map(|speed| speed / sharers as f64),
                streams: peer_info.streams().into(),
                cores: cores(rank).min(allowed),
            };
            means.threads(message_limit(topology)) as u8
        };
        let counts: Vec<_> = (0..group.size()).map(count).collect();
        let own = counts[group.rank()];
        // A container's quota may allow fewer cores than its ranks can see.
        let quota = || std::thread::available_parallelism().map_or(1, usize::from);
        let running = if own > 1 && chosen[group.rank()].is_none() {
            quota().min(own.into())
        } else {
            own.into()
        };
        Self { counts, own, helpers: Helpers::new(running - 1) }
    }

    /// For the link with `peer`. Both ends get the same number.
    pub(crate) fn with(&self, peer: Rank) -> usize {
        self.own.min(self.counts[peer]).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fast_link_with_free_cores_gets_threads() {
        for (speed, streams, cores, threads) in [
            (Some(10.0), 1, 64, 1),
            (Some(25.0), 1, 64, 2),
            (Some(100.0), 4, 64, 8),
            (Some(400.0), 8, 6, 3),
            (Some(100.0), 4, 2, 1),
            (None, 1, 64, 1),
            (None, 4, 64, 4),
        ] {
            let means = TcpMeans { chosen: None, speed, streams, cores };
            assert_eq!([256 << 10, 32 << 10].map(|limit| means.threads(limit)), [threads, 1]);
        }
    }
}
