//! The ranks' parent. It starts them, forwards their output, and kills what is left of them when the job ends or the
//! launcher dies.

use std::ffi::CStr;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Builder;
use std::time::{Duration, Instant};

use allring_control::PortReservation;
use allring_testkit::Failure;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP};

use super::job_spec::JobSpec;
use super::output::Outputs;
use super::rank::{Exit, RankProcess};
use super::{absence, descendants, signals};
use crate::stderr::print_error;

pub(super) const NAME: &CStr = c"rank-supervisor";

/// After a failure the other ranks get this long to report it and end, and as long again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

/// Survivors can exit before the kernel reports the rank whose death they saw, so a death by signal
/// this soon after the first failure counts as its cause.
const SAME_FAILURE_WINDOW: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The descriptor of a socket to the launcher
    #[arg(value_parser = clap::value_parser!(RawFd).range(3..))]
    socket: RawFd,
}

enum SupervisorEvent {
    Signalled(i32),
    LauncherDied,
}

/// How the job ended.
#[derive(Default)]
struct JobOutcome {
    /// The first rank to fail.
    failure: Option<(usize, Exit)>,
    /// Whether a signal asked the job to end.
    interrupted: bool,
    launcher_died: bool,
}

/// What replaces ranks that fail.
struct Restarts<'a> {
    made: u32,
    limit: u32,
    /// Where the ranks meet, until one has ended for good.
    reservation: Option<&'a PortReservation>,
    start: &'a mut dyn FnMut(usize) -> io::Result<RankProcess>,
}

/// Dropping it kills whatever is left of the ranks.
struct RankProcesses {
    processes: Vec<RankProcess>,
    /// Whether to leave the processes that have made sessions of their own.
    spare_daemons: bool,
}

impl Drop for RankProcesses {
    fn drop(&mut self) {
        let is_a_ranks =
            |session| self.processes.iter().any(|rank| rank.pid.as_raw_pid() == session);
        // A rank's `tee` or `gzip` may still be writing its last output.
        if self.spare_daemons {
            descendants::wait(GRACE, is_a_ranks);
        }
        self.signal(Signal::KILL);
        descendants::kill(|session| !self.spare_daemons || is_a_ranks(session));
    }
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    rustix::thread::set_name(NAME)?;
    descendants::adopt_orphans()?;
    // SAFETY: the launcher passes a socket that nothing else in this process uses.
    let socket = unsafe { UnixStream::from_raw_fd(arguments.socket) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    let (mut launcher, mut line) = (BufReader::new(socket), String::new());
    launcher.read_line(&mut line)?;
    let job: JobSpec = serde_json::from_str(&line)?;
    let (events, receiver) = mpsc::channel();
    listen(launcher, events)?;

    let reserve =
        || PortReservation::new().map_err(|error| format!("cannot reserve a port: {error}"));
    let (reservation, for_torch) = (reserve()?, reserve()?);
    let store = [
        ("MASTER_ADDR", for_torch.address().ip().to_string()),
        ("MASTER_PORT", for_torch.address().port().to_string()),
    ];
    let mut outputs = Outputs::new();
    let mut ranks = RankProcesses { processes: Vec::new(), spare_daemons: false };
    let mut start = |rank| {
        let variables = reservation.variables(rank, job.size).into_iter().chain(store.clone());
        RankProcess::start(rank, &job, variables, &mut outputs).inspect_err(|error| {
            print_error(format_args!(
                "cannot start {} as rank {rank}: {error}",
                job.program[0].display()
            ))
        })
    };
    for rank in 0..job.size {
        match start(rank) {
            Ok(process) => ranks.processes.push(process),
            Err(error) => {
                return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into());
            }
        }
    }
    let outcome = ranks.supervise(
        &receiver,
        Restarts {
            reservation: Some(&reservation).filter(|_| job.max_restarts > 0),
            made: 0,
            limit: job.max_restarts,
            start: &mut start,
        },
    );
    ranks.spare_daemons =
        outcome.failure.is_none() && !outcome.interrupted && !outcome.launcher_died;
    drop(ranks);

    // The last output may wait for a reader, but not for longer than the launcher lives.
    Builder::new().spawn(move || {
        if outcome.launcher_died
            || receiver.iter().any(|event| matches!(event, SupervisorEvent::LauncherDied))
        {
            std::process::exit(1);
        }
    })?;
    Ok(exit_code(outcome.failure, outputs.finish()))
}

/// Reports the launcher's signals and its death, and the signals that reach this process directly.
fn listen(
    launcher: impl BufRead + Send + 'static,
    events: Sender<SupervisorEvent>,
) -> io::Result<()> {
    let (mut signals, own) = (signals::catch()?, events.clone());
    Builder::new().spawn(move || {
        signals.forever().try_for_each(|signal| own.send(SupervisorEvent::Signalled(signal)))
    })?;
    Builder::new().spawn(move || {
        let signals = launcher
            .bytes()
            .map_while(Result::ok)
            .map(|byte| SupervisorEvent::Signalled(byte.into()));
        signals.chain([SupervisorEvent::LauncherDied]).try_for_each(|event| events.send(event))
    })?;
    Ok(())
}

fn exit_code(failure: Option<(usize, Exit)>, lost_output: Option<ErrorKind>) -> ExitCode {
    let broken_pipe = Exit::Signal(SIGPIPE);
    match (failure, lost_output) {
        // As with any command, a reader that has seen enough causes no error message.
        (None | Some((_, Exit::Signal(SIGPIPE))), Some(ErrorKind::BrokenPipe)) => {
            broken_pipe.status().into()
        }
        (Some((rank, exit)), _) => {
            print_error(format_args!("rank {rank} {exit}"));
            exit.status().into()
        }
        (None, Some(_)) => ExitCode::FAILURE,
        (None, None) => ExitCode::SUCCESS,
    }
}

impl RankProcesses {
    fn signal(&self, signal: Signal) {
        self.processes.iter().for_each(|rank| rank.signal(signal));
    }

    /// Reaps children, adopted ones included, until it comes to a rank.
    fn reap(&mut self) -> Option<(usize, Exit)> {
        loop {
            let (pid, status) = rustix::process::wait(WaitOptions::NOHANG).ok()??;
            let is_it = |rank: &RankProcess| rank.running && rank.pid == pid;
            if let Some(rank) = self.processes.iter().position(is_it) {
                self.processes[rank].running = false;
                return Some((rank, status.into()));
            }
        }
    }

    /// Starts a rank that has ended again, if it failed and all the others are there to take it in.
    fn replace(&mut self, rank: usize, exit: Exit, restarts: &mut Restarts<'_>) -> bool {
        let running = self.processes.iter().filter(|rank| rank.running).count();
        if exit == Exit::Code(0)
            || restarts.made == restarts.limit
            || running + 1 < self.processes.len()
        {
            return false;
        }
        restarts.made += 1;
        let Restarts { made, limit, .. } = restarts;
        print_error(format_args!(
            "rank {rank} {exit}, and is replaced (restart {made} of {limit})"
        ));
        // Its children could hold its sockets, or its GPU memory.
        let old_session = self.processes[rank].pid.as_raw_pid();
        descendants::kill(|session| session == old_session);
        (restarts.start)(rank).map(|process| self.processes[rank] = process).is_ok()
    }

    /// Returns when every rank has ended, or the launcher has.
    fn supervise(
        &mut self,
        receiver: &Receiver<SupervisorEvent>,
        mut restarts: Restarts<'_>,
    ) -> JobOutcome {
        let (mut outcome, mut failed_at) = (JobOutcome::default(), None::<Instant>);
        let mut escalation = [Signal::TERM, Signal::KILL].into_iter().zip(1..).peekable();
        while !outcome.launcher_died && self.processes.iter().any(|rank| rank.running) {
            let due = failed_at.zip(escalation.peek()).map(|(at, (_, step))| at + GRACE * *step);
            let timeout =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match receiver.recv_timeout(timeout) {
                Ok(SupervisorEvent::Signalled(SIGCHLD)) => {
                    while let Some((rank, exit)) = self.reap() {
                        if !outcome.interrupted && self.replace(rank, exit, &mut restarts) {
                            continue;
                        }
                        if let Some(reservation) = restarts.reservation.take() {
                            absence::report(reservation, rank, self.processes.len());
                        }
                        let is_cause = match (outcome.failure, exit) {
                            (None, _) => exit != Exit::Code(0),
                            (Some((_, Exit::Code(_))), Exit::Signal(_)) => {
                                failed_at.is_some_and(|at| at.elapsed() < SAME_FAILURE_WINDOW)
                            }
                            _ => false,
                        };
                        if is_cause {
                            (outcome.failure, failed_at) =
                                (Some((rank, exit)), Some(Instant::now()));
                        }
                    }
                }
                // The ranks have no terminal, so they would ignore SIGTSTP.
                Ok(SupervisorEvent::Signalled(SIGTSTP)) => self.signal(Signal::STOP),
                Ok(SupervisorEvent::Signalled(signal)) => {
                    outcome.interrupted |= [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&signal);
                    Signal::from_named_raw(signal)
                        .into_iter()
                        .for_each(|signal| self.signal(signal))
                }
                Ok(SupervisorEvent::LauncherDied) => outcome.launcher_died = true,
                Err(_) => escalation.next().into_iter().for_each(|(signal, _)| self.signal(signal)),
            }
        }
        outcome
    }
}
