//! A communicator's links, opened on first use, and the handling of link failures.

mod closing;
mod local;
mod shared_memory;
mod slot;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use allring_base::{ErrorKind, InternalError, Rank, Signature, TrafficClass};
use allring_transport::{DirectLink, Direction, GpuSlots, Interest, Link, Message};

use self::local::LocalPeers;
use self::slot::{END, LinkSlot, is_networked};
use super::link_setup::OpenLink;
use crate::comm_info::CommInfo;

/// A peer that fails closes its links, and its reason may arrive later than that. This is how long we
/// wait for the reason before blaming the peer.
const GRACE: Duration = Duration::from_secs(1);

/// How long data may still come over the network from a peer that has ended.
const LAST_DATA_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Links {
    pub class: TrafficClass,
    slots: Vec<LinkSlot>,
    /// Only for collectives.
    local: Option<LocalPeers>,
    /// The links on which the latest poll was blocked.
    blocked_on: Vec<(Rank, Direction)>,
    /// Peers whose links were opened to be drained, and not for a call.
    drained_peers: Vec<Rank>,
}

impl Links {
    pub(crate) fn new(info: &CommInfo, class: TrafficClass) -> Self {
        let slots = std::iter::repeat_with(LinkSlot::default).take(info.group.size()).collect();
        let local = (class == TrafficClass::Collective).then(|| LocalPeers::new(info));
        Self { class, slots, local, blocked_on: Vec::new(), drained_peers: Vec::new() }
    }

    #[inline]
    pub(crate) fn begin_poll(&mut self) {
        self.blocked_on.clear();
    }

    /// Whether the link to `peer` is open. Asks for it if not.
    #[inline]
    pub(crate) fn open(&mut self, info: &CommInfo, peer: Rank) -> Result<bool, InternalError> {
        if self.slots[peer].link.is_some() { Ok(true) } else { self.try_to_open(info, peer) }
    }

    #[cold]
    fn try_to_open(&mut self, info: &CommInfo, peer: Rank) -> Result<bool, InternalError> {
        let slot = &mut self.slots[peer];
        if slot.ended {
            return Ok(true);
        }
        let setup = slot.setup.get_or_insert_default();
        let opened =
            setup.poll(info, peer, self.class, slot.gpu_slots.as_ref()).and_then(|mut link| {
                if let (Some(OpenLink::SharedMemory(link)), Some(local)) = (&mut link, &self.local)
                {
                    local.attach(info, peer, link)?;
                }
                Ok(link)
            });
        match opened {
            Ok(link @ Some(_)) => {
                slot.link = link;
                return Ok(true);
            }
            Ok(None) => {}
            Err(error) => self.fail(info, peer, &error)?,
        }
        self.blocked_on.push((peer, Direction::Receive));
        Ok(false)
    }

    /// Lets the link to `peer` use slots in a GPU, if it has yet to be opened and can.
    pub(crate) fn give_slots(&mut self, peer: Rank, slots: Arc<dyn GpuSlots>) {
        self.slots[peer].gpu_slots = Some(slots);
    }

    /// The open link to `peer`, if it uses such slots.
    pub(crate) fn direct(&mut self, peer: Rank) -> Option<&mut dyn DirectLink> {
        self.slots[peer].link.as_mut()?.direct()
    }

    /// Whether the payload of a message from `peer` is in one of them.
    pub(crate) fn is_on_gpu(&self, peer: Rank, message: &Message) -> bool {
        self.slots[peer].is_on_gpu(message)
    }

    /// Whether the peer's library has accepted the link, which may not be open yet.
    pub(super) fn is_connected(&self, peer: Rank) -> bool {
        self.slots[peer].is_connected()
    }

    /// Tries `operation` on an open link. `None` means that it has to wait.
    #[inline(always)]
    fn attempt<T>(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        direction: Direction,
        operation: impl FnOnce(&mut OpenLink) -> io::Result<Option<T>>,
    ) -> Result<Option<T>, InternalError> {
        let slot = &mut self.slots[peer];
        match slot.link.as_mut().map_or(Ok(None), operation) {
            Ok(Some(value)) => return Ok(Some(value)),
            Ok(None) if slot.peer_gone || slot.ended => {
                return Err(info.group.diagnosis().missing(peer));
            }
            Ok(None) => {}
            Err(error) => self.fail(info, peer, &error)?,
        }
        self.blocked_on.push((peer, direction));
        Ok(None)
    }

    #[inline]
    pub(crate) fn reserve(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        len: usize,
    ) -> Result<Option<*mut u8>, InternalError> {
        self.attempt(info, peer, Direction::Send, |link| link.reserve(len))
    }

    #[inline]
    pub(crate) fn peek(
        &mut self,
        info: &CommInfo,
        peer: Rank,
    ) -> Result<Option<Message>, InternalError> {
        self.receive(info, peer, |link| link.peek())
    }

    #[inline(always)]
    fn receive(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        peek: impl FnOnce(&mut OpenLink) -> io::Result<Option<Message>>,
    ) -> Result<Option<Message>, InternalError> {
        if let Some(drained) = self.slots[peer].drained.front() {
            return Ok(Some(drained.message()));
        }
        match self.attempt(info, peer, Direction::Receive, peek)? {
            Some(message) if message.signature == END => {
                self.slots[peer].end();
                Err(info.group.diagnosis().missing(peer))
            }
            message => Ok(message),
        }
    }

    /// Whether everything sent to `peer` has been flushed, or is no longer wanted. A message that was lost is neither.
    #[inline]
    pub(crate) fn flush(&mut self, info: &CommInfo, peer: Rank) -> Result<bool, InternalError> {
        if self.slots[peer].ended {
            return Ok(true);
        }
        let lost = self.slots[peer].closed.is_some();
        let flush = |link: &mut OpenLink| match lost {
            true => Err(io::ErrorKind::BrokenPipe.into()),
            false => Ok(link.flush()?.then_some(())),
        };
        Ok(self.attempt(info, peer, Direction::Send, flush)?.is_some())
    }

    /// Commits a message on a link where room was reserved. If it is lost, `flush` will say so.
    #[inline(always)]
    pub(crate) fn commit(
        &mut self,
        peer: Rank,
        send: impl FnOnce(&mut dyn Link) -> io::Result<()>,
    ) {
        let slot = &mut self.slots[peer];
        if slot.link.as_deref_mut().is_none_or(|link| send(link).is_err()) {
            slot.closed.get_or_insert_default();
        }
    }

    /// As `commit`, with [`Link::send`].
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        peer: Rank,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) {
        // SAFETY: the caller's requirements are the same.
        unsafe {
            match &mut self.slots[peer].link {
                // It cannot fail where room was reserved.
                Some(OpenLink::SharedMemory(link)) => drop(link.send(signature, payload, len)),
                _ => self.commit(peer, |link| link.send(signature, payload, len)),
            }
        }
    }

    /// The open link to `peer`, for questions whose failure a later poll will meet again.
    #[inline(always)]
    fn healthy(&mut self, peer: Rank) -> Option<&mut (dyn Link + 'static)> {
        let slot = &mut self.slots[peer];
        slot.link.as_deref_mut().filter(|_| slot.closed.is_none())
    }

    #[inline(always)]
    pub(crate) fn has_room(&mut self, peer: Rank, len: usize) -> bool {
        match &mut self.slots[peer].link {
            Some(OpenLink::SharedMemory(link)) => matches!(link.reserve(len), Ok(Some(_))),
            _ => self.healthy(peer).is_some_and(|link| matches!(link.reserve(len), Ok(Some(_)))),
        }
    }

    #[inline(always)]
    pub(crate) fn is_flushed(&mut self, peer: Rank) -> bool {
        self.healthy(peer).is_some_and(|link| matches!(link.flush(), Ok(true)))
    }

    /// Waits a moment for a message from each of `peers`: spinning, or if `oversubscribed` by letting the other ranks
    /// run.
    #[inline(always)]
    pub(crate) fn await_briefly(&mut self, peers: &[Rank], oversubscribed: bool) {
        const MAX_LOOKS: usize = 4096;
        /// A system call takes as long as this many looks at memory.
        const SYSTEM_CALL: usize = 64;
        const MAX_YIELDS: usize = 3;
        let (mut looks, mut yields) = (0, 0);
        while looks < MAX_LOOKS && yields < MAX_YIELDS {
            let mut all = true;
            for &peer in peers {
                all &= match &mut self.slots[peer].link {
                    Some(OpenLink::SharedMemory(link)) => link.has_message(),
                    Some(OpenLink::Other(link)) => {
                        looks += SYSTEM_CALL;
                        matches!(link.peek(), Ok(Some(_)))
                    }
                    None => return,
                };
            }
            if all {
                return;
            }
            looks += 1;
            if oversubscribed {
                std::thread::yield_now();
                yields += 1;
            }
        }
    }

    /// The next message from `peer`, unless there is none, it is a reference, or something is amiss.
    #[inline(always)]
    pub(crate) fn try_peek(&mut self, peer: Rank) -> Option<Message> {
        let slot = &mut self.slots[peer];
        match slot.link.as_mut().filter(|_| slot.closed.is_none() && slot.drained.is_empty())? {
            OpenLink::SharedMemory(link) => link.peek_unless_reference(),
            OpenLink::Other(link) => link.peek().ok()?,
        }
    }

    #[inline(always)]
    pub(crate) fn release(&mut self, peer: Rank) {
        let slot = &mut self.slots[peer];
        match &mut slot.link {
            _ if !slot.drained.is_empty() => slot.release_drained(),
            Some(OpenLink::SharedMemory(link)) => link.release(),
            Some(OpenLink::Other(link)) => link.release(),
            None => {}
        }
    }

    /// Returns `Ok` while it is still worth waiting for the control plane to tell why.
    #[cold]
    fn fail(
        &mut self,
        info: &CommInfo,
        peer: Rank,
        error: &io::Error,
    ) -> Result<(), InternalError> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        use io::ErrorKind::{InvalidData, NotConnected, TimedOut};
        let group = &info.group;
        let kind = match error.kind() {
            kind @ (BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof) => {
                let waited = self.slots[peer].closed.get_or_insert_default().elapsed();
                if !group.has_gone(peer) && waited < GRACE {
                    return Ok(());
                }
                // A network can end a connection too, so that alone does not mean that the peer has ended.
                if kind == ConnectionRefused
                    || !is_networked(info, peer, self.class)
                    || group.has_gone(peer)
                    || group.closing().peers(self.class).contains(&peer)
                {
                    return Err(group.diagnosis().missing(peer));
                }
                ErrorKind::PeerLost
            }
            NotConnected | TimedOut => ErrorKind::PeerLost,
            InvalidData => ErrorKind::Protocol,
            _ => ErrorKind::System,
        };
        let place = group.peer_info(peer).location();
        let text = format!(
            "the link between rank {} and rank {peer} ({place}) failed: {error}",
            info.rank()
        );
        Err(group.revoke(InternalError::new(kind, text).blaming([peer])).fault)
    }

    /// Drains the links of peers that are closing, and says whether anything came. Never blocks.
    pub(crate) fn drain(&mut self, info: &CommInfo, interest: &mut Interest) -> bool {
        let (group, blocked_on, mut moved) = (&info.group, self.blocked_on.len(), false);
        for peer in group.closing().peers(self.class) {
            if self.slots[peer].drained_bytes > info.drain_limit(self.class)
                && group.cause().is_none()
            {
                interest.add_polled_source();
                continue;
            }
            // Asked first, since what it sent before it went is still to be taken.
            let peer_gone = !is_networked(info, peer, self.class) && group.has_gone(peer);
            if self.slots[peer].setup.is_none() && !self.slots[peer].ended {
                self.drained_peers.push(peer);
            }
            let opened = self.open(info, peer);
            match self.slots[peer].take_messages(true, peer_gone) {
                Ok(came) => moved |= came,
                Err(error) => drop(self.fail(info, peer, &error)),
            }
            let slot = &mut self.slots[peer];
            match &mut slot.link {
                _ if slot.ended || opened.is_err() || group.cause().is_some() => {
                    group.closing().finish(peer, self.class)
                }
                Some(link) => link.watch(Direction::Receive, interest),
                None => interest.add_polled_source(),
            }
        }
        self.blocked_on.truncate(blocked_on);
        moved
    }

    pub(super) fn take_drained_peers(&mut self) -> Vec<Rank> {
        std::mem::take(&mut self.drained_peers)
    }

    /// Sets `interest` to wake us when a blocked link is ready, and returns the ranks that we wait for.
    pub(crate) fn prepare_to_sleep(
        &mut self,
        info: &CommInfo,
        interest: &mut Interest,
    ) -> Vec<Rank> {
        self.drain(info, interest);
        for &(peer, direction) in &self.blocked_on {
            let slot = &mut self.slots[peer];
            if info.is_closing() {
                slot.announce_closing(info, peer, self.class);
            }
            match slot.link.as_mut().filter(|_| slot.closed.is_none()) {
                Some(link) => link.watch(direction, interest),
                None => interest.add_polled_source(),
            }
            // Memory does not report that its peer was killed, and a socket's end can be lost on the way.
            slot.peer_gone = slot.link.is_some()
                && info.group.has_gone(peer)
                && (!is_networked(info, peer, self.class)
                    || slot.gone_for.elapsed() >= LAST_DATA_TIMEOUT);
        }
        let mut awaited: Vec<_> = self.blocked_on.iter().map(|blocked| blocked.0).collect();
        awaited.sort_unstable();
        awaited.dedup();
        awaited
    }
}
