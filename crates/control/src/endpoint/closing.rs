//! Closes a communicator, and lets a rank that is doing so ask its peers to drain what it has sent.

use std::os::fd::OwnedFd;

use allring_base::{InternalError, Rank, TrafficClass, lock};

use super::group::Group;
use super::shared::EndpointShared;
use crate::messages::ControlMessage;
use crate::wire::GroupId;

impl EndpointShared {
    pub(super) fn handle_closing(&self, id: GroupId, peer: Rank, class: TrafficClass) {
        let mut shared_state = lock(&self.state);
        if !shared_state.closed.contains(&id) {
            shared_state.closing.entry((id, class)).or_default().push(peer);
            let state = shared_state.groups.get(&id).cloned();
            drop(shared_state);
            state.iter().filter_map(|state| state.on_closing.get()).for_each(|wake| wake());
        }
    }
}

/// The closing of a group, here or at its peers.
#[derive(Clone, Copy)]
pub struct GroupClosing<'a>(&'a Group);

impl Group {
    #[inline(always)]
    pub fn closing(&self) -> GroupClosing<'_> {
        GroupClosing(self)
    }
}

impl GroupClosing<'_> {
    /// Asks `peer` to drain our link for `class`, whatever its program is doing.
    pub fn announce(self, peer: Rank, class: TrafficClass) {
        self.0.send(peer, ControlMessage::Closing { group: self.0.id, class }, None);
    }

    /// The peers that have asked us to drain their links, and whose links we have not finished.
    pub fn peers(self, class: TrafficClass) -> Vec<Rank> {
        let shared_state = lock(&self.0.shared.state);
        let peers = shared_state.closing.get(&(self.0.id, class)).into_iter().flatten();
        peers.filter_map(|&peer| self.0.state.rank_of(peer)).collect()
    }

    pub fn finish(self, peer: Rank, class: TrafficClass) {
        let (mut shared_state, key) = (lock(&self.0.shared.state), (self.0.id, class));
        if let Some(peers) = shared_state.closing.get_mut(&key) {
            peers.retain(|&known| known != self.0.state.members[peer]);
            if peers.is_empty() {
                shared_state.closing.remove(&key);
            }
        }
    }

    /// The classes that have such peers.
    pub fn classes(self) -> Vec<TrafficClass> {
        let shared_state = lock(&self.0.shared.state);
        shared_state.closing.keys().filter(|key| key.0 == self.0.id).map(|key| key.1).collect()
    }

    pub fn has_any_peers(self) -> bool {
        lock(&self.0.shared.state).closing.keys().any(|key| key.0 == self.0.id)
    }

    /// Sets the callback for such a request. It runs on the control thread or at once, and must not block.
    pub fn on_request(self, wake: impl Fn() + Send + Sync + 'static) {
        let wake = self.0.state.on_closing.get_or_init(|| Box::new(wake));
        if self.has_any_peers() {
            wake();
        }
    }

    /// Refuses further links, and returns those that peers opened and we never took, with their traffic classes.
    pub fn close(self) -> Vec<(Rank, TrafficClass, OwnedFd)> {
        if self.0.cause().is_none() {
            self.0.diagnosis().exchange_digests();
        }
        let mut shared_state = lock(&self.0.shared.state);
        shared_state.groups.remove(&self.0.id);
        shared_state.closed.insert(self.0.id);
        shared_state.out_of_band.retain(|key, _| key.0 != self.0.id);
        shared_state.closing.retain(|key, _| key.0 != self.0.id);
        let ours = shared_state.links.extract_if(|key, _| key.group == self.0.id);
        let untaken = ours.filter_map(|(key, mut link_state)| {
            let peer = self.0.state.rank_of(key.peer)?;
            Some((peer, key.class, link_state.take()?.descriptor))
        });
        let untaken = untaken.collect();
        drop(shared_state);
        self.0
            .shrink()
            .withdraw(InternalError::cancelled(self.0.rank(), "dropped the communicator"));
        untaken
    }
}
