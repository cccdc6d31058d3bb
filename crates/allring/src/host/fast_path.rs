//! The fast path for a call that fits one tile and needs no partial results, where setting up a
//! `CollectiveTask` would cost more than moving the data. It sends the same messages as a task, and falls back
//! to one as soon as a message is late, a reference or unexpected, so it needs no waiting or error handling of its own.

use std::ptr;

use allring_base::{Algorithm, Collective, CollectiveArgs, Keyword, Layout};
use allring_plan::{Cursor, Place, Step};
use allring_reduce::{AHEAD, Encoding, LINE, Operand, Reducer, Target, copy_reclaiming};

use super::host_plan::StepHints;
use super::links::Links;
use super::planner::Planner;
use super::runner::ScheduleRunner;
use super::zero_copy::ZeroCopy;
use crate::comm_info::CommInfo;

/// A larger block of an all-reduce gains more from a task, which reduces straight into its messages.
const MAX_SPLIT_BYTES: usize = 2 << 10;

/// What the fast path needs for all calls of one signature.
#[derive(Clone, Copy)]
pub(super) struct FastCall {
    pub plan: usize,
    pub algorithm: Algorithm,
    reducer: Reducer,
    /// Where the plan cuts the data, if it may.
    stride: usize,
}

/// The latest of each collective, with its count, kind and detail, so that a call like it need not be planned.
#[derive(Default)]
pub(super) struct FastCalls([Option<([u64; 2], FastCall)>; Collective::ALL.len()]);

impl FastCalls {
    #[inline(always)]
    fn key(args: &CollectiveArgs) -> [u64; 2] {
        [args.signature.count, args.signature.kind_and_detail()]
    }

    #[inline(always)]
    pub(super) fn find(&self, args: &CollectiveArgs) -> Option<&FastCall> {
        let (key, call) = self.0[args.collective as usize].as_ref()?;
        (*key == Self::key(args)).then_some(call)
    }

    /// A signature holds only a hash of uneven counts.
    pub(super) fn keep(&mut self, args: &CollectiveArgs, call: FastCall) {
        if !args.collective.is_uneven() {
            self.0[args.collective as usize] = Some((Self::key(args), call));
        }
    }
}

impl FastCall {
    pub(super) fn new(
        args: &CollectiveArgs,
        index: usize,
        planner: &Planner,
        info: &CommInfo,
    ) -> Option<Self> {
        let plan = planner.plan(index);
        let layout = match args.layout {
            Layout::Split { count, .. } => &Layout::split(count, plan.schedule.blocks),
            Layout::ExchangingUneven { .. } => return None,
            ref layout => layout,
        };
        let widest =
            if args.collective.reduces() { args.data_type.accumulator() } else { args.data_type };
        let limit = match layout {
            Layout::Split { .. } if plan.schedule.blocks > 1 => MAX_SPLIT_BYTES,
            _ => planner.message_limit,
        };
        let is_plain = layout.longest().saturating_mul(widest.size()) <= limit
            && !args.has_wide_leaves()
            && !ZeroCopy::may_pull(args, info);
        (is_plain && plan.has_fast_path && plan.is_connected.get()).then_some(())?;
        let (set, size) = (planner.instruction_set, info.group.size());
        let reducer = Reducer::new(set, args.data_type, args.operator, size, [0; 8])?;
        let stride = if let Layout::Split { stride, .. } = *layout { stride } else { 0 };
        Some(Self { plan: index, algorithm: plan.algorithm, reducer, stride })
    }

    /// Unless the call is done, returns where a task must resume it.
    #[inline(always)]
    pub(super) fn run(
        &self,
        args: &mut CollectiveArgs,
        ScheduleRunner { planner, links, workspace }: &mut ScheduleRunner,
        info: &CommInfo,
    ) -> Result<(), Cursor> {
        if ZeroCopy::has_shared_buffers(args) {
            return Err(Cursor::default());
        }
        if let Layout::Split { stride, .. } = &mut args.layout {
            *stride = self.stride;
        }
        let plan = planner.plan(self.plan);
        links.poll_segment(info);
        for (index, (step, hints)) in plan.schedule.steps.iter().zip(&plan.hints).enumerate() {
            try_step(args, step, hints, &self.reducer, links, &mut workspace.operands, info)
                .ok_or(Cursor { step: index, tile: 0 })?;
        }
        for &peer in &plan.networked_receivers {
            links.is_flushed(peer).then_some(()).ok_or(Cursor { step: 0, tile: 1 })?;
        }
        Ok(())
    }
}

/// Returns `None`, having changed nothing, if the step has to wait.
#[inline(always)]
fn try_step(
    args: &CollectiveArgs,
    step: &Step,
    hints: &StepHints,
    reducer: &Reducer,
    links: &mut Links,
    operands: &mut Vec<Operand>,
    info: &CommInfo,
) -> Option<()> {
    let (extent, size) = (args.layout.extent(step.blocks[0] as usize), args.data_type.size());
    let (bytes, output) = (extent.len * size, args.output.wrapping_add(extent.output * size));
    let multicast = match hints.multicasts && links.can_multicast() {
        true => Some(links.multicast_room(bytes)?),
        false => None,
    };
    let unicast = if multicast.is_some() { &hints.networked_receivers } else { &hints.receivers };
    for &peer in unicast {
        links.has_room(peer, bytes).then_some(())?;
    }
    if !hints.continues_wait && !hints.awaited.is_empty() {
        links.await_briefly(&hints.awaited, info.oversubscribed);
        if bytes > LINE && step.sources.len() < hints.awaited.len() {
            links.prefetch(&hints.awaited);
        }
    }
    let own = [args.input.wrapping_add(extent.input * size), output];
    let result = if let [source] = &step.sources[..] {
        locate(&source.place, own, args, bytes, links)?
    } else {
        operands.clear();
        for source in &step.sources {
            let data = locate(&source.place, own, args, bytes, links)?;
            operands.push(Operand { data, encoding: Encoding::Element, merges: source.merges });
        }
        let copy = ptr::null_mut();
        let target = Target { data: output, copy, wide: false, finished: true, streaming: false };
        // SAFETY: the block and the messages all hold `extent.len` elements, and the output is the input or apart.
        unsafe { reducer.reduce(operands, target, extent.len) };
        output
    };
    // An empty buffer may be null.
    let result = if bytes == 0 { ptr::dangling() } else { result };
    // The peers come first, since they are waiting.
    if let Some(room) = multicast {
        // SAFETY: the result and the room have `bytes` bytes, and are apart.
        unsafe {
            match bytes > AHEAD {
                true => copy_reclaiming(result, room, bytes),
                false => room.copy_from_nonoverlapping(result, bytes),
            }
        }
        links.commit_multicast(&args.signature, bytes);
    }
    for &peer in unicast {
        // SAFETY: the result has `bytes` bytes, and is not in a send buffer.
        unsafe { links.send(peer, &args.signature, result, bytes) }
    }
    if hints.writes_output && bytes > 0 && !ptr::eq(result, output) {
        // SAFETY: both hold `bytes` bytes, and they are not the same block.
        unsafe { output.copy_from_nonoverlapping(result, bytes) };
    }
    for source in &step.sources {
        if let Place::Peer(peer) = source.place {
            links.release(peer);
        }
    }
    Some(())
}

/// Where a source is, if it is there. `own` is the block in the input and in the output.
#[inline(always)]
fn locate(
    place: &Place,
    [input, output]: [*const u8; 2],
    args: &CollectiveArgs,
    bytes: usize,
    links: &mut Links,
) -> Option<*const u8> {
    match *place {
        Place::Peer(peer) => {
            let message = links.try_peek(peer)?;
            (message.signature == args.signature && message.len == bytes).then_some(message.payload)
        }
        Place::Input => Some(input),
        _ => Some(output),
    }
}
