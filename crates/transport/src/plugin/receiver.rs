//! The receiving half of a link. Every free slot has a receive posted, so that the sender need not wait.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use allring_plan::WINDOW;

use super::calls::{FailedCall, PluginObject};
use super::connection::PluginConnection;
use super::frame::{HEADER, PluginFrame};
use super::payloads::PayloadReceiver;
use crate::link::{closed, too_long};
use crate::{MIN_DIRECT_LEN, Message};

/// A slot is posted to the plugin, then done, then released. The counters count frames.
pub(super) struct Receiver {
    connection: PluginConnection,
    limit: usize,
    requests: [PluginObject; WINDOW],
    /// Each frame that is done, and its length if the plugin reported one.
    frames: [(PluginFrame, Option<usize>); WINDOW],
    posted: usize,
    done: usize,
    released: usize,
    /// The last frame that is done is the end.
    pub ended: bool,
    /// After this the plugin is not called again.
    failure: Option<FailedCall>,
    pub payloads: Option<PayloadReceiver>,
    payload_failure: Option<FailedCall>,
}

// SAFETY: the requests move with their connection.
unsafe impl Send for Receiver {}

impl Receiver {
    pub(super) fn new(connection: PluginConnection, limit: usize) -> Self {
        let (requests, frames) = ([null_mut(); WINDOW], [(PluginFrame::End, None); WINDOW]);
        let (posted, done, released, ended, failure, payloads, payload_failure) =
            Default::default();
        Self {
            connection,
            limit,
            requests,
            frames,
            posted,
            done,
            released,
            ended,
            failure,
            payloads,
            payload_failure,
        }
    }

    /// It changes whenever anything moves.
    pub(super) fn progress(&self) -> usize {
        self.done + self.released
    }

    /// What keeps the oldest message from arriving.
    pub(super) fn failure(&self) -> Option<FailedCall> {
        self.payload_failure.or(self.failure.filter(|_| self.released == self.done))
    }

    /// The length of the oldest message, if its header has come and its payload travels apart.
    fn separate_payload(&self) -> Option<usize> {
        let (PluginFrame::Message(_, len), _) = self.frames[self.released % WINDOW] else {
            return None;
        };
        let is_apart = self.payloads.is_some() && (MIN_DIRECT_LEN..=self.limit).contains(&len);
        (self.released < self.done && is_apart).then_some(len)
    }

    pub(super) fn oldest(&self) -> io::Result<Option<Message>> {
        if self.released == self.done {
            return Ok(None);
        }
        let (frame, received) = self.frames[self.released % WINDOW];
        let PluginFrame::Message(signature, len) = frame else { return Err(closed()) };
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        let payloads = self.payloads.as_ref().filter(|_| self.separate_payload().is_some());
        let expected = if payloads.is_some() { HEADER } else { HEADER + len };
        if let Some(received) = received.filter(|&received| received != expected) {
            let text = format!("a message claims {expected} bytes, and {received} came");
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        let in_frame = self.connection.slot(self.released).wrapping_add(HEADER).cast_const();
        let payload = payloads.map_or(Some(in_frame), PayloadReceiver::oldest);
        Ok(payload.map(|payload| Message { signature, payload, len }))
    }

    pub(super) fn release(&mut self) {
        // The slot's loads must be done before the NIC may write it again.
        fence(Release);
        let was_apart = self.separate_payload().is_some();
        self.payloads.iter_mut().filter(|_| was_apart).for_each(PayloadReceiver::release);
        self.released = self.done.min(self.released + 1);
        self.attempt(|this| this.post().map(drop));
        self.advance_payloads();
    }

    pub(super) fn advance(&mut self) {
        self.attempt(|this| this.post().and_then(|_| this.test()));
        self.advance_payloads();
    }

    pub(super) fn advance_payloads(&mut self) {
        let awaited = self.separate_payload();
        if let Some(payloads) = self.payloads.as_mut().filter(|_| self.payload_failure.is_none()) {
            let calls = || {
                payloads.post().and_then(|_| awaited.map_or(Ok(()), |len| payloads.advance(len)))
            };
            self.payload_failure = self.connection.session.move_data(calls).err();
        }
    }

    fn attempt(&mut self, calls: impl FnOnce(&mut Self) -> Result<(), FailedCall>) {
        if self.failure.is_none() && !self.ended {
            let session = Arc::clone(&self.connection.session);
            self.failure = session.move_data(|| calls(self)).err();
        }
    }

    /// Says whether every free slot is posted.
    pub(super) fn post(&mut self) -> Result<bool, FailedCall> {
        let PluginConnection { comm, slot_len, .. } = self.connection;
        let calls = self.connection.session.api;
        while self.posted - self.released < WINDOW {
            let slot = self.connection.slot(self.posted);
            // SAFETY: the slot is registered, and is not read until its request is done.
            let request = unsafe { calls.irecv(comm, self.connection.region(), slot, slot_len) }?;
            let Some(request) = request else { return Ok(false) };
            self.requests[self.posted % WINDOW] = request;
            self.posted += 1;
        }
        Ok(true)
    }

    fn test(&mut self) -> Result<(), FailedCall> {
        while self.done < self.posted && !self.ended {
            // SAFETY: this is the oldest request that is not done.
            let outcome =
                unsafe { self.connection.session.api.test(self.requests[self.done % WINDOW]) }?;
            let Some(outcome) = outcome else { break };
            // SAFETY: the plugin has done with the slot, which is longer than a header.
            let frame = PluginFrame::decode(unsafe { &*self.connection.slot(self.done).cast() });
            self.frames[self.done % WINDOW] = (frame, outcome.len);
            self.ended = matches!(frame, PluginFrame::End);
            self.done += 1;
        }
        Ok(())
    }
}
