//! A communicator's state, shared with its requests and the progress thread.
//!
//! Calls run in three *lanes* that never wait for each other: host collectives in issue order, host
//! sends and receives in any order, and CUDA calls. Any thread may drive a lane while it holds its lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Instant;

use allring_control::agreement::Completed;
use allring_control::{Lane, lock};
use allring_cuda::Gpu;
use allring_plan::Fault;
use allring_transport::{Interest, Waiter};

use crate::completion::{Completion, Finished};
use crate::device::DeviceLane;
use crate::host::{Engine, Mailroom, close_untaken_links};
use crate::job::Job;
use crate::member::Member;

/// The lanes are declared first, so that links close before the endpoint says goodbye.
pub(crate) struct Core {
    pub collectives: Mutex<Engine>,
    pub mail: Mutex<Mailroom>,
    pub device: Option<Mutex<DeviceLane>>,
    /// Calls that are posted and not finished.
    outstanding: AtomicUsize,
    /// Callers that are driving the lanes, which the progress thread then leaves to them.
    drivers: AtomicUsize,
    pub member: Arc<Member>,
}

/// A lane whose lock is taken is being driven already.
fn unless_busy<T>(lane: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match lane.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl Core {
    pub(crate) fn new(member: Member) -> Result<Self, Fault> {
        let member = Arc::new(member);
        let lane = |ordinal| DeviceLane::new(Gpu::get(ordinal)?, &member).map(Mutex::new);
        Ok(Self {
            collectives: Mutex::new(Engine::new(&member, Lane::Collective)),
            mail: Mutex::new(Mailroom::new(&member)),
            device: member.settings.cuda_device.map(lane).transpose()?,
            outstanding: AtomicUsize::new(0),
            drivers: AtomicUsize::new(0),
            member,
        })
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.outstanding.load(Acquire)
    }

    pub(crate) fn has_host_calls(&self) -> bool {
        !(lock(&self.collectives).is_idle() && lock(&self.mail).is_idle())
    }

    pub(crate) fn completed(&self) -> Result<Completed, Fault> {
        let on_device = self.device.as_ref().map_or(Ok(0), |lane| lock(lane).completed())?;
        Ok([lock(&self.collectives).completed, on_device])
    }

    /// Revokes the communicator, and lets its streams go on.
    pub(crate) fn revoke(&self, what: &str) {
        self.member.release_streams.cancel();
        self.member.cancel(what);
    }

    pub(crate) fn abort(&self) {
        const WHAT: &str = "aborted the communicator";
        self.revoke(WHAT);
        self.member.group.withdraw(Fault::cancelled(self.member.rank(), WHAT));
    }

    /// Waits for the posted calls to end.
    pub(crate) fn drain(&self) {
        drive(&[self], || self.outstanding() == 0);
    }

    pub(crate) fn is_driven(&self) -> bool {
        self.drivers.load(Acquire) > 0
    }

    /// Another thread's blocking call holds the lane until it ends, so the job's token is heeded meanwhile.
    #[inline(always)]
    pub(crate) fn collectives_for(&self, job: &Job) -> MutexGuard<'_, Engine> {
        unless_busy(&self.collectives).unwrap_or_else(|| self.await_collectives(job))
    }

    #[cold]
    fn await_collectives(&self, job: &Job) -> MutexGuard<'_, Engine> {
        let start = Instant::now();
        while job.cancel.is_some() && self.member.check_for(job).is_ok() {
            if let Some(lane) = unless_busy(&self.collectives) {
                return lane;
            }
            Interest::nap(start.elapsed());
        }
        lock(&self.collectives)
    }

    /// Queues a host job, or starts watching a CUDA job that is already on its stream.
    pub(crate) fn post(&self, job: Job, completion: Arc<Completion>) {
        self.outstanding.fetch_add(1, AcqRel);
        match (job.stream, &self.device) {
            (Some(stream), Some(device)) => lock(device).watch(job, stream, completion),
            _ if job.is_point_to_point() => lock(&self.mail).post(&self.member, job, completion),
            _ => self.collectives_for(&job).post(job, completion),
        }
    }

    /// Polls each lane once, and says whether anything moved.
    pub(crate) fn progress(&self, finished: &mut Finished) -> bool {
        if self.outstanding() == 0 {
            return false;
        }
        let (member, before) = (&*self.member, finished.len());
        let mut moved =
            unless_busy(&self.collectives).is_some_and(|mut lane| lane.progress(member, finished));
        moved |= unless_busy(&self.mail).is_some_and(|mut lane| lane.progress(member, finished));
        if let Some(mut lane) = self.device.as_ref().and_then(unless_busy) {
            lane.progress(finished);
        }
        if finished.len() > before {
            self.outstanding.fetch_sub(finished.len() - before, AcqRel);
        }
        moved || finished.len() > before
    }

    /// Minds the deadlines, and sets `interest` to wake us when a lane can move.
    pub(crate) fn prepare_to_sleep(&self, interest: &mut Interest) {
        match unless_busy(&self.collectives) {
            Some(mut lane) => lane.prepare_to_sleep(&self.member, interest),
            None => interest.add_silent(),
        }
        match unless_busy(&self.mail) {
            Some(mut lane) => lane.prepare_to_sleep(&self.member, interest),
            None => interest.add_silent(),
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // First, since its proxies may still need links.
        self.device = None;
        close_untaken_links(&self.member);
    }
}

/// Drives `cores` on this thread until `done`.
pub(crate) fn drive(cores: &[&Core], mut done: impl FnMut() -> bool) {
    struct Driving<'a>(&'a [&'a Core]);
    impl Drop for Driving<'_> {
        fn drop(&mut self) {
            for core in self.0 {
                core.drivers.fetch_sub(1, AcqRel);
            }
        }
    }

    for core in cores {
        core.drivers.fetch_add(1, AcqRel);
    }
    let _driving = Driving(cores);
    let mut waiter = Waiter::new(cores.iter().any(|core| core.member.crowded));
    loop {
        let mut finished = Finished::default();
        let moved = cores.iter().fold(false, |moved, core| core.progress(&mut finished) | moved);
        drop(finished);
        if done() {
            return;
        }
        waiter.after_poll(moved, |interest| {
            cores.iter().for_each(|core| core.prepare_to_sleep(interest))
        });
    }
}
