//! The planner, as the CUDA executor asks it for schedules.

use std::sync::Arc;

use allring_base::{Algorithm, CollectiveArgs, InternalError, TrafficClass};
use allring_cuda::{ChosenSchedule, SchedulePlanner};
use allring_plan::aggregated_all_reduce;

use super::aggregation::Aggregation;
use super::planner::Planner;
use crate::comm_info::CommInfo;

pub(crate) struct GpuPlanner {
    info: Arc<CommInfo>,
    /// Made at the first call that needs a schedule.
    planner: Option<(Planner, Option<AggregatedPlan>)>,
}

/// What decides whether a call uses the aggregator, and the index of the plan that does.
type AggregatedPlan = (Box<Aggregation>, usize);

impl GpuPlanner {
    pub(crate) fn new(info: &Arc<CommInfo>) -> Self {
        Self { info: Arc::clone(info), planner: None }
    }
}

impl SchedulePlanner for GpuPlanner {
    fn choose(&mut self, call: &CollectiveArgs) -> Result<ChosenSchedule<'_>, InternalError> {
        let info = &*self.info;
        let (planner, aggregation) = self.planner.get_or_insert_with(|| {
            let mut planner = Planner::new(info, info.topology.for_gpus());
            let aggregation = Aggregation::new(info, TrafficClass::CudaAggregation, &mut planner);
            let aggregation =
                aggregation.filter(|_| info.topology.hosts().len() > 1).map(|aggregation| {
                    (
                        aggregation,
                        planner.add(
                            Algorithm::Switch,
                            aggregated_all_reduce(&info.topology, info.rank()),
                        ),
                    )
                });
            (planner, aggregation)
        });
        let chosen = planner.choose(info, call)?;
        let algorithm = planner.plan(chosen).algorithm;
        let aggregated = aggregation.as_mut().and_then(|(aggregation, plan)| {
            aggregation.should_use(info, call, planner, algorithm).then_some(*plan)
        });
        let id = aggregated.unwrap_or(chosen);
        Ok(ChosenSchedule {
            id,
            schedule: &planner.plan(id).schedule,
            wide_partials: aggregated.is_some()
                || info.settings.is_ordered(call)
                || call.has_wide_leaves(),
            aggregated: aggregated.is_some(),
        })
    }
}
