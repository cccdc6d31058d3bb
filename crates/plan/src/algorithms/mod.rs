//! Each algorithm's schedules, one algorithm to a file.
//!
//! Those that can reduce-scatter and all-gather share one shape: there is a block for each rank,
//! rank `r` *owns* block `r`, and all-reduce is the one followed by the other.

mod aggregated;
mod direct;
mod doubling;
mod halving;
mod phases;
mod ring;
mod tree;
mod two_level;

use allring_base::{Algorithm, Collective, Keyword, Rank};

pub use self::aggregated::aggregated_all_reduce;
pub(crate) use self::direct::LEADERS;
use self::phases::in_phases;
use self::two_level::TwoLevel;
use crate::builder::{Builder, SubtreeValue};
use crate::{Place, Schedule, Topology, Widening};

/// The algorithms that have schedules.
pub const SCHEDULED: &[Algorithm] = &{
    let (mut scheduled, mut index) = ([Algorithm::Switch; Algorithm::ALL.len() - 1], 0);
    while index < scheduled.len() {
        scheduled[index] = Algorithm::ALL[index + (index >= Algorithm::Switch as usize) as usize];
        index += 1;
    }
    scheduled
};

/// Everything that decides a schedule, apart from the algorithm and the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub collective: Collective,
    pub root: Rank,
    /// Whether a reduction must be deterministic, and so keep the fixed order.
    pub ordered: bool,
}

/// One algorithm's solution of a problem, from which each rank's schedule is built.
pub struct Plan<'a> {
    problem: Problem,
    algorithm: Algorithm,
    topology: &'a Topology,
    two_level: Option<TwoLevel<'a>>,
}

impl<'a> Plan<'a> {
    /// Either this or every rank's schedule is `None` if the algorithm cannot solve the problem.
    /// `widening` only decides which routes are cheap.
    pub fn new(
        problem: Problem,
        algorithm: Algorithm,
        topology: &'a Topology,
        widening: Widening,
    ) -> Option<Self> {
        use Collective as C;
        let routed = matches!(
            problem.collective.pattern(),
            C::AllReduce | C::ReduceScatter | C::AllGather | C::Broadcast | C::Reduce
        );
        let two_level = match algorithm {
            Algorithm::TwoLevel if routed => Some(TwoLevel::new(problem, topology, widening)?),
            _ => None,
        };
        Some(Self { problem, algorithm, topology, two_level })
    }

    /// Whether it reduces between hosts in stages, each of which waits for the one before.
    pub(crate) fn is_staged(&self) -> bool {
        self.two_level.as_ref().is_some_and(|two_level| two_level.staged)
    }

    pub fn schedule(&self, rank: Rank) -> Option<Schedule> {
        match &self.two_level {
            Some(two_level) if self.topology.size() > 1 => Some(two_level.schedule(rank)),
            Some(_) => Some(alone(self.problem.collective)),
            None => unrouted(self.problem, self.algorithm, self.topology, rank),
        }
    }
}

/// Builds `rank`'s schedule, or returns `None`, on every rank, if the algorithm cannot solve the
/// problem.
pub fn schedule(
    problem: Problem,
    algorithm: Algorithm,
    topology: &Topology,
    rank: Rank,
) -> Option<Schedule> {
    Plan::new(problem, algorithm, topology, Widening::NONE)?.schedule(rank)
}

/// The schedules that a rank can write without planning for the others.
fn unrouted(
    problem: Problem,
    algorithm: Algorithm,
    topology: &Topology,
    rank: Rank,
) -> Option<Schedule> {
    use Collective as C;
    let Problem { root, ordered, .. } = problem;
    let collective = problem.collective.pattern();
    let size = topology.size();
    let b = Builder::new(rank, size);
    if algorithm == Algorithm::Ring && ordered && collective.reduces() {
        return None;
    }
    let schedule = match (algorithm, collective) {
        (Algorithm::OneShot, C::AllReduce | C::Barrier) => direct::one_shot(b),
        (Algorithm::MultiLeader, C::AllReduce) => direct::multi_leader(b),
        (Algorithm::Doubling, C::AllReduce | C::Barrier) => doubling::all_reduce(b),
        (Algorithm::Tree, C::AllReduce | C::Barrier) => tree::all_reduce(b),
        (Algorithm::Tree, C::Broadcast) => tree::broadcast(b, root),
        (Algorithm::Tree, C::Reduce) => tree::reduce(b, root),
        (Algorithm::Ring, C::Broadcast) => ring::broadcast(b, topology, root),
        (Algorithm::Ring, C::Reduce) => ring::reduce(b, topology, root),
        (Algorithm::Direct, C::Broadcast) => direct::broadcast(b, root),
        (Algorithm::Direct, C::Reduce) => direct::reduce(b, root),
        (Algorithm::Direct, C::Gather) => direct::gather(b, root),
        (Algorithm::Direct, C::Scatter) => direct::scatter(b, root),
        (Algorithm::Direct, C::AllToAll) => direct::all_to_all(b),
        (Algorithm::Direct, _) => in_phases(b, collective, &direct::Direct)?,
        (Algorithm::Halving, _) => in_phases(b, collective, &halving::Halving { size })?,
        (Algorithm::Ring, _) => in_phases(b, collective, &ring::Ring::new(topology, rank))?,
        // Only the two ends know the length of an uneven block, so no other rank can forward it.
        (Algorithm::TwoLevel, C::AllToAll) if !problem.collective.is_uneven() => {
            two_level::all_to_all::schedule(b, topology)
        }
        _ => return None,
    };
    Some(if size == 1 { alone(collective) } else { schedule })
}

/// With one rank every collective takes the input to the output.
fn alone(collective: Collective) -> Schedule {
    let mut builder = Builder::new(0, 1);
    if collective.reduces() {
        builder.combine(&[0], [SubtreeValue::leaf(Place::Input, 0)], [Place::Output]);
    } else {
        builder.copy(&[0], Place::Input, [Place::Output]);
    }
    builder.finish(1, 1, 0)
}
