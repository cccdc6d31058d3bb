//! The bootstrap root: a short-lived server at which ranks exchange peer info. It has no part in the job
//! afterwards.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allring_base::{ErrorKind, InternalError, Stopwatch, lock};
use allring_os::fork::ForkPrivate;
use mio::Waker;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::Socket;

use crate::connection::SharedFrame;
use crate::peer_info::this_process;
use crate::reactor::{Reactor, ReactorEvent};
use crate::roster::RosterBuilder;
use crate::secret::{Secret, random};
use crate::wire::{Purpose, Verdict, decode, encode};

/// After a failure, ranks that join late are told its cause for this long.
const LINGER: Duration = Duration::from_secs(60);

/// The same where rank 0 runs the rendezvous, and its init must return.
const HOSTED_LINGER: Duration = Duration::from_secs(2);

/// Where two jobs could mix, a full rendezvous stays open this long, so that their other ranks can expose that.
const CONFLICT_WINDOW: Duration = Duration::from_millis(250);

/// Short enough for a [`Stopwatch`].
const IDLE_TICK: Duration = Duration::from_millis(200);

/// An unused id with no deadline still expires at this age, once this many newer ones have been made.
const STALE_AGE: Duration = Duration::from_secs(600);
const STALE_AFTER_IDS: u64 = 64;

static STARTED: AtomicU64 = AtomicU64::new(0);

/// A hash of the processes of the last rendezvous here. The same processes need no [`CONFLICT_WINDOW`] again.
static LAST_PROCESSES: AtomicU64 = AtomicU64::new(0);

/// A running rendezvous. Dropping it stops it, once its pending replies are sent.
pub struct Rendezvous {
    state: Arc<RendezvousControl>,
    thread: Option<JoinHandle<()>>,
}

/// What a rendezvous shares with its owner.
pub(crate) struct RendezvousControl {
    stopped: AtomicBool,
    contacted: AtomicBool,
    /// `None` once the rendezvous has ended.
    waker: Mutex<Option<Waker>>,
}

impl RendezvousControl {
    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        lock(&self.waker).as_ref().map(Waker::wake);
    }

    pub(crate) fn was_contacted(&self) -> bool {
        self.contacted.load(Relaxed)
    }

    pub(crate) fn has_ended(&self) -> bool {
        lock(&self.waker).is_none()
    }
}

/// A rendezvous takes a descriptor for each rank, and the usual soft limit is 1,024. NCCL raises it too.
pub(crate) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The rendezvous ends if no rank has joined within `lifetime`.
pub(crate) fn start(
    listeners: Vec<ForkPrivate<Socket>>,
    secret: Secret,
    lifetime: Duration,
) -> Result<Rendezvous, InternalError> {
    raise_file_limit();
    let attempt = || {
        let (reactor, waker) = Reactor::new(secret, listeners)?;
        let (stopped, contacted) = Default::default();
        let state =
            Arc::new(RendezvousControl { stopped, contacted, waker: Mutex::new(Some(waker)) });
        let server = RendezvousServer {
            reactor,
            state: Arc::clone(&state),
            roster: RosterBuilder::default(),
            salt: random()?,
        };
        let number = STARTED.fetch_add(1, Relaxed);
        let thread = std::thread::Builder::new().name("allring-meet".into());
        let thread = Some(thread.spawn(move || server.run(lifetime, number))?);
        std::io::Result::Ok(Rendezvous { state, thread })
    };
    attempt().map_err(|error| InternalError::system("starting the rendezvous", error))
}

impl Rendezvous {
    /// Leaves it running until all its ranks have joined or it expires.
    pub(crate) fn detach(mut self) -> Arc<RendezvousControl> {
        self.thread = None;
        Arc::clone(&self.state)
    }

    /// After a failure, gives ranks that are a little late the time to connect and learn its cause.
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
            self.state.stop();
            let _ = thread.join();
        }
    }
}

struct RendezvousServer {
    reactor: Reactor,
    state: Arc<RendezvousControl>,
    roster: RosterBuilder,
    salt: [u8; 16],
}

impl RendezvousServer {
    fn run(mut self, lifetime: Duration, number: u64) {
        self.gather(lifetime, number);
        // Closed first, so that ranks can reuse this address as soon as they have the roster.
        self.reactor.stop_listening();
        if let Some(processes) =
            self.roster.ambiguous_processes().filter(|_| self.roster.have_all_arrived())
        {
            LAST_PROCESSES.store(processes, Relaxed);
        }
        self.roster.finish(self.salt, this_process());
        self.send_replies();
        let mut stopwatch = Stopwatch::default();
        while !self.reactor.flushed() && stopwatch.elapsed() < LINGER {
            self.reactor.wait(Duration::from_millis(10));
            while self.reactor.next_event().is_some() {}
        }
        *lock(&self.state.waker) = None;
    }

    fn gather(&mut self, lifetime: Duration, number: u64) {
        let (mut age, mut full_since, mut failed_at) = (Stopwatch::default(), None, None);
        // How many ranks had arrived when we last reported the missing ones.
        let (mut reported, mut last_report) = (0, Instant::now());
        loop {
            let stopping = self.state.stopped.load(Relaxed);
            let pause = Duration::from_micros(10_000 + 250 * self.roster.size() as u64);
            let idle = reported == self.roster.arrived() && failed_at.or(full_since).is_none();
            let timeout = if idle { IDLE_TICK } else { pause };
            self.reactor.wait(if stopping { Duration::ZERO } else { timeout });
            while let Some(event) = self.reactor.next_event() {
                self.handle(event);
                self.send_replies();
            }
            let (has_failed, all_arrived) =
                (self.roster.has_failed(), self.roster.have_all_arrived());
            let is_settled = all_arrived
                && (!self.may_be_mixed()
                    || full_since.get_or_insert_with(Instant::now).elapsed() >= CONFLICT_WINDOW);
            let age = age.elapsed();
            let is_stale = age > STALE_AGE && STARTED.load(Relaxed) - number > STALE_AFTER_IDS;
            let is_overdue = age > lifetime || lifetime == Duration::MAX && is_stale;
            if stopping
                || is_settled
                || is_overdue && !self.roster.is_anybody_waiting()
                || has_failed && failed_at.get_or_insert_with(Instant::now).elapsed() > LINGER
            {
                return;
            }
            if !has_failed
                && !all_arrived
                && reported != self.roster.arrived()
                && last_report.elapsed() >= pause
            {
                (reported, last_report) = (self.roster.arrived(), Instant::now());
                self.roster.report_progress(this_process());
                self.send_replies();
            }
        }
    }

    fn may_be_mixed(&self) -> bool {
        self.roster.ambiguous_processes().is_some_and(|hash| hash != LAST_PROCESSES.load(Relaxed))
    }

    fn send_replies(&mut self) {
        for (recipients, reply) in self.roster.take_replies() {
            let frame = SharedFrame::new(&encode(&reply));
            recipients
                .into_iter()
                .for_each(|connection| self.reactor.send_shared(connection, &frame));
        }
    }

    fn handle(&mut self, event: ReactorEvent) {
        match event {
            ReactorEvent::Authenticated(connection_id, Purpose::Rendezvous) => {
                self.state.contacted.store(true, Relaxed);
                self.reactor.answer(connection_id, Verdict::Granted, None);
                self.reactor.open(connection_id);
            }
            ReactorEvent::Frame(connection_id, frame) => match decode(&frame.bytes) {
                Ok(request) => self.roster.handle(connection_id, request),
                Err(error) => self
                    .roster
                    .fail(InternalError::new(ErrorKind::Protocol, format!("a rank sent {error}"))),
            },
            ReactorEvent::Closed(connection_id, _) => self.roster.handle_close(connection_id),
            ReactorEvent::Exhausted(error) => {
                self.roster.fail(InternalError::system("accepting a rank at the rendezvous", error))
            }
            ReactorEvent::Authenticated(connection_id, _)
            | ReactorEvent::Answered(connection_id, ..) => drop(self.reactor.remove(connection_id)),
        }
    }
}
