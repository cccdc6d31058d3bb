//! How a thread waits for links: it spins, then yields, then sleeps.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::shm::{Doorbell, WeakDoorbell};
use crate::yielding::yield_or_move;

const SPIN_FOR: Duration = Duration::from_micros(20);
const YIELD_FOR: Duration = Duration::from_millis(1);
const POLLS_BETWEEN_CLOCKS: u32 = 32;

/// No sleep is longer, so a waiter sees a cancellation or a peer's death this soon.
const MAX_SLEEP: Duration = Duration::from_millis(20);
/// The longest sleep, unless it is 1% of the wait.
const MAX_EARLY_SLEEP: Duration = Duration::from_millis(10);
/// The same, when some of what we wait for cannot wake us.
const MAX_POLLING_SLEEP: Duration = Duration::from_millis(1);
const MIN_SLEEP: Duration = Duration::from_micros(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// The state of one wait, from the last progress on.
pub struct Backoff {
    oversubscribed: bool,
    polls: u32,
    since: Option<Instant>,
    waited: Duration,
}

impl Backoff {
    /// Where ranks outnumber cores (`oversubscribed`), spinning only delays the rank that we wait for.
    #[inline]
    pub fn new(oversubscribed: bool) -> Self {
        Self { oversubscribed, polls: 0, since: None, waited: Duration::ZERO }
    }

    #[inline]
    pub fn reset(&mut self) {
        *self = Self::new(self.oversubscribed);
    }

    /// Passes a moment after a fruitless poll, or returns `false` if it is time to sleep instead.
    #[inline]
    pub fn pause(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let spinning = !self.oversubscribed && self.waited < SPIN_FOR;
        if !spinning || self.polls.is_multiple_of(POLLS_BETWEEN_CLOCKS) {
            let now = Instant::now();
            self.waited = now - *self.since.get_or_insert(now);
        }
        if spinning {
            std::hint::spin_loop();
        } else if self.waited < YIELD_FOR {
            if self.oversubscribed { std::thread::yield_now() } else { yield_or_move() }
        }
        self.waited < YIELD_FOR
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }
}

/// Paces a loop that polls links.
pub struct Waiter {
    backoff: Backoff,
    /// Links must be polled once more between watching them and sleeping.
    armed: Option<Interest>,
}

impl Waiter {
    #[inline]
    pub fn new(oversubscribed: bool) -> Self {
        Self { backoff: Backoff::new(oversubscribed), armed: None }
    }

    /// `prepare` is called when the next fruitless poll will be followed by a sleep.
    #[inline]
    pub fn after_poll(&mut self, moved: bool, prepare: impl FnOnce(&mut Interest)) {
        match self.armed.take() {
            _ if moved => self.backoff.reset(),
            Some(interest) => interest.sleep(self.backoff.waited()),
            None if self.backoff.pause() => {}
            None => prepare(self.armed.insert(Interest::default())),
        }
    }
}

/// What should end a sleep.
#[derive(Default)]
pub struct Interest {
    sockets: Vec<(RawFd, PollFlags)>,
    /// Weak, since the progress thread may keep an interest for long after its links have closed.
    doorbells: Vec<WeakDoorbell>,
    has_polled_source: bool,
}

impl Interest {
    pub fn add_socket(&mut self, socket: BorrowedFd<'_>, direction: Direction) {
        let events = if direction == Direction::Send { PollFlags::OUT } else { PollFlags::IN };
        self.sockets.push((socket.as_raw_fd(), events));
    }

    pub(crate) fn add_doorbell(&mut self, doorbell: &Doorbell) {
        let armed = doorbell.arm();
        if !self.doorbells.contains(&armed) {
            self.doorbells.push(armed);
        }
    }

    /// Notes that we also wait for something that cannot wake us.
    pub fn add_polled_source(&mut self) {
        self.has_polled_source = true;
    }

    /// Sleeps briefly, for a wait that nothing can end sooner.
    pub fn nap(waited: Duration) {
        Self::default().sleep(waited);
    }

    /// Sleeps for at most a fraction of the time already `waited`, so that even a wake-up that never
    /// comes costs only that fraction.
    pub fn sleep(self, waited: Duration) {
        crate::interrupt::run_hook();
        let sources = self.doorbells.len() + usize::from(!self.sockets.is_empty());
        let early = if sources == 1 && !self.has_polled_source {
            MAX_EARLY_SLEEP
        } else {
            MAX_POLLING_SLEEP
        };
        let max_sleep = (waited / 100).clamp(early, MAX_SLEEP);
        let timeout = (waited / 8).clamp(MIN_SLEEP, max_sleep);
        // Whatever ends the sleep, the caller polls again.
        if let Some(doorbell) = self.doorbells.first().filter(|_| self.sockets.is_empty())
            && let Some(doorbell) = doorbell.upgrade()
        {
            doorbell.wait(timeout);
        } else {
            let borrow = |&(socket, events)| {
                // SAFETY: polling changes nothing, so a socket that has been closed only ends the sleep.
                PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(socket) }, events)
            };
            let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
            let _ = poll(&mut self.sockets.iter().map(borrow).collect::<Vec<_>>(), Some(&timeout));
        }
    }
}
