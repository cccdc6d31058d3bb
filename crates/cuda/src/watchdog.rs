//! The host's side of a kernel's status: it passes the kernels' failures to the other ranks, and the
//! other ranks' failures to the kernels. It makes no CUDA call, so nothing on the GPU can hold it up.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use allring_control::{Group, Lane, Wait, Waiting, Watcher, lock};
use allring_log::log;
use allring_plan::{Fault, Rank};

use crate::Limits;
use crate::abi::{ALARM_BYTES, GONE, Station, Status, verdict};
use crate::board::Board;
use crate::driver::RelaxedCapture;
use crate::engine::Site;
use crate::memory::Pinned;
use crate::toolkit::{Buffer, Stream};

pub(crate) struct Watchdog {
    group: Group,
    limits: Limits,
    pub status: Pinned<Status>,
    /// For the kernels that have no arena to hold one.
    alarm: Buffer,
    /// Set if the ranks map each other's memory.
    pub board: OnceLock<Board>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    wait: Wait,
    /// The kernels' count of launches and their longest wait in milliseconds, at the last look.
    seen: (u64, u32),
    printed: bool,
}

impl Watchdog {
    /// The context must be current.
    pub(crate) fn start(site: &Site, limits: Limits) -> Result<Arc<Self>, Fault> {
        let (_relaxed, stream) = (RelaxedCapture::enter()?, Stream::new(site.gpu)?);
        let alarm = stream.allocate(ALARM_BYTES)?;
        stream.write(&alarm, &[0; ALARM_BYTES]).and_then(|()| stream.synchronize())?;
        // SAFETY: all zeros is a status with nothing to report.
        let status = unsafe { Pinned::<Status>::zeroed(site.gpu, 0) }?;
        status.hold.store((limits.holding)().into(), Release);
        let (group, board, memory) = (site.group.clone(), OnceLock::new(), Mutex::default());
        let watchdog = Arc::new(Self { group, limits, status, alarm, board, memory });
        site.group.watch(Arc::downgrade(&watchdog) as _);
        Ok(watchdog)
    }

    pub(crate) fn station(&self) -> Station {
        let timeout_ns = self.limits.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        Station { status: self.status.address(), alarm: self.alarm.start() as u64, timeout_ns }
    }

    /// Whether a kernel has given up, and left 0xFF in its output.
    pub(crate) fn kernel_failed(&self) -> bool {
        self.status.verdict.load(Acquire) != verdict::SUCCEEDED
            || self.status.stopped.load(Acquire) != 0
    }

    /// What a kernel found, if one failed for a cause of its own.
    fn finding(&self, wait: &mut Wait) -> Option<Fault> {
        let status = &self.status;
        let verdict = status.verdict.load(Acquire);
        let (peer, ours) = (status.peer.load(Relaxed) as Rank, status.ours.read());
        Some(match verdict {
            verdict::SUCCEEDED => return None,
            verdict::MISMATCHED => {
                Fault::mismatch((self.group.rank(), ours), (peer, status.theirs.read()))
            }
            verdict::TIMED_OUT => {
                let (mut late, call) = (self.late_peers(), format!("CUDA call {ours}"));
                late.extend((!late.contains(&peer)).then_some(peer));
                wait.timed_out(&self.group, self.waiting(&call, &late))
            }
            _ => self.group.missing(peer),
        })
    }

    /// A relay waits for its own host thread, which looks after the wait itself.
    fn late_peers(&self) -> Vec<Rank> {
        let is_late = |&peer: &Rank| {
            self.status.waited_ms[peer].load(Relaxed) > 0
                || self.board.get().is_some_and(|board| board.awaits(peer))
        };
        (0..self.group.size()).filter(|&peer| peer != self.group.rank()).filter(is_late).collect()
    }

    fn waiting<'a>(&self, call: &'a dyn Display, awaited: &'a [Rank]) -> Waiting<'a> {
        Waiting { lane: Lane::Cuda, call, awaited, blocking: true, timeout: self.limits.timeout }
    }

    /// A waiting kernel keeps its own deadline too, but a waiting stream cannot.
    fn mind_the_wait(&self, memory: &mut Memory) {
        let (status, late) = (&self.status, self.late_peers());
        let longest = late.iter().map(|&peer| status.waited_ms[peer].load(Relaxed)).max();
        let now = (status.launches.load(Relaxed), longest.unwrap_or(0));
        let before = std::mem::replace(&mut memory.seen, now);
        if late.is_empty() || now.0 != before.0 || now.1 < before.1 {
            memory.wait = Wait::default();
        }
        if !late.is_empty() {
            let call = format!("CUDA call {}", status.current.read());
            if let Err(fault) = memory.wait.check(&self.group, self.waiting(&call, &late)) {
                self.group.revoke(fault);
            }
        }
    }
}

impl Watcher for Watchdog {
    fn look(&self) {
        let mut memory = lock(&self.memory);
        let (group, rank) = (&self.group, self.group.rank());
        if group.cause().is_none() {
            match self.finding(&mut memory.wait) {
                Some(fault) => drop(group.revoke(fault)),
                None if (self.limits.cancelled)() => {
                    drop(group.revoke(Fault::cancelled(rank, "was cancelled")))
                }
                None => self.mind_the_wait(&mut memory),
            }
        }
        self.status
            .hold
            .store(u32::from((self.limits.holding)() && !(self.limits.cancelled)()), Release);
        let cause = group.cause();
        if cause.is_some() {
            memory.wait = Wait::default();
            self.status.abort.store(1, Release);
        }
        for peer in 0..group.size() {
            let departed = self.board.get().is_some_and(|board| board.has_departed(peer))
                || group.has_gone(peer);
            if departed {
                self.status.departed[peer].fetch_or(GONE, Release);
            }
            if let Some(board) = self.board.get().filter(|_| departed || cause.is_some()) {
                board.release(peer);
            }
        }
        // Nobody may be about to ask, and later kernels are about to read the output.
        if let Some(cause) = cause.filter(|_| self.kernel_failed() && !memory.printed) {
            memory.printed = true;
            log!(
                Warn,
                Coll,
                rank,
                "a CUDA call failed, and filled its output with 0xFF: {}",
                cause.fault
            );
        }
    }
}
