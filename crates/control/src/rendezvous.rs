//! The short-lived server at which ranks swap cards. It has no part in the job afterwards.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allring_plan::{ErrorKind, Fault, MAX_RANKS, Rank};
use mio::Waker;
use socket2::Socket;

use crate::Card;
use crate::card::this_process;
use crate::fork::Private;
use crate::secret::{Secret, random};
use crate::switchboard::{Event, Line, Switchboard};
use crate::wire::{Purpose, Reply, Request, Verdict, decode, encode};

/// After a failure, ranks that have yet to come are told its cause for this long.
const LINGER: Duration = Duration::from_secs(60);

/// The same where rank 0 runs the rendezvous, and its init must return.
const HOSTED_LINGER: Duration = Duration::from_secs(2);

/// A running rendezvous. Dropping it stops it, once it has sent what it owes.
pub struct Rendezvous {
    stop: Arc<AtomicBool>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

pub(crate) fn start(listeners: Vec<Private<Socket>>, secret: Secret) -> Result<Rendezvous, Fault> {
    let attempt = || {
        let (board, waker) = Switchboard::new(secret, listeners)?;
        let stop = Arc::new(AtomicBool::new(false));
        let (seats, ranks, salt) = (Vec::new(), HashMap::new(), random()?);
        let server = Server { board, seats, ranks, salt, failure: None, told: 0, reported: 0 };
        let stopped = Arc::clone(&stop);
        let thread = std::thread::Builder::new().name("allring-meet".into());
        let thread = Some(thread.spawn(move || server.run(&stopped))?);
        std::io::Result::Ok(Rendezvous { stop, waker, thread })
    };
    attempt().map_err(|error| Fault::system("starting the rendezvous", error))
}

impl Rendezvous {
    /// Leaves it running until its ranks have met.
    pub fn detach(mut self) {
        self.thread = None;
    }

    /// After a failure, gives ranks that are a little late the time to come and hear its cause.
    pub(crate) fn linger(&self, cancelled: &dyn Fn() -> bool) {
        let start = Instant::now();
        while self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
            && start.elapsed() < HOSTED_LINGER
            && !cancelled()
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.stop.store(true, Relaxed);
            let _ = self.waker.wake();
            let _ = thread.join();
        }
    }
}

struct Server {
    board: Switchboard,
    /// By rank. Empty until the first rank says how many there are.
    seats: Vec<Option<Card>>,
    ranks: HashMap<Line, Rank>,
    salt: [u8; 16],
    failure: Option<(Fault, Instant)>,
    /// How many ranks have come, and how many had when we last said who is missing.
    told: usize,
    reported: usize,
}

impl Server {
    fn run(mut self, stop: &AtomicBool) {
        let mut last_report = Instant::now();
        loop {
            let stopping = stop.load(Relaxed);
            let pause = Duration::from_micros(10_000 + 250 * self.seats.len() as u64);
            let idle = self.reported == self.told && self.failure.is_none() && !stopping;
            self.board.wait(if idle {
                Duration::from_secs(1)
            } else {
                pause * u32::from(!stopping)
            });
            while let Some(event) = self.board.next_event() {
                self.handle(event);
            }
            let everyone_came = !self.seats.is_empty() && self.told >= self.seats.len();
            if stopping
                || everyone_came
                || self.failure.as_ref().is_some_and(|f| f.1.elapsed() > LINGER)
            {
                break;
            }
            if self.failure.is_none()
                && self.reported != self.told
                && last_report.elapsed() >= pause
            {
                (self.reported, last_report) = (self.told, Instant::now());
                self.tell_all(&self.progress());
            }
        }
        // Closed first, so that ranks can meet at this address again as soon as they have the roster.
        self.board.stop_listening();
        let cards: Option<Vec<_>> = std::mem::take(&mut self.seats).into_iter().collect();
        if let Some(cards) = cards.filter(|_| self.failure.is_none()) {
            // Our own process hears last, since it may exit as soon as it has.
            let (mut lines, process): (Vec<_>, _) = (self.ranks.iter().collect(), this_process());
            lines.sort_by_key(|line| cards[*line.1].process == process);
            let frame = encode(&Reply::Roster { salt: self.salt, cards });
            lines.into_iter().for_each(|line| self.board.send(*line.0, &frame, None));
        }
        let deadline = Instant::now() + LINGER;
        while !self.board.flushed() && Instant::now() < deadline {
            self.board.wait(Duration::from_millis(10));
            while self.board.next_event().is_some() {}
        }
    }

    fn progress(&self) -> Reply {
        let missing = (0..self.seats.len()).filter(|&rank| self.seats[rank].is_none()).collect();
        let process = this_process();
        let host =
            self.seats.iter().position(|seat| seat.as_ref().is_some_and(|c| c.process == process));
        Reply::Waiting { missing, host }
    }

    fn tell_all(&mut self, reply: &Reply) {
        let frame = encode(reply);
        self.ranks.keys().for_each(|&line| self.board.send(line, &frame, None));
    }

    fn fail(&mut self, fault: Fault) {
        if self.failure.is_none() {
            self.tell_all(&Reply::Failed(fault.clone()));
            self.failure = Some((fault, Instant::now()));
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Asked(line, Purpose::Rendezvous) => {
                self.board.answer(line, Verdict::Granted, None);
                self.board.open(line);
            }
            Event::Frame(line, frame) => match decode(&frame.bytes) {
                Ok(Request::Join { rank, size, card }) => self.admit(line, rank, size, card),
                Ok(Request::Quit(fault)) => {
                    // A rank that quits without joining will not come again.
                    self.told += usize::from(!self.ranks.contains_key(&line));
                    self.fail(fault);
                }
                Err(error) => {
                    self.fail(Fault::new(ErrorKind::Protocol, format!("a rank sent {error}")))
                }
            },
            Event::Closed(line, _) => {
                if let Some(rank) = self.ranks.remove(&line)
                    && let Some(Some(card)) = self.seats.get(rank)
                {
                    self.fail(Fault::lost(
                        rank,
                        format_args!("({}) died during init", card.whereabouts()),
                    ));
                }
            }
            Event::Exhausted(error) => {
                self.fail(Fault::system("accepting a rank at the rendezvous", error))
            }
            Event::Asked(line, _) | Event::Answered(line, ..) => drop(self.board.remove(line)),
        }
    }

    fn admit(&mut self, line: Line, rank: Rank, size: usize, card: Card) {
        if self.seats.is_empty() {
            self.seats.resize(size.clamp(1, MAX_RANKS), None);
        }
        let agreed = self.seats.len();
        let problem = match self.seats.get_mut(rank).filter(|_| size == agreed) {
            Some(seat @ None) => {
                *seat = Some(card);
                None
            }
            Some(Some(first)) => Some(format!(
                "two members claim to be rank {rank}: {} and {}",
                first.whereabouts(),
                card.whereabouts()
            )),
            None => Some(format!(
                "rank {rank} says that there are {size} ranks, but others say {agreed}"
            )),
        };
        if let Some(text) = problem {
            self.fail(Fault::invalid(text).blaming([rank]));
        }
        self.told += 1;
        self.ranks.insert(line, rank);
        if let Some((fault, _)) = &self.failure {
            self.board.send(line, &encode(&Reply::Failed(fault.clone())), None);
        }
    }
}
