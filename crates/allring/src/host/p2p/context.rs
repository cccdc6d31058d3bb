//! What a peer's queues use while they are polled.

use allring_base::{ErrorKind, InternalError, Rank, Signature};
use allring_control::Cause;

use super::deadline::P2pDeadline;
use super::one_sided::HostWindows;
use super::posted::PostedReceives;
use super::request::P2pRequest;
use crate::comm_info::CommInfo;
use crate::completion::{Finished, Outcome};
use crate::host::links::Links;

/// A poll moves at most this many frames each way, so that other peers get their turn.
pub(super) const FRAMES_PER_POLL: usize = 16;

/// The state that all peers' queues share during a poll.
pub(super) struct ProgressContext<'a> {
    pub info: &'a CommInfo,
    pub links: &'a mut Links,
    pub receives: &'a mut PostedReceives,
    pub windows: &'a HostWindows,
    pub arrivals: &'a mut u64,
    pub deadline: &'a mut P2pDeadline,
    pub finished: &'a mut Finished,
    pub moved: bool,
    /// A receive from any rank has become unmatched again, and another peer's message may be waiting for it.
    pub freed_a_receive: bool,
}

impl ProgressContext<'_> {
    /// Records that the call with this number has moved.
    pub(super) fn record_progress(&mut self, number: u64) {
        self.moved = true;
        self.deadline.record_progress(number);
    }

    /// Says whether the link had room.
    pub(super) fn try_send(
        &mut self,
        peer: Rank,
        signature: &Signature,
        payload: &[u8],
    ) -> Result<bool, InternalError> {
        let room = self.links.reserve(self.info, peer, payload.len())?.is_some();
        if room {
            // SAFETY: the payload is a slice, and not in the link.
            self.links.commit(peer, |link| unsafe {
                link.send(signature, payload.as_ptr(), payload.len())
            });
        }
        Ok(room)
    }

    pub(super) fn finish(&mut self, request: Box<P2pRequest>, outcome: Outcome) {
        self.record_progress(request.number);
        self.finished.add(request.completion, Ok(outcome));
    }

    pub(super) fn fail(
        &mut self,
        requests: impl IntoIterator<Item = Box<P2pRequest>>,
        fault: &InternalError,
    ) {
        for request in requests {
            self.deadline.record_progress(request.number);
            self.finished
                .add(request.completion, Err(Cause { reporter: None, fault: fault.clone() }));
        }
    }

    /// A peer that ended cleanly fails only the calls that need it.
    pub(super) fn is_clean_end(&self, fault: &InternalError) -> bool {
        fault.kind == ErrorKind::PeerLost && self.info.group.cause().is_none()
    }

    pub(super) fn fail_receives_from(&mut self, source: Option<Rank>, fault: &InternalError) {
        if self.receives.has_from(source) {
            let lost = self.receives.take_if(|request| request.args.peer() == source);
            self.fail(lost, fault);
        }
    }
}
