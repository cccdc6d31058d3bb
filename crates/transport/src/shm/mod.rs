//! A link through memory that both ranks map: a FIFO ring for each direction. It also delivers the peer's
//! [multicasts](host_segment), and can carry [references](buffer_ref) instead of copies.

mod arena;
mod buffer_ref;
mod cells;
mod copier;
mod doorbell;
mod host_segment;
mod link_memory;
pub mod ring;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use allring_base::Signature;
use allring_plan::WINDOW;
use allring_reduce::{AHEAD, LINE, prefetch, prefetch_for_write};
pub use arena::{SharedPages, arena_offset};
pub use buffer_ref::{ArenaChannel, BufferRef, PullRoom};
use buffer_ref::{BufferRefMemory, BufferRefs, EncodedRef};
use cells::{CELLS, MappedRing};
use copier::Copier;
pub(crate) use doorbell::{Doorbell, WeakDoorbell};
use host_segment::MulticastReceiver;
pub use host_segment::{HostSegment, MulticastSender};
use link_memory::LinkMemory;
use ring::{Area, BounceBuffers, Consumer, Header, Producer};

use crate::link::{closed, too_long};
use crate::{Direction, Interest, Link, Message};

/// Where the message that `peek` returned is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peeked {
    Nothing,
    InLink,
    Multicast,
    Referenced(*const u8),
}

pub struct ShmLink {
    side: usize,
    limit: usize,
    outgoing: MappedRing,
    incoming: MappedRing,
    consumer: Consumer<CELLS>,
    multicasts: Option<MulticastReceiver>,
    peeked: Peeked,
    own_doorbell: Doorbell,
    peer_doorbell: Doorbell,
    memory: LinkMemory,
    bounce_buffers: BounceBuffers,
    producer: Producer<CELLS>,
    copier: Copier,
    references: Option<BufferRefs>,
}

// SAFETY: the pointer in `peeked` is only handed out again, under the terms of `Link::peek`.
unsafe impl Send for ShmLink {}

impl ShmLink {
    /// Maps `memory`, an empty memfd that the peer also has. One of the two passes `first`.
    pub fn open(memory: BorrowedFd<'_>, first: bool, limit: usize) -> io::Result<Self> {
        assert!(limit <= ring::MAX_LEN);
        // A payload never wraps round, which can waste up to one message's length.
        let max_payload = limit.next_multiple_of(ring::ALIGNMENT);
        let area = Area { capacity: (WINDOW + 1) * max_payload, gap: 0 };
        // Prefetching past a payload's end must not take a bounce buffer that the peer holds.
        let memory = LinkMemory::map(memory, area.capacity, max_payload + AHEAD)?;
        let side = usize::from(!first);
        // SAFETY: the rings are kept with the memory.
        let (outgoing, incoming) = unsafe { (memory.ring(side), memory.ring(1 - side)) };
        Ok(Self {
            side,
            limit,
            outgoing,
            incoming,
            consumer: Consumer::new(area),
            multicasts: None,
            peeked: Peeked::Nothing,
            own_doorbell: memory.doorbell(side),
            peer_doorbell: memory.doorbell(1 - side),
            memory,
            bounce_buffers: BounceBuffers::of_side(side),
            producer: Producer::new(area),
            copier: Copier::new(area.capacity),
            references: None,
        })
    }

    /// Lets it deliver the multicasts of the rank that is `peer` in the segment. It must come before any `peek` that
    /// follows this rank's joining, and before this rank's first multicast.
    pub fn receive_multicasts(&mut self, segment: &Arc<HostSegment>, peer: usize) {
        self.multicasts.get_or_insert_with(|| MulticastReceiver::new(segment, peer));
    }

    /// For when all ranks have joined the segment. Until the peer has done the same, a wake-up can be lost.
    pub fn share_doorbells(&mut self, segment: &HostSegment, peer: usize) {
        [self.own_doorbell, self.peer_doorbell] = segment.doorbells(peer);
    }

    /// Both ends must do so before any use. Without `pulls` this end refuses [`BufferRef::Pulled`].
    pub fn allow_references(
        &mut self,
        channel: Box<dyn ArenaChannel>,
        pulls: bool,
    ) -> io::Result<()> {
        self.references =
            Some(BufferRefs::new(channel, &self.memory.flags(self.side).references, pulls)?);
        Ok(())
    }

    #[inline]
    fn peer_closed(&self) -> bool {
        self.memory.flags(1 - self.side).closed.load(Acquire) != 0
    }

    /// For a sender that waits for the peer on its multicast ring.
    pub fn check_peer(&self) -> io::Result<()> {
        if self.peer_closed() { Err(closed()) } else { Ok(()) }
    }

    #[inline]
    fn multicasts_made(&self) -> u32 {
        self.multicasts.as_ref().map_or(0, |multicasts| multicasts.segment.sent())
    }

    /// It has no branch that depends on the peer's memory, so the cache misses of several links overlap.
    #[inline(always)]
    pub fn has_message(&self) -> bool {
        let multicasts = self.multicasts.as_ref();
        multicasts.is_some_and(|multicasts| multicasts.consumer.has_message(&multicasts.ring))
            | self.consumer.has_message(&self.incoming)
    }

    #[inline]
    pub fn accepts(&self, reference: BufferRef) -> bool {
        self.references.is_some()
            && BufferRefs::is_accepted(reference, &self.memory.flags(1 - self.side).references)
    }

    /// Sends a message for which the room of an empty one was reserved, as a reference that the link accepts.
    ///
    /// # Safety
    /// `payload` must be readable for `len` bytes, and stay as it is, until `flush` says so or `withdraw` is called.
    pub unsafe fn send_reference(
        &mut self,
        signature: &Signature,
        reference: BufferRef,
        payload: *const u8,
        len: usize,
    ) {
        assert!(len <= self.limit);
        let (multicasts, sent) = (self.multicasts_made(), self.producer.sent());
        let references = self.references.as_mut().expect("the link accepts the reference");
        let ours = &self.memory.flags(self.side).references;
        let cell = references.send_reference(reference, (payload, len), sent.wrapping_add(1), ours);
        // SAFETY: the cell has been reserved, and has that much room, aligned.
        unsafe { self.outgoing.inline(sent as usize).cast::<EncodedRef>().write(cell) };
        self.producer.send_reference(&self.outgoing, signature, len, multicasts);
        self.peer_doorbell.ring();
    }

    #[inline(always)]
    pub fn has_peeked_reference(&self) -> bool {
        matches!(self.peeked, Peeked::Referenced(_))
    }

    /// Whether the peer cannot read a reference, and waits for `flush` to copy its payload.
    #[inline]
    pub fn is_copy_wanted(&self) -> bool {
        let [ours, theirs] =
            [self.side, 1 - self.side].map(|side| &self.memory.flags(side).references);
        BufferRefs::is_copy_wanted(ours, theirs)
    }

    /// Makes the peer's reading of any reference that it has not released fail.
    pub fn withdraw(&mut self) {
        if let Some(references) = &mut self.references {
            references.withdraw(&self.memory.flags(self.side).references);
        }
    }

    /// As `peek`. A message that has this signature and the room's length is pulled to there, if it needs a pull.
    ///
    /// # Safety
    /// The room must be writable for the bytes that it wants, and stay as it is until the message is released.
    #[inline]
    pub unsafe fn peek_into(
        &mut self,
        signature: &Signature,
        room: PullRoom,
    ) -> io::Result<Option<Message>> {
        let fits = |header: &Header| header.signature == *signature && header.len == room.len;
        self.receive(|link, header, cell| {
            link.resolve(cell, header.len, fits(header).then_some(room))
        })
    }

    /// As `peek`, for a caller that leaves references and failures to a later one.
    #[inline(always)]
    pub fn peek_unless_reference(&mut self) -> Option<Message> {
        self.receive(|_, _, _| Ok(None)).ok()?
    }

    #[inline(always)]
    fn receive(
        &mut self,
        resolve: impl FnOnce(&mut Self, &Header, *const u8) -> io::Result<Option<*const u8>>,
    ) -> io::Result<Option<Message>> {
        // Read first: whatever was sent before the flag was set is then visible below.
        let peer_closed = self.peer_closed();
        let nothing = || if peer_closed { Err(closed()) } else { Ok(None) };
        if let Some(multicasts) = &mut self.multicasts {
            let (consumer, ring) = (&multicasts.consumer, &multicasts.ring);
            match self.consumer.is_multicast_next(&self.incoming, consumer, ring) {
                Some(false) => {}
                Some(true) => {
                    let Some(message) = multicasts.peek()? else { return nothing() };
                    return Ok(Some(self.note(Peeked::Multicast, message)));
                }
                None => return nothing(),
            }
        }
        let Some(header @ Header { signature, len, is_reference }) =
            self.consumer.peek(&self.incoming)
        else {
            return nothing();
        };
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        let payload = self.memory.payload(&self.incoming, self.consumer.locate(&header));
        if !is_reference {
            return Ok(Some(self.note(Peeked::InLink, Message { signature, payload, len })));
        }
        match resolve(self, &header, payload)? {
            Some(payload) => Ok(Some(
                self.note(Peeked::Referenced(payload), Message { signature, payload, len }),
            )),
            None => nothing(),
        }
    }

    /// Asks for the start of a new payload, so that the cache misses of several overlap.
    #[inline(always)]
    fn note(&mut self, peeked: Peeked, message: Message) -> Message {
        if std::mem::replace(&mut self.peeked, peeked) != peeked
            && message.len > ring::MAX_INLINE_BYTES
        {
            let lines = (0..message.len.min(AHEAD)).step_by(LINE);
            lines.for_each(|line| prefetch(message.payload.wrapping_add(line)));
        }
        message
    }

    #[inline(never)]
    fn resolve(
        &mut self,
        cell: *const u8,
        len: usize,
        room: Option<PullRoom>,
    ) -> io::Result<Option<*const u8>> {
        let references = self.references.as_mut().ok_or(io::ErrorKind::InvalidData)?;
        let [ours, theirs] =
            [self.side, 1 - self.side].map(|side| &self.memory.flags(side).references);
        if let Peeked::Referenced(payload) = self.peeked {
            return BufferRefs::verify(theirs).map(|()| Some(payload));
        }
        let memory = BufferRefMemory { ours, theirs, spare: self.memory.spare(1 - self.side) };
        let room = room.unwrap_or(PullRoom { start: memory.spare, len, wanted: len });
        // SAFETY: the ring gives us the cell. The spare buffer holds the limit, and `peek_into` vouches for a room.
        let payload = unsafe {
            let cell = cell.cast::<EncodedRef>().read_volatile();
            references.resolve(cell, room, memory)
        }?;
        if payload.is_none() {
            self.peer_doorbell.ring();
        }
        Ok(payload)
    }

    #[inline(never)]
    fn await_references(&mut self) -> io::Result<bool> {
        let peer_closed = self.peer_closed();
        let Some(references) = &mut self.references else { return Ok(true) };
        let [ours, theirs] =
            [self.side, 1 - self.side].map(|side| &self.memory.flags(side).references);
        let memory = BufferRefMemory { ours, theirs, spare: self.memory.spare(self.side) };
        if references.serve(memory, |number| self.producer.is_released(&self.outgoing, number)) {
            self.peer_doorbell.ring();
        }
        if peer_closed && !references.are_released() {
            Err(closed())
        } else {
            Ok(references.are_released())
        }
    }
}

impl Link for ShmLink {
    #[inline]
    fn reserve(&mut self, len: usize) -> io::Result<Option<*mut u8>> {
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        // The peer's polling has taken the cell. Stores to several links would wait for theirs one by one.
        prefetch_for_write(self.outgoing.inline(self.producer.sent() as usize));
        match self.producer.reserve(&self.outgoing, &mut self.bounce_buffers, len) {
            Some(location) => Ok(Some(self.memory.payload(&self.outgoing, location))),
            None => self.check_peer().map(|()| None),
        }
    }

    #[inline]
    fn commit(&mut self, signature: &Signature, len: usize) -> io::Result<()> {
        self.producer.commit(&self.outgoing, signature, len, self.multicasts_made());
        self.peer_doorbell.ring();
        self.outgoing.prefetch_for(&self.producer);
        Ok(())
    }

    #[inline]
    unsafe fn send(
        &mut self,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) -> io::Result<()> {
        let room = self.reserve(len)?.ok_or(io::ErrorKind::WouldBlock)?;
        // SAFETY: the room holds `len` bytes, and the caller vouches for the payload.
        unsafe { self.copier.copy(payload, room, len) };
        self.commit(signature, len)
    }

    #[inline]
    fn flush(&mut self) -> io::Result<bool> {
        if self.references.as_ref().is_none_or(BufferRefs::are_released) {
            Ok(true)
        } else {
            self.await_references()
        }
    }

    #[inline(always)]
    fn peek(&mut self) -> io::Result<Option<Message>> {
        self.receive(|link, header, cell| link.resolve(cell, header.len, None))
    }

    #[inline]
    fn verify(&self) -> io::Result<()> {
        match self.peeked {
            Peeked::Referenced(_) => {
                BufferRefs::verify(&self.memory.flags(1 - self.side).references)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn release(&mut self) {
        match (std::mem::replace(&mut self.peeked, Peeked::Nothing), &mut self.multicasts) {
            (Peeked::Multicast, Some(multicasts)) => multicasts.release(),
            (peeked, _) => {
                if let (Peeked::Referenced(_), Some(references)) = (peeked, &mut self.references) {
                    references.release();
                }
                self.consumer.release(&self.incoming, &mut self.bounce_buffers);
                self.incoming.prefetch_after(&self.consumer);
            }
        }
        self.peer_doorbell.ring();
    }

    fn watch(&mut self, _: Direction, interest: &mut Interest) {
        interest.add_doorbell(&self.own_doorbell);
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.withdraw();
        self.memory.flags(self.side).closed.store(1, Release);
        self.peer_doorbell.ring();
    }
}
