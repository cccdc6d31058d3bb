//! The traffic with one peer.
//!
//! A short message goes at once (*eager*), and waits at the receiver if it has to. A long one is first
//! *offered*, and its *data* follows when the receiver has matched and *accepted* it, so a message that
//! nobody wants yet holds up nothing. A sender has a budget for eager bytes, and offers even short messages
//! once that is spent. Each acceptance says how much of the budget is free again, so no frame is ever sent
//! that its receiver is not waiting for.

use std::collections::VecDeque;
use std::ptr;

use allring_plan::{Collective, ErrorKind, Fault, Rank, Signature, message_limit};
use allring_transport::Message;

use super::{Letter, fail};
use crate::Outcome;
use crate::completion::Finished;
use crate::host::Links;
use crate::member::Member;

const EAGER_UP_TO: usize = 16 << 10;
const EAGER_BUDGET: u64 = 128 << 10;
/// What keeping a message costs beyond its payload.
const EAGER_OVERHEAD: u64 = 128;

/// A poll moves at most this many frames each way, so that other peers get their turn.
const FRAMES_PER_POLL: usize = 16;

/// The kind of a frame, in the top byte of its signature's kind.
const EAGER: u32 = 1;
const OFFER: u32 = 2;
const ACCEPT: u32 = 3;
const DATA: u32 = 4;

/// What the traffic with all peers shares.
pub(super) struct Office<'a> {
    pub member: &'a Member,
    pub links: &'a mut Links,
    pub unmatched: &'a mut VecDeque<Letter>,
    pub arrivals: &'a mut u64,
    pub finished: &'a mut Finished,
    pub moved: bool,
}

/// A message that came before its receive.
struct Arrival {
    number: u64,
    signature: Signature,
    /// `None` for an offer.
    payload: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Correspondent {
    /// The peer has ended, and all that it sent has been read.
    pub ended: bool,
    // A send passes through these in order, skipping the middle two if it is eager.
    unannounced: VecDeque<Letter>,
    offered: VecDeque<Letter>,
    streaming: VecDeque<Letter>,
    flushing: VecDeque<Letter>,
    sends: u64,
    eager_spent: u64,
    eager_returned: u64,

    waiting: VecDeque<Arrival>,
    // A receive passes through these, or only the first if its message is eager.
    claimed: VecDeque<Letter>,
    accepting: VecDeque<Letter>,
    filling: VecDeque<Letter>,
    /// The message of each receive in `claimed`.
    claims: VecDeque<Arrival>,
    eager_freed: u64,
}

impl Correspondent {
    pub(super) fn post_send(&mut self, mut letter: Letter) {
        self.sends += 1;
        letter.job.signature.sequence = self.sends;
        self.unannounced.push_back(letter);
    }

    /// The number of the oldest waiting message that `receive` matches.
    pub(super) fn oldest_for(&self, peer: Rank, receive: &Letter) -> Option<u64> {
        self.waiting
            .iter()
            .find(|arrival| receive.wants(peer, arrival.signature.detail))
            .map(|arrival| arrival.number)
    }

    pub(super) fn claim(&mut self, number: u64, receive: Letter) {
        let index = self.waiting.partition_point(|arrival| arrival.number < number);
        self.claims.extend(self.waiting.remove(index));
        self.claimed.push_back(receive);
    }

    fn queues(&mut self) -> [&mut VecDeque<Letter>; 7] {
        let Self { unannounced, offered, streaming, flushing, claimed, accepting, filling, .. } =
            self;
        [unannounced, offered, streaming, flushing, claimed, accepting, filling]
    }

    pub(super) fn letters(&mut self) -> impl Iterator<Item = &mut Letter> {
        self.queues().into_iter().flatten()
    }

    pub(super) fn take_letters(&mut self) -> Vec<Letter> {
        self.claims.clear();
        self.queues().into_iter().flat_map(|queue| queue.drain(..)).collect()
    }

    /// On an error every letter is still in a queue.
    pub(super) fn exchange(
        &mut self,
        peer: Rank,
        from_anybody: bool,
        office: &mut Office<'_>,
    ) -> Result<(), Fault> {
        while let Some(Arrival { signature, payload, .. }) = self.claims.pop_front() {
            self.deliver(peer, signature, payload.as_deref(), office)?;
        }
        let expected =
            office.unmatched.iter().any(|letter| !letter.job.any_source && letter.job.root == peer);
        let busy = expected || self.queues().iter().any(|queue| !queue.is_empty());
        match self.ended {
            true if busy => return Err(office.member.group.missing(peer)),
            false if (busy || from_anybody) && office.links.open(office.member, peer)? => {}
            _ => return Ok(()),
        }
        // Reading comes first, so that what a peer sent before it ended is delivered.
        for _ in 0..FRAMES_PER_POLL {
            let listening = office
                .unmatched
                .iter()
                .any(|letter| letter.job.any_source || letter.job.root == peer);
            if !listening
                && self.offered.is_empty()
                && self.filling.is_empty()
                && self.streaming.is_empty()
                && self.unannounced.len() < 2
            {
                break;
            }
            let Some(message) = office.links.peek(office.member, peer)? else { break };
            self.read(peer, &message, office)?;
            office.links.release(peer);
            office.moved = true;
        }
        match self.write_some(peer, office) {
            // The peer reads no more, but what it sent may still be on the link.
            Err(fault) if office.is_clean_end(&fault) => {
                fail(self.take_letters(), &fault, office.finished);
                Ok(())
            }
            other => other,
        }
    }

    fn write_some(&mut self, peer: Rank, office: &mut Office<'_>) -> Result<(), Fault> {
        for _ in 0..FRAMES_PER_POLL {
            if !self.write(peer, office)? {
                break;
            }
            office.moved = true;
        }
        if office.links.flush(office.member, peer)? {
            self.flushing
                .drain(..)
                .for_each(|send| office.finished.add(send.completion, Ok(Outcome::default())));
        }
        Ok(())
    }

    /// Gives the first claimed receive its message.
    fn deliver(
        &mut self,
        peer: Rank,
        sent: Signature,
        payload: Option<&[u8]>,
        office: &mut Office<'_>,
    ) -> Result<(), Fault> {
        let Some(Letter { job, .. }) = self.claimed.front_mut() else { return Ok(()) };
        (job.root, job.any_source, job.signature.sequence) = (peer, false, sent.sequence);
        let due = Signature {
            kind: job.signature.kind & !0xff | Collective::Send as u32,
            ..job.signature
        };
        if sent != due || payload.is_some_and(|payload| payload.len() != job.bytes) {
            return Err(Fault::mismatch((office.member.rank(), job.signature), (peer, sent)));
        }
        let Some(payload) = payload else {
            self.accepting.extend(self.claimed.pop_front());
            return Ok(());
        };
        // SAFETY: the output holds `job.bytes`, which is the payload's length.
        unsafe { copy(payload.as_ptr(), job.output, payload.len()) };
        self.eager_freed += payload.len() as u64 + EAGER_OVERHEAD;
        finish_receive(self.claimed.pop_front(), office);
        Ok(())
    }

    fn read(
        &mut self,
        peer: Rank,
        message: &Message,
        office: &mut Office<'_>,
    ) -> Result<(), Fault> {
        let frame = message.signature.kind >> 24;
        let signature = Signature { kind: message.signature.kind & 0xff_ffff, ..message.signature };
        // SAFETY: the message has not been released.
        let payload = unsafe { std::slice::from_raw_parts(message.payload, message.len) };
        let is_it = |letter: &Letter| letter.job.signature.sequence == signature.sequence;
        let stray = || {
            Fault::new(
                ErrorKind::Protocol,
                format!("rank {peer} sent a stray frame for {signature}"),
            )
            .blaming([peer])
        };
        match frame {
            EAGER | OFFER => {
                let payload = (frame == EAGER).then_some(payload);
                let Some(index) =
                    office.unmatched.iter().position(|letter| letter.wants(peer, signature.detail))
                else {
                    *office.arrivals += 1;
                    self.waiting.push_back(Arrival {
                        number: *office.arrivals,
                        signature,
                        payload: payload.map(Vec::from),
                    });
                    return Ok(());
                };
                self.claimed.extend(office.unmatched.remove(index));
                self.deliver(peer, signature, payload, office)?;
            }
            ACCEPT => {
                let index = self.offered.iter().position(is_it).ok_or_else(stray)?;
                self.streaming.extend(self.offered.remove(index));
                self.eager_returned = signature.count.min(self.eager_spent);
            }
            DATA => {
                let fits = |letter: &&mut Letter| {
                    is_it(letter) && payload.len() <= letter.job.bytes - letter.moved
                };
                let letter = self.filling.front_mut().filter(fits).ok_or_else(stray)?;
                // SAFETY: the payload fits what is left of the output.
                unsafe {
                    copy(
                        payload.as_ptr(),
                        letter.job.output.wrapping_add(letter.moved),
                        payload.len(),
                    )
                };
                letter.moved += payload.len();
                if letter.moved == letter.job.bytes {
                    finish_receive(self.filling.pop_front(), office);
                }
            }
            _ => return Err(stray()),
        }
        Ok(())
    }

    /// Sends the most urgent frame, and says whether there was one, and room for it.
    fn write(&mut self, peer: Rank, office: &mut Office<'_>) -> Result<bool, Fault> {
        let (from, frame, len, to) = if !self.accepting.is_empty() {
            (&mut self.accepting, ACCEPT, 0, Some(&mut self.filling))
        } else if let Some(bytes) = self.unannounced.front().map(|send| send.job.bytes) {
            let held = self.eager_spent - self.eager_returned;
            match bytes <= EAGER_UP_TO && held + bytes as u64 + EAGER_OVERHEAD <= EAGER_BUDGET {
                true => (&mut self.unannounced, EAGER, bytes, Some(&mut self.flushing)),
                false => (&mut self.unannounced, OFFER, 0, Some(&mut self.offered)),
            }
        } else if let Some(left) = self.streaming.front().map(|send| send.job.bytes - send.moved) {
            let len = left.min(message_limit(&office.member.topology));
            (&mut self.streaming, DATA, len, (len == left).then_some(&mut self.flushing))
        } else {
            return Ok(false);
        };
        let (Some(_), Some(letter)) =
            (office.links.reserve(office.member, peer, len)?, from.front_mut())
        else {
            return Ok(false);
        };
        let mut signature = letter.job.signature;
        signature.kind |= frame << 24;
        match frame {
            ACCEPT => signature.count = self.eager_freed,
            EAGER => self.eager_spent += len as u64 + EAGER_OVERHEAD,
            _ => {}
        }
        let payload =
            if len == 0 { ptr::dangling() } else { letter.job.input.wrapping_add(letter.moved) };
        // SAFETY: a frame with a payload is a send's, whose input has `len` bytes left.
        office.links.commit(peer, |link| unsafe { link.send(&signature, payload, len) });
        letter.moved += len;
        if let Some(to) = to {
            to.extend(from.pop_front());
        }
        Ok(true)
    }
}

/// As `copy_nonoverlapping`, but an empty buffer may be null.
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    if len > 0 {
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy_nonoverlapping(from, to, len) };
    }
}

fn finish_receive(letter: Option<Letter>, office: &mut Office<'_>) {
    if let Some(Letter { job, completion, .. }) = letter {
        office.finished.add(completion, Ok(Outcome { source: Some(job.root), algorithm: None }));
    }
}
