//! Which packets a worker sends, and when it asks after them.
//!
//! A result is late as often because another worker's packet was lost as because ours was. So a late result is
//! first *queried*, which is cheap, and only the losses that this confirms count against the window.

use std::collections::VecDeque;
use std::time::Duration;

/// A result is taken for late once one this many packets further on has come.
const REORDERING: usize = 3;
const SMALLEST_WINDOW: u32 = 8;
/// The window halves when more than one packet in this many is lost. Less may be noise on the path.
const TOLERATED: u32 = 8;

const FIRST_PATIENCE: Duration = Duration::from_millis(50);
const LEAST_PATIENCE: Duration = Duration::from_millis(5);
const MOST_PATIENCE: Duration = Duration::from_millis(200);
const SCAN_EVERY: Duration = Duration::from_millis(1);

/// The path is given up when a packet has been resent this often, or after this long and this many unanswered
/// queries of one packet.
const MOST_RESENDS: u32 = 50;
const SILENCE: (Duration, u32) = (Duration::from_secs(2), 20);

/// By the packet's index in its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Send(usize),
    Query(usize),
}

#[derive(Default)]
struct Flight {
    answered: bool,
    /// When it was last sent or queried.
    touched: Duration,
    queries: u32,
    /// Queries since the last answer to one.
    unanswered: u32,
    resends: u32,
    /// The aggregator has said that it waits for another worker.
    held_up: bool,
}

pub(crate) struct Window {
    slots: usize,
    most: u32,
    size: u32,
    /// Results and losses since the size was last changed.
    round: (u32, u32),
    /// The smoothed round trip, and its variation.
    trip: Option<(Duration, Duration)>,

    /// The packets of this call, and how far back the result is that each needs.
    count: usize,
    lead: usize,
    /// From the oldest without a result to the latest sent.
    base: usize,
    flights: VecDeque<Flight>,
    in_flight: u32,
    /// Packets before this have been overtaken, and queried if they were late.
    overtaken: usize,
    urgent: VecDeque<Action>,
    last_result: Duration,
    last_heard: Duration,
    next_scan: Duration,
    failure: Option<&'static str>,
}

impl Window {
    pub(crate) fn new(slots: u32, most: u32) -> Self {
        let (flights, urgent, last_result, last_heard, next_scan) = Default::default();
        let (slots, most) = (slots as usize, most.max(1));
        Self {
            slots,
            most,
            size: most.min(4 * SMALLEST_WINDOW),
            round: (0, 0),
            trip: None,
            count: 0,
            lead: slots,
            base: 0,
            flights,
            in_flight: 0,
            overtaken: 0,
            urgent,
            last_result,
            last_heard,
            next_scan,
            failure: None,
        }
    }

    /// Starts a call, once the last is done. Packet `i` will wait for the result of `i - lead`.
    pub(crate) fn begin(&mut self, count: usize, lead: Option<usize>, now: Duration) {
        (self.count, self.lead, self.base, self.overtaken) =
            (count, lead.unwrap_or(self.slots), 0, 0);
        (self.last_result, self.last_heard) = (now, now);
        self.urgent.clear();
    }

    pub(crate) fn is_done(&self) -> bool {
        self.base == self.count
    }

    pub(crate) fn failure(&self) -> Option<&'static str> {
        self.failure
    }

    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    /// The packet, if it has been sent and has no result yet.
    fn awaited(&mut self, index: usize) -> Option<&mut Flight> {
        self.flights.get_mut(index.checked_sub(self.base)?).filter(|flight| !flight.answered)
    }

    pub(crate) fn awaits(&mut self, index: usize) -> bool {
        self.awaited(index).is_some()
    }

    fn patience(&self) -> Duration {
        self.trip.map_or(FIRST_PATIENCE, |(mean, variation)| {
            (mean + 4 * variation).clamp(LEAST_PATIENCE, MOST_PATIENCE)
        })
    }

    pub(crate) fn next_action(&mut self, now: Duration) -> Option<Action> {
        if now >= self.next_scan {
            self.next_scan = now + SCAN_EVERY;
            self.query_overdue(now);
        }
        while let Some(action @ (Action::Send(index) | Action::Query(index))) =
            self.urgent.pop_front()
        {
            if self.awaits(index) {
                return Some(action);
            }
        }
        let index = self.base + self.flights.len();
        let may_go = index < self.count
            && self.in_flight < self.size
            && self.flights.len() < self.slots
            && index.checked_sub(self.lead).is_none_or(|needed| !self.awaits(needed));
        may_go.then(|| {
            self.flights.push_back(Flight { touched: now, ..Flight::default() });
            self.in_flight += 1;
            Action::Send(index)
        })
    }

    fn query_overdue(&mut self, now: Duration) {
        let patience = self.patience();
        for (flight, index) in
            self.flights.iter_mut().zip(self.base..).filter(|entry| !entry.0.answered)
        {
            // While results flow, a packet that has not been overtaken is only queued.
            let since = if flight.queries == 0 {
                flight.touched.max(self.last_result)
            } else {
                flight.touched
            };
            if now
                >= since
                    + (patience * (1 << flight.queries.saturating_sub(2).min(6))).min(MOST_PATIENCE)
            {
                if flight.unanswered >= SILENCE.1 && now >= self.last_heard + SILENCE.0 {
                    self.failure = Some("it has stopped answering");
                }
                self.urgent.push_back(flight.query(index, now));
            }
        }
    }

    /// The packet must be awaited.
    pub(crate) fn take_result(&mut self, index: usize, now: Duration) {
        let Some(flight) = self.awaited(index) else { return };
        flight.answered = true;
        let Flight { touched, queries, resends, held_up, .. } = *flight;
        (self.last_result, self.last_heard, self.in_flight) = (now, now, self.in_flight - 1);
        if resends == 0 && !held_up {
            self.measure(now - touched);
        }
        self.count_outcome(resends > 0 || queries > 0 && !held_up);
        for late in self.overtaken.max(self.base)..index.saturating_sub(REORDERING) {
            let query = self
                .awaited(late)
                .filter(|flight| flight.queries == 0)
                .map(|flight| flight.query(late, now));
            self.urgent.extend(query);
        }
        self.overtaken = self.overtaken.max(index.saturating_sub(REORDERING));
        while self.flights.front().is_some_and(|flight| flight.answered) {
            self.flights.pop_front();
            self.base += 1;
        }
    }

    /// Takes the answer to a query, which says whether our own packet is `missing`.
    pub(crate) fn take_report(&mut self, index: usize, missing: bool, now: Duration) {
        let Some(flight) = self.awaited(index) else { return };
        // An answer that comes twice must not resend twice.
        let resend = std::mem::take(&mut flight.unanswered) > 0 && missing;
        flight.held_up |= !missing;
        if resend {
            (flight.touched, flight.queries, flight.resends) = (now, 1, flight.resends + 1);
            if flight.resends > MOST_RESENDS {
                self.failure = Some("full-size packets do not reach it");
            }
            self.urgent.push_back(Action::Send(index));
        }
        self.last_heard = now;
    }

    fn measure(&mut self, trip: Duration) {
        let smooth = |(mean, variation): (Duration, Duration)| {
            ((7 * mean + trip) / 8, (3 * variation + mean.abs_diff(trip)) / 4)
        };
        self.trip = Some(self.trip.map_or((trip, trip / 2), smooth));
    }

    fn count_outcome(&mut self, lost: bool) {
        self.round = (self.round.0 + 1, self.round.1 + u32::from(lost));
        if self.round.0 >= self.size {
            let (results, losses) = std::mem::take(&mut self.round);
            let size = if losses * TOLERATED > results {
                self.size / 2
            } else {
                self.size + self.size.div_ceil(4)
            };
            self.size = size.max(SMALLEST_WINDOW).min(self.most);
        }
    }
}

impl Flight {
    fn query(&mut self, index: usize, now: Duration) -> Action {
        (self.touched, self.queries, self.unanswered) =
            (now, self.queries + 1, self.unanswered + 1);
        Action::Query(index)
    }
}
