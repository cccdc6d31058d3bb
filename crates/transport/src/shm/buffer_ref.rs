//! Payloads that stay in the sender's buffer, where the receiver reads them. The message carries only a *reference*,
//! and the sender's call ends only when the receiver has released it.
//!
//! A payload in a shared buffer is read through a mapping of the sender's arena. Any other is *pulled*, with
//! `process_vm_readv`. A receiver that can do neither asks for a copy, which the sender puts in the link's spare buffer,
//! and refuses such references from then on.
//!
//! A sender that abandons its call *withdraws* its references, by clearing a nonce. So a receiver checks the nonce
//! after it has read. A pull fetches it from the sender's private memory, which also proves that the pid is the peer's.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use allring_os::Mapping;
use allring_os::process::read_memory;

use super::arena;
use crate::link::closed;

/// How a payload can be read. Each is a bit of [`BufferRefFlags::refused`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferRef {
    /// At this offset of the sender's arena.
    Mapped(usize),
    Pulled,
}

const MAPPED: u32 = 1;
const PULLED: u32 = 2;

impl BufferRef {
    fn kind(self) -> u32 {
        if self == Self::Pulled { PULLED } else { MAPPED }
    }
}

/// Where a payload of `len` bytes is pulled to. One system call can serve several messages whose payloads follow each
/// other at both ends: the first wants all their bytes, and the others none.
#[derive(Clone, Copy)]
pub struct PullRoom {
    pub start: *mut u8,
    pub len: usize,
    pub wanted: usize,
}

/// What a reference's cell holds: its kind, and its offset or address.
pub(super) type EncodedRef = [u64; 2];

/// What one end of a link tells the other.
#[repr(C)]
pub(super) struct BufferRefFlags {
    /// Zero before the first reference, and once they have been withdrawn.
    nonce: AtomicU64,
    nonce_address: AtomicU64,
    pid: AtomicU32,
    /// How many descriptors of its arena it has sent, and how many copies it has made.
    arenas_sent: AtomicU32,
    copies_made: AtomicU32,
    /// As a receiver.
    copies_wanted: AtomicU32,
    refused: AtomicU32,
}

/// Passes descriptors between the two ends of a link, in order.
pub trait ArenaChannel: Send {
    fn send(&self, arena: OwnedFd);

    /// The peer's next one, if it has come. Its mapping may have failed.
    fn receive(&self) -> Option<Option<Mapping>>;
}

/// One end's references, in both directions.
pub(super) struct BufferRefs {
    channel: Box<dyn ArenaChannel>,
    nonce: Box<AtomicU64>,
    /// The address and length of each that the peer may not have released, with its message's number.
    unreleased: VecDeque<(usize, usize, u32)>,
    /// The size of the arena that the peer was last sent.
    exported_bytes: usize,
    peer_arena: Option<Mapping>,
    arenas_received: u32,
    /// Whether the peer's pid is known to mean the peer.
    pid_is_verified: bool,
    /// Whether a copy of the oldest reference has been asked for.
    awaits_copy: bool,
}

/// The flags of this end and of the other, and the spare buffer of the direction in question.
#[derive(Clone, Copy)]
pub(super) struct BufferRefMemory<'a> {
    pub ours: &'a BufferRefFlags,
    pub theirs: &'a BufferRefFlags,
    pub spare: *mut u8,
}

impl BufferRefs {
    pub(super) fn new(
        channel: Box<dyn ArenaChannel>,
        ours: &BufferRefFlags,
        pulls: bool,
    ) -> io::Result<Self> {
        let value = getrandom::u64()? | 1;
        let nonce = Box::new(AtomicU64::new(value));
        ours.nonce.store(value, Relaxed);
        ours.nonce_address.store(nonce.as_ptr() as u64, Relaxed);
        ours.pid.store(std::process::id(), Relaxed);
        ours.refused.store(if pulls { 0 } else { PULLED }, Relaxed);
        Ok(Self {
            channel,
            nonce,
            unreleased: VecDeque::new(),
            exported_bytes: 0,
            peer_arena: None,
            arenas_received: 0,
            pid_is_verified: false,
            awaits_copy: false,
        })
    }

    #[inline]
    pub(super) fn is_accepted(reference: BufferRef, theirs: &BufferRefFlags) -> bool {
        theirs.refused.load(Relaxed) & reference.kind() == 0
    }

    /// Records the reference that message `number` is about to carry.
    pub(super) fn send_reference(
        &mut self,
        reference: BufferRef,
        (payload, len): (*const u8, usize),
        number: u32,
        ours: &BufferRefFlags,
    ) -> EncodedRef {
        self.unreleased.push_back((payload as usize, len, number));
        let BufferRef::Mapped(offset) = reference else { return [PULLED.into(), payload as u64] };
        if offset + len > self.exported_bytes
            && let Some((descriptor, bytes)) = arena::export()
        {
            self.channel.send(descriptor);
            self.exported_bytes = bytes;
            ours.arenas_sent.fetch_add(1, Relaxed);
        }
        [MAPPED.into(), offset as u64]
    }

    #[inline]
    pub(super) fn are_released(&self) -> bool {
        self.unreleased.is_empty()
    }

    #[inline]
    pub(super) fn is_copy_wanted(ours: &BufferRefFlags, theirs: &BufferRefFlags) -> bool {
        theirs.copies_wanted.load(Relaxed) != ours.copies_made.load(Relaxed)
    }

    /// Forgets the references that `is_released`, and copies the next if the peer wants that. Says whether it did.
    pub(super) fn serve(
        &mut self,
        memory: BufferRefMemory,
        is_released: impl Fn(u32) -> bool,
    ) -> bool {
        // Read first: the peer has released all that came before the reference which it wants.
        let wanted = memory.theirs.copies_wanted.load(Acquire);
        while self.unreleased.front().is_some_and(|reference| is_released(reference.2)) {
            self.unreleased.pop_front();
        }
        let is_wanted = wanted != memory.ours.copies_made.load(Relaxed);
        let Some(&(address, len, _)) = self.unreleased.front().filter(|_| is_wanted) else {
            return false;
        };
        // SAFETY: the payload is unreleased, and fits the spare buffer, which the peer leaves alone as it waits.
        unsafe { memory.spare.copy_from_nonoverlapping(address as *const u8, len) };
        memory.ours.copies_made.store(wanted, Release);
        true
    }

    /// After this the referenced buffers may change or be freed.
    pub(super) fn withdraw(&mut self, ours: &BufferRefFlags) {
        if !self.unreleased.is_empty() {
            self.unreleased.clear();
            self.nonce.store(0, Relaxed);
            ours.nonce.store(0, Relaxed);
            fence(SeqCst);
        }
    }

    /// For after a payload has been read.
    #[inline]
    pub(super) fn verify(theirs: &BufferRefFlags) -> io::Result<()> {
        fence(Acquire);
        if theirs.nonce.load(Relaxed) == 0 { Err(closed()) } else { Ok(()) }
    }

    /// Where the peer's oldest reference can be read, or `None` if that has to wait. A pull goes to `room`.
    ///
    /// # Safety
    /// `room` must be writable for the bytes that it wants.
    pub(super) unsafe fn resolve(
        &mut self,
        [kind, place]: EncodedRef,
        room: PullRoom,
        BufferRefMemory { ours, theirs, spare }: BufferRefMemory,
    ) -> io::Result<Option<*const u8>> {
        Self::verify(theirs)?;
        if !self.awaits_copy {
            let kind = if kind == MAPPED.into() { MAPPED } else { PULLED };
            if kind == MAPPED && !self.has_latest_arena(theirs) {
                return Ok(None);
            }
            let found = match kind {
                _ if ours.refused.load(Relaxed) & kind != 0 => None,
                MAPPED => self.in_arena(place as usize, room.len),
                _ if room.wanted == 0 => Some(room.start.cast_const()),
                // SAFETY: the caller vouches for the room.
                _ => unsafe { self.pull(place, room.start, room.wanted, theirs) }
                    .then_some(room.start.cast_const()),
            };
            if found.is_some() {
                return Ok(found);
            }
            self.awaits_copy = true;
            ours.refused.fetch_or(kind, Relaxed);
            ours.copies_wanted.fetch_add(1, Release);
        }
        let is_made = theirs.copies_made.load(Acquire) == ours.copies_wanted.load(Relaxed);
        Ok(is_made.then_some(spare))
    }

    #[inline]
    pub(super) fn release(&mut self) {
        self.awaits_copy = false;
    }

    fn has_latest_arena(&mut self, theirs: &BufferRefFlags) -> bool {
        while self.arenas_received != theirs.arenas_sent.load(Relaxed) {
            let Some(arena) = self.channel.receive() else { return false };
            (self.peer_arena, self.arenas_received) = (arena, self.arenas_received + 1);
        }
        true
    }

    fn in_arena(&self, offset: usize, len: usize) -> Option<*const u8> {
        let arena = self.peer_arena.as_ref()?;
        (offset.checked_add(len)? <= arena.bytes()).then(|| arena.at(offset).cast_const())
    }

    /// Says whether it worked, and the reference still stood afterwards.
    ///
    /// # Safety
    /// `room` must be writable for `len` bytes.
    unsafe fn pull(
        &mut self,
        address: u64,
        room: *mut u8,
        len: usize,
        theirs: &BufferRefFlags,
    ) -> bool {
        let (pid, nonce) = (theirs.pid.load(Relaxed), theirs.nonce.load(Relaxed));
        let read = |len| {
            let mut found = 0u64;
            let check = (theirs.nonce_address.load(Relaxed), (&raw mut found).cast(), 8);
            // SAFETY: the caller vouches for the room, and `found` has eight bytes.
            let read = unsafe { read_memory(pid, [(address, room, len), check]) };
            read.is_ok() && found == nonce && nonce != 0
        };
        // Nothing but the nonce is read from a process that may be a stranger. The kernel may read it before the
        // payload, so the caller must still `verify`.
        self.pid_is_verified = (self.pid_is_verified || read(0)) && read(len);
        self.pid_is_verified
    }
}
