//! How far a job has come, over all its recoveries. Each survivor brings its history to the bootstrap, and every rank
//! works out the same from them, so there is no vote.

use allring_base::{ErrorKind, InternalError, Rank};
use allring_control::consensus::Completed;
use serde::{Deserialize, Serialize};

/// What a [recovery](crate::Communicator::recover) found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// The ranks that need the program's state from another, ascending. They are the new processes, and those from
    /// an earlier recovery if no collective has been completed since.
    pub replaced: Vec<usize>,
    /// How many collectives on host memory all the other ranks have completed, counted from the job's start. A rank
    /// that completed more must undo what it did with their results. The count goes on from here.
    pub completed: u64,
    /// The same for collectives on CUDA memory, counting each replay of a graph.
    pub completed_cuda: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct History {
    /// The identity of the job's first communicator.
    job: u64,
    recoveries: u64,
    /// The counts when this rank's communicator was made, and when it failed.
    start: Completed,
    end: Completed,
    was_replaced: bool,
}

impl History {
    /// `completed` counts the collectives of this rank's communicator alone.
    pub(crate) fn ended_after(self, completed: Completed) -> Self {
        Self { end: [0, 1].map(|kind| self.start[kind] + completed[kind]), ..self }
    }

    /// The history with which `rank` begins a communicator whose ranks have brought `all`.
    pub(crate) fn begin(
        all: &[Option<Self>],
        rank: Rank,
        identity: u64,
    ) -> Result<(Self, Option<Recovery>), InternalError> {
        let brought = || (0..all.len()).filter_map(|rank| Some((rank, all[rank]?)));
        let Some((leader, latest)) = brought().max_by_key(|(_, history)| history.recoveries) else {
            let (recoveries, start, end, was_replaced) = Default::default();
            return Ok((Self { job: identity, recoveries, start, end, was_replaced }, None));
        };
        if let Some((other, _)) = brought().find(|(_, history)| history.job != latest.job) {
            let text = format!("ranks {other} and {leader} are recovering different communicators");
            return Err(InternalError::new(ErrorKind::Mismatch, text).blaming([leader, other]));
        }
        let counts = |history: &Option<Self>| history.as_ref()?.counts_beside(&latest);
        let least = |kind: usize| all.iter().filter_map(counts).map(|counts| counts[kind]).min();
        let completed = [0, 1].map(|kind| least(kind).unwrap_or(0));
        let has_state = |history: &Option<Self>| {
            let is_still_new = |history: Self| history.was_replaced && history.start == completed;
            counts(history).is_some() && !history.is_some_and(is_still_new)
        };
        let replaced = (0..all.len()).filter(|&rank| !has_state(&all[rank])).collect();
        let own = Self {
            recoveries: latest.recoveries + 1,
            start: completed,
            end: completed,
            was_replaced: !has_state(&all[rank]),
            ..latest
        };
        Ok((
            own,
            Some(Recovery { replaced, completed: completed[0], completed_cuda: completed[1] }),
        ))
    }

    /// What this rank has completed of the collectives that `latest` counts. `None` if the job went on without it.
    fn counts_beside(&self, latest: &Self) -> Option<Completed> {
        let has_reached_start = (0..2).all(|kind| self.end[kind] >= latest.start[kind]);
        match latest.recoveries - self.recoveries {
            0 => Some(self.end),
            // A rendezvous that dies may have sent its roster to only some ranks.
            1 if has_reached_start => Some(latest.start),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each rank's next history, and the replaced ranks with the completed count.
    fn recover(all: [Option<History>; 3]) -> ([History; 3], (Vec<Rank>, u64)) {
        let begun = [0, 1, 2].map(|rank| History::begin(&all, rank, 7).unwrap());
        let found = begun[0].1.clone().map(|found| (found.replaced, found.completed));
        (begun.map(|each| each.0), found.unwrap_or_default())
    }

    fn after(history: History, collectives: u64) -> Option<History> {
        Some(history.ended_after([collectives, 0]))
    }

    #[test]
    fn counts_go_on_and_a_replacement_is_new_until_a_collective_has_completed() {
        let ([a, b, _], _) = recover([None; 3]);
        let ([a, _, c], found) = recover([after(a, 10), after(b, 9), None]);
        assert_eq!(found, (vec![2], 9));
        assert_eq!(recover([after(a, 1), None, after(c, 0)]).1, (vec![1, 2], 9));
        assert_eq!(recover([after(a, 2), None, after(c, 1)]).1, (vec![1], 10));
    }

    #[test]
    fn a_rank_that_missed_a_roster_keeps_its_state_and_one_that_was_left_behind_does_not() {
        let ([a, b, c], _) = recover([None; 3]);
        let ([_, next_b, next_c], _) = recover([None, after(b, 10), after(c, 11)]);
        assert_eq!(recover([None, after(next_b, 1), after(c, 11)]).1, (vec![0], 10));
        assert_eq!(recover([after(a, 3), after(next_b, 5), after(next_c, 5)]).1, (vec![0], 15));
    }
}
