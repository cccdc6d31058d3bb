//! The sends to one peer, and every frame that goes to it.

use std::collections::{BTreeMap, VecDeque};

use allring_base::{InternalError, Rank, Signature};
use allring_plan::message_limit;

use super::context::{FRAMES_PER_POLL, ProgressContext};
use super::frame::{EAGER_BUDGET, FrameKind, MAX_EAGER_BYTES, eager_cost, stray_frame};
use super::request::P2pRequest;
use crate::Outcome;

#[derive(Default)]
pub(super) struct SendQueue {
    /// How many sends have succeeded.
    pub sent: i64,
    posted: u64,
    // A send passes through these in order, skipping the middle two if it is eager.
    queued: VecDeque<Box<P2pRequest>>,
    awaiting_cts: BTreeMap<u64, Box<P2pRequest>>,
    streaming: VecDeque<Box<P2pRequest>>,
    flushing: Vec<Box<P2pRequest>>,
    /// The sequence numbers of short messages that sent an RTS for lack of eager credit.
    short_rts: VecDeque<u64>,
    /// Frames for which the link had no room.
    backlog: VecDeque<(Signature, Vec<u8>)>,
    /// Whether any frame is in the backlog or buffered in the link.
    unflushed: bool,
    /// Whether sends succeed without waiting for that, since the link is stuck and we have their data.
    buffering: bool,
    /// Whether the peer has been sent a put, for which its program may never read the link.
    pub has_put: bool,
    spent: u64,
    returned: u64,
}

impl SendQueue {
    pub(super) fn post(&mut self, mut request: Box<P2pRequest>) {
        self.posted += 1;
        request.args.signature.sequence = self.posted;
        self.queued.push_back(request);
    }

    /// A put needs no answer, so it streams at once.
    pub(super) fn post_put(&mut self, request: Box<P2pRequest>) {
        self.has_put = true;
        self.streaming.push_back(request);
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &P2pRequest> {
        let in_order = self.queued.iter().chain(&self.streaming).chain(&self.flushing);
        in_order.chain(self.awaiting_cts.values()).map(|request| &**request)
    }

    pub(super) fn is_unflushed(&self) -> bool {
        self.unflushed
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.unflushed
            && self.queued.is_empty()
            && self.awaiting_cts.is_empty()
            && self.streaming.is_empty()
            && self.flushing.is_empty()
    }

    /// Whether what the peer has sent may let us go on, or make room for the peer to go on.
    pub(super) fn expects_frames(&self) -> bool {
        let lacks_credit =
            |send: &P2pRequest| send.args.bytes <= MAX_EAGER_BYTES && !self.is_eager(send);
        self.unflushed
            || !self.awaiting_cts.is_empty()
            || !self.streaming.is_empty()
            || self.queued.front().is_some_and(|send| lacks_credit(send))
    }

    /// For when the thread is about to sleep.
    pub(super) fn stop_waiting_for_flush(&mut self) {
        self.buffering = self.unflushed;
    }

    /// Gives up on all sends and frames.
    pub(super) fn take_requests(&mut self) -> Vec<Box<P2pRequest>> {
        let fresh = Self { sent: self.sent, posted: self.posted, ..Self::default() };
        let Self { queued, awaiting_cts, streaming, flushing, .. } = std::mem::replace(self, fresh);
        flushing
            .into_iter()
            .chain(streaming)
            .chain(awaiting_cts.into_values())
            .chain(queued)
            .collect()
    }

    /// Takes back the cancelled sends that no receive can have seen the data of.
    pub(super) fn withdraw_cancelled(&mut self) -> Vec<Box<P2pRequest>> {
        let is_cancelled = |request: &&P2pRequest| request.args.is_cancelled();
        if !self.requests().any(|request| is_cancelled(&request)) {
            return Vec::new();
        }
        let awaiting_cts = self.awaiting_cts.values().map(|request| &**request);
        let cancelled: Vec<_> =
            awaiting_cts.filter(is_cancelled).map(|send| send.args.signature).collect();
        let (mut sends, kept): (Vec<_>, Vec<_>) =
            self.queued.drain(..).partition(|send| send.args.is_cancelled());
        self.queued = kept.into();
        for signature in cancelled {
            sends.extend(self.awaiting_cts.remove(&signature.sequence));
            self.queue(FrameKind::Cancel, signature);
        }
        sends
    }

    /// Queues a frame with no payload.
    pub(super) fn queue(&mut self, frame: FrameKind, signature: Signature) {
        self.backlog.push_back((frame.encode(signature), Vec::new()));
        self.unflushed = true;
    }

    pub(super) fn on_cts(&mut self, peer: Rank, signature: Signature) -> Result<(), InternalError> {
        // A CTS that finds no RTS has crossed a CANCEL, or the data itself.
        self.streaming.extend(self.awaiting_cts.remove(&signature.sequence));
        if signature.sequence <= self.posted { Ok(()) } else { Err(stray_frame(peer, signature)) }
    }

    pub(super) fn on_credit(&mut self, total: u64) {
        self.returned = total.min(self.spent);
    }

    fn is_eager(&self, send: &P2pRequest) -> bool {
        let held = self.spent - self.returned;
        send.args.bytes <= MAX_EAGER_BYTES && held + eager_cost(send.args.bytes) <= EAGER_BUDGET
    }

    /// Sends what can be sent. On an error every request is still in a queue.
    pub(super) fn write(
        &mut self,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        while let Some(&sequence) = self.short_rts.front()
            && self.awaiting_cts.get(&sequence).is_none_or(|send| self.is_eager(send))
        {
            self.short_rts.pop_front();
            if let Some(send) = self.awaiting_cts.remove(&sequence) {
                self.send_eager(send, peer, context)?;
            }
        }
        while let Some(send) = self.queued.pop_front() {
            let signature = send.args.signature;
            if self.is_eager(&send) {
                self.send_eager(send, peer, context)?;
                continue;
            }
            self.short_rts
                .extend((send.args.bytes <= MAX_EAGER_BYTES).then_some(signature.sequence));
            self.awaiting_cts.insert(signature.sequence, send);
            self.queue(FrameKind::Rts, signature);
        }
        if context.info.is_closing() {
            self.streaming.extend(std::mem::take(&mut self.awaiting_cts).into_values());
        }
        for _ in 0..FRAMES_PER_POLL {
            if !self.write_one(peer, context)? {
                break;
            }
        }
        self.flush(peer, context)
    }

    /// Lets the sends succeed whose frames are all on their way.
    pub(super) fn flush(
        &mut self,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        if self.unflushed && self.backlog.is_empty() && context.links.flush(context.info, peer)? {
            (self.unflushed, self.buffering) = (false, false);
        }
        if !self.unflushed || self.buffering {
            self.sent +=
                self.flushing.iter().filter(|send| !send.args.collective.is_one_sided()).count()
                    as i64;
            self.flushing.drain(..).for_each(|send| context.finish(send, Outcome::default()));
        }
        Ok(())
    }

    fn send_eager(
        &mut self,
        send: Box<P2pRequest>,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        let (signature, len) = (FrameKind::Eager.encode(send.args.signature), send.args.bytes);
        let start = send.unsent();
        self.flushing.push(send);
        (self.spent, self.unflushed) = (self.spent + eager_cost(len), true);
        // SAFETY: a send's input has `len` bytes, and is ours until it finishes.
        let payload = unsafe { std::slice::from_raw_parts(start, len) };
        if !(self.backlog.is_empty() && context.try_send(peer, &signature, payload)?) {
            self.backlog.push_back((signature, payload.to_vec()));
        }
        Ok(())
    }

    /// Sends the most urgent frame, and says whether there was one, and room for it.
    fn write_one(
        &mut self,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<bool, InternalError> {
        if let Some((signature, payload)) = self.backlog.front() {
            let sent = context.try_send(peer, signature, payload)?;
            if sent {
                let (frame, Signature { sequence, .. }) = FrameKind::decode(*signature);
                self.backlog.pop_front();
                let announced =
                    self.awaiting_cts.get(&sequence).filter(|_| frame == Some(FrameKind::Rts));
                let blocked = announced.or(self.flushing.first()).or(self.streaming.front());
                context.record_progress(blocked.map_or(u64::MAX, |send| send.number));
            }
            return Ok(sent);
        }
        let Some(send) = self.streaming.front_mut() else { return Ok(false) };
        let len = (send.args.bytes - send.moved).min(message_limit(&context.info.topology));
        // SAFETY: a send's input has that many bytes left.
        let payload = unsafe { std::slice::from_raw_parts(send.unsent(), len) };
        let frame = match send.args.collective.is_one_sided() {
            true => FrameKind::Put.encode(Signature {
                sequence: (send.args.put_target().map_or(0, |target| target.offset) + send.moved)
                    as u64,
                count: (send.moved + len == send.args.bytes).into(),
                ..send.args.signature
            }),
            false => FrameKind::Data.encode(send.args.signature),
        };
        if !context.try_send(peer, &frame, payload)? {
            return Ok(false);
        }
        (send.moved, self.unflushed) = (send.moved + len, true);
        context.record_progress(send.number);
        if send.moved == send.args.bytes {
            self.flushing.extend(self.streaming.pop_front());
        }
        Ok(true)
    }
}
