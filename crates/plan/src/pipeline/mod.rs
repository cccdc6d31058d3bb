//! The two-level all-reduce for large buffers, in the fixed order.
//!
//! The data is cut into *slices*, each with its own route between the hosts, so that the links
//! share the load even where a host holds several subtrees. Routes have several hops, so steps lag
//! behind each other and no link waits for a tile to finish. Each slice has a block in each *lane*,
//! and a lane is served by one rank of every host, its *delegate*.

mod balance;
mod route;
mod timetable;

use balance::Routing;
use route::{Node, Origin, Transfer};
use timetable::{Entry, Task, Timetable};

use crate::Place::{Input, Output, Peer};
use crate::builder::{Builder, Value};
use crate::{Rank, Schedule, Topology};

/// Beyond these, routing would take more than milliseconds, and a rank would have too many peers.
const MOST_HOSTS: usize = 16;
const MOST_NODES: usize = 256;

/// A rank's scratch is at most this many messages of the largest size.
const SCRATCH_MESSAGES: usize = 32;

/// Links idle while a pipeline fills and drains, for about a beat for each hop after the second.
const TILES_PER_HOP: usize = 96;

/// What all ranks' schedules are cut from.
#[derive(Clone, Debug)]
pub struct Pipeline {
    nodes: Vec<Node>,
    timetable: Timetable,
    slices: usize,
    lanes: usize,
    busiest_link: f64,
}

impl Pipeline {
    /// `widening` is the size of a partial result over the size of an element. There is no pipeline
    /// on one host, or on very many.
    pub fn new(topology: &Topology, widening: usize) -> Option<Self> {
        let hosts = topology.hosts();
        let nodes =
            (2..=MOST_HOSTS).contains(&hosts.len()).then(|| route::nodes(topology, widening));
        let nodes = nodes.filter(|nodes| nodes.len() <= MOST_NODES)?;
        let Routing { routes, busiest } = Routing::new(&nodes, hosts.len());
        Some(Self {
            timetable: Timetable::new(&nodes, &routes),
            nodes,
            slices: routes.len(),
            lanes: hosts.iter().map(Vec::len).min()?,
            busiest_link: busiest,
        })
    }

    /// The most that any host sends or receives, over the size of the buffer.
    pub fn busiest_link(&self) -> f64 {
        self.busiest_link
    }

    /// How often data crosses the network on the longest route.
    pub(crate) fn hops(&self) -> usize {
        self.timetable.hops
    }

    /// `rank`'s schedule, in the topology that this was made for.
    pub fn schedule(&self, topology: &Topology, rank: Rank) -> Schedule {
        let mut b = Builder::new(rank, topology.size());
        let host = &topology.hosts()[topology.host_of(rank)];
        let delegates = host[..self.lanes].iter().copied().enumerate();
        let others = delegates.clone().filter(|&(_, delegate)| delegate != rank);
        let own_lane = delegates.clone().find(|&(_, delegate)| delegate == rank);
        let whole = |lane| self.blocks(lane, 0..self.slices);
        // A hop within a host takes one beat.
        let last = self.timetable.entries.iter().map(|entry| entry.lag + 1).max().unwrap_or(1);

        for (lane, delegate) in others.clone() {
            b.combine(&whole(lane), [Value::leaf(Input, rank)], [Peer(delegate)]);
        }
        if let Some((lane, _)) = own_lane {
            b.lag = 1;
            self.combine_parts(&mut b, topology, &whole(lane));
            for entry in &self.timetable.entries {
                b.lag = entry.lag + 1;
                self.carry_out(&mut b, topology, lane, entry);
            }
            b.lag = last;
            b.copy(&whole(lane), Output, host.iter().filter(|&&r| r != rank).map(|&r| Peer(r)));
        }
        b.lag = last + 1;
        for (lane, delegate) in others {
            b.copy(&whole(lane), Peer(delegate), [Output]);
        }

        let depth = last.next_power_of_two();
        let hops = self.hops();
        let plain = b.finish(self.slices * self.lanes, self.width(topology, depth), hops + 2);
        let fewest_tiles = (TILES_PER_HOP * (hops - 2)).max(1);
        Schedule { lag: last + 1, depth, fewest_tiles, ..plain }.rotated_to_start()
    }

    /// The blocks in the widest message, or more if tiles must shrink to fit the scratch.
    fn width(&self, topology: &Topology, depth: usize) -> usize {
        let local = if topology.hosts().len() < topology.size() { self.slices } else { 1 };
        let remote = self.timetable.entries.iter().map(|entry| entry.slices.len());
        let scratch = (self.most_cells(topology) * depth).div_ceil(SCRATCH_MESSAGES);
        remote.fold(local.max(scratch), usize::max)
    }

    fn blocks(&self, lane: usize, slices: impl Iterator<Item = usize>) -> Vec<usize> {
        slices.map(|slice| lane * self.slices + slice).collect()
    }

    /// Where a delegate keeps a node.
    fn value(&self, b: &mut Builder, node: usize, blocks: &[usize]) -> Value {
        let ranks = self.nodes[node].ranks.clone();
        let place = match ranks.len() {
            1 if ranks.start == b.rank => Input,
            all if all == b.size => Output,
            _ => b.scratch(node, blocks),
        };
        Value::new(place, ranks)
    }

    fn combine_parts(&self, b: &mut Builder, topology: &Topology, blocks: &[usize]) {
        for (node, Node { ranks, .. }) in self.parts(topology.host_of(b.rank)) {
            let to = self.value(b, node, blocks).place;
            if to != Input {
                let leaves: Vec<_> =
                    ranks.clone().map(|rank| Value::leaf(b.contribution(rank), rank)).collect();
                b.combine(blocks, leaves, [to]);
            }
        }
    }

    fn parts(&self, host: usize) -> impl Iterator<Item = (usize, &Node)> {
        let nodes = self.nodes.iter().enumerate();
        nodes.filter(move |(_, node)| matches!(node.origin, Origin::Part(home) if home == host))
    }

    /// Adds the step for `entry`, if it is this host's.
    fn carry_out(&self, b: &mut Builder, topology: &Topology, lane: usize, entry: &Entry) {
        let here = topology.host_of(b.rank);
        let delegate = |host: usize| Peer(topology.hosts()[host][lane]);
        let blocks = self.blocks(lane, entry.slices.iter().copied());
        match entry.task {
            Task::Send(transfer) if transfer.from == here => {
                let value = self.value(b, transfer.node, &blocks);
                b.combine(&blocks, [value], [delegate(transfer.to)]);
            }
            Task::Receive(transfer) if transfer.to == here => {
                let Value { place, ranks } = self.value(b, transfer.node, &blocks);
                b.combine(&blocks, [Value::new(delegate(transfer.from), ranks)], [place]);
            }
            Task::Combine { host, node, ref operands } if host == here => {
                let values: Vec<_> = operands.iter().map(|&n| self.value(b, n, &blocks)).collect();
                let to = self.value(b, node, &blocks).place;
                b.combine(&blocks, values, [to]);
            }
            _ => {}
        }
    }

    /// A bound on any delegate's scratch cells.
    fn most_cells(&self, topology: &Topology) -> usize {
        let hosts = 0..topology.hosts().len();
        let mut cells: Vec<_> = hosts.map(|host| self.parts(host).count() * self.slices).collect();
        for Entry { task, slices, .. } in &self.timetable.entries {
            match *task {
                Task::Receive(Transfer { node, to: host, .. })
                | Task::Combine { node, host, .. }
                    if node + 1 < self.nodes.len() =>
                {
                    cells[host] += slices.len()
                }
                _ => {}
            }
        }
        cells.into_iter().max().unwrap_or(0)
    }
}
