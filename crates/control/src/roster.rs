//! What a rendezvous decides: who has joined, and whether they can form a communicator. A deterministic state
//! machine, with no sockets and no clock.

use std::collections::BTreeMap;

use allring_base::{ErrorKind, InternalError, MAX_RANKS, Rank, variables};

use crate::PeerInfo;
use crate::messages::{JoinRequest, RendezvousReply, RendezvousRequest};
use crate::reactor::ConnectionId;
use crate::secret::fingerprint;
use crate::wire::encode;

#[derive(Default)]
pub struct RosterBuilder {
    /// By rank. Empty until the first rank says how many there are.
    slots: Vec<Option<PeerInfo>>,
    ranks: BTreeMap<ConnectionId, Rank>,
    /// The first rank to join, and whether it encrypts.
    first: Option<(Rank, bool)>,
    failure: Option<InternalError>,
    ambiguous: bool,
    arrived: usize,
    outbox: Vec<(Vec<ConnectionId>, RendezvousReply)>,
}

impl RosterBuilder {
    /// The replies to send, each with its recipients in order.
    pub fn take_replies(&mut self) -> Vec<(Vec<ConnectionId>, RendezvousReply)> {
        std::mem::take(&mut self.outbox)
    }

    pub(crate) fn size(&self) -> usize {
        self.slots.len()
    }

    /// How many ranks have come, whether to join or to quit.
    pub(crate) fn arrived(&self) -> usize {
        self.arrived
    }

    pub fn have_all_arrived(&self) -> bool {
        !self.slots.is_empty() && self.arrived >= self.slots.len()
    }

    pub(crate) fn is_anybody_waiting(&self) -> bool {
        !self.ranks.is_empty()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// A hash of the ranks' processes, if those could be from two jobs.
    pub(crate) fn ambiguous_processes(&self) -> Option<u64> {
        let processes = || Vec::from_iter(self.slots.iter().flatten().map(|slot| slot.process));
        (self.ambiguous && self.failure.is_none() && self.slots.len() > 1)
            .then(|| fingerprint(&[&encode(&processes())]))
    }

    fn broadcast(&mut self, reply: RendezvousReply) {
        self.outbox.push((self.ranks.keys().copied().collect(), reply));
    }

    /// Tells the ranks who is missing. `process` is the one that runs the rendezvous.
    pub fn report_progress(&mut self, process: u64) {
        let missing = (0..self.slots.len()).filter(|&rank| self.slots[rank].is_none()).collect();
        let is_host = |slot: &Option<PeerInfo>| slot.as_ref().is_some_and(|c| c.process == process);
        let host = self.slots.iter().position(is_host);
        self.broadcast(RendezvousReply::Waiting { missing, host });
    }

    /// Sends the roster, if it is complete. The ranks of `process` get it last, since that may then exit.
    pub fn finish(&mut self, salt: [u8; 16], process: u64) {
        let peer_infos: Option<Vec<_>> = std::mem::take(&mut self.slots).into_iter().collect();
        let Some(peer_infos) = peer_infos.filter(|_| self.failure.is_none()) else { return };
        let mut recipients: Vec<_> = self.ranks.keys().copied().collect();
        recipients.sort_by_key(|connection| peer_infos[self.ranks[connection]].process == process);
        self.outbox.push((recipients, RendezvousReply::Roster { salt, peer_infos }));
    }

    pub fn fail(&mut self, fault: InternalError) {
        if self.failure.is_none() {
            self.broadcast(RendezvousReply::Failed(fault.clone()));
            self.failure = Some(fault);
        }
    }

    pub fn handle(&mut self, connection: ConnectionId, request: RendezvousRequest) {
        match request {
            RendezvousRequest::Join(request) => self.admit(connection, request),
            RendezvousRequest::Quit(fault) => {
                // A rank that quits without joining will not come again.
                self.arrived += usize::from(!self.ranks.contains_key(&connection));
                self.fail(fault);
            }
        }
    }

    pub fn handle_close(&mut self, connection: ConnectionId) {
        if let Some(rank) = self.ranks.remove(&connection)
            && let Some(Some(peer_info)) = self.slots.get(rank)
        {
            let how = format!("({}) died during init", peer_info.location());
            self.fail(InternalError::lost(rank, how));
        }
    }

    fn admit(&mut self, connection: ConnectionId, request: JoinRequest) {
        let JoinRequest { rank, size, peer_info, ambiguous, encrypts, rejoins } = request;
        self.ambiguous |= ambiguous;
        if self.slots.is_empty() {
            self.slots.resize(size.clamp(1, MAX_RANKS), None);
        }
        let agreed = self.slots.len();
        // A second claim to a rank does not count as the arrival of a missing one.
        self.arrived +=
            usize::from(size != agreed || !matches!(self.slots.get(rank), Some(Some(_))));
        let problem = match self.slots.get_mut(rank).filter(|_| size == agreed) {
            Some(slot @ None) => {
                *slot = Some(peer_info);
                None
            }
            // A host that loses power closes nothing. All ranks meet again, and only the living come.
            Some(Some(first)) if rejoins => {
                let how = format!("({}) was replaced during init", first.location());
                self.fail(InternalError::lost(rank, how));
                None
            }
            Some(Some(first)) => Some(format!(
                "two members claim to be rank {rank}: {} and {}. Jobs or groups that start together \
                 need ids, addresses or keys of their own",
                first.location(),
                peer_info.location()
            )),
            None => Some(format!(
                "rank {rank} says that there are {size} ranks, but others say {agreed}"
            )),
        };
        if let Some(text) = problem {
            self.fail(InternalError::invalid(text).blaming([rank]));
        }
        // Checked here, so that no roster with a rank that encrypts is sent in the clear.
        let (first, first_encrypts) = *self.first.get_or_insert((rank, encrypts));
        if encrypts != first_encrypts {
            let [with, without] = if encrypts { [rank, first] } else { [first, rank] };
            let name = variables::ENCRYPT.name;
            let text = format!("{name} is 1 on rank {with}, but 0 on rank {without}");
            self.fail(InternalError::new(ErrorKind::Configuration, text).blaming([first, rank]));
        }
        self.ranks.insert(connection, rank);
        let late = self.failure.clone().map(RendezvousReply::Failed);
        self.outbox.extend(late.map(|reply| (vec![connection], reply)));
    }
}
