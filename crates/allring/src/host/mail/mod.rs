//! Sends and receives on host memory, which match by peer and tag, in order, and progress independently.

mod correspondent;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allring_control::{Cause, Lane, Traced, Wait};
use allring_plan::{Collective, ErrorKind, Fault, Rank};
use allring_transport::Interest;
use correspondent::{Correspondent, Office};

use super::Links;
use crate::completion::{Completion, Finished};
use crate::job::Job;
use crate::member::Member;

/// How long a cancelled call whose data is under way gets to end, before it revokes the communicator.
const GRACE: Duration = Duration::from_millis(50);

/// A send or a receive that has been posted.
struct Letter {
    job: Job,
    completion: Arc<Completion>,
    /// Bytes that have travelled.
    moved: usize,
    wait: Wait,
    /// Its place in the order of posting.
    number: u64,
    /// Whether it was posted as a receive from any rank. The job forgets that once it is matched.
    any_source: bool,
    /// Whether a later receive has matched a later message that this one could have taken.
    overtaken: bool,
    cancelled_at: Option<Instant>,
    _traced: Option<Traced>,
}

impl Letter {
    fn wants(&self, peer: Rank, tag: u32) -> bool {
        (self.job.any_source || self.job.root == peer) && self.job.signature.detail == tag
    }
}

pub(crate) struct Mailroom {
    links: Links,
    peers: BTreeMap<Rank, Correspondent>,
    /// Posted, and not yet looked at.
    fresh: Vec<Letter>,
    /// Receives that have no message yet, oldest first.
    unmatched: VecDeque<Letter>,
    /// Counts messages that had to wait for a receive, so that any-source takes the oldest.
    arrivals: u64,
    posted: u64,
    /// Whether any letter may have a token.
    cancellable: bool,
}

impl Mailroom {
    pub(crate) fn new(member: &Member) -> Self {
        let (peers, fresh, unmatched) = Default::default();
        Self {
            links: Links::new(member, Lane::Mail),
            peers,
            fresh,
            unmatched,
            arrivals: 0,
            posted: 0,
            cancellable: false,
        }
    }

    pub(crate) fn post(&mut self, member: &Member, job: Job, completion: Arc<Completion>) {
        let _traced = member.group.post_message(&job.signature, job.peer());
        self.posted += 1;
        self.cancellable |= job.cancel.is_some();
        self.fresh.push(Letter {
            number: self.posted,
            any_source: job.any_source,
            job,
            completion,
            moved: 0,
            wait: Wait::default(),
            overtaken: false,
            cancelled_at: None,
            _traced,
        });
    }

    /// For each rank, this one's share in the count of that rank's messages that are sent and not received.
    pub(crate) fn balances(&self, member: &Member) -> Vec<i64> {
        let mut balances = vec![0; member.group.size()];
        for (&peer, correspondent) in &self.peers {
            balances[member.rank()] += correspondent.sent;
            balances[peer] -= correspondent.received;
        }
        balances
    }

    pub(crate) fn is_idle(&mut self) -> bool {
        let mut held = self.peers.values_mut().flat_map(Correspondent::letters);
        self.fresh.is_empty() && self.unmatched.is_empty() && held.next().is_none()
    }

    /// Moves what can be moved, and says whether anything did.
    pub(crate) fn progress(&mut self, member: &Member, finished: &mut Finished) -> bool {
        let outcome = member.check().and_then(|()| {
            self.exchange(member, finished).map_err(|fault| member.group.revoke(fault))
        });
        outcome.unwrap_or_else(|cause| {
            let held = self.peers.values_mut().flat_map(Correspondent::take_letters);
            for letter in held.chain(self.fresh.drain(..)).chain(self.unmatched.drain(..)) {
                finished.add(letter.completion, Err(cause.clone()));
            }
            false
        })
    }

    fn exchange(&mut self, member: &Member, finished: &mut Finished) -> Result<bool, Fault> {
        self.links.begin_poll();
        if self.cancellable {
            self.heed_tokens(member, finished);
        }
        for letter in std::mem::take(&mut self.fresh) {
            self.sort(letter);
        }
        let from_anybody = self.unmatched.iter().any(|letter| letter.job.any_source);
        // Asked before looking for links: a peer's link is offered before it is known to have gone.
        let others = || (0..member.group.size()).filter(|&peer| peer != member.rank());
        let all_gone = from_anybody
            && member.group.size() > 1
            && others().all(|peer| member.group.has_gone(peer));
        if from_anybody {
            member
                .group
                .offered_links(Lane::Mail)
                .into_iter()
                .for_each(|peer| _ = self.peers.entry(peer).or_default());
        }

        let Self { links, peers, unmatched, arrivals, .. } = self;
        let mut office = Office {
            member,
            links,
            unmatched,
            arrivals,
            finished,
            moved: false,
            freed_a_receive: false,
        };
        for (&peer, correspondent) in peers.iter_mut() {
            match correspondent.exchange(peer, from_anybody, &mut office) {
                Err(fault) if office.is_clean_end(&fault) => {
                    correspondent.ended = true;
                    fail(correspondent.take_letters(), &fault, office.finished);
                    office.fail_unmatched(|job| !job.any_source && job.root == peer, &fault);
                }
                other => other?,
            }
        }
        if all_gone
            && !office.moved
            && peers.iter().all(|(&peer, c)| c.ended || peer == member.rank())
        {
            let fault =
                Fault::new(ErrorKind::PeerLost, "every other rank has ended").blaming(others());
            office.fail_unmatched(|job| job.any_source, &fault);
        }
        let Office { moved, freed_a_receive, .. } = office;
        if freed_a_receive {
            std::mem::take(&mut self.unmatched).into_iter().for_each(|letter| self.sort(letter));
        }
        Ok(moved)
    }

    fn sort(&mut self, letter: Letter) {
        if letter.job.collective == Collective::Send {
            return self.peers.entry(letter.job.root).or_default().post_send(letter);
        }
        if let Some(peer) = letter.job.peer() {
            self.peers.entry(peer).or_default();
        }
        let waiting =
            self.peers.iter_mut().filter_map(|(&peer, c)| Some((c.oldest_for(peer, &letter)?, c)));
        match waiting.min_by_key(|found| found.0) {
            Some((arrival, correspondent)) => correspondent.claim(arrival, letter),
            None => self.unmatched.push_back(letter),
        }
    }

    fn heed_tokens(&mut self, member: &Member, finished: &mut Finished) {
        let mut withdrawn: Vec<_> =
            self.fresh.extract_if(.., |letter| letter.job.is_cancelled()).collect();
        withdrawn.extend(take_cancelled(&mut self.unmatched));
        withdrawn.extend(self.peers.values_mut().flat_map(Correspondent::withdraw_cancelled));
        fail(withdrawn, &Fault::cancelled(member.rank(), "cancelled the call"), finished);

        let mut cancellable =
            self.fresh.iter().chain(&self.unmatched).any(|letter| letter.job.cancel.is_some());
        for letter in self.peers.values_mut().flat_map(Correspondent::letters) {
            cancellable |= letter.job.cancel.is_some();
            if letter.job.is_cancelled()
                && letter.cancelled_at.get_or_insert_with(Instant::now).elapsed() > GRACE
            {
                member.cancel_call(&letter.job.signature);
            }
        }
        self.cancellable = cancellable;
    }

    pub(crate) fn prepare_to_sleep(&mut self, member: &Member, interest: &mut Interest) {
        self.links.prepare_to_sleep(member, interest);
        for letter in
            self.peers.values_mut().flat_map(Correspondent::letters).chain(&mut self.unmatched)
        {
            let Letter { job, completion, wait, .. } = letter;
            if job.any_source {
                interest.add_silent();
            }
            member.mind(
                wait,
                Lane::Mail,
                &job.signature,
                job.peer().as_slice(),
                completion.is_awaited(),
            );
        }
    }
}

fn take_cancelled(queue: &mut VecDeque<Letter>) -> Vec<Letter> {
    let mut taken = Vec::new();
    while let Some(index) = queue.iter().position(|letter| letter.job.is_cancelled()) {
        taken.extend(queue.remove(index));
    }
    taken
}

fn fail(letters: impl IntoIterator<Item = Letter>, fault: &Fault, finished: &mut Finished) {
    for letter in letters {
        finished.add(letter.completion, Err(Cause { reporter: None, fault: fault.clone() }));
    }
}

impl Office<'_> {
    /// A peer that ended cleanly fails only the calls that need it.
    fn is_clean_end(&self, fault: &Fault) -> bool {
        fault.kind == ErrorKind::PeerLost && self.member.group.cause().is_none()
    }

    fn fail_unmatched(&mut self, doomed: impl Fn(&Job) -> bool, fault: &Fault) {
        let (lost, kept): (VecDeque<_>, _) =
            self.unmatched.drain(..).partition(|letter| doomed(&letter.job));
        *self.unmatched = kept;
        fail(lost, fault, self.finished);
    }
}
