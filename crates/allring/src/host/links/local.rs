//! What the collectives of one host's ranks share besides their links: the host's segment, and their arenas.

use std::os::fd::{AsFd, OwnedFd};

use allring_base::{InternalError, Rank, Topic, log};
use allring_control::Group;
use allring_os::{Mapping, shared_memory};
use allring_plan::message_limit;
use allring_transport::shm::{ArenaChannel, HostSegment, MulticastSender, ShmLink};

use crate::comm_info::CommInfo;

pub(super) struct LocalPeers {
    /// The host's ranks, if they have a segment or are about to.
    members: Vec<Rank>,
    pub multicast: Option<MulticastSender>,
}

impl LocalPeers {
    /// The host's first rank sends the others the segment now, so that none ever waits for its program.
    pub(super) fn new(info: &CommInfo) -> Self {
        let members = info.topology.multicast_group(info.rank()).to_vec();
        let mut local = Self { members, multicast: None };
        if local.members.first() != Some(&info.rank()) {
            return local;
        }
        let (count, limit) = (local.members.len(), message_limit(&info.topology));
        let create = || {
            let memory = shared_memory()?;
            let mapping = HostSegment::create(memory.as_fd(), count, limit)?;
            let copies: Result<Vec<_>, _> = (1..count).map(|_| memory.try_clone()).collect();
            Ok::<_, std::io::Error>((HostSegment::new(mapping, 0, count, limit)?, copies?))
        };
        let (segment, mut descriptors) = match create() {
            Ok((segment, descriptors)) => (Some(segment), descriptors),
            Err(error) => {
                log!(Info, Shm, info.rank(), "this host's ranks have no shared segment: {error}");
                (None, Vec::new())
            }
        };
        for &peer in &local.members[1..] {
            let exists = vec![segment.is_some().into()];
            info.group.out_of_band().send(peer, Topic::HostSegment, exists, descriptors.pop());
        }
        local.keep(segment);
        local
    }

    fn keep(&mut self, segment: Option<HostSegment>) {
        self.multicast = segment.map(MulticastSender::new);
        if self.multicast.is_none() {
            self.members.clear();
        }
    }

    /// Whether links can be [attached](Self::attach).
    pub(super) fn poll(&mut self, info: &CommInfo) -> Result<bool, InternalError> {
        let Some(&first) = self.members.first().filter(|_| self.multicast.is_none()) else {
            return Ok(true);
        };
        let Some(message) = info.group.out_of_band().take(first, Topic::HostSegment)? else {
            return Ok(false);
        };
        let map = || {
            let mapping = message.memory.ok_or(std::io::ErrorKind::OutOfMemory)?;
            let limit = message_limit(&info.topology);
            HostSegment::new(mapping, self.place(info.rank()), self.members.len(), limit)
        };
        let segment = (message.bytes == [1]).then(map).transpose().map_err(|error| {
            info.group
                .revoke(InternalError::system("mapping the host's shared memory", error))
                .fault
        })?;
        self.keep(segment);
        Ok(true)
    }

    fn place(&self, rank: Rank) -> usize {
        self.members.partition_point(|&member| member < rank)
    }

    pub(super) fn attach(&self, info: &CommInfo, peer: Rank, link: &mut ShmLink) {
        if let Some(multicast) = &self.multicast {
            link.join(multicast.segment(), self.place(peer));
        }
        let channel = Box::new(OutOfBandArenas { group: info.group.clone(), peer });
        link.allow_loans(channel, info.settings.single_copy);
    }

    /// The peer that holds up the multicast ring.
    pub(super) fn slowest(&self) -> Option<Rank> {
        Some(self.members[self.multicast.as_ref()?.slowest()])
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
