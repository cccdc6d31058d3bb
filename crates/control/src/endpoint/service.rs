//! The endpoint's thread: it ties the switchboard to the membership and to the callers' requests.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allring_log::log;
use allring_plan::{Fault, Rank};

use super::elections::Elections;
use super::inquest::{self, REVIEW_EVERY};
use super::paths::Paths;
use super::reception::Reception;
use super::{Command, LinkKey, LinkState, Medium, Parcel, Shared, Watcher};
use crate::connection::{Frame, unix_address};
use crate::fork::Private;
use crate::membership::{Effect, Membership};
use crate::switchboard::{Event, Line, Switchboard, is_exhaustion};
use crate::wire::{Cause, Departure, Fact, Note, Purpose, Verdict, decode, encode};
use crate::{Mapping, lock, shared_memory};

const WATCH_EVERY: Duration = Duration::from_millis(10);
const REDIAL_AFTER: Duration = Duration::from_millis(20);
/// The longest that leaving waits for its goodbye to be written.
const GOODBYE_PATIENCE: Duration = Duration::from_millis(50);

/// How much longer it waits for a peer on another host to confirm: enough for TCP to send it again.
const RETRANSMISSION: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
enum Want {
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

enum Role {
    Dialling(Want, Instant),
    /// `heard` once a note has come, which shows that the peer too counts the line as open, and so
    /// will say goodbye on it.
    Control {
        peer: Rank,
        heard: bool,
    },
}

/// How notes get to a peer.
enum Route {
    Opening(Vec<(Note, Option<OwnedFd>)>),
    Open(Line),
}

pub(super) struct Service {
    shared: Arc<Shared>,
    board: Switchboard,
    membership: Membership,
    elections: Elections,
    reception: Reception,
    /// How many there have been, and when the next is due.
    reviews: (u64, Instant),
    start: Instant,
    roles: HashMap<Line, Role>,
    routes: HashMap<Rank, Route>,
    paths: Paths<(Want, Instant)>,
    /// Dials to try again, with the time of the first attempt.
    redials: Vec<(Want, Instant)>,
    next_redial: Instant,
    watchers: Vec<Weak<dyn Watcher>>,
    leaving: bool,
}

impl Service {
    pub(super) fn new(shared: Arc<Shared>, board: Switchboard) -> Self {
        let membership = Membership::new(shared.rank, shared.cards.len(), shared.peer_timeout);
        let (roles, routes, redials, watchers) = Default::default();
        let (start, next_redial) = (Instant::now(), Instant::now());
        Self {
            elections: Elections::new(&shared),
            reception: Reception::open(&shared, &board),
            paths: Paths::new(),
            reviews: (0, start + REVIEW_EVERY),
            shared,
            board,
            membership,
            start,
            roles,
            routes,
            redials,
            next_redial,
            watchers,
            leaving: false,
        }
    }

    pub(super) fn run(mut self) {
        self.apply_effects();
        while !self.leaving {
            let busy =
                !self.watchers.is_empty() || !self.redials.is_empty() || self.paths.is_searching();
            let longest = if busy {
                WATCH_EVERY
            } else {
                self.reviews.1.saturating_duration_since(Instant::now())
            };
            self.turn(
                self.membership.next_tick().saturating_sub(self.start.elapsed()).min(longest),
            );
        }
        // A goodbye goes only where there is a line, but a reason for leaving is worth a short wait.
        let deadline = Instant::now() + GOODBYE_PATIENCE;
        while self.owes_a_reason() && Instant::now() < deadline {
            self.turn(Duration::from_millis(1));
        }
        self.board.stop_listening();
        self.reception.close();
        let goodbye =
            encode(&Note::Fact(Fact::Gone { rank: self.shared.rank, how: Departure::Left }));
        for (&line, _) in self.roles.iter().filter(|(_, role)| matches!(role, Role::Control { .. }))
        {
            self.board.send(line, &goodbye, None);
        }
        while !self.board.flushed() && Instant::now() < deadline {
            self.board.wait(Duration::from_millis(1));
        }
        self.board.hang_up();
        while self.board.has_network_lines() && Instant::now() < deadline + RETRANSMISSION {
            self.board.wait(Duration::from_millis(1));
        }
        self.shared.tracer.iter().for_each(|tracer| tracer.finish());
        self.shared.left.store(true, Release);
    }

    fn owes_a_reason(&self) -> bool {
        let is_reason = |note: &(Note, _)| matches!(note.0, Note::Fact(Fact::Revoked { .. }));
        self.routes
            .values()
            .any(|route| matches!(route, Route::Opening(notes) if notes.iter().any(is_reason)))
    }

    fn turn(&mut self, timeout: Duration) {
        self.board.wait(timeout);
        self.membership.tick(self.start.elapsed());
        self.obey_all();
        while let Some(event) = self.board.next_event() {
            self.handle(event);
        }
        if Instant::now() >= self.next_redial {
            self.next_redial = Instant::now() + REDIAL_AFTER;
            std::mem::take(&mut self.redials)
                .into_iter()
                .for_each(|(want, since)| self.dial(want, since));
        }
        self.apply_effects();
        if Instant::now() >= self.reviews.1 {
            self.reviews = (self.reviews.0 + 1, Instant::now() + REVIEW_EVERY);
            inquest::review(&self.shared, self.reviews.0);
        }
        self.elections.publish();
        self.reception.attend(&self.board, &self.membership);
        self.reception
            .take_notes()
            .into_iter()
            .for_each(|(peer, note)| self.send(peer, note, None));
        self.obey_all();
        for (waiting, error) in self.paths.advance(&mut self.board, self.shared.peer_timeout) {
            waiting.into_iter().for_each(|(want, since)| self.dial_failed(want, since, &error));
        }
        self.watchers
            .retain(|watcher| watcher.upgrade().inspect(|watcher| watcher.look()).is_some());
    }

    fn obey_all(&mut self) {
        let commands = std::mem::take(&mut lock(&self.shared.desk).commands);
        commands.into_iter().for_each(|command| self.obey(command));
        self.apply_effects();
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Dial(key, medium) => self.dial(Want::Link(key, medium), Instant::now()),
            Command::Send(peer, note, descriptor) => self.send(peer, note, descriptor),
            Command::Announce(fact) => self.membership.announce(fact),
            Command::Watch(watcher) => self.watchers.push(watcher),
            Command::Stand(group, own) => self.elections.stand(group, own, &self.membership),
            Command::Withdraw(group, fault) => self.elections.withdraw(group, fault),
            Command::Leave => self.leaving = true,
        }
    }

    fn apply_effects(&mut self) {
        while let effects = self.membership.take_effects()
            && !effects.is_empty()
        {
            for effect in effects {
                match effect {
                    Effect::Send(peer, note) => self.send(peer, note, None),
                    Effect::Learn(fact) => self.learn(fact),
                }
            }
        }
    }

    fn learn(&mut self, fact: Fact) {
        let mut desk = lock(&self.shared.desk);
        match fact {
            Fact::Gone { rank, how } => {
                desk.groups
                    .values()
                    .for_each(|group| group.note_departure(&self.shared, rank, how));
                desk.gone.insert(rank, how);
                self.elections.note_departure(rank, &self.membership);
            }
            Fact::Revoked { group, cause } => match desk.groups.get(&group) {
                Some(health) => drop(health.fail(&cause)),
                None if desk.closed.contains(&group) => {}
                None => drop(desk.early_causes.insert(group, cause)),
            },
        }
    }

    /// Fails every group, since without descriptors or memory we cannot serve any.
    fn give_up(&mut self, what: &str, error: &io::Error) {
        let fault = Fault::system(what, format_args!("{error}; see `ulimit -n`"));
        for (&group, health) in &lock(&self.shared.desk).groups {
            let cause = Cause {
                reporter: Some(health.rank()),
                fault: fault.clone().blaming([health.rank()]),
            };
            self.membership.announce(Fact::Revoked { group, cause });
        }
    }

    fn send(&mut self, peer: Rank, note: Note, descriptor: Option<OwnedFd>) {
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

    fn dial(&mut self, want: Want, since: Instant) {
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

    fn dial_failed(&mut self, want: Want, since: Instant, error: &io::Error) {
        use io::ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, Unsupported};
        let peer = want.peer();
        log!(Trace, Net, self.shared.rank, "dialling rank {peer}: {error}");
        match error.kind() {
            _ if is_exhaustion(error) => self.give_up("connecting to a peer", error),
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

    /// Records how our own request for a link ended, unless the peer's request got there first.
    fn settle(&self, key: LinkKey, outcome: LinkState) {
        if let Some(state @ LinkState::Dialling) = lock(&self.shared.desk).links.get_mut(&key) {
            *state = outcome;
        }
    }

    fn handle(&mut self, event: Event) {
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

    /// Two ranks that dial each other at once keep both lines, and each sends on its first.
    fn open_control(&mut self, line: Line, peer: Rank) {
        self.roles.insert(line, Role::Control { peer, heard: false });
        self.board.open(line);
        self.board.send(line, &encode(&Note::Pong), None);
        if !matches!(self.routes.get(&peer), Some(Route::Open(_)))
            && let Some(Route::Opening(notes)) = self.routes.insert(peer, Route::Open(line))
        {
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
