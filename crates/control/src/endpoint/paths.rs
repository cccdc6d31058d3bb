//! Finds which of a peer's addresses reaches it. They are probed in its order of preference, each a moment
//! after the one before, and the first at which the peer proves itself is kept.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allring_plan::Rank;

use crate::card::Doors;
use crate::switchboard::{Line, Switchboard, is_exhaustion};
use crate::wire::Purpose;

const HEAD_START: Duration = Duration::from_millis(200);

/// A peer, and one of its rails.
type Path = (Rank, u8);

struct Search<W> {
    untried: VecDeque<SocketAddr>,
    probes: HashMap<Line, SocketAddr>,
    began: Instant,
    next: Instant,
    /// The most telling so far.
    error: Option<io::Error>,
    waiting: Vec<W>,
}

impl<W> Search<W> {
    /// A refusal says that the peer has gone. No route, or silence, may only mean the wrong network.
    fn note(&mut self, error: io::Error) {
        let weight = |error: &io::Error| {
            (is_exhaustion(error), error.kind() == io::ErrorKind::ConnectionRefused)
        };
        if self.error.as_ref().is_none_or(|known| weight(&error) > weight(known)) {
            self.error = Some(error);
        }
        self.next = Instant::now();
    }
}

/// `W` is whatever waits for an address.
pub(super) struct Paths<W> {
    known: HashMap<Path, SocketAddr>,
    searches: HashMap<Path, Search<W>>,
}

impl<W> Paths<W> {
    pub(super) fn new() -> Self {
        Self { known: HashMap::new(), searches: HashMap::new() }
    }

    pub(super) fn is_searching(&self) -> bool {
        !self.searches.is_empty()
    }

    /// The address for a stream to `peer`. If that is not known yet, `waiter` comes back from a later call.
    pub(super) fn find(
        &mut self,
        peer: Rank,
        doors: &Doors,
        stream: u8,
        waiter: W,
    ) -> Option<SocketAddr> {
        let path = (peer, doors.rail_of(stream));
        if let [only] = doors.addresses[..] {
            return Some(only);
        }
        if let Some(&address) = self.known.get(&path) {
            return Some(address);
        }
        let search = self.searches.entry(path).or_insert_with(|| Search {
            untried: doors.for_rail(path.1).collect(),
            probes: HashMap::new(),
            began: Instant::now(),
            next: Instant::now(),
            error: None,
            waiting: Vec::new(),
        });
        search.waiting.push(waiter);
        None
    }

    /// A probe has been answered, by the right peer. Returns those that can now go on.
    pub(super) fn answered(&mut self, line: Line, board: &mut Switchboard) -> Vec<W> {
        let Some((path, search)) =
            self.searches.extract_if(|_, search| search.probes.contains_key(&line)).next()
        else {
            return Vec::new();
        };
        self.known.insert(path, search.probes[&line]);
        search.probes.into_keys().for_each(|line| drop(board.remove(line)));
        search.waiting
    }

    pub(super) fn closed(&mut self, line: Line, error: io::Error) {
        if let Some(search) =
            self.searches.values_mut().find(|search| search.probes.contains_key(&line))
        {
            search.probes.remove(&line);
            search.note(error);
        }
    }

    /// Starts the probes that are due. Returns the waiters of each search that has failed, and why it did.
    pub(super) fn advance(
        &mut self,
        board: &mut Switchboard,
        patience: Duration,
    ) -> Vec<(Vec<W>, io::Error)> {
        for (&(to, _), search) in &mut self.searches {
            while search.next <= Instant::now()
                && let Some(address) = search.untried.pop_front()
            {
                search.next = Instant::now() + HEAD_START;
                match board.dial(&address.into(), Purpose::Probe { to }) {
                    Ok(line) => _ = search.probes.insert(line, address),
                    Err(error) => search.note(error),
                }
            }
        }
        let is_over = |search: &Search<W>| {
            search.untried.is_empty() && search.probes.is_empty()
                || search.began.elapsed() > patience
        };
        let end = |(_, search): (Path, Search<W>)| {
            let error = search.error.filter(|_| search.probes.is_empty());
            search.probes.into_keys().for_each(|line| drop(board.remove(line)));
            (search.waiting, error.unwrap_or(io::ErrorKind::TimedOut.into()))
        };
        self.searches.extract_if(|_, search| is_over(search)).map(end).collect()
    }
}
