//! Every piece goes straight to the rank that needs it. For an all-reduce that is two-shot, or one-shot
//! if every rank reduces everything. These have the fewest rounds, and connect every pair of ranks.

use allring_base::Rank;

use super::phases::Phases;
use crate::Place::{Input, Output, Peer};
use crate::Schedule;
use crate::builder::{Builder, SubtreeValue};

pub(super) struct Direct;

impl Phases for Direct {
    fn reduce_scatter(&self, b: &mut Builder) {
        for owner in b.others() {
            b.combine(&[owner], [SubtreeValue::leaf(Input, b.rank)], [Peer(owner)]);
        }
        reduce_here(b, b.rank);
    }

    fn all_gather(&self, b: &mut Builder) {
        b.copy(&[b.rank], Output, b.others().map(Peer));
        collect(b);
    }

    fn width(&self) -> usize {
        1
    }

    fn rounds(&self) -> usize {
        1
    }
}

/// Combines every rank's contribution to `block` into the output.
fn reduce_here(b: &mut Builder, block: usize) {
    let leaves: Vec<_> =
        (0..b.size).map(|rank| SubtreeValue::leaf(b.contribution(rank), rank)).collect();
    b.combine(&[block], leaves, [Output]);
}

/// Receives each other rank's block.
fn collect(b: &mut Builder) {
    for owner in b.others().rev() {
        b.copy(&[owner], Peer(owner), [Output]);
    }
}

pub(super) fn one_shot(mut b: Builder) -> Schedule {
    b.combine(&[0], [SubtreeValue::leaf(Input, b.rank)], b.others().map(Peer));
    reduce_here(&mut b, 0);
    b.finish(1, 1, 1)
}

/// Two-shot with this many owners.
pub(crate) const LEADERS: usize = 4;

pub(super) fn multi_leader(mut b: Builder) -> Schedule {
    let (rank, leaders) = (b.rank, LEADERS.min(b.size));
    let others: Vec<_> = b.others().filter(|&rank| rank < leaders).collect();
    for &leader in &others {
        b.combine(&[leader], [SubtreeValue::leaf(Input, b.rank)], [Peer(leader)]);
    }
    if rank < leaders {
        reduce_here(&mut b, rank);
        b.copy(&[rank], Output, b.others().map(Peer));
    }
    for &leader in others.iter().rev() {
        b.copy(&[leader], Peer(leader), [Output]);
    }
    b.finish(leaders, 1, 2)
}

pub(super) fn broadcast(mut b: Builder, root: Rank) -> Schedule {
    if b.rank == root {
        b.copy(&[0], Input, b.others().map(Peer).chain([Output]));
    } else {
        b.copy(&[0], Peer(root), [Output]);
    }
    b.finish(1, 1, 1)
}

pub(super) fn reduce(mut b: Builder, root: Rank) -> Schedule {
    if b.rank == root {
        reduce_here(&mut b, 0);
    } else {
        b.combine(&[0], [SubtreeValue::leaf(Input, b.rank)], [Peer(root)]);
    }
    b.finish(1, 1, 1)
}

pub(super) fn gather(mut b: Builder, root: Rank) -> Schedule {
    let (rank, size) = (b.rank, b.size);
    if rank == root {
        b.copy(&[rank], Input, [Output]);
        collect(&mut b);
    } else {
        b.copy(&[rank], Input, [Peer(root)]);
    }
    b.finish(size, 1, 1)
}

pub(super) fn scatter(mut b: Builder, root: Rank) -> Schedule {
    let (rank, size) = (b.rank, b.size);
    if rank == root {
        for owner in b.others() {
            b.copy(&[owner], Input, [Peer(owner)]);
        }
    }
    b.copy(&[rank], b.contribution(root), [Output]);
    b.finish(size, 1, 1)
}

pub(super) fn all_to_all(mut b: Builder) -> Schedule {
    let (rank, size) = (b.rank, b.size);
    for to in b.others() {
        b.copy(&[rank * size + to], Input, [Peer(to)]);
    }
    b.copy(&[rank * size + rank], Input, [Output]);
    for from in b.others().rev() {
        b.copy(&[from * size + rank], Peer(from), [Output]);
    }
    b.finish(size * size, 1, 1)
}
