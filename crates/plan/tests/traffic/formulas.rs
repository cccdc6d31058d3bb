//! The bytes that each algorithm is known to put on each link, in closed form. These read no schedule.

use allring_base::{Collective as C, Rank};

use crate::cases::Case;
use crate::counter::Traffic;

fn when(holds: bool, bytes: usize) -> usize {
    if holds { bytes } else { 0 }
}

/// Chooses a phase, or adds both for an all-reduce.
fn phases(case: &Case, reduce_scatter: usize, all_gather: usize) -> usize {
    match case.pattern() {
        C::ReduceScatter => reduce_scatter,
        C::AllGather => all_gather,
        C::AllReduce => reduce_scatter + all_gather,
        other => panic!("{other} has no formula"),
    }
}

pub(crate) fn one_shot(case: &Case) -> Traffic {
    Traffic::from_fn(case.size(), |_, _| case.whole() * case.element.leaf)
}

pub(crate) fn direct(case: &Case) -> Traffic {
    let (root, leaf, finished) = (case.problem.root, case.element.leaf, case.element.finished);
    Traffic::from_fn(case.size(), |from, to| match case.pattern() {
        C::Broadcast => when(from == root, case.whole() * finished),
        C::Reduce => when(to == root, case.whole() * leaf),
        C::Gather => when(to == root, case.block(from) * finished),
        C::Scatter => when(from == root, case.block(to) * finished),
        C::AllToAll => case.piece(from, to) * finished,
        _ => phases(case, case.block(to) * leaf, case.block(from) * finished),
    })
}

pub(crate) fn multi_leader(case: &Case) -> Traffic {
    let owned = |rank| when(rank < 4, case.whole() / case.size().min(4));
    Traffic::from_fn(case.size(), |from, to| {
        owned(to) * case.element.leaf + owned(from) * case.element.finished
    })
}

/// In each phase a rank passes on all blocks but one. Only a block's first hop carries a lone input.
pub(crate) fn ring(case: &Case) -> Traffic {
    let (size, root, whole, element) = (case.size(), case.problem.root, case.whole(), case.element);
    let order = case.topology.hosts().concat();
    let before = |rank| order[(order.iter().position(|&r| r == rank).unwrap() + size - 1) % size];
    let link = |from: Rank, to: Rank| match case.pattern() {
        C::Broadcast => when(to != root, whole * element.finished),
        C::Reduce if before(from) == root => whole * element.leaf,
        C::Reduce => when(from != root, whole * element.partial),
        _ => {
            let started = case.block(before(from));
            let passed = whole - case.block(from) - started;
            let reduce_scatter = started * element.leaf + passed * element.partial;
            phases(case, reduce_scatter, (whole - case.block(to)) * element.finished)
        }
    };
    Traffic::from_fn(size, |from, to| if before(to) == from { link(from, to) } else { 0 })
}

/// A rank's parent differs from it in the lowest bit in which the root does. Where the tree is not full, a
/// rank stands in for those that are missing.
pub(crate) fn tree(case: &Case) -> Traffic {
    let (size, root) = (case.size(), case.problem.root);
    let present = |mut rank: Rank| {
        while rank >= size {
            rank ^= 1 << (rank ^ (size - 1)).ilog2();
        }
        rank
    };
    let parent_and_ranks = |rank: Rank| {
        let head = |span: usize| present(rank / span * span + root % span);
        let span = (1..=size.ilog2() + 1).map(|level| 1 << level).find(|&s| head(s) != rank)?;
        let half = span / 2;
        Some((head(span), (size - rank / half * half).min(half)))
    };
    Traffic::from_fn(size, |from, to| {
        let up = parent_and_ranks(from).filter(|&(parent, _)| parent == to);
        let up = up.map_or(0, |(_, ranks)| case.element.combining(ranks, size));
        let is_parent = parent_and_ranks(to).is_some_and(|(parent, _)| parent == from);
        let down = when(is_parent && case.pattern() != C::Reduce, case.element.finished);
        case.whole() * (when(case.pattern() != C::Broadcast, up) + down)
    })
}

/// Partners differ in one bit. If the last subtree of a level is short, its ranks take turns.
pub(crate) fn doubling(case: &Case) -> Traffic {
    Traffic::from_fn(case.size(), |from, to| {
        let span = 1 << (from ^ to).ilog2();
        let ranks = (case.size() - from / span * span).min(span);
        let bytes = case.whole() * case.element.combining(ranks, case.size());
        when(to % span % ranks == from % span, bytes)
    })
}

/// For a power of two ranks: partners differ in one bit, and each level halves what a rank holds.
pub(crate) fn halving(case: &Case) -> Traffic {
    let size = case.size();
    Traffic::from_fn(size, |from, to| {
        let span = from ^ to;
        let held = |rank: Rank| case.blocks((rank % (2 * span)..size).step_by(2 * span));
        let reduce_scatter = held(to) * case.element.combining(span, size);
        when(
            span.is_power_of_two(),
            phases(case, reduce_scatter, held(from) * case.element.finished),
        )
    })
}
