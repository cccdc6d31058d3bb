//! The traffic with one peer.
//!
//! A short message goes at once (*eager*), and waits at the receiver if it has to. A long one is first
//! *offered*, and its *data* follows when the receiver has matched and *accepted* it, so a message that
//! nobody wants yet holds up nothing. A sender has a budget for eager bytes, and offers even short messages
//! once that is spent. Each acceptance says how much of the budget is free again, so no frame is ever sent
//! that its receiver is not waiting for. An offer can be *retracted* until its data begins, even if its
//! acceptance is on the way.

use std::collections::VecDeque;
use std::ptr;

use allring_plan::{Collective, ErrorKind, Fault, Rank, Signature, message_limit};
use allring_transport::Message;

use super::{Letter, fail, take_cancelled};
use crate::Outcome;
use crate::completion::Finished;
use crate::host::Links;
use crate::job::Job;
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
const RETRACT: u32 = 5;

/// What the traffic with all peers shares.
pub(super) struct Office<'a> {
    pub member: &'a Member,
    pub links: &'a mut Links,
    pub unmatched: &'a mut VecDeque<Letter>,
    pub arrivals: &'a mut u64,
    pub finished: &'a mut Finished,
    pub moved: bool,
    /// A receive has become unmatched again, and another peer's message may be waiting for it.
    pub freed_a_receive: bool,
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
    /// How many sends have succeeded, and how many receives.
    pub sent: i64,
    pub received: i64,
    // A send passes through these in order, skipping the middle two if it is eager.
    unannounced: VecDeque<Letter>,
    offered: VecDeque<Letter>,
    streaming: VecDeque<Letter>,
    flushing: VecDeque<Letter>,
    sends: u64,
    retractions: VecDeque<Signature>,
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

    /// Takes back the cancelled sends that no receive can have seen the data of.
    pub(super) fn withdraw_cancelled(&mut self) -> Vec<Letter> {
        let mut sends = take_cancelled(&mut self.offered);
        self.retractions.extend(sends.iter().map(|send| send.job.signature));
        sends.extend(take_cancelled(&mut self.unannounced));
        sends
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
            false
                if (busy || from_anybody || !self.retractions.is_empty())
                    && office.links.open(office.member, peer)? => {}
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
            while let Some(Arrival { signature, payload, .. }) = self.claims.pop_front() {
                self.deliver(peer, signature, payload.as_deref(), office)?;
            }
            office.moved = true;
        }
        match self.write_some(peer, office) {
            // The peer reads no more, but what it sent may still be on the link.
            Err(fault) if office.is_clean_end(&fault) => {
                let filling = std::mem::take(&mut self.filling);
                fail(self.take_letters(), &fault, office.finished);
                self.filling = filling;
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
            self.sent += self.flushing.len() as i64;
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
        for earlier in self.accepting.iter_mut().chain(&mut self.filling) {
            earlier.overtaken |= earlier.job.signature.detail == sent.detail;
        }
        // An offer is checked when its data comes, since it may yet be retracted.
        let Some(payload) = payload else {
            self.accepting.extend(self.claimed.pop_front());
            return Ok(());
        };
        check_match(office.member, job, peer, sent)?;
        if payload.len() != job.bytes {
            return Err(stray(peer, sent));
        }
        // SAFETY: the output holds `job.bytes`, which is the payload's length.
        unsafe { copy(payload.as_ptr(), job.output, payload.len()) };
        self.eager_freed += payload.len() as u64 + EAGER_OVERHEAD;
        self.received += 1;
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
        let stray = || stray(peer, signature);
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
                match self.offered.iter().position(is_it) {
                    Some(index) => self.streaming.extend(self.offered.remove(index)),
                    // It crossed a retraction.
                    None if signature.sequence <= self.sends => {}
                    None => return Err(stray()),
                }
                self.eager_returned = signature.count.min(self.eager_spent);
            }
            DATA => {
                let letter =
                    self.filling.front_mut().filter(|letter| is_it(letter)).ok_or_else(stray)?;
                check_match(office.member, &letter.job, peer, signature)?;
                if payload.len() > letter.job.bytes - letter.moved {
                    return Err(stray());
                }
                letter.wait.moved();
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
                    self.received += 1;
                    finish_receive(self.filling.pop_front(), office);
                }
            }
            RETRACT => self.forget_offer(peer, signature.sequence, office),
            _ => return Err(stray()),
        }
        Ok(())
    }

    /// A receive that had matched the offer takes the next message instead, if that keeps their order.
    fn forget_offer(&mut self, peer: Rank, sequence: u64, office: &mut Office<'_>) {
        self.waiting.retain(|arrival| arrival.signature.sequence != sequence);
        let matched = [&mut self.accepting, &mut self.filling].into_iter().find_map(|queue| {
            queue.remove(queue.iter().position(|letter| letter.job.signature.sequence == sequence)?)
        });
        let Some(mut letter) = matched else { return };
        if letter.overtaken || letter.moved > 0 {
            let fault = Fault::cancelled(peer, "cancelled the send that this receive had matched");
            return fail([letter], &fault, office.finished);
        }
        (letter.job.any_source, letter.job.signature.sequence) = (letter.any_source, 0);
        match self.oldest_for(peer, &letter) {
            Some(arrival) => self.claim(arrival, letter),
            None => {
                let place = office.unmatched.partition_point(|older| older.number < letter.number);
                office.unmatched.insert(place, letter);
                office.freed_a_receive = true;
            }
        }
    }

    /// Sends the most urgent frame, and says whether there was one, and room for it.
    fn write(&mut self, peer: Rank, office: &mut Office<'_>) -> Result<bool, Fault> {
        if let Some(mut signature) = self.retractions.front().copied() {
            let room = office.links.reserve(office.member, peer, 0)?.is_some();
            if room {
                signature.kind |= RETRACT << 24;
                office.links.commit(peer, |link| link.commit(&signature, 0));
                self.retractions.pop_front();
            }
            return Ok(room);
        }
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
        letter.wait.moved();
        if let Some(to) = to {
            to.extend(from.pop_front());
        }
        Ok(true)
    }
}

fn stray(peer: Rank, signature: Signature) -> Fault {
    let text = format!("rank {peer} sent a stray frame for {signature}");
    Fault::new(ErrorKind::Protocol, text).blaming([peer])
}

fn check_match(member: &Member, receive: &Job, peer: Rank, sent: Signature) -> Result<(), Fault> {
    let ours = receive.signature;
    match sent == (Signature { kind: ours.kind & !0xff | Collective::Send as u32, ..ours }) {
        true => Ok(()),
        false => Err(Fault::mismatch((member.rank(), ours), (peer, sent))),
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
