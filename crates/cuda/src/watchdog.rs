//! The host's side of a kernel's status: it passes the kernels' failures to the other ranks, and the
//! other ranks' failures to the kernels. It makes no CUDA call, so nothing on the GPU can hold it up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use allring_control::{Group, Watcher, lock};
use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, name_ranks};

use crate::Limits;
use crate::abi::{GONE, Station, Status, verdict};
use crate::board::Board;
use crate::driver::RelaxedCapture;
use crate::engine::Site;
use crate::memory::Pinned;
use crate::toolkit::{Buffer, Stream};

const WARN_AFTER: Duration = Duration::from_secs(10);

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
    /// The kernels' count of launches, and since when the stream has waited at it.
    stalled: Option<(u64, Instant)>,
    warned: bool,
    printed: bool,
}

impl Watchdog {
    /// The context must be current.
    pub(crate) fn start(site: &Site, limits: Limits) -> Result<Arc<Self>, Fault> {
        let (_relaxed, stream) = (RelaxedCapture::enter()?, Stream::new(site.gpu)?);
        let alarm = stream.allocate(8)?;
        stream.write(&alarm, &[0; 8]).and_then(|()| stream.synchronize())?;
        // SAFETY: all zeros is a status with nothing to report.
        let status = unsafe { Pinned::zeroed(site.gpu, 0) }?;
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
    fn finding(&self) -> Option<Fault> {
        let status = &self.status;
        let verdict = status.verdict.load(Acquire);
        let (peer, ours) = (status.peer.load(Relaxed) as Rank, status.ours.read());
        Some(match verdict {
            verdict::SUCCEEDED => return None,
            verdict::MISMATCHED => {
                Fault::mismatch((self.group.rank(), ours), (peer, status.theirs.read()))
            }
            verdict::TIMED_OUT => {
                let waited = |&rank: &Rank| status.waited_ms[rank].load(Relaxed) > 0;
                self.timed_out(
                    &format!("CUDA call {ours}"),
                    (0..self.group.size()).filter(waited).chain([peer]).collect(),
                )
            }
            _ => self.group.missing(peer),
        })
    }

    fn timed_out(&self, call: &str, late: Vec<Rank>) -> Fault {
        let fault = Fault::new(ErrorKind::Timeout, "").blaming(late);
        let text = format!(
            "{call} timed out after {:?}, waiting for {}",
            self.limits.timeout,
            name_ranks(&fault.ranks)
        );
        Fault { text, ..fault }
    }

    /// A waiting kernel keeps its own deadline, but a waiting stream cannot.
    fn mind_the_clock(&self, memory: &mut Memory) {
        let (status, ranks) = (&self.status, 0..self.group.size());
        let mut late: Vec<_> = ranks
            .clone()
            .filter(|&peer| self.board.get().is_some_and(|board| board.awaits(peer)))
            .collect();
        let launches = status.launches.load(Relaxed);
        let stalled = memory
            .stalled
            .filter(|stalled| stalled.0 == launches)
            .unwrap_or((launches, Instant::now()));
        memory.stalled = (!late.is_empty()).then_some(stalled);
        let waited = memory.stalled.map_or(Duration::ZERO, |stalled| stalled.1.elapsed());
        if waited >= self.limits.timeout {
            self.group.revoke(self.timed_out("a CUDA call", late.clone()));
        }
        if waited < WARN_AFTER {
            // A relay waits for its own host thread, which does the warning.
            late = ranks
                .filter(|&peer| peer != self.group.rank())
                .filter(|&peer| {
                    u128::from(status.waited_ms[peer].load(Relaxed)) >= WARN_AFTER.as_millis()
                })
                .collect();
        }
        if !std::mem::replace(&mut memory.warned, !late.is_empty()) && !late.is_empty() {
            log!(
                Warn,
                Coll,
                self.group.rank(),
                "a CUDA call has waited {WARN_AFTER:?} for {}",
                name_ranks(&late)
            );
        }
    }
}

impl Watcher for Watchdog {
    fn look(&self) {
        let mut memory = lock(&self.memory);
        let (group, rank) = (&self.group, self.group.rank());
        if group.cause().is_none() {
            match self.finding() {
                Some(fault) => drop(group.revoke(fault)),
                None if (self.limits.cancelled)() => {
                    drop(group.revoke(Fault::cancelled(rank, "was cancelled")))
                }
                None => self.mind_the_clock(&mut memory),
            }
        }
        let cause = group.cause();
        if cause.is_some() {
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
