//! What an endpoint's callers and its control thread share.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allring_base::{InternalError, Rank, Topic, TrafficClass, lock, log};
use allring_noise::Cipher;
use allring_os::Mapping;
use allring_os::fork::ForkPrivate;
use mio::Waker;

use super::group_state::GroupState;
use crate::consensus::Ballot;
use crate::messages::ControlMessage;
use crate::peer_info::PeerInfo;
use crate::secret::fingerprint;
use crate::trace::Tracer;
use crate::wire::{Cause, Departure, GossipEvent, GroupId, encode};

/// What a link is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkKind {
    /// A connected TCP socket.
    Socket,
    /// An empty memfd that the peer has too.
    Memory,
}

/// This rank's end of one stream of a link.
pub struct LinkEnd {
    pub descriptor: OwnedFd,
    /// For a socket that is encrypted.
    pub cipher: Option<Cipher>,
}

/// Bytes from a peer's communicator. Between ranks of one host they can carry a descriptor.
pub struct OutOfBandMessage {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
    /// In place of the descriptor, if the topic [asks for that](Topic::is_mapped_on_arrival).
    pub memory: Option<Mapping>,
}

/// Something that the control thread polls every few milliseconds, for as long as it lives.
pub trait Watcher: Send + Sync {
    /// Must not block.
    fn poll(&self);
}

/// Ranks here are in the endpoint's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LinkKey {
    pub group: GroupId,
    pub peer: Rank,
    pub class: TrafficClass,
    pub stream: u8,
}

pub(super) enum LinkState {
    Connecting,
    /// Our request crossed the peer's, which is on its way.
    Awaited,
    Ready(ForkPrivate<OwnedFd>, Option<Cipher>),
    Taken,
    /// The peer has gone, or dropped its communicator.
    Refused,
    /// With the error of the last connection attempt.
    Unreachable(String),
}

pub(super) enum ControlCommand {
    Connect(LinkKey, LinkKind),
    Send(Rank, ControlMessage, Option<OwnedFd>),
    Announce(GossipEvent),
    Watch(Weak<dyn Watcher>),
    JoinShrink(GroupId, Vec<Rank>, Ballot),
    Withdraw(GroupId, InternalError),
    Leave,
}

/// The mutable state that callers and the control thread share. A peer can be ahead of us, so links, out-of-band
/// messages and causes may arrive before their group exists.
#[derive(Default)]
pub(super) struct SharedState {
    pub commands: Vec<ControlCommand>,
    pub ids_proposed: u64,
    pub groups: HashMap<GroupId, Arc<GroupState>>,
    pub closed: HashSet<GroupId>,
    pub early_causes: HashMap<GroupId, Cause>,
    pub gone: HashMap<Rank, Departure>,
    pub links: HashMap<LinkKey, LinkState>,
    pub out_of_band: HashMap<(GroupId, Rank, Topic), VecDeque<OutOfBandMessage>>,
    /// The peers whose links must be drained.
    pub closing: HashMap<(GroupId, TrafficClass), Vec<Rank>>,
}

pub(super) struct EndpointShared {
    pub rank: Rank,
    pub peer_infos: Vec<PeerInfo>,
    pub peer_timeout: Duration,
    pub state: Mutex<SharedState>,
    pub waker: Waker,
    /// The control thread has sent its goodbyes.
    pub left: AtomicBool,
    pub tracer: Option<Tracer>,
    /// The latest that was read for a peer, and when.
    pub python_stack: Mutex<Option<(Instant, Option<String>)>>,
}

impl EndpointShared {
    /// A short id for messages to the user, the same on all the group's ranks.
    pub(super) fn label(&self, group: GroupId) -> u32 {
        fingerprint(&[&encode(&(&self.peer_infos[0], group))]) as u32
    }

    pub(super) fn command(&self, command: ControlCommand) {
        lock(&self.state).commands.push(command);
        // Writing to an eventfd fails only if it overflows.
        let _ = self.waker.wake();
    }

    /// Fails `group` if a member's departure means that it must.
    pub(super) fn handle_departure(&self, group: &GroupState, departed: Rank, how: Departure) {
        let Some(rank) = group.rank_of(departed) else { return };
        let place = self.peer_infos[departed].location();
        let fault = match how {
            Departure::Died => InternalError::lost(rank, format_args!("({place}) died")),
            Departure::Silent => InternalError::lost(
                rank,
                format_args!("({place}) is unreachable: it was silent for {:?}", self.peer_timeout),
            ),
            Departure::Refused if departed == self.rank => {
                InternalError::lost(rank, refused_text(&place))
            }
            Departure::Left | Departure::Vanished | Departure::Refused => return,
        };
        if group.fail(&Cause { reporter: None, fault: fault.clone() }) {
            log!(Info, Init, group.rank, "{fault}");
        }
    }
}
pub(super) fn refused_text(place: &str) -> String {
    format!("({place}) has ended, or a firewall refuses connections to it")
}

impl LinkState {
    pub(super) fn take(&mut self) -> Option<LinkEnd> {
        match std::mem::replace(self, Self::Taken) {
            Self::Ready(link, cipher) => Some(LinkEnd { descriptor: link.into_inner(), cipher }),
            _ => None,
        }
    }
}
