//! Picks an algorithm. The model reads each candidate's traffic off its schedules and prices it, using
//! only what all ranks know alike, so all ranks pick the same.

pub mod prices;
mod profile;

use allring_base::{Algorithm, Keyword, Rank, Transport};
use prices::{GPU_BYTE, GPU_STEP, costs, port};
use profile::{Profile, in_one_memory};

use crate::algorithms::LEADERS;
use crate::{MAX_FAN_OUT, Plan, Problem, SCHEDULED, Schedule, Topology, Widening, order};

/// Which of a model's schedules a call runs. With the root, it is the key to cache a schedule by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    pub algorithm: Algorithm,
}

impl Choice {
    pub const COUNT: usize = Algorithm::ALL.len();

    /// A number below [`Self::COUNT`].
    #[inline]
    pub fn index(self) -> usize {
        self.algorithm as usize
    }
}

/// The fastest algorithm for one problem, at every size and for every root.
#[derive(Clone, Debug)]
pub struct CostModel {
    problem: Problem,
    widening: Widening,
    /// By the number of bits in the size.
    best: [Algorithm; usize::BITS as usize + 1],
}

/// An algorithm's profile for each root that is priced.
struct Candidate(Algorithm, Vec<Profile>);

impl Candidate {
    /// The first and the last rank stand for all roots, since the tree is fullest at one end and has its
    /// odd ones out at the other.
    fn new(
        problem: Problem,
        algorithm: Algorithm,
        topology: &Topology,
        widening: Widening,
    ) -> Option<Self> {
        let count = if problem.collective.has_root() && !in_one_memory(topology) { 2 } else { 1 };
        let roots = [0, topology.size() - 1].into_iter().take(count);
        let profile =
            |root| Profile::new(Problem { root, ..problem }, algorithm, topology, widening);
        Some(Self(algorithm, roots.map(profile).collect::<Option<_>>()?))
    }

    fn fan_out(&self) -> usize {
        self.1.iter().map(|profile| profile.fan_out).max().unwrap_or(0)
    }

    fn time(&self, topology: &Topology, bytes: usize) -> f64 {
        self.1.iter().map(|profile| profile.time(topology, bytes)).fold(0.0, f64::max)
    }
}

impl CostModel {
    /// A `forced` algorithm is the only candidate if it can solve the problem.
    pub fn new(
        problem: Problem,
        topology: &Topology,
        widening: Widening,
        forced: Option<Algorithm>,
    ) -> Self {
        let candidate = |&algorithm| Candidate::new(problem, algorithm, topology, widening);
        let mut found: Vec<_> = forced.iter().filter_map(candidate).collect();
        if found.is_empty() {
            let useful = SCHEDULED.iter().filter(|algorithm| match algorithm {
                Algorithm::TwoLevel => topology.islands().len() > 1,
                // A leader has a link to every rank.
                Algorithm::MultiLeader => {
                    in_one_memory(topology)
                        && (LEADERS..=MAX_FAN_OUT).contains(&(topology.size() - 1))
                }
                _ => true,
            });
            found = useful.filter_map(candidate).collect();
        }
        let fewest = found.iter().map(Candidate::fan_out).min().unwrap_or(0);
        let allowed = MAX_FAN_OUT.max(2 * order::levels(topology.size()) as usize).max(fewest);
        // Two-level limits its own peers on other hosts.
        let small_islands = topology.islands().iter().all(|island| island.len() <= MAX_FAN_OUT);
        found.retain(|one| {
            one.fan_out() <= allowed || one.0 == Algorithm::TwoLevel && small_islands
        });
        // Ties go to the earlier algorithm.
        let best = std::array::from_fn(|bits| {
            let time = |one: &Candidate| one.time(topology, 1 << bits.saturating_sub(1));
            let fastest = found.iter().min_by(|one, other| time(one).total_cmp(&time(other)));
            fastest.map_or(Algorithm::Direct, |found| found.0)
        });
        Self { problem, widening, best }
    }

    /// The algorithm for a call whose larger buffer has `bytes` bytes.
    #[inline]
    pub fn pick(&self, bytes: usize) -> Algorithm {
        self.best[(usize::BITS - bytes.leading_zeros()) as usize]
    }

    /// The schedule for a call whose larger buffer has `bytes` bytes.
    #[inline]
    pub fn choose(&self, bytes: usize) -> Choice {
        Choice { algorithm: self.pick(bytes) }
    }

    /// Builds `rank`'s part of a choice, in the topology that the model was made for. `None`, on every
    /// rank, if no algorithm can solve the problem.
    pub fn schedule(
        &self,
        choice: Choice,
        root: Rank,
        topology: &Topology,
        rank: Rank,
    ) -> Option<Schedule> {
        let problem = Problem { root, ..self.problem };
        Plan::new(problem, choice.algorithm, topology, self.widening)?.schedule(rank)
    }
}

/// The nanoseconds that the model expects `algorithm` to take, if it can solve the problem.
pub fn predict(
    problem: Problem,
    algorithm: Algorithm,
    topology: &Topology,
    widening: Widening,
    bytes: usize,
) -> Option<f64> {
    Some(Candidate::new(problem, algorithm, topology, widening)?.time(topology, bytes))
}

/// The nanoseconds that the model expects a message between two ranks to take.
pub fn predict_message(topology: &Topology, rank: Rank, peer: Rank, bytes: usize) -> f64 {
    let transport =
        costs(if rank == peer { Transport::Shm } else { topology.transport(rank, peer) });
    let wire = port(topology, rank, peer).map_or(0.0, |(_, byte)| byte);
    let (step, work) = match topology.on_gpus() {
        true => (GPU_STEP, GPU_BYTE / topology.gpu_channels() as f64),
        false => (transport.message, transport.byte),
    };
    transport.latency + step + wire.max(work) * bytes as f64
}

/// Whether an all-reduce through an aggregator would beat `rival`. Each local subtree sends once,
/// with values `widening` times the size of an element, and a barrier follows. The aggregator is taken
/// to keep up.
pub fn aggregation_pays(
    topology: &Topology,
    rival: (Problem, Algorithm),
    bytes: usize,
    widening: usize,
) -> bool {
    /// Headers, and processor time for a byte through UDP, both ways.
    const OVERHEAD: f64 = 1.04;
    const UDP_BYTE: f64 = 0.25;
    let subtree = topology.local_subtree();
    let workers =
        topology.hosts().iter().map(|ranks| ranks.len().div_ceil(subtree)).max().unwrap_or(1);
    let inside = 4.0 * f64::from(order::levels(subtree)) * costs(topology.local_transport).byte;
    let work = (UDP_BYTE + inside) * topology.oversubscription;
    let wire = (workers * widening) as f64 * OVERHEAD * 8.0 / topology.slowest_nic();
    let predict = |algorithm, bytes| predict(rival.0, algorithm, topology, Widening::NONE, bytes);
    let barrier = predict(Algorithm::Doubling, 1).unwrap_or(f64::MAX);
    let time = barrier + 2.0 * costs(Transport::Tcp).latency + work.max(wire) * bytes as f64;
    topology.hosts().len() > 1 && predict(rival.1, bytes).is_some_and(|rival| time < rival)
}
