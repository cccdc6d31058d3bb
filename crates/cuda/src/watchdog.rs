//! The host's side of a kernel's status: it passes the kernels' failures to the other ranks, and the
//! other ranks' failures to the kernels. It keeps their deadlines too. A check makes no CUDA call, so
//! nothing on the GPU can hold it up.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use allring_base::{
    Collective, ErrorKind, InternalError, Rank, Stopwatch, Topic, TrafficClass, lock, log,
};
use allring_control::{Group, Wait, Waiting, Watcher};

use crate::abi::{ABORT_FLAG_BYTES, KernelStatus, LoggedCall, OnFailure, WaitContext, result};
use crate::context::DeviceContext;
use crate::driver::RelaxedCapture;
use crate::end_process;
use crate::hold::Hold;
use crate::memory::Pinned;
use crate::registration::WatcherRegistration;
use crate::sync_page::HostSyncPage;
use crate::toolkit::Buffer;

/// How long a kernel that a peer's has stopped waits to hear why.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(2);

/// When a kernel's wait is given up, and what then happens to its stream.
#[derive(Clone)]
pub struct WatchdogSettings {
    pub timeout: Arc<dyn Fn() -> Duration + Send + Sync>,
    pub cancelled: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Whether a call that has failed must hold its stream.
    pub holds_streams: bool,
    pub hold: Arc<Hold>,
    /// How long it does so for a program that takes no notice.
    pub peer_timeout: Duration,
}

pub(crate) struct Watchdog {
    group: Group,
    settings: WatchdogSettings,
    faults_alone: bool,
    pub status: Pinned<KernelStatus>,
    /// For the kernels that have no staging buffer to hold one.
    abort_flag: Buffer,
    /// Set if the ranks map each other's memory.
    pub sync_page: OnceLock<HostSyncPage>,
    state: Mutex<WatchdogState>,
}

#[derive(Default)]
struct WatchdogState {
    wait: Wait,
    /// The kernels' progress counter, at the last check.
    progress: u64,
    /// The number of the latest call from the kernels' log that the flight recorder has.
    recorded: u64,
    /// Runs from the first failure of a kernel.
    held: Stopwatch,
    printed: bool,
    gave_up: bool,
}

impl Watchdog {
    /// The context must be current.
    pub(crate) fn start(
        device: &DeviceContext,
        settings: WatchdogSettings,
    ) -> Result<WatcherRegistration<Self>, InternalError> {
        let _relaxed = RelaxedCapture::enter()?;
        let abort_flag = Buffer::zeroed(device.gpu, ABORT_FLAG_BYTES)?;
        // SAFETY: all zeros is a status with nothing to report.
        let status = unsafe { Pinned::<KernelStatus>::zeroed(device.gpu, 0) }?;
        let (group, sync_page, state) = (device.group.clone(), OnceLock::new(), Mutex::default());
        let faults_alone = device.gpu.faults_alone;
        let watchdog = Self { group, settings, faults_alone, status, abort_flag, sync_page, state };
        watchdog.poll();
        let registration = WatcherRegistration::new(watchdog);
        device.group.watch(registration.handle());
        Ok(registration)
    }

    pub(crate) fn wait_context(&self) -> WaitContext {
        WaitContext { status: self.status.address(), abort_flag: self.abort_flag.start() as u64 }
    }

    /// Whether a kernel has given up, and left 0xFF in its output.
    pub(crate) fn kernel_failed(&self) -> bool {
        self.status.result.load(Acquire) != result::SUCCEEDED
            || self.status.stopped.load(Acquire) != 0
    }

    /// A number that changes when a kernel comes out of a long wait.
    pub(crate) fn progress(&self) -> u64 {
        self.status.progress.load(Relaxed)
    }

    /// Whether a kernel or a stream is in a long wait. A wait for the aggregator is marked with our own rank.
    pub(crate) fn waits_for_peer(&self) -> bool {
        !self.kernel_failed()
            && (self.status.awaited[self.group.rank()].load(Relaxed) != 0
                || !self.late_peers().is_empty())
    }

    pub(crate) fn holds_stream(&self) -> bool {
        self.kernel_failed() && self.status.on_failure.load(Acquire) == OnFailure::Hold as u32
    }

    /// Whether a call is holding its stream, or is about to. `other` may have heard of a failure first.
    pub(crate) fn may_hold_stream(&self, other: &Self) -> bool {
        let has_failed =
            |watchdog: &Self| watchdog.kernel_failed() || watchdog.group.cause().is_some();
        self.status.on_failure.load(Acquire) == OnFailure::Hold as u32
            && (has_failed(self)
                || has_failed(other) && other.group.identity() == self.group.identity())
    }

    /// What a kernel found, if one failed for a cause of its own.
    fn kernel_error(&self, wait: &mut Wait) -> Option<InternalError> {
        let status = &self.status;
        let result = status.result.load(Acquire);
        let (peer, ours) = (status.peer.load(Relaxed) as Rank, status.ours.read());
        Some(match result {
            result::SUCCEEDED => return None,
            result::MISMATCHED => {
                let (theirs, log) = (
                    status.theirs.read(),
                    self.group.call_log().recorder(TrafficClass::CudaKernel),
                );
                let is_stale = theirs.sequence < ours.sequence
                    && !ours.collective().is_some_and(Collective::is_point_to_point);
                let earlier = log.differing_from(&theirs).filter(|_| is_stale);
                InternalError::mismatch(
                    (self.group.rank(), earlier.unwrap_or(ours)),
                    (peer, theirs),
                )
            }
            result::DEREGISTERED => match ours.collective() {
                Some(Collective::WaitSignal) => InternalError::late_put(peer, self.group.rank()),
                _ => InternalError::late_put(self.group.rank(), peer),
            },
            result::TIMED_OUT => {
                let (mut late, call) = (self.late_peers(), format!("CUDA call {ours}"));
                late.extend((!late.contains(&peer)).then_some(peer));
                wait.timed_out(&self.group, self.waiting(&call, &late))
            }
            _ => self.group.diagnosis().missing(peer),
        })
    }

    /// A rank is its own peer only in a message to itself. In a collective, it waits for its other blocks, or for the
    /// thread that talks to the aggregator, which keeps its own deadline.
    fn late_peers(&self) -> Vec<Rank> {
        let is_late = |&peer: &Rank| {
            self.status.awaited[peer].load(Relaxed) != 0
                || self.sync_page.get().is_some_and(|sync_page| sync_page.awaits(peer))
        };
        let is_peer = |&rank: &Rank| {
            rank != self.group.rank()
                || self
                    .status
                    .current
                    .read()
                    .collective()
                    .is_some_and(Collective::is_point_to_point)
        };
        (0..self.group.size()).filter(is_late).filter(is_peer).collect()
    }

    fn waiting<'a>(&self, call: &'a dyn Display, awaited: &'a [Rank]) -> Waiting<'a> {
        Waiting {
            class: TrafficClass::Cuda,
            call,
            awaited,
            blocking: true,
            timeout: (self.settings.timeout)(),
        }
    }

    /// Keeps the deadline of a kernel or a stream that is waiting.
    fn check_deadline(&self, state: &mut WatchdogState) {
        let (status, late) = (&self.status, self.late_peers());
        let progress = self.progress();
        if std::mem::replace(&mut state.progress, progress) != progress || late.is_empty() {
            state.wait = Wait::default();
        }
        if !late.is_empty() {
            let call = format!("CUDA call {}", status.current.read());
            if let Err(fault) = state.wait.check(&self.group, self.waiting(&call, &late)) {
                self.group.revoke(fault);
            }
        }
    }

    /// Copies the kernels' log to the flight recorder, which the ranks compare.
    fn record_logged_calls(&self, state: &mut WatchdogState) {
        let is_new = |&LoggedCall { signature, hash, check }: &LoggedCall| {
            signature.sequence > state.recorded
                && check == signature.hash_after(hash ^ signature.sequence)
        };
        let mut calls: Vec<_> =
            self.status.log.iter().map(|entry| entry.read()).filter(is_new).collect();
        calls.sort_unstable_by_key(|call| call.signature.sequence);
        for LoggedCall { signature, hash, .. } in calls {
            self.group
                .call_log()
                .recorder(TrafficClass::CudaKernel)
                .record_hashed(&signature, hash);
            state.recorded = signature.sequence;
        }
    }

    /// Only a peer that a kernel is waiting for is asked about.
    fn has_announced_departure(&self, peer: Rank) -> bool {
        self.status.awaited[peer].load(Relaxed) != 0
            && matches!(self.group.out_of_band().take(peer, Topic::CudaDeparture), Ok(Some(_)))
    }

    /// Prints the cause of a failed call, and tells its kernel what to do with the stream.
    fn handle_failed_kernels(&self, state: &mut WatchdogState) {
        let (settings, rank) = (&self.settings, self.group.rank());
        let failed = self.kernel_failed();
        let held = if failed { state.held.elapsed() } else { Duration::ZERO };
        if held >= CAUSE_TIMEOUT && self.group.cause().is_none() {
            self.group.revoke(InternalError::new(ErrorKind::PeerLost, "a peer's kernel failed"));
        }
        let failure = self.group.cause().filter(|_| failed).map(|cause| &cause.fault);
        // Nobody may be about to ask.
        if let Some(fault) = failure
            && !std::mem::replace(&mut state.printed, true)
        {
            let fault = self.group.context().explain(fault);
            log!(Warn, Coll, rank, "a CUDA call failed, and filled its output with 0xFF: {fault}");
        }
        let action = match (settings.hold.action(held, settings.peer_timeout), failure) {
            _ if state.gave_up => return,
            _ if !settings.holds_streams || (settings.cancelled)() => OnFailure::Release,
            (OnFailure::Trap, None) => OnFailure::Hold,
            (OnFailure::Trap, Some(fault)) => {
                let fault = self.group.context().explain(fault);
                let text = "the program has not dealt with a failed CUDA call";
                if !self.faults_alone {
                    log!(Warn, Coll, rank, "{text}, so the process ends: {fault}");
                    end_process();
                }
                log!(Warn, Coll, rank, "{text}, so its next CUDA call will fail: {fault}");
                state.gave_up = true;
                settings.hold.note_fault();
                OnFailure::Trap
            }
            (action, _) => action,
        };
        self.status.on_failure.store(action as u32, Release);
    }
}

impl Watcher for Watchdog {
    fn poll(&self) {
        let mut state = lock(&self.state);
        let (group, rank) = (&self.group, self.group.rank());
        self.record_logged_calls(&mut state);
        if group.cause().is_none() {
            match self.kernel_error(&mut state.wait) {
                Some(fault) => drop(group.revoke(fault)),
                None if (self.settings.cancelled)() => {
                    drop(group.revoke(InternalError::cancelled(rank, "was cancelled")))
                }
                None => self.check_deadline(&mut state),
            }
        }
        self.handle_failed_kernels(&mut state);
        let cause = group.cause();
        if cause.is_some() {
            state.wait = Wait::default();
            self.status.abort.store(1, Release);
        }
        for peer in 0..group.size() {
            let departed =
                self.sync_page.get().is_some_and(|sync_page| sync_page.has_departed(peer))
                    || group.has_gone(peer)
                    || self.has_announced_departure(peer);
            if departed {
                self.status.departed[peer].store(1, Release);
            }
            if let Some(sync_page) = self.sync_page.get().filter(|_| departed || cause.is_some()) {
                sync_page.release(peer);
            }
        }
    }
}
