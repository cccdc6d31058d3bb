//! Buffer references between the two ends of a shared-memory link, with no control plane to bring news of a failure.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};

use allring_base::Signature;
use allring_oracle::Rng;
use allring_os::{Mapping, shared_memory};
use allring_transport::shm::{ArenaChannel, BufferRef, SharedPages, ShmLink, arena_offset};
use allring_transport::{Link, Message};

const LEN: usize = 20_000;

struct Channel {
    ends: (Sender<OwnedFd>, Receiver<OwnedFd>),
    can_map: bool,
}

impl ArenaChannel for Channel {
    fn send(&self, arena: OwnedFd) {
        self.ends.0.send(arena).unwrap();
    }

    fn receive(&self) -> Option<Option<Mapping>> {
        let arena = self.ends.1.try_recv().ok()?;
        Some(self.can_map.then(|| Mapping::of_peer(arena.as_fd()).unwrap()))
    }
}

struct Pair {
    sender: ShmLink,
    receiver: ShmLink,
    memory: File,
    pages: SharedPages,
    rng: Rng,
}

impl Pair {
    fn new(can_map: bool) -> Self {
        let (memory, (out, back)) = (shared_memory().unwrap(), (mpsc::channel(), mpsc::channel()));
        let [sender, receiver] =
            [(true, (out.0, back.1)), (false, (back.0, out.1))].map(|(first, ends)| {
                let mut link = ShmLink::open(memory.as_fd(), first, LEN).unwrap();
                link.allow_references(Box::new(Channel { ends, can_map }), true).unwrap();
                link
            });
        let (pages, rng) = (SharedPages::new(LEN).unwrap(), Rng::new(std::process::id().into()));
        Self { sender, receiver, memory: memory.into(), pages, rng }
    }

    fn references(&self) -> [BufferRef; 2] {
        [BufferRef::Mapped(arena_offset(self.pages.start(), LEN).unwrap()), BufferRef::Pulled]
    }

    /// Sends a reference to new random bytes, and returns them.
    fn send_reference(&mut self, reference: BufferRef) -> Vec<u8> {
        let data: Vec<_> = (0..LEN).map(|_| self.rng.bits() as u8).collect();
        assert!(self.sender.accepts(reference) && self.sender.reserve(0).unwrap().is_some());
        // SAFETY: the pages hold that much, and outlive the links.
        unsafe {
            self.pages.start().copy_from(data.as_ptr(), LEN);
            self.sender.send_reference(&Signature::default(), reference, self.pages.start(), LEN);
        }
        assert!(!self.sender.flush().unwrap());
        data
    }

    fn finish(&mut self, Message { payload, len, .. }: Message, expected: &[u8]) {
        // SAFETY: the message has not been released.
        assert!(unsafe { std::slice::from_raw_parts(payload, len) } == expected);
        self.receiver.verify().unwrap();
        assert!(!self.sender.flush().unwrap());
        self.receiver.release();
        assert!(self.sender.flush().unwrap());
    }

    fn assert_falls_back_to_a_copy(&mut self, reference: BufferRef) {
        let data = self.send_reference(reference);
        assert!(self.receiver.peek().unwrap().is_none());
        assert!(!self.sender.flush().unwrap() && !self.sender.accepts(reference));
        let message = self.receiver.peek().unwrap().unwrap();
        self.finish(message, &data);
    }
}

#[test]
fn a_reference_is_read_with_no_help_from_its_sender_which_waits_for_its_release() {
    let mut pair = Pair::new(true);
    for reference in pair.references().repeat(100) {
        let data = pair.send_reference(reference);
        let message = pair.receiver.peek().unwrap().unwrap();
        pair.finish(message, &data);
    }
}

#[test]
fn a_reference_that_is_withdrawn_before_or_while_it_is_read_is_an_error() {
    for (kind, is_being_read) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut pair = Pair::new(true);
        pair.send_reference(pair.references()[kind]);
        assert!(!is_being_read || pair.receiver.peek().unwrap().is_some());
        pair.sender.withdraw();
        assert_eq!(pair.receiver.verify().is_err(), is_being_read);
        assert!(pair.receiver.peek().is_err());
    }
}

#[test]
fn a_receiver_that_cannot_map_the_arena_gets_a_copy() {
    let mut pair = Pair::new(false);
    pair.assert_falls_back_to_a_copy(pair.references()[0]);
}

#[test]
fn a_pid_that_means_another_process_is_not_believed() {
    let mut stranger = Command::new("sleep").arg("60").spawn().unwrap();
    let mut pair = Pair::new(true);
    let mut start = [0; 8192];
    pair.memory.read_exact_at(&mut start, 0).unwrap();
    let at = start.chunks(4).rposition(|word| word == std::process::id().to_ne_bytes()).unwrap();
    pair.memory.write_all_at(&stranger.id().to_ne_bytes(), 4 * at as u64).unwrap();
    pair.assert_falls_back_to_a_copy(BufferRef::Pulled);
    stranger.kill().and_then(|()| stranger.wait()).unwrap();
}
