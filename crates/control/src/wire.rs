//! The control plane's encoding, and the values that all its protocols share. A frame is a little-endian `u32`
//! length and a postcard value. Any change to a message, or to the format of a link, takes a new [`VERSION`].

use std::io;

use allring_base::{InternalError, Rank, Signature, TrafficClass};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const MAGIC: [u8; 8] = *b"allring\0";
pub const VERSION: u16 = 4;

pub(crate) fn version_conflict(theirs: u16) -> String {
    format!("speaks allring protocol version {theirs}, and this build speaks version {VERSION}")
}

pub(crate) fn malformed(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text.into())
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // Only a sequence of unknown length can fail, and no message has one.
    postcard::to_stdvec(value).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(|error| malformed(format!("a malformed message: {error}")))
}

/// Identifies a communicator among those that share an endpoint.
pub type GroupId = u64;

/// Why a connection is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Rendezvous,
    /// For a server outside the job, which has its own protocol after the handshake.
    Service,
    /// Only to find out whether an address reaches `to`.
    Probe {
        to: Rank,
    },
    Control {
        from: Rank,
        to: Rank,
    },
    Link {
        from: Rank,
        to: Rank,
        group: GroupId,
        class: TrafficClass,
        stream: u8,
    },
}

/// The answer to a connection whose proof was good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// For a link through memory, the memory comes with this frame.
    Granted,
    /// Both ranks asked for the link, and the other request wins.
    Crossed,
    /// The communicator has been dropped here.
    Closed,
}

/// The first failure of a communicator, with ranks in its own numbering.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The rank that ran into it, unless the control plane did.
    pub reporter: Option<Rank>,
    pub fault: InternalError,
}

/// How a rank left. A later variant is more informative, and replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// It stopped answering, but may still be running.
    Silent,
    /// Its host refused a new neighbour's first connections to it, which a firewall can do too.
    Refused,
    /// Nobody listens at its address on this host, and we do not know whether it ended cleanly.
    Vanished,
    /// It is proved to have exited, with no goodbye.
    Died,
    /// It said goodbye.
    Left,
}

impl Departure {
    /// Whether the rank's process is known to have ended.
    pub fn is_exit(self) -> bool {
        self >= Self::Vanished
    }
}

/// An event that gossip spreads to every rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GossipEvent {
    Gone {
        rank: Rank,
        how: Departure,
    },
    Revoked {
        group: GroupId,
        cause: Cause,
    },
    /// `rank` is in the group's numbering.
    Noted {
        group: GroupId,
        rank: Rank,
        note: FailureNote,
    },
}

/// What only a rank itself can add to an error that blames it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureNote {
    /// The calls of a mismatch, and the line of its program that made its own, if that is known. Ranks may find
    /// different pairs at once, and gossip spreads only one of them, so this also asks the other rank for its line.
    Caller(Vec<(Rank, Signature)>, Option<String>),
    /// The exception with which it is closing the communicator.
    Exception(String),
}
