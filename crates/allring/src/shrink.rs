//! Carrying on without some ranks.

use std::time::Instant;

use allring_base::{Collective, InternalError, Rank, TrafficClass};
use allring_control::consensus::{Completed, SurvivorSet};
use allring_control::{ShrinkProgress, Wait, Waiting};
use allring_transport::Interest;

use crate::comm_info::CommInfo;
use crate::comm_state::CommState;
use crate::drive::drain;
use crate::error::CallSite;
use crate::{Communicator, Result, device};

/// What a shrink leaves. All but the communicator is the same on every survivor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors' communicator, with the old one's options.
    pub communicator: Communicator,
    /// The old rank of each new rank, ascending.
    pub survivors: Vec<usize>,
    /// How many of the old communicator's collectives on host memory succeeded on every survivor. Later ones
    /// may have succeeded on some, which must undo what they did with the results.
    pub completed: u64,
    /// The same for collectives on CUDA memory, counting each replay of a graph.
    pub completed_cuda: u64,
}

impl Shrunk {
    fn new(
        communicator: Communicator,
        survivors: Vec<Rank>,
        [completed, completed_cuda]: Completed,
    ) -> Self {
        Self { communicator, survivors, completed, completed_cuda }
    }
}

impl Communicator {
    /// Revokes this communicator if nothing has, and makes a new one of the ranks that are still there.
    /// Every rank that can must call this, once, or else abort or drop the communicator.
    ///
    /// A rank that is seen to have exited has no vote, and one that has fallen silent keeps its vote. The ranks
    /// that carry on are a majority of the votes, or exactly half with the lowest rank, so two sides of a
    /// partition never both do. On the other side this fails.
    ///
    /// A rank that dies just after its vote is among the survivors. The new communicator then fails at once,
    /// and can be shrunk in turn.
    #[track_caller]
    pub fn shrink(&self) -> Result<Shrunk> {
        let call_site = CallSite::caller("shrink");
        let state = self.comm_state(None, call_site)?;
        let attempt = || {
            state.revoke("is shrinking the communicator");
            let (info, survivor_set) = (&state.info, vote(&state.info, finish_calls(state)?)?);
            if survivor_set.excluded.contains(&self.rank()) {
                return Err(InternalError::lost(
                    self.rank(),
                    "was unreachable, and the others have carried on",
                ));
            }
            let survivors: Vec<_> =
                (0..self.size()).filter(|rank| !survivor_set.excluded.contains(rank)).collect();
            let communicator = Self::of(info.sibling(
                info.group.subgroup(survivor_set.id, &survivors),
                &survivors,
                false,
            )?)?;
            Ok(Shrunk::new(communicator, survivors, survivor_set.completed))
        };
        attempt().map_err(|fault| call_site.error(self.origin(), fault))
    }

    /// Makes a new communicator without the `excluded` ranks, with no vote. All the others must call this
    /// with the same ranks, in any order. It waits for this rank's calls to end, and leaves this communicator
    /// as it is, revoked or not.
    #[track_caller]
    pub fn shrink_excluding(&self, excluded: &[usize]) -> Result<Shrunk> {
        let call_site = CallSite::caller("shrink");
        let (state, failed) =
            (self.comm_state(None, call_site)?, |fault| call_site.error(self.origin(), fault));
        if let Some(rank) = excluded.iter().find(|&&rank| rank >= self.size()) {
            let text = format!("rank {rank} does not exist: there are {} ranks", self.size());
            return Err(failed(InternalError::invalid(text)));
        }
        if excluded.contains(&self.rank()) {
            return Err(failed(InternalError::invalid("a rank cannot exclude itself")));
        }
        let own = finish_calls(state).map_err(failed)?;
        let survivors: Vec<_> = (0..self.size()).filter(|rank| !excluded.contains(rank)).collect();
        let group = state.info.group.derive(&survivors, None);
        let communicator =
            state.info.sibling(group, &survivors, false).and_then(Self::of).map_err(failed)?;
        let all =
            communicator.all_gather_metadata(Collective::Shrink, own.map(|count| count as i64))?;
        let least =
            |kind: usize| all.iter().map(|rank| rank[kind] as u64).fold(own[kind], u64::min);
        Ok(Shrunk::new(communicator, survivors, [0, 1].map(least)))
    }
}

/// Waits for this rank's calls to succeed or fail, and counts those that succeeded.
pub(crate) fn finish_calls(state: &CommState) -> Result<Completed, InternalError> {
    let _ = device::synchronize(state);
    drain(state);
    state.completed()
}

fn vote(info: &CommInfo, completed: Completed) -> Result<SurvivorSet, InternalError> {
    let (group, start, mut wait) = (&info.group, Instant::now(), Wait::default());
    if !group.shrink().join(completed) {
        return Err(InternalError::invalid("the communicator has already been shrunk or aborted"));
    }
    loop {
        match group.shrink().progress() {
            Some(ShrinkProgress::Over(outcome)) => return outcome,
            _ if info.settings.cancel.is_cancelled() => {
                group.shrink().withdraw(InternalError::cancelled(info.rank(), "was cancelled"))
            }
            Some(ShrinkProgress::Awaiting(awaited)) => {
                let timeout = info.timeouts.of(TrafficClass::Setup);
                let waiting = Waiting {
                    class: TrafficClass::Setup,
                    call: &"shrink",
                    awaited: &awaited,
                    blocking: true,
                    timeout,
                };
                wait.check(group, waiting).unwrap_or_else(|fault| group.shrink().withdraw(fault));
            }
            None => {}
        }
        Interest::nap(start.elapsed());
    }
}
