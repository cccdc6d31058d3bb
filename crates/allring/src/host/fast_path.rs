//! The fast path for a call that fits one tile and needs no partial results, where setting up a
//! `CollectiveTask` would cost more than moving the data. It sends the same messages as a task, and falls back
//! to one as soon as a message is late, lent or unexpected, so it needs no waiting or error handling of its own.

use std::ptr;

use allring_base::{CollectiveArgs, Layout, Operator};
use allring_plan::{Cursor, Place, Step};
use allring_reduce::{Encoding, Operand, Reducer, Target};

use super::host_plan::{HostPlan, StepHints};
use super::lending::Lending;
use super::links::Links;
use super::planner::Planner;
use crate::comm_info::CommInfo;

/// Returns `None` if the call is done, or else where a task must resume it.
#[inline(always)]
pub(super) fn try_all(
    args: &CollectiveArgs,
    plan: &HostPlan,
    planner: &Planner,
    links: &mut Links,
    operands: &mut Vec<Operand>,
    info: &CommInfo,
) -> Option<Cursor> {
    let takes_layout = match args.layout {
        Layout::Split { .. } => plan.schedule.blocks == 1,
        Layout::ExchangingUneven { .. } => false,
        _ => true,
    };
    let widest =
        if args.collective.reduces() { args.data_type.accumulator() } else { args.data_type };
    let one_tile = args.layout.longest().saturating_mul(widest.size()) <= planner.message_limit;
    if !(plan.has_fast_path && takes_layout && one_tile)
        || args.operator == Operator::PreMulSum
        || Lending::of(args, planner) != Lending::default()
        || !plan.is_connected.get()
    {
        return Some(Cursor::default());
    }
    for (index, (step, hints)) in plan.schedule.steps.iter().zip(&plan.hints).enumerate() {
        if try_step(args, step, hints, planner, links, operands, info).is_none() {
            return Some(Cursor { step: index, tile: 0 });
        }
    }
    for &peer in &plan.networked_receivers {
        if !links.is_flushed(peer) {
            return Some(Cursor { step: 0, tile: 1 });
        }
    }
    None
}

/// Returns `None`, having changed nothing, if the step has to wait.
#[inline(always)]
fn try_step(
    args: &CollectiveArgs,
    step: &Step,
    hints: &StepHints,
    planner: &Planner,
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
    unicast.iter().all(|&peer| links.has_room(peer, bytes)).then_some(())?;
    // Looked up before the wait, which hides it.
    let reducer = match step.sources.len() {
        1 => None,
        _ => Some(Reducer::new(
            planner.instruction_set,
            args.data_type,
            args.operator,
            info.group.size(),
            [0; 8],
        )?),
    };
    if !hints.continues_wait {
        links.await_briefly(&hints.awaited, info.oversubscribed);
    }
    operands.clear();
    for source in &step.sources {
        let data = match source.place {
            Place::Peer(peer) => {
                let message = links.try_peek(peer)?;
                (message.signature == args.signature && message.len == bytes)
                    .then_some(message.payload)?
            }
            Place::Input => args.input.wrapping_add(extent.input * size),
            _ => output,
        };
        operands.push(Operand { data, encoding: Encoding::Element, merges: source.merges });
    }

    let result = match reducer {
        // An empty buffer may be null.
        _ if bytes == 0 => ptr::dangling(),
        Some(reducer) => {
            let copy = ptr::null_mut();
            let target =
                Target { data: output, copy, wide: false, finished: true, streaming: false };
            // SAFETY: the block and the messages all hold `extent.len` elements, and the output is the
            // input or apart.
            unsafe { reducer.reduce(operands, target, extent.len) };
            output
        }
        None => operands[0].data,
    };
    // The peers come first, since they are waiting.
    if let Some(room) = multicast {
        // SAFETY: the result and the room have `bytes` bytes, and are apart.
        unsafe { room.copy_from_nonoverlapping(result, bytes) };
        links.commit_multicast(&args.signature, bytes);
    }
    for &peer in unicast {
        // SAFETY: the result has `bytes` bytes, and is not in a send buffer.
        links.commit(peer, |link| unsafe { link.send(&args.signature, result, bytes) })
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
