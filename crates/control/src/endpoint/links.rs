//! Gets the connections that a communicator's links are made of.

use std::io;

use allring_base::{Rank, TrafficClass, lock};

use super::group::Group;
use super::shared::{ControlCommand, LinkEnd, LinkKey, LinkKind, LinkState};
use crate::address::MAX_ADDRESSES;

/// A group's links.
#[derive(Clone, Copy)]
pub struct GroupLinks<'a>(&'a Group);

impl Group {
    #[inline(always)]
    pub fn links(&self) -> GroupLinks<'_> {
        GroupLinks(self)
    }
}

impl GroupLinks<'_> {
    /// How many TCP streams a link with `peer` has.
    pub fn streams(self, peer: Rank) -> u8 {
        self.0
            .peer_info(peer)
            .tcp
            .streams
            .max(self.0.peer_info(self.0.rank()).tcp.streams)
            .clamp(1, MAX_ADDRESSES as u8)
    }

    /// The peers that have opened a link on `class` which we have not taken.
    pub fn offered(self, class: TrafficClass) -> Vec<Rank> {
        let shared_state = lock(&self.0.shared.state);
        let ready = shared_state.links.iter().filter(|(key, link_state)| {
            (key.group, key.class) == (self.0.id, class)
                && matches!(link_state, LinkState::Ready(..))
        });
        ready.filter_map(|(key, _)| self.0.state.rank_of(key.peer)).collect()
    }

    /// Requests one stream of the link with `peer`, and returns it exactly once, when it is ready. Either rank
    /// may ask first: the peer's control thread answers by itself. `ConnectionRefused` means that the peer has
    /// gone or dropped its communicator.
    pub fn open(
        self,
        peer: Rank,
        class: TrafficClass,
        stream: u8,
        kind: LinkKind,
    ) -> io::Result<Option<LinkEnd>> {
        let key = LinkKey { group: self.0.id, peer: self.0.state.members[peer], class, stream };
        let mut shared_state = lock(&self.0.shared.state);
        let gone = shared_state.gone.contains_key(&key.peer);
        let Some(link_state) = shared_state.links.get_mut(&key) else {
            shared_state.links.insert(key, LinkState::Connecting);
            drop(shared_state);
            self.0.shared.command(ControlCommand::Connect(key, kind));
            return Ok(None);
        };
        match link_state {
            LinkState::Ready(..) => Ok(link_state.take()),
            LinkState::Connecting => Ok(None),
            LinkState::Awaited if !gone => Ok(None),
            LinkState::Awaited | LinkState::Refused => Err(io::ErrorKind::ConnectionRefused.into()),
            LinkState::Unreachable(error) => {
                Err(io::Error::new(io::ErrorKind::NotConnected, error.clone()))
            }
            LinkState::Taken => Err(io::Error::other("the link could not be opened")),
        }
    }
}
