//! Runs a task's steps over the links.

use allring_base::{CollectiveArgs, InternalError};
use allring_plan::Cursor;

use super::links::Links;
use super::planner::Planner;
use super::step::Workspace;
use super::task::CollectiveTask;
use crate::comm_info::CommInfo;

/// A poll returns after this many steps even if it could go on, so that it can be cancelled.
const STEPS_PER_POLL: usize = 64;

/// The result of polling a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskProgress {
    Done,
    Moved,
    Stuck,
}

/// The plans, links and scratch memory that schedules run with.
pub(super) struct ScheduleRunner {
    pub planner: Planner,
    pub links: Links,
    pub workspace: Workspace,
}

impl ScheduleRunner {
    /// Nothing is sent until the first poll.
    pub(super) fn start(
        &mut self,
        info: &CommInfo,
        args: &CollectiveArgs,
        plan: usize,
        from: Cursor,
    ) -> Result<CollectiveTask, InternalError> {
        let task = CollectiveTask::new(args.clone(), plan, from, &self.planner, info)?;
        self.workspace.prepare(&task, self.planner.plan(plan));
        Ok(task)
    }

    /// Runs steps until one has to wait. Never blocks.
    #[inline]
    pub(super) fn poll(
        &mut self,
        info: &CommInfo,
        task: &mut CollectiveTask,
    ) -> Result<TaskProgress, InternalError> {
        let Self { planner, links, workspace } = self;
        let plan = planner.plan(task.plan);
        links.begin_poll();
        links.poll_segment(info);
        if !plan.is_connected.get() {
            let mut are_open = true;
            for &peer in &plan.peers {
                are_open &= links.open(info, peer)?;
            }
            if !are_open {
                return Ok(TaskProgress::Stuck);
            }
            plan.is_connected.set(true);
        }
        let steps = &plan.schedule.steps;
        let mut taken = 0;
        while task.cursor.tile < task.tiles && taken < STEPS_PER_POLL {
            let (step, hints) = (&steps[task.cursor.step], &plan.hints[task.cursor.step]);
            // A pull would go to the wrong place.
            if hints.awaited.len() > 1
                && (taken == 0 || !hints.continues_wait)
                && !task.zero_copy.may_pull
            {
                links.prefetch(&hints.awaited);
            }
            if !workspace.try_step(task, step, hints, task.cursor.tile, links, info)? {
                break;
            }
            task.cursor.advance(&plan.schedule, task.tiles);
            taken += 1;
        }
        if taken > 0 {
            task.wait.moved();
        }
        let has_run = task.cursor.tile >= task.tiles;
        let mut done = has_run;
        for &peer in &plan.receivers {
            if has_run || links.is_flush_awaited(peer) {
                done &= links.flush(info, peer)?;
            }
        }
        Ok(match taken {
            _ if done => TaskProgress::Done,
            0 => TaskProgress::Stuck,
            _ => TaskProgress::Moved,
        })
    }
}
