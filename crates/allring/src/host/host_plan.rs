//! A schedule, with what the host's executor works out from it once.

use std::cell::Cell;

use allring_base::{Algorithm, Collective, Rank, Transport};
use allring_plan::{Form, Place, Schedule, Step, Topology};

pub(super) struct HostPlan {
    pub algorithm: Algorithm,
    pub schedule: Schedule,
    /// By step.
    pub hints: Vec<StepHints>,
    pub peers: Vec<Rank>,
    /// The peers that it sends to.
    pub receivers: Vec<Rank>,
    /// Those of them whose links may need flushing after a copy.
    pub networked_receivers: Vec<Rank>,
    /// Whether the links to all its peers have been opened.
    pub is_connected: Cell<bool>,
    pub reads_output: bool,
    /// Whether a call of one tile can take the fast path.
    pub has_fast_path: bool,
}

pub(super) struct StepHints {
    /// Whether it sends one piece to all the other ranks of this host.
    pub multicasts: bool,
    pub receivers: Vec<Rank>,
    /// Those that neither a multicast nor a reference reaches.
    pub networked_receivers: Vec<Rank>,
    pub writes_output: bool,
    /// The buffer from which its receivers can read its piece.
    pub zero_copy_source: Option<Place>,
    /// The peers whose messages this step and the next few take, before anything more is sent.
    pub awaited: Vec<Rank>,
    /// Whether the step before it awaits them too.
    pub continues_wait: bool,
}

impl HostPlan {
    /// Nothing is sent by reference unless the schedule is a whole `collective`.
    pub(super) fn new(
        algorithm: Algorithm,
        schedule: Schedule,
        collective: Option<Collective>,
        (topology, rank): (&Topology, Rank),
    ) -> Self {
        let steps = &schedule.steps;
        let mut receivers: Vec<_> = steps.iter().flat_map(|step| step.receivers()).collect();
        receivers.sort_unstable();
        receivers.dedup();
        let zero_copy_sources = collective.map(|collective| schedule.zero_copy_sources(collective));
        // The peer after the last rank is the aggregator.
        let is_networked = |&peer: &Rank| {
            peer == topology.size() || topology.transport(rank, peer) != Transport::Shm
        };
        let only_receives = |step: &Step| step.receivers().next().is_none();
        let hints = steps.iter().enumerate().map(|(index, step)| {
            let later = steps[index..].windows(2).take_while(|pair| only_receives(&pair[0]));
            let later = later.take(MAX_AWAITED).flat_map(|pair| pair[1].senders());
            let receives = |step: &Step| step.senders().next().is_some();
            StepHints {
                multicasts: step.multicasts(topology, rank),
                receivers: step.receivers().collect(),
                networked_receivers: step.receivers().filter(is_networked).collect(),
                writes_output: step.sinks.contains(&Place::Output),
                zero_copy_source: zero_copy_sources
                    .as_ref()
                    .filter(|_| !step.receivers().all(|peer| is_networked(&peer)))
                    .and_then(|zero_copy_sources| zero_copy_sources[index].clone()),
                awaited: if receives(step) {
                    step.senders().chain(later).collect()
                } else {
                    Vec::new()
                },
                continues_wait: steps[..index]
                    .last()
                    .is_some_and(|last| only_receives(last) && receives(last)),
            }
        });
        Self {
            algorithm,
            hints: hints.collect(),
            peers: schedule.peers(),
            networked_receivers: receivers.iter().copied().filter(is_networked).collect(),
            is_connected: Cell::new(false),
            receivers,
            reads_output: schedule.reads_output(),
            has_fast_path: has_fast_path(&schedule),
            schedule,
        }
    }
}

/// A core has about this many cache misses in flight.
const MAX_AWAITED: usize = 16;

/// Whether every step moves one block of elements, and reduces, if at all, into the output.
fn has_fast_path(schedule: &Schedule) -> bool {
    let plain = |step: &Step| {
        step.blocks.len() == 1
            && step.sources.iter().all(|source| source.form != Form::Partial)
            && (step.sources.len() == 1
                || step.form == Form::Finished && step.sinks.contains(&Place::Output))
    };
    schedule.lag == 0
        && schedule.cells == 0
        && schedule.width == 1
        && schedule.min_tiles == 1
        && schedule.steps.iter().all(plain)
}
