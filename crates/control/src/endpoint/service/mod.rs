//! The endpoint's thread: it ties the switchboard to the membership and to the callers' requests.

mod lines;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allring_plan::{Fault, Rank};

use self::lines::{Role, Route, Want};
use super::elections::Elections;
use super::inquest::{self, REVIEW_EVERY};
use super::paths::Paths;
use super::reception::Reception;
use super::{Command, Shared, Watcher};
use crate::lock;
use crate::membership::{Effect, Membership};
use crate::switchboard::{Line, Switchboard};
use crate::wire::{Cause, Departure, Fact, Note, encode};

const WATCH_EVERY: Duration = Duration::from_millis(10);
const REDIAL_AFTER: Duration = Duration::from_millis(20);
/// The longest that leaving waits for its goodbye to be written.
const GOODBYE_PATIENCE: Duration = Duration::from_millis(50);

/// How much longer it waits for a peer on another host to confirm: enough for TCP to send it again.
const RETRANSMISSION: Duration = Duration::from_millis(300);

/// How long callers are not told that nobody answers at a rank's address. If the rank gave a reason for
/// leaving, that is still on its way through other ranks, ahead of its goodbye.
const EXPLANATION_PATIENCE: Duration = Duration::from_millis(500);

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
    /// Departures that callers have not been told of, with the time when they must be.
    unexplained: HashMap<Rank, (Departure, Instant)>,
    watchers: Vec<Weak<dyn Watcher>>,
    leaving: bool,
}

impl Service {
    pub(super) fn new(shared: Arc<Shared>, board: Switchboard) -> Self {
        let membership = Membership::new(shared.rank, shared.cards.len(), shared.peer_timeout);
        let (roles, routes, redials, unexplained, watchers) = Default::default();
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
            unexplained,
            watchers,
            leaving: false,
        }
    }

    pub(super) fn run(mut self) {
        self.apply_effects();
        while !self.leaving {
            let busy = !self.watchers.is_empty()
                || !self.redials.is_empty()
                || !self.unexplained.is_empty()
                || self.paths.is_searching();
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
        for route in self.routes.values() {
            if let Route::Open(line) = *route {
                self.board.send(line, &goodbye, None);
            }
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
        for (rank, (how, _)) in self.unexplained.extract_if(|_, (_, due)| *due <= Instant::now()) {
            lock(&self.shared.desk).gone.insert(rank, how);
        }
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
            Fact::Gone { rank, how: how @ (Departure::Refused | Departure::Vanished) }
                if !desk.gone.contains_key(&rank) =>
            {
                self.unexplained.insert(rank, (how, Instant::now() + EXPLANATION_PATIENCE));
                self.elections.note_departure(rank, &self.membership);
            }
            Fact::Gone { rank, how } => {
                self.unexplained.remove(&rank);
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
}
