//! Chooses each call's schedule, and caches the ones that it has built.

use allring_base::{
    Algorithm, Collective, CollectiveArgs, ErrorKind, InternalError, Keyword, Rank, log,
};
use allring_plan::{Choice, CostModel, Problem, Schedule, Topology, Widening, message_limit};
use allring_reduce::InstructionSet;

use super::host_plan::HostPlan;
use crate::comm_info::CommInfo;

/// The cost model and the plans of one collective, with one kind of arithmetic.
struct PlanCache {
    model: CostModel,
    /// Indices of plans, by root and choice.
    plans: Vec<Option<u32>>,
}

pub(super) struct Planner {
    pub topology: Topology,
    rank: Rank,
    caches: Vec<Option<PlanCache>>,
    plans: Vec<HostPlan>,
    pub instruction_set: InstructionSet,
    pub message_limit: usize,
    /// Outputs of this many bytes would push everything else out of the cache.
    pub streaming_from: usize,
}

/// A virtual machine reports the cache of the whole socket, which its neighbours use too.
const MAX_CACHED_OUTPUT: usize = 8 << 20;

/// Plan caches for each collective: one where order is free, and one where it is fixed, for each widening.
const KINDS: usize = 2 * Widening::COUNT;

impl Planner {
    pub(super) fn new(info: &CommInfo, topology: Topology) -> Self {
        let instruction_set = InstructionSet::best();
        log!(Info, Init, info.rank(), "host reductions use {}", instruction_set.name());
        Self {
            topology,
            rank: info.rank(),
            caches: std::iter::repeat_with(|| None).take(Collective::ALL.len() * KINDS).collect(),
            plans: Vec::new(),
            instruction_set,
            message_limit: message_limit(&info.topology),
            streaming_from: (last_level_cache() / (4 * info.local_ranks)).min(MAX_CACHED_OUTPUT),
        }
    }

    #[inline]
    pub(super) fn plan(&self, index: usize) -> &HostPlan {
        &self.plans[index]
    }

    /// Adds a plan that no cost model chooses, and returns its index.
    pub(super) fn add(&mut self, algorithm: Algorithm, schedule: Schedule) -> usize {
        self.plans.push(HostPlan::new(algorithm, schedule, None, (&self.topology, self.rank)));
        self.plans.len() - 1
    }

    /// Adds a plan among `count` ranks, every `stride`th from `first` on, and returns its index.
    pub(super) fn add_among(
        &mut self,
        [first, stride, count]: [usize; 3],
        rank: Rank,
        collective: Collective,
        algorithm: Algorithm,
    ) -> usize {
        let (problem, topology) =
            (Problem { collective, root: 0, ordered: true }, Topology::of_hosts(vec![0; count]));
        let schedule =
            allring_plan::schedule(problem, algorithm, &topology, (rank - first) / stride);
        self.add(
            algorithm,
            schedule.expect("the algorithm suits the collective").renumbered(first, stride),
        )
    }

    /// Returns the index of the call's plan.
    #[inline(always)]
    pub(super) fn choose(
        &mut self,
        info: &CommInfo,
        args: &CollectiveArgs,
    ) -> Result<usize, InternalError> {
        let ordered = info.settings.is_ordered(args);
        let problem = Problem { collective: args.collective, root: args.root, ordered };
        let widening = Widening::of_call(args, ordered);
        let kind = usize::from(ordered) + 2 * widening.index();
        let cache =
            self.caches[args.collective as usize * KINDS + kind].get_or_insert_with(|| PlanCache {
                model: CostModel::new(problem, &self.topology, widening, info.settings.algorithm),
                plans: Vec::new(),
            });
        let choice = cache.model.choose(args.bytes);
        let place = args.root * Choice::COUNT + choice.index();
        if let Some(&Some(index)) = cache.plans.get(place) {
            return Ok(index as usize);
        }
        self.plans.push(build(info, &self.topology, args, &cache.model, choice)?);
        cache.plans.resize(cache.plans.len().max(place + 1), None);
        cache.plans[place] = Some(self.plans.len() as u32 - 1);
        Ok(self.plans.len() - 1)
    }
}

#[cold]
fn build(
    info: &CommInfo,
    topology: &Topology,
    args: &CollectiveArgs,
    model: &CostModel,
    choice: Choice,
) -> Result<HostPlan, InternalError> {
    let CollectiveArgs { collective, bytes, data_type, .. } = *args;
    let algorithm = choice.algorithm;
    let schedule = model.schedule(choice, args.root, topology, info.rank()).ok_or_else(|| {
        InternalError::new(ErrorKind::Unsupported, format!("no algorithm can run {collective}"))
    })?;
    let transport = topology.slowest_transport();
    log!(
        Info,
        Tuning,
        info.rank(),
        "{collective} of {bytes} bytes of {data_type} uses {algorithm} via {transport}"
    );
    Ok(HostPlan::new(algorithm, schedule, Some(collective), (topology, info.rank())))
}

fn last_level_cache() -> usize {
    const TYPICAL: usize = 32 << 20;
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size")
        .unwrap_or_default();
    text.trim().trim_end_matches('K').parse().map_or(TYPICAL, |kibibytes: usize| kibibytes << 10)
}
