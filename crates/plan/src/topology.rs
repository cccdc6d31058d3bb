//! Where the ranks are. Every rank builds the same topology, so every rank makes the same choices.

use std::collections::HashMap;
use std::ops::Range;

use allring_base::{Rank, Transport};

use crate::order;

/// Where one rank runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// Equal for ranks that can share memory.
    pub host: u64,
    /// The PCI address of the rank's GPU. GPUs behind one switch have neighbouring addresses.
    pub gpu: Option<u64>,
    /// Equal for the GPUs of a host that can map each other's memory.
    pub island: u64,
    pub nic: Nic,
}

/// The network interface through which a rank reaches other hosts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nic {
    /// Equal for the ranks of a host that share it.
    pub id: u64,
    /// In Gbit/s, if known.
    pub speed: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Topology {
    placements: Vec<Placement>,
    on_gpus: bool,
    host_of: Vec<usize>,
    hosts: Vec<Vec<Rank>>,
    ring: Vec<Rank>,
    island_of: Vec<usize>,
    islands: Vec<Vec<Rank>>,
    /// Where each host's islands start, and where the last one's end.
    first_islands: Vec<usize>,
    nic_of: Vec<usize>,
    /// What ranks of one host use, and what the others do.
    pub local_transport: Transport,
    pub remote_transport: Transport,
    /// Ranks per core on the busiest machine, at least 1.
    pub oversubscription: f64,
    /// In Gbit/s, from a GPU to the others of its island. That of an H100's NVLink, unless it is set.
    pub peer_speed: f64,
    /// How many proxy threads serve each GPU.
    pub proxy_threads: usize,
}

/// Divides `ranks` by a key, in the order of their first ranks.
fn grouped(ranks: impl IntoIterator<Item = Rank>, key: impl Fn(Rank) -> u64) -> Vec<Vec<Rank>> {
    let (mut numbers, mut groups) = (HashMap::new(), Vec::new());
    for rank in ranks {
        let group = *numbers.entry(key(rank)).or_insert(groups.len());
        groups.resize(numbers.len(), Vec::new());
        groups[group].push(rank);
    }
    groups
}

/// Gives each rank the index of its group.
fn number(groups: &[Vec<Rank>], numbers: &mut [usize]) {
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&rank| numbers[rank] = index);
    }
}

impl Topology {
    pub fn new(placements: &[Placement]) -> Self {
        let hosts = grouped(0..placements.len(), |rank| placements[rank].host);
        let (mut host_of, mut nic_of) = (vec![0; placements.len()], vec![0; placements.len()]);
        number(&hosts, &mut host_of);
        for host in &hosts {
            number(&grouped(host.iter().copied(), |rank| placements[rank].nic.id), &mut nic_of);
        }
        let mut ring: Vec<Rank> = (0..placements.len()).collect();
        ring.sort_by_key(|&rank| (host_of[rank], placements[rank].gpu));
        Self {
            placements: placements.to_vec(),
            on_gpus: false,
            island_of: host_of.clone(),
            islands: hosts.clone(),
            first_islands: (0..=hosts.len()).collect(),
            nic_of,
            host_of,
            hosts,
            ring,
            local_transport: Transport::Shm,
            remote_transport: Transport::Tcp,
            oversubscription: 1.0,
            peer_speed: 2960.0,
            proxy_threads: 4,
        }
    }

    /// A topology without GPUs, from each rank's host.
    pub fn of_hosts(hosts: impl IntoIterator<Item = u64>) -> Self {
        let placements: Vec<_> =
            hosts.into_iter().map(|host| Placement { host, ..Placement::default() }).collect();
        Self::new(&placements)
    }

    /// The most channels that GPUs run a schedule in.
    pub fn gpu_channels(&self) -> usize {
        /// Enough thread blocks to feed eight NICs' worth of data through NVLink, or to fill sockets.
        const RDMA: usize = 16;
        const SOCKETS: usize = 8;
        /// With more, the data that a proxy thread copies falls out of its cache.
        const SOCKETS_PER_THREAD: usize = 2;
        match self.remote_transport {
            Transport::Verbs | Transport::Plugin => RDMA,
            _ if self.hosts.len() == 1 => RDMA,
            _ => SOCKETS.min(SOCKETS_PER_THREAD * self.proxy_threads),
        }
    }

    /// The same ranks, for plans that their GPUs run.
    #[must_use]
    pub fn for_gpus(&self) -> Self {
        let (mut islands, mut first_islands) = (Vec::new(), vec![0]);
        for host in &self.hosts {
            let own = grouped(host.iter().copied(), |rank| self.placements[rank].island);
            // A lone GPU would leave its host with one rail.
            let whole = own.iter().any(|island| island.len() == 1);
            islands.extend(if whole { vec![host.clone()] } else { own });
            first_islands.push(islands.len());
        }
        let mut island_of = vec![0; self.size()];
        number(&islands, &mut island_of);
        let others = Self { on_gpus: true, oversubscription: 1.0, ..self.clone() };
        Self { island_of, islands, first_islands, ..others }
    }

    /// The same, with every NIC at `speed` Gbit/s.
    #[must_use]
    pub fn at_speed(mut self, speed: f64) -> Self {
        self.placements.iter_mut().for_each(|placement| placement.nic.speed = Some(speed));
        self
    }

    pub fn on_gpus(&self) -> bool {
        self.on_gpus
    }

    pub fn placement(&self, rank: Rank) -> &Placement {
        &self.placements[rank]
    }

    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    /// Each host's ranks, ascending.
    pub fn hosts(&self) -> &[Vec<Rank>] {
        &self.hosts
    }

    /// An index into [`Self::hosts`].
    pub fn host_of(&self, rank: Rank) -> usize {
        self.host_of[rank]
    }

    /// The ranks that share a segment with `rank`, itself included, or none. Two ranks need only their link.
    pub fn multicast_group(&self, rank: Rank) -> &[Rank] {
        let host = &self.hosts[self.host_of[rank]];
        let shares = self.local_transport == Transport::Shm && !self.on_gpus && host.len() > 2;
        if shares { host } else { &[] }
    }

    /// The groups that reduce among themselves first, host by host. For host memory they are the hosts.
    pub fn islands(&self) -> &[Vec<Rank>] {
        &self.islands
    }

    /// An index into [`Self::islands`].
    pub fn island_of(&self, rank: Rank) -> usize {
        self.island_of[rank]
    }

    pub(crate) fn islands_of(&self, host: usize) -> Range<usize> {
        self.first_islands[host]..self.first_islands[host + 1]
    }

    /// The place of the rank's NIC among those of its host.
    pub(crate) fn nic_of(&self, rank: Rank) -> usize {
        self.nic_of[rank]
    }

    /// In Gbit/s. One that does not say is taken to be a slow one of its kind.
    pub(crate) fn nic_speed(&self, rank: Rank) -> f64 {
        let usual = if self.remote_transport == Transport::Tcp { 10.0 } else { 100.0 };
        self.placements[rank].nic.speed.filter(|&speed| speed > 0.0).unwrap_or(usual)
    }

    pub(crate) fn slowest_nic(&self) -> f64 {
        (0..self.size()).map(|rank| self.nic_speed(rank)).fold(f64::INFINITY, f64::min)
    }

    /// The rank at each ring position: the ring enters each host once, and visits its GPUs in order.
    pub fn ring(&self) -> &[Rank] {
        &self.ring
    }

    /// The size of the largest subtrees of the fixed order that each lie within a host.
    pub fn local_subtree(&self) -> usize {
        let is_local = |&size: &usize| {
            self.host_of.chunks(size).all(|ranks| ranks.iter().all(|&host| host == ranks[0]))
        };
        (0..=order::levels(self.size()))
            .map(|level| 1 << level)
            .take_while(is_local)
            .last()
            .unwrap_or(1)
    }

    pub fn transport(&self, one: Rank, other: Rank) -> Transport {
        if self.host_of[one] == self.host_of[other] {
            self.local_transport
        } else {
            self.remote_transport
        }
    }

    /// The slowest transport between any two ranks.
    pub fn slowest_transport(&self) -> Transport {
        if self.hosts.len() == 1 { self.local_transport } else { self.remote_transport }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_groups_hosts_and_follows_the_pci_order() {
        let placements = [(7, 9), (3, 2), (7, 1), (3, 5)].map(|(host, gpu)| Placement {
            host,
            gpu: Some(gpu),
            ..Placement::default()
        });
        assert_eq!(Topology::new(&placements).ring(), [2, 0, 1, 3]);
    }
}
