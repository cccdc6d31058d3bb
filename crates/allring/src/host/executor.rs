//! Runs a communicator's collectives on host memory, in order.

use std::collections::VecDeque;
use std::sync::Arc;

use allring_base::{Algorithm, CollectiveArgs, TrafficClass, log};
use allring_control::Cause;
use allring_plan::Cursor;
use allring_transport::{Interest, Waiter};

use super::aggregation::{Aggregation, SwitchAllReduce};
use super::fast_path;
use super::lending::Lending;
use super::links::Links;
use super::planner::Planner;
use super::runner::{ScheduleRunner, TaskProgress};
use super::step::Workspace;
use super::task::CollectiveTask;
use crate::Outcome;
use crate::comm_info::CommInfo;
use crate::completion::{CallResult, Completion, Finished};

const CLASS: TrafficClass = TrafficClass::Collective;

/// Whether a call runs a schedule or goes through the aggregator.
#[derive(Clone, Copy)]
enum CallRoute {
    /// By a plan, from a place in its schedule.
    Planned(usize, Cursor),
    Aggregated,
}

/// A call that has begun.
#[expect(clippy::large_enum_variant, reason = "the usual kind must not allocate")]
enum ActiveCall {
    Planned(CollectiveTask),
    Aggregated(Box<SwitchAllReduce>),
}

/// Runs one communicator's collectives, one at a time.
pub(crate) struct HostExecutor {
    runner: ScheduleRunner,
    aggregation: Option<Box<Aggregation>>,
    calls: u64,
    /// How many of the user's calls have succeeded.
    pub completed: u64,
    /// Posted calls, in order. The first is also `current` once it has begun.
    queue: VecDeque<(CollectiveArgs, Arc<Completion>)>,
    current: Option<ActiveCall>,
}

impl HostExecutor {
    pub(crate) fn new(info: &CommInfo) -> Self {
        let (mut planner, links) =
            (Planner::new(info, info.topology.clone()), Links::new(info, CLASS));
        Self {
            aggregation: Aggregation::new(info, CLASS, &mut planner),
            runner: ScheduleRunner { planner, links, workspace: Workspace::default() },
            calls: 0,
            completed: 0,
            queue: VecDeque::new(),
            current: None,
        }
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.runner.links
    }

    /// Fails the posted calls on this rank alone. Peers that still need it find out from its links.
    pub(crate) fn abandon(&mut self, info: &CommInfo, cause: &Cause, finished: &mut Finished) {
        if self.current.take().is_some() {
            self.fail(info);
        }
        self.queue
            .drain(..)
            .for_each(|(_, completion)| finished.add(completion, Err(cause.clone())));
    }

    #[inline(always)]
    fn succeed(&mut self, info: &CommInfo, args: &CollectiveArgs, algorithm: Algorithm) -> Outcome {
        info.group.call_log().end_collective(CLASS, Some(algorithm));
        self.completed += u64::from(!args.collective.is_internal());
        Outcome { source: None, algorithm: Some(algorithm) }
    }

    fn algorithm(&self, active: &ActiveCall) -> Algorithm {
        match active {
            ActiveCall::Planned(task) => self.runner.planner.plan(task.plan).algorithm,
            ActiveCall::Aggregated(all_reduce) => all_reduce.algorithm(&self.runner),
        }
    }

    /// Gives the call its sequence number, and chooses its route.
    #[inline(always)]
    fn admit(&mut self, info: &CommInfo, args: &mut CollectiveArgs) -> Result<CallRoute, Cause> {
        info.check_for(args)?;
        self.calls += 1;
        args.signature.sequence = self.calls;
        let planner = &mut self.runner.planner;
        info.group.call_log().begin_collective(CLASS, args);
        let plan = planner.choose(info, args).map_err(|fault| info.group.revoke(fault))?;
        let algorithm = planner.plan(plan).algorithm;
        let aggregated = self
            .aggregation
            .as_mut()
            .is_some_and(|aggregation| aggregation.should_use(info, args, planner, algorithm));
        log!(
            Trace,
            Coll,
            info.rank(),
            "{} by {}",
            args.signature,
            if aggregated { Algorithm::Switch } else { algorithm }
        );
        Ok(if aggregated {
            CallRoute::Aggregated
        } else {
            CallRoute::Planned(plan, Cursor::default())
        })
    }

    fn start(
        &mut self,
        info: &CommInfo,
        args: &CollectiveArgs,
        route: CallRoute,
    ) -> Result<ActiveCall, Cause> {
        match route {
            CallRoute::Planned(plan, from) => {
                let task = self.runner.start(info, args, plan, from);
                let mut task = task.map_err(|fault| info.group.revoke(fault))?;
                task.lending = Lending::of(args, &self.runner.planner);
                Ok(ActiveCall::Planned(task))
            }
            CallRoute::Aggregated => {
                Ok(ActiveCall::Aggregated(Box::new(SwitchAllReduce::new(args))))
            }
        }
    }

    #[inline]
    fn poll(&mut self, info: &CommInfo, active: &mut ActiveCall) -> Result<TaskProgress, Cause> {
        let progress = match (active, &mut self.aggregation) {
            (ActiveCall::Planned(task), _) => self.runner.poll(info, task),
            (ActiveCall::Aggregated(all_reduce), Some(aggregation)) => {
                all_reduce.poll(aggregation, &mut self.runner, info)
            }
            (ActiveCall::Aggregated(_), None) => {
                unreachable!("only an aggregation takes such a call")
            }
        };
        progress.map_err(|fault| info.group.revoke(fault))
    }

    fn prepare_active_to_sleep(
        &mut self,
        info: &CommInfo,
        active: &mut ActiveCall,
        blocking: bool,
        interest: &mut Interest,
    ) {
        match (active, &mut self.aggregation) {
            (ActiveCall::Planned(task), _) => {
                task.prepare_to_sleep(&mut self.runner.links, info, blocking, interest)
            }
            (ActiveCall::Aggregated(all_reduce), Some(aggregation)) => {
                // Waiting for the aggregator watches no link, and a closing peer waits for us.
                self.runner.links.drain(info, interest);
                all_reduce.prepare_to_sleep(aggregation, &mut self.runner, info, blocking, interest)
            }
            (ActiveCall::Aggregated(_), None) => {}
        }
    }

    /// Makes a blocking call. The executor must be idle.
    #[inline(always)]
    pub(crate) fn run(&mut self, info: &CommInfo, args: &mut CollectiveArgs) -> CallResult {
        let mut route = self.admit(info, args).inspect_err(|_| self.fail(info))?;
        if let CallRoute::Planned(plan, from) = &mut route {
            let ScheduleRunner { planner, links, workspace } = &mut self.runner;
            let plan = planner.plan(*plan);
            match fast_path::try_all(args, plan, planner, links, &mut workspace.operands, info) {
                Some(cursor) => *from = cursor,
                None => {
                    let algorithm = plan.algorithm;
                    return Ok(self.succeed(info, args, algorithm));
                }
            }
        }
        self.drive(info, args, route).inspect_err(|_| self.fail(info))
    }

    /// A failed call has revoked the communicator, which may be kept for long after.
    #[cold]
    fn fail(&mut self, info: &CommInfo) {
        self.runner.links.withdraw_loans();
        info.group.call_log().end_collective(CLASS, None);
        self.aggregation.iter_mut().for_each(|aggregation| aggregation.close());
    }

    /// Loops over the state machine, on the caller's thread.
    #[inline(never)]
    fn drive(&mut self, info: &CommInfo, args: &CollectiveArgs, route: CallRoute) -> CallResult {
        let mut active = self.start(info, args, route)?;
        let mut waiter = Waiter::new(info.oversubscribed);
        loop {
            let progress = self.poll(info, &mut active)?;
            if progress == TaskProgress::Done {
                return Ok(self.succeed(info, args, self.algorithm(&active)));
            }
            info.check_for(args)?;
            waiter.after_poll(progress == TaskProgress::Moved, |interest| {
                self.prepare_active_to_sleep(info, &mut active, true, interest)
            });
        }
    }

    pub(crate) fn post(&mut self, args: CollectiveArgs, completion: Arc<Completion>) {
        self.queue.push_back((args, completion));
    }

    /// Runs posted calls until one has to wait, and says whether that one moved.
    pub(crate) fn progress(&mut self, info: &CommInfo, finished: &mut Finished) -> bool {
        while let Some((mut args, completion)) = self.queue.pop_front() {
            match self.resume(info, &mut args) {
                Ok((TaskProgress::Done, active)) => {
                    finished.add(completion, Ok(self.succeed(info, &args, self.algorithm(&active))))
                }
                Err(cause) => {
                    self.fail(info);
                    finished.add(completion, Err(cause))
                }
                Ok((progress, active)) => {
                    self.current = Some(active);
                    self.queue.push_front((args, completion));
                    return progress == TaskProgress::Moved;
                }
            }
        }
        false
    }

    fn resume(
        &mut self,
        info: &CommInfo,
        args: &mut CollectiveArgs,
    ) -> Result<(TaskProgress, ActiveCall), Cause> {
        let mut active = match self.current.take() {
            Some(active) => info.check_for(args).map(|()| active)?,
            None => self.admit(info, args).and_then(|route| self.start(info, args, route))?,
        };
        Ok((self.poll(info, &mut active)?, active))
    }

    pub(crate) fn prepare_to_sleep(&mut self, info: &CommInfo, interest: &mut Interest) {
        if let Some(mut active) = self.current.take() {
            // A cancelled call must not wait for its turn to say so.
            let _ = self.queue.iter().try_for_each(|(args, _)| info.check_for(args));
            let blocking = self.queue.iter().any(|(_, completion)| completion.is_blocking());
            self.prepare_active_to_sleep(info, &mut active, blocking, interest);
            self.current = Some(active);
        }
    }
}
