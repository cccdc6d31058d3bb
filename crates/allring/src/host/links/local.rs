//! What the collectives of one host's ranks share besides their links: the host's segment, and their arenas.
//!
//! The host's first rank makes the segment at its first collective, and sends it to the others. Nobody waits for it:
//! until all have joined it, each peer gets a copy of what would be a multicast.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use allring_base::{Rank, Topic, log};
use allring_control::Group;
use allring_os::{Mapping, shared_memory};
use allring_plan::message_limit;
use allring_transport::shm::{ArenaChannel, HostSegment, MulticastSender, ShmLink};

use crate::comm_info::CommInfo;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SegmentState {
    Awaited,
    /// This rank has it, and some other may not.
    Joined,
    InUse,
    Absent,
}

pub(super) struct LocalPeers {
    state: SegmentState,
    /// The host's ranks, if they are to have a segment.
    members: Vec<Rank>,
    sender: Option<MulticastSender>,
}

impl LocalPeers {
    pub(super) fn new(info: &CommInfo) -> Self {
        let members = info.topology.multicast_group(info.rank()).to_vec();
        let state = if members.is_empty() { SegmentState::Absent } else { SegmentState::Awaited };
        Self { state, members, sender: None }
    }

    #[inline(always)]
    pub(super) fn is_settled(&self) -> bool {
        matches!(self.state, SegmentState::InUse | SegmentState::Absent)
    }

    #[inline(always)]
    pub(super) fn multicast(&mut self) -> Option<&mut MulticastSender> {
        self.sender.as_mut().filter(|_| self.state == SegmentState::InUse)
    }

    /// Goes on with the segment's set-up. `links` are the open ones, with their peers.
    #[cold]
    pub(super) fn poll<'a>(
        &mut self,
        info: &CommInfo,
        links: impl Iterator<Item = (Rank, &'a mut ShmLink)>,
    ) {
        if self.state == SegmentState::Awaited {
            match self.obtain(info) {
                Ok(None) => return,
                Ok(Some(segment)) => self.sender = Some(MulticastSender::new(segment)),
                Err(error) => {
                    log!(
                        Info,
                        Shm,
                        info.rank(),
                        "this host's ranks have no shared segment: {error}"
                    );
                    self.state = SegmentState::Absent;
                    return;
                }
            }
            self.state = SegmentState::Joined;
        } else if self.sender.as_ref().is_some_and(|sender| sender.segment().have_all_joined()) {
            self.state = SegmentState::InUse;
        } else {
            return;
        }
        links.for_each(|(peer, link)| self.update(peer, link));
    }

    fn obtain(&self, info: &CommInfo) -> io::Result<Option<HostSegment>> {
        let (count, limit) = (self.members.len(), message_limit(&info.topology));
        let (first, out_of_band) = (self.members[0], info.group.out_of_band());
        let mapping = if first == info.rank() {
            let memory = shared_memory()?;
            let mapping = HostSegment::create(memory.as_fd(), count, limit)?;
            for &peer in &self.members[1..] {
                out_of_band.send(peer, Topic::HostSegment, Vec::new(), Some(memory.try_clone()?));
            }
            mapping
        } else {
            let taken = out_of_band.take(first, Topic::HostSegment);
            let Some(message) = taken.map_err(|fault| io::Error::other(fault.text))? else {
                return Ok(None);
            };
            message.memory.ok_or(io::ErrorKind::OutOfMemory)?
        };
        HostSegment::join(mapping, self.place(info.rank()), count, limit).map(Some)
    }

    fn place(&self, rank: Rank) -> usize {
        self.members.partition_point(|&member| member < rank)
    }

    fn update(&self, peer: Rank, link: &mut ShmLink) {
        if let Some(sender) = &self.sender {
            link.receive_multicasts(sender.segment(), self.place(peer));
            if self.state == SegmentState::InUse {
                link.share_doorbells(sender.segment(), self.place(peer));
            }
        }
    }

    /// For a link that has just been opened.
    pub(super) fn attach(&self, info: &CommInfo, peer: Rank, link: &mut ShmLink) -> io::Result<()> {
        self.update(peer, link);
        let channel = Box::new(OutOfBandArenas { group: info.group.clone(), peer });
        link.allow_references(channel, info.settings.single_copy)
    }

    /// The peer that holds up the multicast ring.
    pub(super) fn slowest(&self) -> Option<Rank> {
        Some(self.members[self.sender.as_ref()?.slowest()])
    }
}

struct OutOfBandArenas {
    group: Group,
    peer: Rank,
}

impl ArenaChannel for OutOfBandArenas {
    fn send(&self, arena: OwnedFd) {
        self.group.out_of_band().send(self.peer, Topic::Arena, Vec::new(), Some(arena));
    }

    fn receive(&self) -> Option<Option<Mapping>> {
        Some(self.group.out_of_band().take(self.peer, Topic::Arena).ok()??.memory)
    }
}
