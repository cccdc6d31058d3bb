//! Collectives on host memory: picks a schedule, and runs it over links.

mod links;
mod patience;
mod planner;
mod run;
mod short;
mod step;

use allring_control::Cause;
use allring_log::log;
use allring_plan::Cursor;
use allring_transport::{Backoff, Interest};
pub(crate) use links::close_untaken_links;
use links::{Lane, Links};
pub(crate) use patience::Patience;
use planner::Planner;
use run::Run;
use step::Workspace;

use crate::Algorithm;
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
    last_algorithm: Option<Algorithm>,
}

impl Engine {
    pub(crate) fn new(member: &Member) -> Self {
        let (planner, links) = (Planner::new(member), Links::new(member, Lane::Collective));
        Self { planner, links, workspace: Workspace::default(), calls: 0, last_algorithm: None }
    }

    pub(crate) fn last_algorithm(&self) -> Option<Algorithm> {
        self.last_algorithm
    }

    /// Gives the job its sequence number, and returns the index of its plan.
    #[inline(always)]
    fn admit(&mut self, member: &Member, job: &mut Job) -> Result<usize, Cause> {
        member.check()?;
        self.calls += 1;
        job.signature.sequence = self.calls;
        let plan = self.planner.choose(member, job).map_err(|fault| member.group.revoke(fault))?;
        let algorithm = self.planner.plan(plan).algorithm;
        self.last_algorithm = Some(algorithm);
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

    /// Makes a blocking call.
    #[inline(always)]
    pub(crate) fn run(&mut self, member: &Member, job: &mut Job) -> Result<(), Cause> {
        let plan = self.admit(member, job)?;
        let Self { planner, links, workspace, .. } = self;
        match short::try_one_shot(
            job,
            planner.plan(plan),
            planner,
            links,
            &mut workspace.operands,
            member,
        ) {
            None => Ok(()),
            Some(cursor) => self.drive(member, job, plan, cursor),
        }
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
        let mut backoff = Backoff::new(member.crowded);
        let mut patience = Patience::default();
        let mut armed: Option<Interest> = None;
        loop {
            match self.poll(member, &mut run)? {
                Progress::Done => return Ok(()),
                Progress::Moved => {
                    backoff.reset();
                    armed = None;
                }
                Progress::Stuck => match armed.take() {
                    Some(interest) => interest.sleep(backoff.waited()),
                    None if backoff.pause() => {}
                    None => {
                        let awaited =
                            self.links.prepare_to_sleep(member, armed.insert(Interest::default()));
                        patience.check(member, &run.job.signature, &awaited)?;
                    }
                },
            }
            member.check()?;
        }
    }
}
