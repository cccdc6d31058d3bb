//! One rank: the real state machines, driven as `endpoint::service` and `endpoint::elections` do.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::time::Duration;

use allring_control::agreement::{Agreement, Candidacy, Completed, Roll, Vote};
use allring_control::membership::{Effect, Membership};
use allring_control::wire::{Departure, Fact, Note};
use allring_oracle::Rng;
use allring_plan::{Fault, Rank};

use crate::network::{Event, Network, Packet};
use crate::scenario::{Act, Cue, TIMEOUT};

enum Route {
    Opening { notes: Vec<Note>, deadline: usize },
    Open { heard: bool },
}

pub(crate) struct Node {
    pub rank: Rank,
    pub membership: Membership,
    pub agreement: Option<Agreement>,
    pub completed: Completed,
    pub withdrew: bool,
    pub exited: bool,
    pub heard_commit: bool,
    pub notes_sent: usize,
    routes: BTreeMap<Rank, Route>,
    early_votes: Vec<(Rank, Vote)>,
    outbox: VecDeque<(Rank, Vote)>,
    votes_sent: usize,
    cues: Vec<(Cue, Act)>,
    /// While frozen, the events that wait.
    backlog: Option<Vec<Event>>,
}

impl Node {
    pub(crate) fn new(rank: Rank, net: &mut Network) -> Self {
        let script = net.scenario.script.iter().filter(|line| line.0 == rank);
        let cues: Vec<_> = script.map(|line| (line.1, line.2)).collect();
        net.schedule(0, rank, Event::Tick);
        for &(cue, act) in &cues {
            let Cue::At(time) = cue else { continue };
            net.schedule(time, rank, Event::Act(act));
        }
        Self {
            rank,
            membership: Membership::new(rank, net.scenario.size, micros(TIMEOUT)),
            agreement: None,
            completed: [(); 2].map(|()| net.scenario.rng.below(1 << 20) as u64),
            withdrew: false,
            exited: false,
            heard_commit: false,
            notes_sent: 0,
            routes: BTreeMap::new(),
            early_votes: Vec::new(),
            outbox: VecDeque::new(),
            votes_sent: 0,
            cues,
            backlog: None,
        }
    }

    pub(crate) fn outcome(&self) -> Option<&Result<Roll, Fault>> {
        self.agreement.as_ref()?.outcome()
    }

    /// The roll that this rank carries on with.
    pub(crate) fn roll(&self) -> Option<&Roll> {
        self.outcome()?.as_ref().ok().filter(|roll| !roll.excluded.contains(&self.rank))
    }

    pub(crate) fn handle(&mut self, event: Event, net: &mut Network) {
        match (event, &mut self.backlog) {
            (Event::Packet(from, Packet::Dial), _) if self.exited => {
                net.send(self.rank, from, Packet::Refusal)
            }
            _ if self.exited => {}
            (Event::Wake, _) => self.wake(net),
            (event, Some(backlog)) => backlog.push(event),
            (event, None) => self.turn(event, net),
        }
    }

    /// The lines that filled up meanwhile are read in any order.
    fn wake(&mut self, net: &mut Network) {
        let (mut backlog, seed) = (self.backlog.take().unwrap(), net.scenario.rng.bits());
        backlog.sort_by_key(|event| match event {
            Event::Packet(from, _) => Rng::at(seed, *from as u64),
            _ => 0,
        });
        self.publish(net);
        backlog.into_iter().for_each(|event| self.handle(event, net));
    }

    fn turn(&mut self, event: Event, net: &mut Network) {
        self.membership.tick(micros(net.now));
        self.apply_effects(net);
        match event {
            Event::Packet(from, packet) => self.read(from, packet, net),
            Event::Act(act) => self.act(act, net),
            Event::DialExpired(peer) => {
                if let Some(Route::Opening { deadline, .. }) = self.routes.get(&peer)
                    && *deadline <= net.now
                {
                    self.routes.remove(&peer);
                    if self.membership.departure(peer).is_none() {
                        self.membership.announce(Fact::Gone { rank: peer, how: Departure::Silent });
                    }
                }
            }
            Event::Tick | Event::Wake => {
                let due = self.membership.next_tick().as_micros() as usize;
                net.schedule(due, self.rank, Event::Tick);
            }
        }
        self.apply_effects(net);
        self.publish(net);
    }

    fn act(&mut self, act: Act, net: &mut Network) {
        net.stay_busy(net.now);
        match act {
            Act::Stand if self.withdrew => {}
            Act::Stand => {
                let own = Candidacy { id: self.rank as u64, completed: self.completed };
                let standings = (0..net.scenario.size).map(|rank| self.membership.standing(rank));
                self.agreement = Some(Agreement::new(self.rank, own, standings.collect()));
            }
            Act::Withdraw => {
                self.withdrew = true;
                let fault = Fault::cancelled(self.rank, "gave up");
                self.agreement.iter_mut().for_each(|agreement| agreement.withdraw(fault.clone()));
            }
            Act::Freeze(length) => {
                self.backlog = Some(Vec::new());
                net.schedule(net.now + length, self.rank, Event::Wake);
            }
            Act::Leave | Act::Crash => {
                self.exited = true;
                for (peer, route) in take(&mut self.routes) {
                    if act == Act::Leave && matches!(route, Route::Open { .. }) {
                        let goodbye = Fact::Gone { rank: self.rank, how: Departure::Left };
                        net.send(self.rank, peer, Packet::Note(Note::Fact(goodbye)));
                    }
                    net.send(self.rank, peer, Packet::Close);
                }
            }
        }
        take(&mut self.early_votes).into_iter().for_each(|(from, vote)| self.count(from, vote));
    }

    fn read(&mut self, from: Rank, packet: Packet, net: &mut Network) {
        match (packet, self.routes.get_mut(&from)) {
            (Packet::Dial | Packet::Answer, Some(Route::Open { .. })) => {}
            (packet @ (Packet::Dial | Packet::Answer), _) => {
                if matches!(packet, Packet::Dial) {
                    net.send(self.rank, from, Packet::Answer);
                }
                let before = self.routes.insert(from, Route::Open { heard: false });
                self.send(from, Note::Pong, net);
                if let Some(Route::Opening { notes, .. }) = before {
                    notes.into_iter().for_each(|note| self.send(from, note, net));
                }
            }
            (Packet::Refusal, Some(Route::Opening { .. })) => {
                self.routes.remove(&from);
                let local = net.scenario.one_host;
                let how = if local { Departure::Vanished } else { Departure::Refused };
                self.membership.announce(Fact::Gone { rank: from, how });
            }
            (Packet::Close, Some(&mut Route::Open { heard })) => {
                self.routes.remove(&from);
                match heard {
                    true => {
                        self.membership.announce(Fact::Gone { rank: from, how: Departure::Died })
                    }
                    false => self.send(from, Note::Ping, net),
                }
            }
            (Packet::Note(note), Some(Route::Open { heard })) => {
                *heard = true;
                match note {
                    Note::Vote { vote, .. } => self.count(from, vote),
                    note => self.membership.receive(from, &note),
                }
            }
            _ => {}
        }
    }

    fn count(&mut self, from: Rank, vote: Vote) {
        self.heard_commit |= matches!(vote, Vote::Commit(_));
        match &mut self.agreement {
            Some(agreement) => agreement.receive(from, vote),
            None if !self.withdrew => self.early_votes.push((from, vote)),
            None => self.outbox.extend(vote.needs_answer().then_some((from, Vote::Absent(None)))),
        }
    }

    fn apply_effects(&mut self, net: &mut Network) {
        for effect in self.membership.take_effects() {
            match effect {
                Effect::Send(peer, note) => self.send(peer, note, net),
                Effect::Learn(Fact::Gone { rank, .. }) => {
                    net.stay_busy(net.now);
                    if let Some(agreement) = &mut self.agreement {
                        agreement.note_departure(rank, self.membership.standing(rank));
                    }
                }
                Effect::Learn(Fact::Revoked { .. }) => {}
            }
        }
    }

    /// Sends votes one at a time, so that a crash or a freeze can come between any two.
    fn publish(&mut self, net: &mut Network) {
        self.outbox.extend(self.agreement.iter_mut().flat_map(Agreement::take_votes));
        while !self.exited && self.backlog.is_none() {
            let cue = match self.outbox.is_empty() {
                true if self.outcome().is_none() => return,
                true => Cue::Outcome,
                false => Cue::AfterVotes(self.votes_sent),
            };
            if let Some(due) = self.cues.iter().position(|line| line.0 == cue) {
                let (_, act) = self.cues.remove(due);
                self.act(act, net);
                return self.publish(net);
            }
            let Some((peer, vote)) = self.outbox.pop_front() else { return };
            self.votes_sent += 1;
            net.stay_busy(net.now);
            self.send(peer, Note::Vote { group: 0, vote }, net);
        }
    }

    fn send(&mut self, peer: Rank, note: Note, net: &mut Network) {
        self.notes_sent += 1;
        match self.routes.get_mut(&peer) {
            Some(Route::Open { .. }) => net.send(self.rank, peer, Packet::Note(note)),
            Some(Route::Opening { notes, .. }) => notes.push(note),
            None if self.membership.departure(peer).is_some() => {}
            None => {
                let deadline = net.now + TIMEOUT;
                self.routes.insert(peer, Route::Opening { notes: vec![note], deadline });
                net.send(self.rank, peer, Packet::Dial);
                net.schedule(deadline, self.rank, Event::DialExpired(peer));
            }
        }
    }
}

fn micros(time: usize) -> Duration {
    Duration::from_micros(time as u64)
}
