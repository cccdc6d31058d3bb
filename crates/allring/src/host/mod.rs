//! Collectives on host memory: picks a schedule, and runs it over links.

mod aggregation;
mod executor;
mod fast_path;
mod gpu_planner;
mod host_plan;
mod link_setup;
mod links;
mod p2p;
mod planner;
mod pull_trials;
mod runner;
mod step;
mod task;
mod zero_copy;

pub(crate) use aggregation::GpuAggregation;
pub(crate) use executor::HostExecutor;
pub(crate) use gpu_planner::GpuPlanner;
pub(crate) use link_setup::close_untaken_links;
pub(crate) use links::Links;
pub(crate) use p2p::TagMatcher;
