//! The messages of the control plane. A frame is a little-endian `u32` length and a postcard value.
//! Any change here, or to the format of a link, takes a new [`VERSION`].

use std::io;

use allring_plan::{Fault, Rank, Signature};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Card;

pub const MAGIC: [u8; 8] = *b"allring\0";
pub const VERSION: u16 = 1;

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
    Control { from: Rank, to: Rank },
    Link { from: Rank, to: Rank, group: GroupId, lane: u8 },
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

/// From a rank to the rendezvous.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Join { rank: Rank, size: usize, card: Card },
    Quit(Fault),
}

/// From the rendezvous to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// `host` is a rank in the process that runs the rendezvous.
    Waiting {
        missing: Vec<Rank>,
        host: Option<Rank>,
    },
    /// `salt` makes the secret of these ranks differ from that of any other meeting.
    Roster {
        salt: [u8; 16],
        cards: Vec<Card>,
    },
    Failed(Fault),
}

/// The first failure of a communicator, with ranks in its own numbering.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The rank that ran into it, unless the control plane did.
    pub reporter: Option<Rank>,
    pub fault: Fault,
}

/// How a rank went. A later variant is the better informed, and replaces an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// It stopped answering, but may still be running.
    Silent,
    /// Nobody listens at its address, and we do not know whether it ended cleanly.
    Vanished,
    /// Its connections closed with no goodbye.
    Died,
    /// It said goodbye.
    Left,
}

/// Something that every rank must learn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Gone { rank: Rank, how: Departure },
    Revoked { group: GroupId, cause: Cause },
}

/// What a parcel is about. Parcels keep their order within a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    Collective,
    PointToPoint,
}

/// Between two ranks' endpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    Ping,
    Pong,
    Fact(Fact),
    /// The sender has waited a while for the receiver, in this collective.
    Stalled {
        group: GroupId,
        lane: u8,
        call: Signature,
    },
    /// For the peer's communicator. A descriptor may come with the frame.
    Parcel {
        group: GroupId,
        topic: Topic,
        bytes: Vec<u8>,
    },
}
