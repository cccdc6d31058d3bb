//! Carries each shrinking group's [`Agreement`] between its caller, the membership and the other ranks.

use std::collections::HashMap;
use std::sync::Arc;

use allring_plan::{Fault, Rank};

use super::{Command, Group, Shared};
use crate::agreement::{Agreement, Candidacy, Completed, Roll, Vote};
use crate::lock;
use crate::membership::Membership;
use crate::wire::{Cause, Fact, GroupId, Note};

/// How a shrink stands, for its caller.
#[derive(Clone)]
pub enum Count {
    Awaiting(Vec<Rank>),
    Over(Result<Roll, Fault>),
}

enum Election {
    /// Votes that came before this rank stood, by the endpoint's ranks.
    Early(Vec<(Rank, Vote)>),
    Open(Group, Box<Agreement>),
    /// Our last word, and our rank if we stood.
    Over(Vote, Option<Rank>),
}

pub(super) struct Elections {
    shared: Arc<Shared>,
    all: HashMap<GroupId, Election>,
}

impl Elections {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), all: HashMap::new() }
    }

    pub(super) fn stand(&mut self, group: Group, own: Candidacy, membership: &Membership) {
        let standings = group.health.members.iter().map(|&rank| membership.standing(rank));
        let agreement = Box::new(Agreement::new(group.rank(), own, standings.collect()));
        self.replace(group.id, Election::Open(group, agreement));
    }

    pub(super) fn withdraw(&mut self, id: GroupId, fault: Fault) {
        match self.all.get_mut(&id) {
            Some(Election::Open(_, agreement)) => agreement.withdraw(fault),
            Some(Election::Over(..)) => {}
            // Most groups close without a vote, and need no record beyond the desk's.
            None if lock(&self.shared.desk).closed.contains(&id) => {}
            _ => self.replace(id, Election::Over(Vote::Absent(None), None)),
        }
    }

    fn replace(&mut self, id: GroupId, election: Election) {
        if let Some(Election::Early(votes)) = self.all.insert(id, election) {
            votes.into_iter().for_each(|(from, vote)| self.receive(from, id, vote));
        }
    }

    pub(super) fn note_departure(&mut self, departed: Rank, membership: &Membership) {
        for election in self.all.values_mut() {
            if let Election::Open(group, agreement) = election
                && let Some(rank) = group.health.rank_of(departed)
            {
                // An exit can be read on one line before the verdict on us is read on another.
                agreement.note_departure(group.rank(), membership.standing(self.shared.rank));
                agreement.note_departure(rank, membership.standing(departed));
            }
        }
    }

    pub(super) fn receive(&mut self, from: Rank, id: GroupId, vote: Vote) {
        // A commit that follows our withdrawal must find the election over.
        if matches!(self.all.get(&id), Some(Election::Open(_, agreement)) if agreement.outcome().is_some())
        {
            self.publish();
        }
        let fresh = || match lock(&self.shared.desk).closed.contains(&id) {
            true => Election::Over(Vote::Absent(None), None),
            false => Election::Early(Vec::new()),
        };
        match (self.all.entry(id).or_insert_with(fresh), vote) {
            (Election::Early(votes), vote) => votes.push((from, vote)),
            (Election::Open(group, agreement), vote) => group
                .health
                .rank_of(from)
                .into_iter()
                .for_each(|from| agreement.receive(from, vote.clone())),
            // We gave up too late to be left off the roll, and its ranks must not wait for us.
            (Election::Over(Vote::Absent(_), Some(rank)), Vote::Commit(roll))
                if !roll.excluded.contains(rank) =>
            {
                let rank = *rank - roll.excluded.range(..*rank).count();
                let fault = Fault::lost(rank, "gave up during the shrink");
                let cause = Cause { reporter: Some(rank), fault };
                self.shared.command(Command::Announce(Fact::Revoked { group: roll.id, cause }));
            }
            (Election::Over(word, _), vote) if vote.needs_answer() => {
                let note = Note::Vote { group: id, vote: word.clone() };
                self.shared.command(Command::Send(from, note, None));
            }
            (Election::Over(..), _) => {}
        }
    }

    /// Queues the votes that are due, and then tells the callers how things stand.
    pub(super) fn publish(&mut self) {
        for election in self.all.values_mut() {
            let Election::Open(group, agreement) = election else { continue };
            for (peer, vote) in agreement.take_votes() {
                group.send(peer, Note::Vote { group: group.id, vote }, None);
            }
            let outcome = agreement.outcome().cloned();
            let count = outcome.map_or_else(|| Count::Awaiting(agreement.awaited()), Count::Over);
            *lock(&group.health.count) = Some(count);
            if agreement.outcome().is_some() {
                *election = Election::Over(agreement.last_word(), Some(group.rank()));
            }
        }
    }
}

impl Group {
    /// Enters the vote on who survives. Returns `false` if this rank has entered or withdrawn before.
    pub fn stand(&self, completed: Completed) -> bool {
        let own = Candidacy { id: self.fresh_id(), completed };
        let mut count = lock(&self.health.count);
        let first = count.is_none();
        if first {
            *count = Some(Count::Awaiting(Vec::new()));
            self.shared.command(Command::Stand(self.clone(), own));
        }
        first
    }

    /// Leaves the vote, or promises never to enter it. [`count`](Self::count) tells if that was in time.
    pub fn withdraw(&self, fault: Fault) {
        lock(&self.health.count).get_or_insert_with(|| Count::Over(Err(fault.clone())));
        self.shared.command(Command::Withdraw(self.id, fault));
    }

    pub fn count(&self) -> Option<Count> {
        lock(&self.health.count).clone()
    }
}
