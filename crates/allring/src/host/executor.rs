//! Runs a communicator's collectives on host memory, in order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use allring_base::{Algorithm, CollectiveArgs, TrafficClass, log};
use allring_control::Cause;
use allring_plan::Cursor;
use allring_reduce::rms_norm;
use allring_transport::{Interest, Waiter};

use super::aggregation::{Aggregation, SwitchAllReduce};
use super::fast_path::{FastCall, FastCalls};
use super::links::Links;
use super::planner::Planner;
use super::pull_trials::PullTrials;
use super::runner::{ScheduleRunner, TaskProgress};
use super::step::Workspace;
use super::task::CollectiveTask;
use super::zero_copy::ZeroCopy;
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
    fast_calls: FastCalls,
    pull_trials: PullTrials,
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
            fast_calls: FastCalls::default(),
            pull_trials: PullTrials::default(),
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
        if let Some(norm) = args.norm() {
            // SAFETY: the call was validated, and has its buffers until it ends.
            unsafe {
                rms_norm(
                    self.runner.planner.instruction_set,
                    args.data_type,
                    args.output,
                    args.lens[1],
                    norm,
                )
            };
        }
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

    /// Gives the call its sequence number, and records it.
    #[inline(always)]
    fn begin(&mut self, info: &CommInfo, args: &mut CollectiveArgs) -> Result<(), Cause> {
        info.check_for(args)?;
        self.calls += 1;
        args.signature.sequence = self.calls;
        info.group.call_log().begin_collective(CLASS, args);
        Ok(())
    }

    fn route(&mut self, info: &CommInfo, args: &CollectiveArgs) -> Result<CallRoute, Cause> {
        let planner = &mut self.runner.planner;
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
                task.zero_copy = ZeroCopy::new(args, &mut self.pull_trials, info);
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
            (ActiveCall::Planned(task), _) => self.runner.poll(info, task).inspect(|&progress| {
                if let (TaskProgress::Done, Some(trial)) = (progress, task.zero_copy.trial) {
                    self.pull_trials.record(trial);
                }
            }),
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
        self.begin(info, args).inspect_err(|_| self.fail(info))?;
        let Some(call) = self.fast_calls.find(args) else { return self.run_anew(info, args) };
        log!(Trace, Coll, info.rank(), "{} by {}", args.signature, call.algorithm);
        match call.run(args, &mut self.runner, info) {
            Ok(()) => Ok(self.succeed(info, args, call.algorithm)),
            Err(from) => self.drive(info, args, CallRoute::Planned(call.plan, from)),
        }
    }

    /// For a call unlike the latest of its collective.
    #[inline(never)]
    fn run_anew(&mut self, info: &CommInfo, args: &mut CollectiveArgs) -> CallResult {
        let mut route = self.route(info, args).inspect_err(|_| self.fail(info))?;
        if let CallRoute::Planned(plan, from) = &mut route
            && let Some(call) = FastCall::new(args, *plan, &self.runner.planner, info)
        {
            // Whether the aggregator is worth using can change.
            if self.aggregation.is_none() {
                self.fast_calls.keep(args, call);
            }
            match call.run(args, &mut self.runner, info) {
                Ok(()) => return Ok(self.succeed(info, args, call.algorithm)),
                Err(cursor) => *from = cursor,
            }
        }
        self.drive(info, args, route)
    }

    /// A failed call has revoked the communicator, which may be kept for long after.
    #[cold]
    fn fail(&mut self, info: &CommInfo) {
        self.runner.links.withdraw_references();
        info.group.call_log().end_collective(CLASS, None);
        self.aggregation.iter_mut().for_each(|aggregation| aggregation.close());
    }

    #[inline(never)]
    fn drive(&mut self, info: &CommInfo, args: &CollectiveArgs, route: CallRoute) -> CallResult {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.poll_to_the_end(info, args, route)));
        // Unwinding gives the buffers back to the program too.
        let outcome = outcome.unwrap_or_else(|panic| {
            info.cancel("panicked in a call");
            self.fail(info);
            resume_unwind(panic)
        });
        outcome.inspect_err(|_| self.fail(info))
    }

    /// Loops over the state machine, on the caller's thread.
    fn poll_to_the_end(
        &mut self,
        info: &CommInfo,
        args: &CollectiveArgs,
        route: CallRoute,
    ) -> CallResult {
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
            None => {
                self.begin(info, args)?;
                let route = self.route(info, args)?;
                self.start(info, args, route)?
            }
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
