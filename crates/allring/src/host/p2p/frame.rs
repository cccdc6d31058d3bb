//! The frames that carry sends and receives.
//!
//! A short message uses the *eager* protocol: it is sent at once, and buffered at the receiver if it is unexpected.
//! A long one uses the *rendezvous protocol*: the sender sends RTS (request to send), the receiver answers CTS
//! (clear to send) once it has matched it, and then the data follows. So an unmatched message blocks nothing.
//! CANCEL withdraws an RTS until its data begins, even if the CTS is in flight.
//!
//! A sender has a budget for eager bytes, which the receiver returns as *credit*. Once that is spent it sends an RTS
//! even for short messages, and sends them eagerly after all if credit comes before the CTS. A sender that is
//! closing sends the data for every RTS without waiting for a CTS.

use allring_base::{ErrorKind, InternalError, Rank, Signature};

pub(super) const MAX_EAGER_BYTES: usize = 16 << 10;
/// Credit is returned in steps of at least this.
pub(super) const CREDIT_STEP: u64 = 32 << 10;
pub(super) const EAGER_BUDGET: u64 = (128 << 10) + CREDIT_STEP;

/// What an eager message takes from the budget. Keeping it costs more than its payload.
pub(super) fn eager_cost(bytes: usize) -> u64 {
    bytes as u64 + 128
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FrameKind {
    Eager = 1,
    Rts,
    Cts,
    Data,
    Cancel,
    /// Its count is all the credit returned so far.
    Credit,
    /// Part of a put. Its sequence is the offset, its detail the window, and its count 1 if it is the last.
    Put,
}

impl FrameKind {
    /// The frame's kind travels in the top byte of its signature's.
    pub(super) fn encode(self, signature: Signature) -> Signature {
        Signature { kind: signature.kind | (self as u32) << 24, ..signature }
    }

    pub(super) fn decode(marked: Signature) -> (Option<Self>, Signature) {
        let all =
            [Self::Eager, Self::Rts, Self::Cts, Self::Data, Self::Cancel, Self::Credit, Self::Put];
        let frame = all.into_iter().find(|&frame| frame as u32 == marked.kind >> 24);
        (frame, Signature { kind: marked.kind & 0xff_ffff, ..marked })
    }
}

pub(super) fn stray_frame(peer: Rank, signature: Signature) -> InternalError {
    let text = format!("rank {peer} sent a stray frame for {signature}");
    InternalError::new(ErrorKind::Protocol, text).blaming([peer])
}
