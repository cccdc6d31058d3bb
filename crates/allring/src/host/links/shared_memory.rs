//! What only links in shared memory can do: multicasts and references.

use allring_base::{InternalError, Rank, Signature};
use allring_transport::shm::{BufferRef, MulticastSender, PullRoom, ShmLink};
use allring_transport::{Direction, Link, Message};

use super::Links;
use crate::comm_info::CommInfo;
use crate::host::link_setup::OpenLink;

impl Links {
    #[inline(always)]
    fn shared_memory(&mut self, peer: Rank) -> Option<&mut ShmLink> {
        self.slots[peer].shared_memory()
    }

    /// Starts to fetch the messages that `peers` have sent, all at once.
    #[inline]
    pub(crate) fn prefetch(&mut self, peers: &[Rank]) {
        let mut arrived = 0u64;
        for (bit, &peer) in peers.iter().take(64).enumerate() {
            arrived |=
                u64::from(self.shared_memory(peer).is_some_and(|link| link.has_message())) << bit;
        }
        while arrived != 0 {
            self.shared_memory(peers[arrived.trailing_zeros() as usize]).map(Link::peek);
            arrived &= arrived - 1;
        }
    }

    /// Goes on with the set-up of the host's segment, until that is over.
    #[inline(always)]
    pub(crate) fn poll_segment(&mut self, info: &CommInfo) {
        if let Some(local) = self.local.as_mut().filter(|local| !local.is_settled()) {
            let slots = self.slots.iter_mut().enumerate();
            let links = slots.filter_map(|(peer, slot)| Some((peer, slot.shared_memory()?)));
            local.poll(info, links);
        }
    }

    #[inline(always)]
    fn multicast(&mut self) -> Option<&mut MulticastSender> {
        self.local.as_mut()?.multicast()
    }

    #[inline(always)]
    pub(crate) fn can_multicast(&mut self) -> bool {
        self.multicast().is_some()
    }

    /// Room for a message to all the other ranks of the host, if there is some.
    #[inline(always)]
    pub(crate) fn multicast_room(&mut self, len: usize) -> Option<*mut u8> {
        self.multicast()?.reserve(len)
    }

    /// As `reserve`, for such a message.
    #[inline]
    pub(crate) fn reserve_multicast(
        &mut self,
        info: &CommInfo,
        len: usize,
    ) -> Result<Option<*mut u8>, InternalError> {
        if let room @ Some(_) = self.multicast_room(len) {
            return Ok(room);
        }
        let Some(peer) = self.local.as_ref().and_then(|local| local.slowest()) else {
            return Ok(None);
        };
        self.attempt(info, peer, Direction::Send, |link| match link {
            OpenLink::SharedMemory(link) => link.check_peer().map(|()| None),
            OpenLink::Other(_) => Ok(None),
        })
    }

    #[inline(always)]
    pub(crate) fn commit_multicast(&mut self, signature: &Signature, len: usize) {
        if let Some(multicast) = self.multicast() {
            multicast.commit(signature, len);
        }
    }

    #[inline]
    pub(crate) fn accepts(&mut self, peer: Rank, reference: BufferRef) -> bool {
        self.shared_memory(peer).is_some_and(|link| link.accepts(reference))
    }

    /// # Safety
    /// As for [`ShmLink::send_reference`], with `withdraw_references` for its `withdraw`.
    #[inline]
    pub(crate) unsafe fn send_reference(
        &mut self,
        peer: Rank,
        signature: &Signature,
        reference: BufferRef,
        (payload, len): (*const u8, usize),
    ) {
        if let Some(link) = self.shared_memory(peer) {
            // SAFETY: the caller's requirements are the same.
            unsafe { link.send_reference(signature, reference, payload, len) }
        }
    }

    /// Whether `peer` may be waiting for a `flush`. A needless one takes a cache line that it is about to write.
    #[inline]
    pub(crate) fn is_flush_awaited(&mut self, peer: Rank) -> bool {
        self.shared_memory(peer).is_none_or(|link| link.is_copy_wanted())
    }

    /// For a call that has failed, before its buffers go back to the program.
    pub(crate) fn withdraw_references(&mut self) {
        for peer in 0..self.slots.len() {
            self.shared_memory(peer).map(ShmLink::withdraw);
        }
    }

    /// As `peek`.
    ///
    /// # Safety
    /// As for [`ShmLink::peek_into`].
    #[inline]
    pub(crate) unsafe fn peek_into(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        signature: &Signature,
        room: PullRoom,
    ) -> Result<Option<Message>, InternalError> {
        self.receive(info, peer, |link| match link {
            // SAFETY: the caller's requirements are the same.
            OpenLink::SharedMemory(link) => unsafe { link.peek_into(signature, room) },
            OpenLink::Other(link) => link.peek(),
        })
    }

    /// Whether the message from `peer` stayed as it was while it was read. If not, the next `peek` fails.
    #[inline(always)]
    pub(crate) fn is_intact(&mut self, peer: Rank) -> bool {
        !self.is_referenced(peer)
            || self.shared_memory(peer).is_none_or(|link| link.verify().is_ok())
    }

    /// Whether the message that `peek` gave is in the buffer of `peer`. A drained one comes before the link's.
    #[inline(always)]
    pub(crate) fn is_referenced(&mut self, peer: Rank) -> bool {
        self.shared_memory(peer).is_some_and(|link| link.has_peeked_reference())
            && self.slots[peer].drained.is_empty()
    }
}
