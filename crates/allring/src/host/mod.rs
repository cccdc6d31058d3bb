//! Collectives on host memory: picks a schedule, and runs it over links.

mod links;
mod mail;
mod opening;
mod planner;
mod run;
mod short;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;

use allring_control::{Cause, Lane};
use allring_log::log;
use allring_plan::Cursor;
use allring_transport::{Interest, Waiter};
pub(crate) use links::Links;
pub(crate) use mail::Mailroom;
pub(crate) use opening::close_untaken_links;
use planner::Planner;
use run::Run;
use step::Workspace;

use crate::Outcome;
use crate::completion::{Completion, Finished, Verdict};
use crate::job::Job;
use crate::member::Member;

/// What came of polling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    Moved,
    Stuck,
}

/// Runs one communicator's collectives, one at a time.
pub(crate) struct Engine {
    planner: Planner,
    links: Links,
    workspace: Workspace,
    calls: u64,
    /// How many of the user's calls have succeeded.
    pub completed: u64,
    /// Posted jobs, in order. The first has a run once it has begun.
    queue: VecDeque<(Job, Arc<Completion>)>,
    current: Option<Run>,
}

impl Engine {
    pub(crate) fn new(member: &Member, lane: Lane) -> Self {
        let (planner, links) = (Planner::new(member), Links::new(member, lane));
        Self {
            planner,
            links,
            workspace: Workspace::default(),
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

    #[inline]
    fn succeed(&mut self, job: &Job, plan: usize) -> Outcome {
        self.completed += u64::from(!job.collective.is_internal());
        Outcome { source: None, algorithm: Some(self.planner.plan(plan).algorithm) }
    }

    /// Gives the job its sequence number, and returns the index of its plan.
    #[inline(always)]
    fn admit(&mut self, member: &Member, job: &mut Job) -> Result<usize, Cause> {
        member.check_for(job)?;
        self.calls += 1;
        job.signature.sequence = self.calls;
        member.group.recorder(self.links.lane).record(&job.signature, None);
        let plan = self.planner.choose(member, job).map_err(|fault| member.group.revoke(fault))?;
        let algorithm = self.planner.plan(plan).algorithm;
        log!(Trace, Coll, member.rank(), "{} by {algorithm}", job.signature);
        Ok(plan)
    }

    /// Nothing is sent until the first poll.
    fn start(
        &mut self,
        member: &Member,
        job: &Job,
        plan: usize,
        from: Cursor,
    ) -> Result<Run, Cause> {
        let run = Run::new(job.clone(), plan, from, &self.planner, member)
            .map_err(|fault| member.group.revoke(fault))?;
        self.workspace.prepare(&run, self.planner.plan(plan));
        Ok(run)
    }

    #[inline]
    fn poll(&mut self, member: &Member, run: &mut Run) -> Result<Progress, Cause> {
        let plan = self.planner.plan(run.plan);
        run.poll(plan, &mut self.links, &mut self.workspace, member)
            .map_err(|fault| member.group.revoke(fault))
    }

    /// Makes a blocking call. The engine must be idle.
    #[inline(always)]
    pub(crate) fn run(&mut self, member: &Member, job: &mut Job) -> Verdict {
        let plan = self.admit(member, job)?;
        let Self { planner, links, workspace, .. } = self;
        if let Some(cursor) = short::try_one_shot(
            job,
            planner.plan(plan),
            planner,
            links,
            &mut workspace.operands,
            member,
        ) {
            self.drive(member, job, plan, cursor)?;
        }
        Ok(self.succeed(job, plan))
    }

    /// Loops over the state machine, on the caller's thread.
    #[inline(never)]
    fn drive(
        &mut self,
        member: &Member,
        job: &Job,
        plan: usize,
        from: Cursor,
    ) -> Result<(), Cause> {
        let mut run = self.start(member, job, plan, from)?;
        let mut waiter = Waiter::new(member.crowded);
        loop {
            let progress = self.poll(member, &mut run)?;
            if progress == Progress::Done {
                return Ok(());
            }
            member.check_for(job)?;
            waiter.after_poll(progress == Progress::Moved, |interest| {
                run.prepare_to_sleep(&mut self.links, member, true, interest)
            });
        }
    }

    pub(crate) fn post(&mut self, job: Job, completion: Arc<Completion>) {
        self.queue.push_back((job, completion));
    }

    /// Runs posted jobs until one has to wait, and says whether that one moved.
    pub(crate) fn progress(&mut self, member: &Member, finished: &mut Finished) -> bool {
        while let Some((mut job, completion)) = self.queue.pop_front() {
            match self.resume(member, &mut job) {
                Ok((Progress::Done, run)) => {
                    finished.add(completion, Ok(self.succeed(&job, run.plan)))
                }
                Err(cause) => finished.add(completion, Err(cause)),
                Ok((progress, run)) => {
                    self.current = Some(run);
                    self.queue.push_front((job, completion));
                    return progress == Progress::Moved;
                }
            }
        }
        false
    }

    fn resume(&mut self, member: &Member, job: &mut Job) -> Result<(Progress, Run), Cause> {
        let mut run = match self.current.take() {
            Some(run) => member.check_for(job).map(|()| run)?,
            None => self
                .admit(member, job)
                .and_then(|plan| self.start(member, job, plan, Cursor::default()))?,
        };
        Ok((self.poll(member, &mut run)?, run))
    }

    pub(crate) fn prepare_to_sleep(&mut self, member: &Member, interest: &mut Interest) {
        if let Some(run) = &mut self.current {
            // A cancelled call must not wait for its turn to say so.
            let _ = self.queue.iter().try_for_each(|(job, _)| member.check_for(job));
            let blocking = self.queue.iter().any(|(_, completion)| completion.is_awaited());
            run.prepare_to_sleep(&mut self.links, member, blocking, interest);
        }
    }
}
