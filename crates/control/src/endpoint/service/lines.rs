//! The endpoint's connections: dialling, answering and reading them, and what their end means.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use allring_log::log;
use allring_plan::Rank;

use super::Service;
use crate::connection::{Frame, unix_address};
use crate::endpoint::{LinkKey, LinkState, Medium, Parcel, inquest};
use crate::fork::Private;
use crate::switchboard::{Event, Line, is_exhaustion};
use crate::wire::{Departure, Fact, Note, Purpose, Verdict, decode, encode};
use crate::{Mapping, lock, shared_memory};

#[derive(Clone, Copy)]
pub(super) enum Want {
    Control(Rank),
    Link(LinkKey, Medium),
}

impl Want {
    fn peer(self) -> Rank {
        match self {
            Self::Control(peer) | Self::Link(LinkKey { peer, .. }, _) => peer,
        }
    }
}

pub(super) enum Role {
    Dialling(Want, Instant),
    /// `heard` once a note has come, which shows that the peer sends on this line, and so will say
    /// goodbye on it.
    Control {
        peer: Rank,
        heard: bool,
    },
}

/// How notes get to a peer.
pub(super) enum Route {
    Opening(Vec<(Note, Option<OwnedFd>)>),
    Open(Line),
}

impl Service {
    pub(super) fn send(&mut self, peer: Rank, note: Note, descriptor: Option<OwnedFd>) {
        match self.routes.get_mut(&peer) {
            Some(Route::Open(line)) => self.board.send(*line, &encode(&note), descriptor),
            Some(Route::Opening(notes)) => notes.push((note, descriptor)),
            None if self.membership.departure(peer).is_some() => {}
            None => {
                self.routes.insert(peer, Route::Opening(vec![(note, descriptor)]));
                self.dial(Want::Control(peer), Instant::now());
            }
        }
    }

    pub(super) fn dial(&mut self, want: Want, since: Instant) {
        let (from, to) = (self.shared.rank, want.peer());
        let (ours, theirs) = (&self.shared.cards[from], &self.shared.cards[to]);
        let (purpose, local, stream) = match want {
            Want::Control(_) => (Purpose::Control { from, to }, ours.host == theirs.host, 0),
            Want::Link(LinkKey { group, lane, stream, .. }, medium) => {
                (Purpose::Link { from, to, group, lane, stream }, medium == Medium::Memory, stream)
            }
        };
        let address = match theirs.unix.filter(|_| local) {
            Some(name) => unix_address(name),
            None => match self.paths.find(to, &theirs.tcp, stream, (want, since)) {
                Some(address) => Ok(address.into()),
                None => return,
            },
        };
        match address.and_then(|address| self.board.dial(&address, purpose)) {
            Ok(line) => drop(self.roles.insert(line, Role::Dialling(want, since))),
            Err(error) => self.dial_failed(want, since, &error),
        }
    }

    pub(super) fn dial_failed(&mut self, want: Want, since: Instant, error: &io::Error) {
        use io::ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, Unsupported};
        let peer = want.peer();
        log!(Trace, Net, self.shared.rank, "dialling rank {peer}: {error}");
        match error.kind() {
            _ if is_exhaustion(error) => self.give_up("connecting to a peer", error),
            // What it said last may be unread, and the end of that line will tell how it went.
            ConnectionRefused if self.has_control_line(peer) => {}
            // Nobody is at the address, or somebody else is.
            ConnectionRefused | InvalidData | PermissionDenied | Unsupported => {
                let cards = &self.shared.cards;
                let local = cards[peer].host == cards[self.shared.rank].host;
                let how = if local { Departure::Vanished } else { Departure::Refused };
                self.membership.announce(Fact::Gone { rank: peer, how });
            }
            _ if self.membership.departure(peer).is_some() => {}
            _ if since.elapsed() < self.shared.peer_timeout => {
                return self.redials.push((want, since));
            }
            _ => self.membership.announce(Fact::Gone { rank: peer, how: Departure::Silent }),
        }
        self.apply_effects();
        match want {
            Want::Link(key, _) => self.settle(key, LinkState::Refused),
            Want::Control(_) => {
                self.routes.retain(|&to, route| to != peer || matches!(route, Route::Open(_)))
            }
        }
    }

    fn has_control_line(&self, to: Rank) -> bool {
        self.roles.values().any(|role| match *role {
            Role::Control { peer, .. } | Role::Dialling(Want::Control(peer), _) => peer == to,
            Role::Dialling(Want::Link(..), _) => false,
        })
    }

    /// Records how our own request for a link ended, unless the peer's request got there first.
    fn settle(&self, key: LinkKey, outcome: LinkState) {
        if let Some(state @ LinkState::Dialling) = lock(&self.shared.desk).links.get_mut(&key) {
            *state = outcome;
        }
    }

    pub(super) fn handle(&mut self, event: Event) {
        let is_peer =
            |from: Rank, to| to == self.shared.rank && from != to && from < self.shared.cards.len();
        match event {
            Event::Asked(line, Purpose::Control { from, to }) if is_peer(from, to) => {
                self.board.answer(line, Verdict::Granted, None);
                self.open_control(line, from);
            }
            Event::Asked(line, Purpose::Probe { to }) if to == self.shared.rank => {
                self.board.answer(line, Verdict::Granted, None);
                self.board.remove(line);
            }
            Event::Asked(line, Purpose::Link { from, to, group, lane, stream })
                if is_peer(from, to) =>
            {
                if let Err(error) =
                    self.grant_link(line, LinkKey { group, peer: from, lane, stream })
                {
                    self.give_up("making shared memory", &error);
                }
                self.board.remove(line);
            }
            Event::Asked(line, _) => drop(self.board.remove(line)),
            Event::Answered(line, verdict, memory) => match self.roles.remove(&line) {
                Some(Role::Dialling(Want::Control(peer), _)) => self.open_control(line, peer),
                Some(Role::Dialling(Want::Link(key, medium), _)) => {
                    let socket = self.board.remove(line);
                    let outcome =
                        match (verdict, if medium == Medium::Memory { memory } else { socket }) {
                            (Verdict::Granted, Some(link)) => LinkState::Ready(Private::new(link)),
                            (Verdict::Crossed, _) => LinkState::Awaited,
                            _ => LinkState::Refused,
                        };
                    self.settle(key, outcome);
                }
                _ => {
                    let waiting = self.paths.answered(line, &mut self.board);
                    waiting.into_iter().for_each(|(want, since)| self.dial(want, since));
                }
            },
            Event::Frame(line, frame) => self.read(line, frame),
            Event::Closed(line, error) if self.roles.contains_key(&line) => {
                self.closed(line, &error)
            }
            Event::Closed(line, error) => self.paths.closed(line, error),
            Event::Exhausted(error) => self.give_up("accepting a peer", &error),
        }
    }

    /// When requests for one link cross, the lower rank's wins.
    fn grant_link(&mut self, line: Line, key: LinkKey) -> io::Result<()> {
        let mut desk = lock(&self.shared.desk);
        let verdict = match desk.links.get(&key) {
            _ if desk.closed.contains(&key.group) => Verdict::Closed,
            None => Verdict::Granted,
            Some(LinkState::Dialling | LinkState::Awaited) if key.peer < self.shared.rank => {
                Verdict::Granted
            }
            Some(_) => Verdict::Crossed,
        };
        let memory = (verdict == Verdict::Granted && self.board.is_local(line))
            .then(shared_memory)
            .transpose()?;
        self.board.answer(line, verdict, memory.as_ref().map(OwnedFd::try_clone).transpose()?);
        if verdict == Verdict::Granted
            && let Some(link) = memory.or_else(|| self.board.remove(line))
        {
            desk.links.insert(key, LinkState::Ready(Private::new(link)));
        }
        Ok(())
    }

    /// Two ranks that dial each other at once keep both lines, and each sends only on its first, so that
    /// no note overtakes another.
    fn open_control(&mut self, line: Line, peer: Rank) {
        self.roles.insert(line, Role::Control { peer, heard: false });
        self.board.open(line);
        if matches!(self.routes.get(&peer), Some(Route::Open(_))) {
            return;
        }
        self.board.send(line, &encode(&Note::Pong), None);
        if let Some(Route::Opening(notes)) = self.routes.insert(peer, Route::Open(line)) {
            notes.into_iter().for_each(|(note, descriptor)| self.send(peer, note, descriptor));
        }
    }

    fn read(&mut self, line: Line, frame: Frame) {
        let Some(Role::Control { peer, heard }) = self.roles.get_mut(&line) else { return };
        *heard = true;
        let peer = *peer;
        match decode(&frame.bytes) {
            Ok(Note::Parcel { group, topic, bytes }) => {
                let mut desk = lock(&self.shared.desk);
                if !desk.closed.contains(&group) {
                    let parcel = Parcel { bytes, descriptor: frame.descriptor };
                    desk.parcels.entry((group, peer, topic)).or_default().push_back(parcel);
                }
            }
            Ok(Note::Memory { group, lane }) => {
                let memory =
                    frame.descriptor.and_then(|memory| Mapping::of_peer(memory.as_fd()).ok());
                let mut desk = lock(&self.shared.desk);
                if !desk.closed.contains(&group) {
                    desk.memories.extend(memory.map(|memory| ((group, peer, lane), memory)));
                }
            }
            Ok(Note::Remark { group, remark }) => {
                let answer = inquest::hear(&self.shared, peer, group, remark);
                answer.into_iter().for_each(|answer| self.send(peer, answer, None));
            }
            Ok(Note::Vote { group, vote }) => {
                // What came before it on the line must count first.
                self.apply_effects();
                self.elections.receive(peer, group, vote);
            }
            Ok(Note::Query { id, query }) => {
                self.reception.ask(id, query, Some(peer), &self.membership)
            }
            Ok(Note::Report { id, report }) => self.reception.pass_back(id, report),
            Ok(note) => self.membership.receive(peer, &note),
            Err(error) => {
                log!(Warn, Net, self.shared.rank, "rank {peer} sent {error}");
                self.board.remove(line);
                self.closed(line, &error);
            }
        }
    }

    fn closed(&mut self, line: Line, error: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match self.roles.remove(&line) {
            Some(Role::Dialling(want, since)) => self.dial_failed(want, since, error),
            Some(Role::Control { peer, heard }) => {
                self.routes.retain(|_, route| !matches!(route, Route::Open(open) if *open == line));
                let how = match error.kind() {
                    _ if is_exhaustion(error) => {
                        return self.give_up("receiving from a peer", error);
                    }
                    // Dialling again will tell.
                    _ if !heard => return self.send(peer, Note::Ping, None),
                    UnexpectedEof | ConnectionReset | BrokenPipe => Departure::Died,
                    _ => Departure::Silent,
                };
                self.membership.announce(Fact::Gone { rank: peer, how });
            }
            None => {}
        }
    }
}
