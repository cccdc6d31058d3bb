//! Reads an algorithm's work and traffic off its schedules, and turns them into a time.

use std::collections::HashMap;

use allring_base::{Algorithm, Collective, Rank, Transport};

use super::prices::{
    COLD_BYTES, COLD_SURCHARGE, CONTEXT_SWITCH, GPU_BYTE, GPU_STEP, OWN_BYTE, Port, SHARING,
    STALLS, costs, message_limit, port, tiling,
};
use crate::{DEPTH, Form, MAX_FAN_OUT, Plan, Problem, Schedule, Step, Topology, Widening};

/// Up to this many ranks, all are looked at.
const ALL_RANKS: usize = 64;

/// Otherwise this many of each sampled host.
const SAMPLE: usize = 8;

/// One algorithm with one root. Times are in nanoseconds, and a byte is one of the call's larger buffer.
pub(super) struct Profile {
    /// Peers of the median rank, or of the busiest if every rank can be that one in turn.
    pub fan_out: usize,
    /// Processor time of the busiest rank.
    work: Work,
    /// For a byte on the busiest port.
    wire: f64,
    /// What the busiest port idles for a byte, after the first batch of tiles.
    stalls: f64,
    /// Of the longest path.
    latency: f64,
    /// For a byte of a message on the hops that idle while the first is on its way: processor time, and
    /// time on a NIC that all channels share.
    filling: [f64; 2],
    /// A block's share of the buffer.
    block: f64,
    /// Any rank's schedule, for the size of its tiles, and the widening of its widest value.
    shape: (Schedule, usize),
    /// Whether tiles follow each other with no pause, so that processors and links work at once.
    streams: bool,
}

#[derive(Clone, Copy, Default)]
struct Work {
    per_tile: f64,
    per_byte: f64,
}

/// Whether processors are all that a call can wait for.
pub(super) fn in_one_memory(topology: &Topology) -> bool {
    topology.hosts().len() == 1 && !topology.on_gpus()
}

impl Profile {
    pub(super) fn new(
        problem: Problem,
        algorithm: Algorithm,
        topology: &Topology,
        widening: Widening,
    ) -> Option<Self> {
        let plan = Plan::new(problem, algorithm, topology, widening)?;
        let (rooted, first) = (problem.collective.has_root(), plan.schedule(0)?);
        let exchanges = problem.collective.pattern() == Collective::AllToAll;
        let blocks = if exchanges { topology.size() } else { first.blocks } as f64;
        let (mut work, mut fan_outs) = (Work::default(), Vec::new());
        let mut ports = HashMap::<(Port, usize), f64>::new();
        for (rank, stands_for) in sample(topology) {
            let schedule = plan.schedule(rank)?;
            let load = Load { topology, rank, widening, blocks };
            let own = load.work(&schedule);
            work.per_tile = work.per_tile.max(own.per_tile);
            work.per_byte = work.per_byte.max(own.per_byte);
            for (way, peer, share) in schedule.steps.iter().flat_map(|step| load.messages(step)) {
                if let Some((port, byte)) = port(topology, rank, peer) {
                    let ranks = if matches!(port, Port::Nic(..)) { stands_for } else { 1.0 };
                    *ports.entry((port, way)).or_default() += share * byte * ranks;
                }
            }
            fan_outs.push(schedule.peers().len());
        }
        fan_outs.sort_unstable();
        let busiest_counts = rooted && !in_one_memory(topology);
        let fan_out =
            fan_outs[if busiest_counts { fan_outs.len() - 1 } else { fan_outs.len() / 2 }];

        let (hosts, crowding) = (topology.hosts().len(), topology.oversubscription);
        let (wire, slowest) =
            (ports.into_values().fold(0.0, f64::max), costs(topology.slowest_transport()));
        let switches = if crowding > 1.0 { CONTEXT_SWITCH * crowding } else { 0.0 };
        let hop = if topology.on_gpus() { slowest.latency + GPU_STEP } else { slowest.latency };
        let nic_byte = if hosts > 1 { 8.0 / topology.slowest_nic() } else { 0.0 };
        let pipelined = rooted || first.lag > 0;
        let on_tcp = hosts > 1 && topology.remote_transport == Transport::Tcp;
        // In a tree, even of an all-reduce, one level works at a time.
        let in_turn = pipelined || algorithm == Algorithm::Tree && !in_one_memory(topology);
        let idle_hops = if in_turn { first.rounds.saturating_sub(1) } else { 0 };
        let bursts = on_tcp && algorithm == Algorithm::Direct && !rooted;
        // Each of several connections is paced on its own, which takes processor time and leaves gaps.
        let shared = on_tcp && algorithm != Algorithm::Ring && !rooted;
        let sharing = if shared { SHARING * (hosts - 2).min(MAX_FAN_OUT) as f64 } else { 0.0 };
        // TCP's pacing slows each stage's connections, which are used in bursts. On 20 hosts with BBR that
        // took twice as long as recursive halving.
        let paced = on_tcp && plan.is_staged() && !topology.on_gpus();
        let (sharing, widest) = (if paced { 2.0 } else { sharing }, widening.widest(&first));
        Some(Self {
            fan_out,
            work: Work { per_tile: work.per_tile * crowding, per_byte: work.per_byte * crowding },
            wire: wire * (1.0 + sharing),
            stalls: if bursts { STALLS * hosts.saturating_sub(2) as f64 * wire } else { 0.0 },
            latency: first.rounds as f64 * (hop + switches),
            filling: [2.0 * slowest.byte, nic_byte].map(|byte| idle_hops as f64 * byte),
            block: 1.0 / blocks,
            streams: pipelined || algorithm == Algorithm::Ring,
            shape: (Schedule { steps: Vec::new(), ..first }, widest),
        })
    }

    pub(super) fn time(&self, topology: &Topology, bytes: usize) -> f64 {
        let (bytes, limit) = (bytes as f64, message_limit(topology) as f64);
        if in_one_memory(topology) {
            let leading = self.filling[0] * bytes.min(limit);
            let priced = bytes + COLD_SURCHARGE * bytes.min(COLD_BYTES);
            return self.latency + self.work.per_tile + self.work.per_byte * priced + leading;
        }
        let [channels, tiles] = tiling(topology, &self.shape.0, self.shape.1, bytes * self.block)
            .map(|count| count as f64);
        let work = tiles * self.work.per_tile + self.work.per_byte * bytes / channels;
        let wire = self.wire * bytes;
        let latency = self.latency
            + (self.filling[0] / channels + self.filling[1]) * bytes * self.block / tiles;
        if self.streams {
            // The lesser of the two is hidden, but for its first tile.
            return latency + work.max(wire) + work.min(wire) / tiles;
        }
        let batches = (tiles / DEPTH as f64).ceil();
        batches * latency + work + wire + self.stalls * bytes * (1.0 - 1.0 / batches)
    }
}

/// The ranks to look at, and how many of its host's each stands for. The first, the last and the largest
/// host are sampled, since the root and the odd one out do the most.
fn sample(topology: &Topology) -> Vec<(Rank, f64)> {
    if topology.size() <= ALL_RANKS && !in_one_memory(topology) {
        return (0..topology.size()).map(|rank| (rank, 1.0)).collect();
    }
    let hosts = topology.hosts();
    let largest = (0..hosts.len()).max_by_key(|&host| hosts[host].len()).unwrap_or(0);
    let mut sampled = vec![0, largest, topology.host_of(topology.size() - 1)];
    sampled.sort_unstable();
    sampled.dedup();
    let of_host = |host: &Vec<Rank>| {
        let mut ranks: Vec<_> = host.iter().copied().step_by(host.len().div_ceil(SAMPLE)).collect();
        ranks.extend(host.last().filter(|last| !ranks.contains(last)));
        let stands_for = host.len() as f64 / ranks.len() as f64;
        ranks.into_iter().map(move |rank| (rank, stands_for))
    };
    sampled.into_iter().flat_map(|host| of_host(&hosts[host])).collect()
}

/// Prices one rank's steps.
struct Load<'a> {
    topology: &'a Topology,
    rank: Rank,
    widening: Widening,
    /// In the larger buffer.
    blocks: f64,
}

impl Load<'_> {
    /// The size of a step's value over that of the buffer.
    fn share(&self, step: &Step, form: Form) -> f64 {
        (step.blocks.len() * self.widening.of_form(form)) as f64 / self.blocks
    }

    /// Each message's way (0 is out, 1 is in), peer and share.
    fn messages(&self, step: &Step) -> impl Iterator<Item = (usize, Rank, f64)> {
        let sent = step.receivers().map(|peer| (0, peer, step.form));
        let received = step.sources.iter().filter_map(|s| Some((1, s.place.peer()?, s.form)));
        sent.chain(received).map(|(way, peer, form)| (way, peer, self.share(step, form)))
    }

    fn work(&self, schedule: &Schedule) -> Work {
        let mut work = Work::default();
        for step in &schedule.steps {
            match self.topology.on_gpus() {
                true => self.add_gpu_step(step, &mut work),
                false => self.add_host_step(step, &mut work),
            }
        }
        work
    }

    fn add_host_step(&self, step: &Step, work: &mut Work) {
        let places = step.sources.iter().map(|source| &source.place).chain(&step.sinks);
        let passes = places.filter(|place| place.peer().is_none()).count() + step.sources.len() - 1;
        work.per_byte += passes as f64 * self.share(step, Form::Finished) * OWN_BYTE;
        let multicasts = step.multicasts(self.topology, self.rank);
        for (way, peer, share) in self.messages(step) {
            let transport = self.topology.transport(self.rank, peer);
            // A multicast is written once.
            let part = match way == 0 && multicasts && transport == Transport::Shm {
                true => 1.0 / (self.topology.multicast_group(self.rank).len() - 1) as f64,
                false => 1.0,
            };
            work.per_tile += part * costs(transport).message;
            work.per_byte += part * share * costs(transport).byte;
        }
    }

    /// A thread block reads and writes at once. A proxy thread handles its messages to other hosts.
    fn add_gpu_step(&self, step: &Step, work: &mut Work) {
        let read: f64 = step.sources.iter().map(|source| self.share(step, source.form)).sum();
        let written = step.sinks.len() as f64 * self.share(step, step.form);
        let remote =
            |&(_, peer, _): &_| self.topology.host_of(peer) != self.topology.host_of(self.rank);
        let proxied = self.messages(step).filter(remote).count() as f64;
        work.per_tile += GPU_STEP + proxied * costs(self.topology.remote_transport).message;
        work.per_byte += read.max(written) * GPU_BYTE;
    }
}
