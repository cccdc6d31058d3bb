//! Virtual time, and packets that arrive late but in order.

use std::collections::BTreeMap;

use allring_control::wire::Note;
use allring_plan::Rank;

use crate::scenario::{Act, NEVER, Scenario};

pub(crate) enum Packet {
    Dial,
    Answer,
    Refusal,
    Note(Note),
    Close,
}

pub(crate) enum Event {
    Packet(Rank, Packet),
    Act(Act),
    Tick,
    DialExpired(Rank),
    Wake,
}

pub(crate) struct Network {
    pub scenario: Scenario,
    pub now: usize,
    /// When something other than a heartbeat last happened, or is due to.
    busy_until: usize,
    /// By time, and then by order of scheduling.
    agenda: BTreeMap<(usize, usize), Box<(Rank, Event)>>,
    scheduled: usize,
    last_arrival: Vec<Vec<usize>>,
}

impl Network {
    pub(crate) fn new(scenario: Scenario) -> Self {
        let last_arrival = vec![vec![0; scenario.size]; scenario.size];
        let during = &scenario.partition.during;
        let busy_until = if during.end < NEVER { during.end } else { during.start };
        Self { scenario, now: 0, busy_until, agenda: BTreeMap::new(), scheduled: 0, last_arrival }
    }

    pub(crate) fn stay_busy(&mut self, until: usize) {
        self.busy_until = self.busy_until.max(until);
    }

    pub(crate) fn schedule(&mut self, time: usize, rank: Rank, event: Event) {
        if matches!(event, Event::Act(_) | Event::Wake) {
            self.stay_busy(time);
        }
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), Box::new((rank, event)));
    }

    pub(crate) fn send(&mut self, from: Rank, to: Rank, packet: Packet) {
        let Scenario { rng, partition, longest_delay, .. } = &mut self.scenario;
        let longest = rng.pick(&[*longest_delay / 10, *longest_delay]);
        let mut arrival = self.now + rng.below(longest);
        let blocked = match (partition.side.contains(&from), partition.side.contains(&to)) {
            (true, false) => partition.outward,
            (false, true) => partition.inward,
            _ => false,
        };
        if blocked && partition.during.contains(&arrival) {
            arrival = partition.during.end + rng.below(longest);
        }
        arrival = arrival.max(self.last_arrival[from][to]);
        self.last_arrival[from][to] = arrival;
        if arrival < NEVER {
            self.schedule(arrival, to, Event::Packet(from, packet));
        }
    }

    /// Ends once there have been only heartbeats for as long as `quiet`.
    pub(crate) fn next_event(&mut self, quiet: usize) -> Option<(Rank, Event)> {
        let next =
            self.agenda.first_entry().filter(|next| next.key().0 < self.busy_until + quiet)?;
        self.now = next.key().0;
        Some(*next.remove())
    }
}
