//! One rank's process.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::{fmt, io};

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use super::Event;
use super::output::Relay;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// As a shell reports it.
    pub(super) fn status(self) -> u8 {
        match self {
            Self::Code(code) => code as u8,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}

/// A rank leads a session of its own, so that a signal reaches its children too, and a Ctrl-C reaches
/// it once. Dropping it ends whatever is left of it.
pub(super) struct RankProcess {
    child: Child,
    relays: Vec<Relay>,
}

impl RankProcess {
    pub(super) fn start(
        rank: usize,
        program: &[OsString],
        variables: impl IntoIterator<Item = (&'static str, OsString)>,
        labelled: bool,
        events: Sender<Event>,
    ) -> io::Result<Self> {
        let output = || if labelled { Stdio::piped() } else { Stdio::inherit() };
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).envs(variables).stdout(output()).stderr(output());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        let launcher = process::getpid();
        let detach = move || {
            process::setsid()?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(rustix::io::Errno::SRCH.into())
            }
        };
        // SAFETY: `detach` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(detach) };
        let mut started = Self { child: command.spawn()?, relays: Vec::new() };
        if let (Some(stdout), Some(stderr)) =
            (started.child.stdout.take(), started.child.stderr.take())
        {
            started.relays.push(Relay::start(rank, stdout.into(), io::stdout())?);
            started.relays.push(Relay::start(rank, stderr.into(), io::stderr())?);
        }
        // The child is not reaped until it is dropped, so its id cannot pass to another process.
        let pid = Pid::from_child(&started.child);
        std::thread::Builder::new().spawn(move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let status =
                retry_on_intr(|| process::waitid(WaitId::Pid(pid), options)).ok().flatten();
            let signal = status.and_then(|status| status.terminating_signal()).map(Exit::Signal);
            let code = status.and_then(|status| status.exit_status()).unwrap_or(1);
            events.send(Event::Exited(rank, signal.unwrap_or(Exit::Code(code))))
        })?;
        Ok(started)
    }

    pub(super) fn signal(&self, signal: Signal) {
        // It fails only if the whole group has ended.
        let _ = process::kill_process_group(Pid::from_child(&self.child), signal);
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}
