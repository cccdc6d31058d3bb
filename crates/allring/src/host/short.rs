//! A shortcut for the one-shot schedule when it takes a single message, where interpreting the schedule
//! would cost more than moving the data. It sends the same messages as the schedule, and hands over to
//! it as soon as anything is late or amiss, so it needs no waiting or error handling of its own.

use allring_plan::{Cursor, Operator};
use allring_reduce::{Encoding, Operand, Reducer, Target};

use super::links::Links;
use super::planner::{Plan, Planner};
use crate::Algorithm;
use crate::job::Job;
use crate::member::Member;

/// Looks at a link this often before handing over.
const POLLS: usize = 64;

/// Returns `None` if the job is done, or else where the schedule must take it up.
#[inline(always)]
pub(super) fn try_one_shot(
    job: &Job,
    plan: &Plan,
    planner: &Planner,
    links: &mut Links,
    operands: &mut Vec<Operand>,
    member: &Member,
) -> Option<Cursor> {
    let (at_start, after_sending) = (Some(Cursor::default()), Some(Cursor { step: 1, tile: 0 }));
    let (count, bytes) = (job.lens[0], job.bytes);
    let [_, combining] = &plan.schedule.steps[..] else { return at_start };
    let one_message =
        count.saturating_mul(job.data_type.accumulator().size()) <= planner.message_limit;
    if plan.algorithm != Algorithm::OneShot || !one_message || job.operator == Operator::PreMulSum {
        return at_start;
    }
    let Some(reducer) = Reducer::new(
        planner.instruction_set,
        job.data_type,
        job.operator,
        member.group.size(),
        [0; 8],
    ) else {
        return at_start;
    };
    if !plan.peers.iter().all(|&peer| links.has_room(peer, bytes)) {
        return at_start;
    }
    // An empty input may be null.
    let input = if bytes == 0 { std::ptr::dangling() } else { job.input };
    for &peer in &plan.peers {
        // SAFETY: the input has `bytes` bytes.
        links.commit(peer, |link| unsafe { link.send(&job.signature, input, bytes) });
    }

    operands.clear();
    let polls = if member.crowded { 1 } else { POLLS };
    for source in &combining.sources {
        let data = match source.place.peer().map(|peer| links.peek_briefly(peer, polls)) {
            None => job.input,
            Some(Some(message)) if message.signature == job.signature && message.len == bytes => {
                message.payload
            }
            Some(_) => return after_sending,
        };
        operands.push(Operand { data, encoding: Encoding::Element, merges: source.merges });
    }
    let target = Target { data: job.output, wide: false, finished: true, streaming: false };
    // SAFETY: the buffers and the messages all hold `count` elements, and the output is the input or apart.
    unsafe { reducer.reduce(operands, target, count) };
    plan.peers.iter().for_each(|&peer| links.release(peer));
    let delivered = plan.peers.iter().all(|&peer| links.is_flushed(peer));
    (!delivered).then_some(Cursor { step: 0, tile: 1 })
}
