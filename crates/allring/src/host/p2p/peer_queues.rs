//! The send and receive queues for one peer.

use allring_base::{InternalError, Rank};
use allring_transport::Message;

use super::context::{FRAMES_PER_POLL, ProgressContext};
use super::frame::{FrameKind, stray_frame};
use super::incoming::RecvQueue;
use super::one_sided::SignalQueue;
use super::outgoing::SendQueue;
use super::request::P2pRequest;

#[derive(Default)]
pub(super) struct PeerQueues {
    /// The peer has ended, and all that it sent has been read.
    pub ended: bool,
    pub incoming: RecvQueue,
    pub outgoing: SendQueue,
    pub signals: SignalQueue,
}

impl PeerQueues {
    pub(super) fn requests(&self) -> impl Iterator<Item = &P2pRequest> {
        let waits = self.signals.waits.iter().map(|wait| &**wait);
        self.outgoing.requests().chain(self.incoming.requests()).chain(waits)
    }

    pub(super) fn take_requests(&mut self) -> Vec<Box<P2pRequest>> {
        let messages =
            self.outgoing.take_requests().into_iter().chain(self.incoming.take_requests());
        messages.chain(self.signals.waits.drain(..)).collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.outgoing.is_idle() && self.incoming.is_idle()
    }

    /// On an error every request is still in a queue.
    pub(super) fn exchange(
        &mut self,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        if self.incoming.has_matched() {
            self.incoming.process_matched(peer, &mut self.outgoing, context)?;
        }
        self.signals.finish_waits(peer, context);
        let is_needed = !self.is_idle()
            || !self.signals.waits.is_empty()
            || context.receives.has_from(Some(peer));
        match self.ended {
            true if is_needed => return Err(context.info.group.diagnosis().missing(peer)),
            false if is_needed || self.signals.is_drained || context.receives.has_from(None) => {}
            _ => return Ok(()),
        }
        if context.links.open(context.info, peer)? {
            // Reading comes first, so that what a peer sent before it ended is delivered.
            // A peer that has just ended may have had our last sends first.
            self.read_some(peer, context)
                .inspect_err(|_| drop(self.outgoing.flush(peer, context)))?;
        } else if !context.links.is_connected(peer) {
            return Ok(());
        }
        if self.outgoing.is_idle() {
            return Ok(());
        }
        match self.outgoing.write(peer, context) {
            // The peer reads no more, but what it sent may still be on the link.
            Err(fault) if context.is_clean_end(&fault) => {
                context.fail(self.outgoing.take_requests(), &fault);
                Ok(())
            }
            other => other,
        }
    }

    fn read_some(
        &mut self,
        peer: Rank,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        for _ in 0..FRAMES_PER_POLL {
            let listening = context.receives.has_from(Some(peer))
                || context.receives.has_from(None)
                || !self.incoming.is_idle()
                || !self.signals.waits.is_empty()
                || self.signals.is_drained
                || self.outgoing.expects_frames();
            let Some(message) = listening.then(|| context.links.peek(context.info, peer)) else {
                break;
            };
            let Some(message) = message? else { break };
            self.read(peer, &message, context)?;
            context.links.release(peer);
            if self.incoming.has_matched() {
                self.incoming.process_matched(peer, &mut self.outgoing, context)?;
            }
            context.moved = true;
        }
        Ok(())
    }

    fn read(
        &mut self,
        peer: Rank,
        message: &Message,
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        // SAFETY: the message has not been released.
        let payload = unsafe { std::slice::from_raw_parts(message.payload, message.len) };
        match FrameKind::decode(message.signature) {
            (Some(FrameKind::Cts), signature) => self.outgoing.on_cts(peer, signature)?,
            (Some(FrameKind::Credit), signature) => self.outgoing.on_credit(signature.count),
            (Some(FrameKind::Put), frame) => self.signals.read(peer, frame, payload, context)?,
            (Some(FrameKind::Cancel), signature) => {
                self.incoming.on_cancel(peer, signature, context)
            }
            (Some(frame), signature) => self.incoming.read(
                peer,
                (frame, signature),
                payload,
                &mut self.outgoing,
                context,
            )?,
            (None, signature) => return Err(stray_frame(peer, signature)),
        }
        Ok(())
    }
}
