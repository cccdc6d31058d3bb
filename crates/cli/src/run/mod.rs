//! `allring run`: starts local ranks, and sees that none is left behind.

mod output;
mod rank;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use allring_control::Reservation;
use allring_control::trace::TraceFile;
use allring_trial::Failure;
use rank::{Exit, RankProcess};
use rustix::process::Signal;
use signal_hook::consts::{
    SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};
use signal_hook::iterator::Signals;

use crate::complain;

/// After a failure the other ranks get this long to report it and end, and as long again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

/// Survivors can exit before the kernel reports the rank whose death they saw, so a death by signal
/// this soon after the first failure counts as its cause.
const SAME_MOMENT: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::parse_ranks)]
    ranks: usize,
    /// Replace NCCL with allring in the program
    #[arg(long)]
    nccl: bool,
    /// Write a timeline of all ranks' calls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

enum Event {
    Exited(usize, Exit),
    Signalled(i32),
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    let mut variables = if arguments.nccl { crate::preload::variables()? } else { Vec::new() };
    if let Some(path) = &arguments.trace {
        let path =
            start_trace(path).map_err(|error| format!("--trace {}: {error}", path.display()))?;
        variables.push(("ALLRING_TRACE", path.into()));
    }
    launch(arguments.ranks, &arguments.program, &variables, true)
}

/// Replaces an earlier trace, but no other file. Returns a path that holds in any folder.
fn start_trace(path: &Path) -> Result<PathBuf, Failure> {
    let path = std::path::absolute(path)?;
    path.to_str().ok_or("the path is not valid UTF-8")?;
    TraceFile::start_afresh(&path)?;
    Ok(path)
}

/// Runs `size` ranks of `program`, and returns the status of the first that fails.
pub(crate) fn launch(
    size: usize,
    program: &[OsString],
    variables: &[(&'static str, OsString)],
    labelled: bool,
) -> Result<ExitCode, Failure> {
    let reserve = || Reservation::new().map_err(|error| format!("cannot reserve a port: {error}"));
    let (reservation, for_torch) = (reserve()?, reserve()?);
    let store = [
        ("MASTER_ADDR", for_torch.address().ip().to_string()),
        ("MASTER_PORT", for_torch.address().port().to_string()),
    ];
    let (events, inbox) = mpsc::channel();
    forward_signals(events.clone())?;
    let mut ranks = Vec::new();
    for rank in 0..size {
        let own = reservation
            .variables(rank, size)
            .into_iter()
            .chain(store.clone())
            .map(|(name, value)| (name, value.into()));
        match RankProcess::start(
            rank,
            program,
            own.chain(variables.iter().cloned()),
            labelled,
            events.clone(),
        ) {
            Ok(process) => ranks.push(process),
            Err(error) => {
                complain(format_args!(
                    "cannot start {} as rank {rank}: {error}",
                    program[0].display()
                ));
                return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
                    127
                } else {
                    126
                }));
            }
        }
    }
    let failure = supervise(&ranks, &inbox);
    // Dropping them lets their last output through, so that the verdict comes after it.
    drop(ranks);
    let Some((rank, exit)) = failure else { return Ok(ExitCode::SUCCESS) };
    complain(format_args!("rank {rank} {exit}"));
    Ok(ExitCode::from(exit.status()))
}

fn forward_signals(events: Sender<Event>) -> std::io::Result<()> {
    let mut signals =
        Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT])?;
    let forward =
        move || signals.forever().try_for_each(|signal| events.send(Event::Signalled(signal)));
    std::thread::Builder::new().spawn(forward).map(drop)
}

/// Waits for every rank, and returns the first failure.
fn supervise(ranks: &[RankProcess], inbox: &Receiver<Event>) -> Option<(usize, Exit)> {
    let tell_all = |signal| ranks.iter().for_each(|rank| rank.signal(signal));
    let mut failure: Option<(usize, Exit, Instant)> = None;
    let mut escalation = [Signal::TERM, Signal::KILL].into_iter().zip(1..).peekable();
    let mut running = ranks.len();
    while running > 0 {
        let due = failure.zip(escalation.peek()).map(|((.., at), (_, step))| at + GRACE * *step);
        let patience =
            due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        match inbox.recv_timeout(patience) {
            Ok(Event::Exited(rank, exit)) => {
                running -= 1;
                let causes = |&(_, first, at): &(usize, Exit, Instant)| {
                    matches!((first, exit), (Exit::Code(_), Exit::Signal(_)))
                        && at.elapsed() < SAME_MOMENT
                };
                if exit != Exit::Code(0) && failure.as_ref().is_none_or(causes) {
                    failure = Some((rank, exit, Instant::now()));
                }
            }
            // The ranks have no terminal, so they would ignore SIGTSTP.
            Ok(Event::Signalled(SIGTSTP)) => {
                tell_all(Signal::STOP);
                let _ = signal_hook::low_level::raise(SIGSTOP);
            }
            Ok(Event::Signalled(signal)) => {
                Signal::from_named_raw(signal).into_iter().for_each(tell_all)
            }
            Err(_) => escalation.next().into_iter().for_each(|(signal, _)| tell_all(signal)),
        }
    }
    failure.map(|(rank, exit, _)| (rank, exit))
}
