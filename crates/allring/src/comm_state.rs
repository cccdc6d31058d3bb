//! A communicator's state, shared with its requests and the progress thread.
//!
//! Calls run in three independent *queues*: host collectives in FIFO order, host sends and receives
//! (p2p) in any order, and CUDA calls. Any thread may drive a queue while it holds its lock.

use std::any::Any;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::Instant;

use allring_base::{CollectiveArgs, InternalError, lock};
use allring_control::consensus::Completed;
use allring_cuda::Gpu;
use allring_os::fork::PerProcess;
use allring_os::{BiasedGuard, BiasedMutex};
use allring_transport::Interest;

use crate::comm_info::CommInfo;
use crate::completion::{Completion, Finished};
use crate::device::DeviceQueue;
use crate::host::{HostExecutor, TagMatcher, close_untaken_links};

/// The queues are declared first, so that links close before the endpoint says goodbye.
pub(crate) struct CommState {
    pub collectives: BiasedMutex<HostExecutor>,
    pub p2p: Mutex<TagMatcher>,
    pub device: Option<Mutex<DeviceQueue>>,
    /// What keeps the memory of windows that could not be deregistered. It is dropped after the device's queue.
    pub window_owners: Mutex<Vec<Box<dyn Any + Send + Sync>>>,
    /// Calls that are posted and not finished.
    outstanding: AtomicUsize,
    /// Those of them that are host collectives, and those that are CUDA calls.
    posted_collectives: AtomicUsize,
    posted_on_device: AtomicUsize,
    /// Whether none of those has ended since `throttle` last timed out.
    pub is_stuck: AtomicBool,
    pub is_suspended: AtomicBool,
    /// Whether frames of sends or receives that have finished have yet to be flushed.
    unflushed: AtomicBool,
    pub progress_handle: Arc<ProgressHandle>,
    /// Callers that are driving the queues, which the progress thread then leaves to them.
    pub drivers: AtomicUsize,
    pub info: Arc<CommInfo>,
}

/// The progress thread's handle on a communicator. The thread holds the lock while it uses the
/// communicator, so it never drops one.
#[derive(Default)]
pub(crate) struct ProgressHandle {
    pub state: Mutex<Weak<CommState>>,
    pub withdrawn: AtomicBool,
    /// Whether the thread has it, or is about to.
    pub active: AtomicBool,
    /// Whether a peer may be waiting for us to drain its link.
    pub draining: AtomicBool,
}

/// For an exit handler. Unlike `mem::forget`, it leaves the states where a leak checker finds them.
pub(crate) fn never_drop(states: Vec<Arc<CommState>>) {
    static KEPT: PerProcess<Mutex<Vec<Arc<CommState>>>> = PerProcess::new();
    lock(KEPT.get()).extend(states);
}

/// A queue whose lock is taken is being driven already.
pub(crate) fn try_lock<T>(queue: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match queue.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl CommState {
    pub(crate) fn new(info: CommInfo) -> Result<Self, InternalError> {
        let info = Arc::new(info);
        let queue = |ordinal| DeviceQueue::new(Gpu::get(ordinal)?, &info).map(Mutex::new);
        Ok(Self {
            collectives: BiasedMutex::new(HostExecutor::new(&info)),
            p2p: Mutex::new(TagMatcher::new(&info)),
            device: info.settings.cuda_device.map(queue).transpose()?,
            window_owners: Mutex::default(),
            outstanding: AtomicUsize::new(0),
            posted_collectives: AtomicUsize::new(0),
            posted_on_device: AtomicUsize::new(0),
            is_stuck: false.into(),
            is_suspended: false.into(),
            unflushed: false.into(),
            progress_handle: Arc::default(),
            drivers: AtomicUsize::new(0),
            info,
        })
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.outstanding.load(SeqCst)
    }

    pub(crate) fn posted_collectives(&self) -> usize {
        self.posted_collectives.load(Relaxed)
    }

    /// All but sends and receives on host memory.
    pub(crate) fn outstanding_in_order(&self) -> usize {
        self.posted_collectives() + self.posted_on_device.load(Relaxed)
    }

    pub(crate) fn is_unflushed(&self) -> bool {
        self.unflushed.load(SeqCst)
    }

    pub(crate) fn needs_polling(&self) -> bool {
        self.outstanding() > 0 || self.is_unflushed()
    }

    pub(crate) fn completed(&self) -> Result<Completed, InternalError> {
        let on_device = self.device.as_ref().map_or(Ok(0), |queue| lock(queue).completed())?;
        Ok([self.collectives.lock().completed, on_device])
    }

    /// Revokes the communicator, and releases its streams.
    pub(crate) fn revoke(&self, what: &str) {
        self.info.hold.release();
        self.info.cancel(what);
    }

    pub(crate) fn abort(&self) {
        self.give_up("aborted the communicator");
    }

    /// As `revoke`, and peers that shrink do not wait for this rank.
    pub(crate) fn give_up(&self, what: &str) {
        self.revoke(what);
        self.info.group.shrink().withdraw(InternalError::cancelled(self.info.rank(), what));
    }

    pub(crate) fn is_driven(&self) -> bool {
        self.drivers.load(Acquire) > 0
    }

    /// Another thread's blocking call holds the queue until it ends, so the call's token is polled meanwhile.
    #[inline(always)]
    pub(crate) fn collectives_for(&self, args: &CollectiveArgs) -> BiasedGuard<'_, HostExecutor> {
        self.collectives.try_lock().unwrap_or_else(|| self.await_collectives(args))
    }

    #[cold]
    fn await_collectives(&self, args: &CollectiveArgs) -> BiasedGuard<'_, HostExecutor> {
        let start = Instant::now();
        while args.cancel.is_some() && self.info.check_for(args).is_ok() {
            if let Some(queue) = self.collectives.try_lock() {
                return queue;
            }
            Interest::nap(start.elapsed());
        }
        self.collectives.lock()
    }

    /// Queues a host call, or starts watching a CUDA call that is already on its stream.
    pub(crate) fn post(&self, args: CollectiveArgs, completion: Arc<Completion>) {
        self.outstanding.fetch_add(1, SeqCst);
        match (args.stream, &self.device) {
            (Some(stream), Some(device)) => {
                self.posted_on_device.fetch_add(1, Relaxed);
                lock(device).watch(args, stream, completion)
            }
            _ if args.is_point_to_point() => lock(&self.p2p).post(&self.info, args, completion),
            _ => {
                self.posted_collectives.fetch_add(1, Relaxed);
                self.collectives_for(&args).post(args, completion)
            }
        }
    }

    /// Polls each queue once, and says whether anything moved.
    pub(crate) fn progress(&self, finished: &mut Finished) -> bool {
        if !self.needs_polling() {
            return false;
        }
        let info = &*self.info;
        let mut moved = self.with_collectives(finished, |queue, ended| queue.progress(info, ended));
        moved |= self.with_p2p(finished, |queue, ended| queue.progress(info, ended));
        if let Some(mut queue) = self.device.as_ref().and_then(try_lock) {
            let before = finished.len();
            queue.progress(finished);
            moved |= self.count_finished(finished.len() - before, Some(&self.posted_on_device));
        }
        moved
    }

    /// Does `work` unless the queue is busy, and says whether it did so and anything moved or finished.
    pub(crate) fn with_collectives(
        &self,
        finished: &mut Finished,
        work: impl FnOnce(&mut HostExecutor, &mut Finished) -> bool,
    ) -> bool {
        let (Some(mut queue), before) = (self.collectives.try_lock(), finished.len()) else {
            return false;
        };
        work(&mut queue, finished)
            | self.count_finished(finished.len() - before, Some(&self.posted_collectives))
    }

    /// As `with_collectives`.
    fn with_p2p(
        &self,
        finished: &mut Finished,
        work: impl FnOnce(&mut TagMatcher, &mut Finished) -> bool,
    ) -> bool {
        let (Some(mut queue), before) = (try_lock(&self.p2p), finished.len()) else {
            return false;
        };
        let moved = work(&mut queue, finished);
        if queue.is_unflushed() != self.is_unflushed() {
            self.unflushed.store(queue.is_unflushed(), SeqCst);
        }
        self.count_finished(finished.len() - before, None) | moved
    }

    fn count_finished(&self, count: usize, of_queue: Option<&AtomicUsize>) -> bool {
        if count > 0 {
            self.outstanding.fetch_sub(count, AcqRel);
            if let Some(posted) = of_queue {
                posted.fetch_sub(count, Relaxed);
                self.is_stuck.store(false, Relaxed);
            }
        }
        count > 0
    }

    /// Writes what peers have put into this rank's windows, whatever its program is doing. Says whether anything came.
    pub(crate) fn receive_puts(&self, finished: &mut Finished) -> bool {
        self.with_p2p(finished, |queue, ended| queue.receive_puts(&self.info, ended))
    }

    /// Drains the links of peers that are closing, and says whether anything came.
    pub(crate) fn drain_links(&self, interest: &mut Interest) -> bool {
        let info = &*self.info;
        let collectives = self.collectives.try_lock();
        collectives.is_some_and(|mut queue| queue.links().drain(info, interest))
            | try_lock(&self.p2p).is_some_and(|mut queue| queue.links().drain(info, interest))
            | self
                .device
                .as_ref()
                .and_then(try_lock)
                .is_some_and(|mut queue| queue.drain_links(interest))
    }

    /// Checks the deadlines, and sets `interest` to wake us when a queue can move.
    pub(crate) fn prepare_to_sleep(&self, interest: &mut Interest) {
        match self.collectives.try_lock() {
            Some(mut queue) => queue.prepare_to_sleep(&self.info, interest),
            None => interest.add_polled_source(),
        }
        match try_lock(&self.p2p) {
            Some(mut queue) => queue.prepare_to_sleep(&self.info, interest),
            None => interest.add_polled_source(),
        }
    }
}

impl Drop for CommState {
    fn drop(&mut self) {
        // First, since its proxies may still need links.
        self.device = None;
        close_untaken_links(&self.info);
    }
}
