//! The messages between a rank and the rendezvous, and between two ranks.

use std::time::Duration;

use allring_base::{InternalError, Rank, Topic, TrafficClass};
use serde::{Deserialize, Serialize};

use crate::PeerInfo;
use crate::consensus::Vote;
use crate::diagnosis::WaitChain;
use crate::recorder::CallRecord;
use crate::status::{StatusQuery, StatusReport};
use crate::straggler::StragglerReport;
use crate::wire::{GossipEvent, GroupId};

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub rank: Rank,
    pub size: usize,
    pub peer_info: PeerInfo,
    /// Asks the rendezvous to wait a moment for ranks of another group, so that it can refuse both.
    pub ambiguous: bool,
    pub encrypts: bool,
    /// Whether it may be the replacement of a rank whose end the rendezvous has not seen.
    pub rejoins: bool,
}

/// From a rank to the rendezvous.
#[derive(Debug, Serialize, Deserialize)]
pub enum RendezvousRequest {
    Join(JoinRequest),
    Quit(InternalError),
}

/// From the rendezvous to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum RendezvousReply {
    /// `host` is a rank in the process that runs the rendezvous.
    Waiting {
        missing: Vec<Rank>,
        host: Option<Rank>,
    },
    /// `salt` makes the secret of these ranks differ from that of any other rendezvous.
    Roster {
        salt: [u8; 16],
        peer_infos: Vec<PeerInfo>,
    },
    Failed(InternalError),
}

/// What two ranks of a group tell each other about their calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiagnosisMessage {
    /// The sender's latest calls.
    CallDigest(TrafficClass, Vec<CallRecord>),
    /// The sender is stalled, waiting for the receiver.
    WaitChainRequest(TrafficClass),
    WaitChainReply(TrafficClass, WaitChain),
    /// The sender has often waited for the receiver, in this span of time.
    StragglerQuery(Duration),
    StragglerReport(StragglerReport),
}

/// Between two ranks' endpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlMessage {
    Ping,
    Pong,
    GossipEvent(GossipEvent),
    /// All the ranks that the sender has evicted, though they may be running.
    Evicted(Vec<Rank>),
    /// The sender is closing the communicator, and its link must be drained.
    Closing {
        group: GroupId,
        class: TrafficClass,
    },
    DiagnosisMessage {
        group: GroupId,
        message: DiagnosisMessage,
    },
    Vote {
        group: GroupId,
        vote: Vote,
    },
    /// For the peer's communicator. A descriptor may come with the frame.
    OutOfBandMessage {
        group: GroupId,
        topic: Topic,
        bytes: Vec<u8>,
    },
    /// On behalf of `allring status`.
    Query {
        id: u64,
        query: StatusQuery,
    },
    Report {
        id: u64,
        report: StatusReport,
    },
}
