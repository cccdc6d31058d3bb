//! Puts a group's CUDA calls on their streams.
//!
//! Communicators go in an order that all ranks share, since a GPU may run their kernels one after another.
//! A communicator's collectives go in order, then its puts, then all its sends and receives at once, and last its
//! waits for signals. Where two communicators' calls share a stream, or one's calls between two ranks span several,
//! they run on a stream of the communicator's own, between a fork and a join, so that none waits behind another.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use allring_base::{
    CollectiveArgs, ErrorKind, InternalError, Rank, Signature, Stopwatch, TrafficClass, lock,
};
use allring_control::{Cause, Wait};
use allring_cuda::PendingLaunch;
use allring_transport::{Backoff, Interest};

use super::{DeviceQueue, exit};
use crate::comm_state::CommState;
use crate::error::CallSite;
use crate::{CancelToken, Error, Result};

/// How long a communicator's calls wait for an earlier communicator's set-up. The peers may not have grouped theirs,
/// and need ours before they come to that.
const ORDER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn no_device() -> InternalError {
    InternalError::invalid("CUDA buffers need a communicator with `Options::cuda_device`")
}

/// One communicator's calls.
struct CommBatch<'a> {
    queue: MutexGuard<'a, DeviceQueue>,
    launches: VecDeque<(PendingLaunch, CallSite)>,
    call_site: CallSite,
    streams: Vec<*mut c_void>,
    wants_fork: bool,
    side_stream: Option<*mut c_void>,
    wait: Wait,
    /// The peer that the first launch's set-up waits for.
    connecting: Option<Rank>,
    /// The peer that the first launch waited for at the last poll.
    awaited: Option<Rank>,
    /// Runs while its calls are ready, and those that go before or with them are not.
    held_back: Stopwatch,
    /// The cancel tokens of the calls that have one.
    tokens: Vec<CancelToken>,
    error: Option<Error>,
}

/// A group's CUDA calls, while they are being enqueued.
pub(crate) struct GroupLaunch<'a> {
    batches: Vec<CommBatch<'a>>,
    backoff: Backoff,
}

impl<'a> CommBatch<'a> {
    /// `entries` are all for one communicator, and there is at least one.
    fn prepare(entries: &[(&'a Arc<CommState>, &CollectiveArgs, CallSite)]) -> Result<Self> {
        let (state, _, call_site) = entries[0];
        let refuse = |call_site: CallSite, fault| call_site.error(&state.info.group, fault);
        let mut queue = lock(state.device.as_ref().ok_or_else(|| refuse(call_site, no_device()))?);
        if queue.proxies.have_stopped() {
            let text = "the process is exiting, and can make no more CUDA calls between hosts";
            return Err(refuse(call_site, InternalError::new(ErrorKind::Unsupported, text)));
        }
        if !std::mem::replace(&mut queue.used, true) {
            exit::register(state);
        }
        let (mut transfers, collectives): (Vec<&_>, Vec<_>) =
            entries.iter().partition(|entry| entry.1.is_point_to_point());
        let wants_fork = transfers.iter().any(|entry| entry.1.stream != transfers[0].1.stream);
        let (puts, waits): (Vec<_>, Vec<_>) = transfers
            .extract_if(.., |entry| entry.1.collective.is_one_sided())
            .partition(|entry| entry.1.collective.is_outgoing());
        let prepare = |together: &[&(&Arc<CommState>, &CollectiveArgs, CallSite)]| {
            let (calls, &(_, first, call_site)) =
                (together.iter().map(|entry| entry.1.clone()).collect(), together[0]);
            // SAFETY: whoever made the buffers vouches for them and for the stream.
            let launch = unsafe { queue.executor.prepare(calls, first.stream.unwrap_or_default()) };
            let launch = launch.map_err(|fault| refuse(call_site, fault))?;
            if launch.captured && together.iter().any(|entry| entry.1.cancel.is_some()) {
                return Err(refuse(
                    call_site,
                    InternalError::invalid("a call with a token cannot be captured in a graph"),
                ));
            }
            Ok((launch, call_site))
        };
        let can_fuse = queue.executor.can_fuse();
        let launches = collectives
            .chunk_by(|one, other| {
                can_fuse
                    && one.1.stream == other.1.stream
                    && one.1.norm().or(other.1.norm()).is_none()
            })
            .chain(puts.chunks(1))
            .chain(transfers.chunks(usize::MAX))
            .chain(waits.chunks(1))
            .map(prepare)
            .collect::<Result<_>>()?;
        let mut streams: Vec<_> = entries.iter().filter_map(|entry| entry.1.stream).collect();
        streams.sort_unstable();
        streams.dedup();
        Ok(Self {
            queue,
            launches,
            call_site,
            streams,
            wants_fork,
            side_stream: None,
            wait: Wait::default(),
            connecting: None,
            awaited: None,
            held_back: Stopwatch::default(),
            tokens: entries.iter().filter_map(|entry| entry.1.cancel.clone()).collect(),
            error: None,
        })
    }

    /// Notes the calls in the flight recorder, each collective with the number that the GPU will give it.
    fn record<'j>(&mut self, calls: impl Iterator<Item = &'j CollectiveArgs>) {
        let DeviceQueue { collectives, info, .. } = &mut *self.queue;
        if self.launches.iter().any(|(launch, _)| launch.captured && !launch.is_point_to_point()) {
            *collectives = None;
        }
        for args in calls {
            let count = collectives.as_mut().filter(|_| !args.is_point_to_point());
            let sequence = count.map_or(0, |count| (*count += 1, *count).1);
            info.group.call_log().enqueue(args, Signature { sequence, ..args.signature });
        }
    }

    fn fail(&mut self, call_site: CallSite, cause: Cause) {
        self.launches.clear();
        self.queue.info.hold.report();
        self.error.get_or_insert_with(|| call_site.revoked(&self.queue.info.group, cause));
    }

    /// Takes a step of the first launch, if there is one. Returns whether the step is over, as it is if it fails.
    fn step(&mut self, step: impl FnOnce(&mut Self) -> Result<bool, Cause>) -> bool {
        let Some(&(_, call_site)) = self.launches.front() else { return true };
        step(self).unwrap_or_else(|cause| {
            self.fail(call_site, cause);
            true
        })
    }

    /// Sets up the first launch, and returns whether that is done.
    fn connect(&mut self) -> Result<bool, Cause> {
        let DeviceQueue { executor, info, proxies, .. } = &mut *self.queue;
        let revoke = |fault| info.group.revoke(fault);
        let launch = &mut self.launches[0].0;
        executor.kernel_failed();
        if self.tokens.iter().any(CancelToken::is_cancelled) {
            info.cancel_call(&launch.signature());
        }
        if !launch.has_begun() {
            info.check()?;
        }
        if self.wants_fork && self.side_stream.is_none() {
            // SAFETY: whoever made the buffers vouches for the streams.
            self.side_stream = Some(unsafe { executor.fork(&self.streams) }.map_err(revoke)?);
        }
        launch.stream = self.side_stream.unwrap_or(launch.stream);
        self.connecting = executor.connect(launch).map_err(revoke)?;
        if let Some((fifos, demand)) = executor.take_unserved() {
            fifos.into_iter().try_for_each(|fifo| proxies.serve(fifo, demand)).map_err(revoke)?;
        }
        Ok(self.connecting.is_none())
    }

    /// Enqueues what it can of the first launch, and returns whether it is over.
    fn enqueue(&mut self, has_turn: bool, check_deadlines: bool) -> Result<bool, Cause> {
        let mut awaited = self.connecting;
        let DeviceQueue { executor, info, .. } = &mut *self.queue;
        let revoke = |fault| info.group.revoke(fault);
        let launch = &mut self.launches[0].0;
        let health = info.check();
        if awaited.is_none() {
            if !has_turn && self.held_back.elapsed() < ORDER_TIMEOUT {
                return Ok(false);
            }
            awaited = executor.enqueue(launch).map_err(revoke)?;
        }
        if std::mem::replace(&mut self.awaited, awaited) != awaited {
            self.wait = Wait::default();
        }
        let Some(peer) = awaited else { return health.map(|()| true) };
        if check_deadlines {
            info.check_deadline(
                &mut self.wait,
                TrafficClass::Cuda,
                &launch.signature(),
                &[peer],
                true,
            );
        }
        Ok(false)
    }
}

impl<'a> GroupLaunch<'a> {
    /// Checks the calls. If this fails, nothing has happened.
    pub(crate) fn prepare<'j>(
        entries: impl Iterator<Item = (&'a Arc<CommState>, &'j CollectiveArgs, CallSite)>,
    ) -> Result<Self> {
        let mut entries: Vec<_> = entries.collect();
        // Queues are locked in this order too, so that two groups cannot deadlock.
        entries.sort_by_key(|entry| (entry.0.info.identity, Arc::as_ptr(entry.0)));
        let by_communicator = || entries.chunk_by(|one, other| Arc::ptr_eq(one.0, other.0));
        let mut batches = by_communicator().map(CommBatch::prepare).collect::<Result<Vec<_>>>()?;
        for index in 0..batches.len() {
            let users =
                |stream| batches.iter().filter(|batch| batch.streams.contains(stream)).count();
            let shared = batches[index].streams.iter().any(|stream| users(stream) > 1);
            batches[index].wants_fork |= shared;
        }
        for (batch, entries) in batches.iter_mut().zip(by_communicator()) {
            batch.record(entries.iter().map(|entry| entry.1));
        }
        Ok(Self {
            batches,
            backoff: Backoff::new(entries.iter().any(|entry| entry.0.info.oversubscribed)),
        })
    }

    /// Enqueues what it can, and says whether that is everything. It never sleeps.
    pub(crate) fn poll(&mut self) -> bool {
        self.poll_all(true)
    }

    fn poll_all(&mut self, check_deadlines: bool) -> bool {
        let same_communicator = |one: &CommBatch, other: &CommBatch| {
            one.queue.info.identity == other.queue.info.identity
        };
        let mut has_turn = true;
        // One thread may drive several ranks. A launch's set-up allocates, which can wait for another rank's kernel,
        // so all are set up before any is enqueued.
        for ranks in self.batches.chunk_by_mut(same_communicator) {
            let mut has_advanced = true;
            while std::mem::take(&mut has_advanced) {
                let mut may_go = has_turn;
                for batch in &mut *ranks {
                    may_go &= batch.step(CommBatch::connect);
                }
                for batch in &mut *ranks {
                    if batch.step(|batch| batch.enqueue(may_go, check_deadlines)) {
                        has_advanced |= batch.launches.pop_front().is_some();
                    }
                }
            }
            has_turn &= ranks.iter().all(|batch| batch.launches.is_empty());
        }
        has_turn
    }

    /// Joins the streams, once everything is enqueued, and returns the first error.
    pub(crate) fn finish(mut self) -> Result<()> {
        for batch in &mut self.batches {
            let Some(side_stream) = batch.side_stream else { continue };
            // SAFETY: whoever made the buffers vouches for the streams.
            if let Err(fault) = unsafe { batch.queue.executor.join(side_stream, &batch.streams) } {
                batch.fail(batch.call_site, batch.queue.info.group.revoke(fault));
            }
        }
        self.batches.into_iter().find_map(|batch| batch.error).map_or(Ok(()), Err)
    }
}

/// Enqueues one call. One that is to be `awaited` cannot be captured, since a capture runs nothing.
#[inline(never)]
pub(crate) fn enqueue_one(
    state: &Arc<CommState>,
    args: &CollectiveArgs,
    call_site: CallSite,
    awaited: bool,
) -> Result<()> {
    let mut group_launch = GroupLaunch::prepare([(state, args, call_site)].into_iter())?;
    if awaited && group_launch.batches[0].launches[0].0.captured {
        return Err(call_site.error(
            &state.info.group,
            InternalError::invalid("a request cannot be captured in a graph: use `run`"),
        ));
    }
    let mut check_deadlines = false;
    while !group_launch.poll_all(check_deadlines) {
        check_deadlines = !group_launch.backoff.pause();
        if check_deadlines {
            Interest::nap(group_launch.backoff.waited());
        }
    }
    group_launch.finish()
}
