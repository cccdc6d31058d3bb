//! One call as a resumable state machine: a position in a schedule.

use allring_base::{CollectiveArgs, InternalError, Layout};
use allring_control::Wait;
use allring_plan::{Cursor, Form};
use allring_reduce::Reducer;
use allring_transport::Interest;

use super::host_plan::HostPlan;
use super::links::Links;
use super::planner::Planner;
use super::zero_copy::ZeroCopy;
use crate::comm_info::CommInfo;

pub(super) struct CollectiveTask {
    pub args: CollectiveArgs,
    pub plan: usize,
    pub reducer: Reducer,
    /// Whether partial results, and leaves once scaled, are kept in the accumulator's type.
    wide_partials: bool,
    /// Whether the output bypasses the cache.
    pub streaming: bool,
    /// Only a task whose end or failure is its call's may send references.
    pub zero_copy: ZeroCopy,
    /// Elements in a tile, and bytes in a scratch cell.
    pub tile_len: usize,
    pub cell_bytes: usize,
    /// See [`allring_plan::Schedule::depth`].
    pub depth: usize,
    pub tiles: usize,
    pub cursor: Cursor,
    pub wait: Wait,
}

impl CollectiveTask {
    #[inline]
    pub(super) fn new(
        mut args: CollectiveArgs,
        plan: usize,
        cursor: Cursor,
        planner: &Planner,
        info: &CommInfo,
    ) -> Result<Self, InternalError> {
        let HostPlan { ref schedule, reads_output, .. } = *planner.plan(plan);
        if let Layout::Split { count, .. } = args.layout {
            args.layout = Layout::split(count, schedule.blocks);
        }
        let reducer = Reducer::new(
            planner.instruction_set,
            args.data_type,
            args.operator,
            info.group.size(),
            args.scalar,
        )
        .ok_or_else(|| {
            InternalError::invalid(format!(
                "{} is not defined for {}",
                args.operator, args.data_type
            ))
        })?;
        let wide_leaves = args.has_wide_leaves();
        let wide_partials = info.settings.is_ordered(&args) || wide_leaves;
        let widest = reducer.size(wide_leaves || wide_partials && schedule.has_partials);
        let longest = args.layout.longest();
        let limit = schedule.message_bytes(longest.saturating_mul(widest), planner.message_limit);
        // Every rank cuts tiles alike. Small calls are spared the divisions.
        let (tile_len, tiles) = match longest.saturating_mul(widest * schedule.width) <= limit {
            true => (longest, 1),
            false => {
                let max_len = limit / (widest * schedule.width);
                let tile_len = if max_len < 64 { max_len } else { max_len - max_len % 64 };
                (tile_len, longest.div_ceil(tile_len))
            }
        };
        let in_place = args.collective.reduces() && std::ptr::eq(args.input, args.output);
        let streaming = args.bytes > planner.streaming_from
            && !reads_output
            && !in_place
            && args.norm().is_none();
        let cell_bytes = tile_len * widest;
        Ok(Self {
            args,
            plan,
            reducer,
            wide_partials,
            streaming,
            zero_copy: ZeroCopy::default(),
            tile_len,
            cell_bytes,
            depth: schedule.depth,
            tiles,
            cursor,
            wait: Wait::default(),
        })
    }

    /// Whether data of `form` is stored as accumulators, once it has left the input.
    #[inline]
    pub(super) fn is_wide(&self, form: Form) -> bool {
        match form {
            Form::Leaf => self.args.has_wide_leaves(),
            Form::Partial => self.wide_partials,
            Form::Finished => false,
        }
    }

    pub(super) fn prepare_to_sleep(
        &mut self,
        links: &mut Links,
        info: &CommInfo,
        blocking: bool,
        interest: &mut Interest,
    ) {
        let awaited = links.prepare_to_sleep(info, interest);
        info.check_deadline(&mut self.wait, links.class, &self.args.signature, &awaited, blocking);
    }
}
