//! Why something failed, in a form that can travel to the other ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Rank, Signature};

/// The class of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused. Nothing was sent, and the communicator still works.
    InvalidArgument,
    /// A variable or option is malformed, unavailable here, or differs between ranks.
    Configuration,
    /// The request is valid, but allring or this machine cannot carry it out.
    Unsupported,
    /// A peer died, fell silent, or left while a call still needed it.
    PeerLost,
    /// Ranks made different calls.
    Mismatch,
    /// The deadline passed.
    Timeout,
    /// A rank cancelled a call or aborted the communicator.
    Cancelled,
    /// A peer lacks the secret, or does not speak our protocol.
    Protocol,
    /// A system call failed.
    System,
    /// CUDA is missing, or a CUDA call failed.
    Cuda,
}

/// A cause of failure, and the ranks to blame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InternalError {
    pub kind: ErrorKind,
    pub ranks: Vec<Rank>,
    pub text: String,
    /// The calls that differ, in a mismatch.
    pub calls: Vec<(Rank, Signature)>,
}

impl InternalError {
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self { kind, ranks: Vec::new(), text: text.into(), calls: Vec::new() }
    }

    #[must_use]
    pub fn blaming(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.ranks.extend(ranks);
        self.ranks.sort_unstable();
        self.ranks.dedup();
        self
    }

    #[cold]
    pub fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    /// A system call failed while we were doing `what`.
    #[cold]
    pub fn system(what: impl fmt::Display, error: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, format!("{what}: {error}"))
    }

    #[cold]
    pub fn lost(rank: Rank, how: impl fmt::Display) -> Self {
        Self::new(ErrorKind::PeerLost, format!("rank {rank} {how}")).blaming([rank])
    }

    #[cold]
    pub fn cancelled(rank: Rank, how: &str) -> Self {
        Self::new(ErrorKind::Cancelled, format!("rank {rank} {how}")).blaming([rank])
    }

    #[cold]
    pub fn unknown_window() -> Self {
        Self::invalid("the window is not registered with this communicator")
    }

    #[cold]
    pub fn late_put(from: Rank, to: Rank) -> Self {
        let text = format!("rank {from} put data into a window that rank {to} has deregistered");
        Self::new(ErrorKind::Mismatch, text).blaming([from, to])
    }

    #[cold]
    pub fn mismatch(one: (Rank, Signature), other: (Rank, Signature)) -> Self {
        let (low, high) = if one.0 <= other.0 { (one, other) } else { (other, one) };
        let text = format!(
            "mismatched calls: rank {} called {}, but rank {} called {}",
            low.0, low.1, high.0, high.1
        );
        Self { calls: vec![low, high], ..Self::new(ErrorKind::Mismatch, text) }
            .blaming([low.0, high.0])
    }
}

impl fmt::Display for InternalError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for InternalError {}
