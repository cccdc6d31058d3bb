//! When work runs: at once, at the end of its thread's group, or in the background.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use allring::{Call, State};
use allring_base::variables::{foreign, parse_switch};
use allring_base::{InternalError, lock};
use allring_cuda::{Gpu, is_captured, synchronize_stream};
use allring_os::fork::PerProcess;

use crate::config::Estimate;
use crate::handle::NcclComm;
use crate::status::{ApiResult, ApiStatus, NcclError, catch_panic};

/// `cudaStreamPerThread`, which would mean another stream on another thread.
const PER_THREAD_STREAM: usize = 2;

/// A collective, send or receive.
pub(crate) struct DeferredCall {
    pub nccl_comm: Arc<NcclComm>,
    pub call: Call<'static>,
    /// Memory that must live until the call has been made.
    pub copy: Option<Box<dyn Send>>,
    /// The peer of a send or receive.
    pub peer: Option<usize>,
    /// The address of its stream, if it is on CUDA memory.
    pub stream: Option<usize>,
    pub host_stream: Option<HostStream>,
}

/// The stream of a call on pageable memory. The call runs on the host, once the work on that stream has
/// ended, since that may write the input or read the output.
pub(crate) struct HostStream {
    gpu: &'static Gpu,
    address: usize,
}

impl HostStream {
    /// # Safety
    /// The stream must be valid for as long as this lives.
    pub(crate) unsafe fn new(device: usize, stream: *mut c_void) -> Result<Self, NcclError> {
        let gpu = Gpu::get(device)?;
        // SAFETY: the caller vouches for the stream.
        if unsafe { is_captured(gpu, stream) }? {
            return Err(NcclError::usage(
                "a call on pageable memory cannot be captured in a graph",
            ));
        }
        Ok(Self { gpu, address: stream as usize })
    }

    pub(crate) fn synchronize(&self) -> Result<(), InternalError> {
        // SAFETY: `new`'s caller vouches for the stream.
        unsafe { synchronize_stream(self.gpu, self.address as _) }
    }
}

type AsyncJobFn = Box<dyn FnOnce(Arc<NcclComm>) -> Result<(), NcclError> + Send>;

/// Any other operation that may wait for other ranks, such as init or destroy. NCCL calls it `ncclAsyncJob`.
pub(crate) struct AsyncJob {
    pub nccl_comm: Arc<NcclComm>,
    pub work: AsyncJobFn,
    /// Whether it must be over when the call returns, even on a non-blocking communicator.
    pub synchronous: bool,
}

#[derive(Default)]
struct GroupBatch {
    /// Those of the first list come before the calls, and those of the second after.
    jobs: [Vec<AsyncJob>; 2],
    calls: Vec<DeferredCall>,
}

#[derive(Default)]
struct NcclGroup {
    depth: usize,
    batch: GroupBatch,
    first_error: Option<NcclError>,
}

thread_local!(static GROUP: RefCell<NcclGroup> = RefCell::default());

#[inline]
pub(crate) fn is_open() -> bool {
    GROUP.try_with(|group| group.borrow().depth > 0).unwrap_or(false)
}

/// A call that is refused inside a group fails the group too.
pub(crate) fn post(posted: Result<DeferredCall, NcclError>) -> ApiResult {
    if is_open() {
        return GROUP.with_borrow_mut(|group| {
            let posted = posted
                .inspect_err(|failure| _ = group.first_error.get_or_insert(failure.clone()))?;
            group.batch.calls.push(posted);
            Ok(ApiStatus::Done)
        });
    }
    match posted? {
        DeferredCall { nccl_comm, call, copy: _kept, stream, host_stream, .. }
            if nccl_comm.blocking =>
        {
            host_stream.iter().try_for_each(HostStream::synchronize)?;
            nccl_comm.comm()?.run(call)?;
            wait_if_asked(&nccl_comm, stream).map(Into::into)
        }
        posted => GroupBatch { calls: vec![posted], ..GroupBatch::default() }.launch(),
    }
}

/// Posts several calls as a group.
pub(crate) fn post_all(posted: Result<Vec<DeferredCall>, NcclError>) -> ApiResult {
    match posted {
        Ok(calls) if is_open() => {
            GROUP.with_borrow_mut(|group| group.batch.calls.extend(calls));
            Ok(ApiStatus::Done)
        }
        Ok(calls) => GroupBatch { calls, ..GroupBatch::default() }.launch(),
        Err(error) => post(Err(error)),
    }
}

/// Runs a job that later calls of the group may depend on.
pub(crate) fn run_before_calls(
    nccl_comm: Arc<NcclComm>,
    work: impl FnOnce(Arc<NcclComm>) -> Result<(), NcclError> + Send + 'static,
) -> ApiResult {
    add(0, AsyncJob { nccl_comm, work: Box::new(work), synchronous: false })
}

/// Runs a job after the group's calls.
pub(crate) fn run_after_calls(job: AsyncJob) -> ApiResult {
    add(1, job)
}

fn add(list: usize, job: AsyncJob) -> ApiResult {
    if is_open() {
        GROUP.with_borrow_mut(|group| group.batch.jobs[list].push(job));
        return Ok(ApiStatus::Done);
    }
    let mut batch = GroupBatch::default();
    batch.jobs[list].push(job);
    batch.launch()
}

impl DeferredCall {
    fn is_on_per_thread_stream(&self) -> bool {
        self.stream.or(self.host_stream.as_ref().map(|stream| stream.address))
            == Some(PER_THREAD_STREAM)
    }

    /// Whether making the call would not wait for a peer.
    fn is_nonblocking(&self) -> bool {
        self.stream.is_some()
            && lock(&self.nccl_comm.records).connected.contains(&self.peer)
            && self.nccl_comm.comm().is_ok_and(|comm| !matches!(comm.state(), State::InProgress))
    }
}

impl GroupBatch {
    fn nccl_comms(&self) -> impl Iterator<Item = &Arc<NcclComm>> {
        let of_jobs = self.jobs.iter().flatten().map(|job| &job.nccl_comm);
        of_jobs.chain(self.calls.iter().map(|posted| &posted.nccl_comm))
    }

    fn launch(self) -> ApiResult {
        if self.nccl_comms().all(|nccl_comm| nccl_comm.blocking) {
            return self.run().map(Into::into);
        }
        let must_wait = self.jobs.iter().flatten().any(|job| job.synchronous)
            || self.nccl_comms().any(|nccl_comm| nccl_comm.blocking)
            || self.calls.iter().any(DeferredCall::is_on_per_thread_stream);
        let nonblocking = self.jobs.iter().all(Vec::is_empty)
            && self.calls.iter().all(DeferredCall::is_nonblocking);
        if (must_wait || nonblocking)
            && self.nccl_comms().all(|nccl_comm| nccl_comm.tickets.is_idle())
        {
            return self.run().map(Into::into);
        }
        let queued = QueuedBatch::enqueue(self);
        if must_wait {
            return queued.run().map(Into::into);
        }
        let thread =
            std::thread::Builder::new().name("allring-nccl".into()).spawn(|| drop(queued.run()));
        thread
            .map(|_| ApiStatus::Pending)
            .map_err(|error| InternalError::system("starting a thread", error).into())
    }

    fn run(self) -> Result<(), NcclError> {
        let Self { jobs: [before, after], calls } = self;
        let outcome = run_jobs(before).and_then(|()| make_calls(calls));
        outcome.and(run_jobs(after))
    }
}

/// A batch that holds a ticket for each of its communicators. Dropping it releases them.
struct QueuedBatch {
    batch: GroupBatch,
    tickets: Vec<(Arc<NcclComm>, u64)>,
}

impl QueuedBatch {
    fn enqueue(batch: GroupBatch) -> Self {
        /// A batch takes all its tickets at once, so that no two batches wait for each other.
        static ENQUEUE_LOCK: PerProcess<Mutex<()>> = PerProcess::new();
        let mut nccl_comms: Vec<_> = batch.nccl_comms().cloned().collect();
        nccl_comms.sort_unstable_by_key(Arc::as_ptr);
        nccl_comms.dedup_by_key(|nccl_comm| Arc::as_ptr(nccl_comm));
        let _guard = lock(ENQUEUE_LOCK.get());
        Self {
            batch,
            tickets: nccl_comms
                .into_iter()
                .map(|nccl_comm| (Arc::clone(&nccl_comm), nccl_comm.tickets.take_ticket()))
                .collect(),
        }
    }

    fn run(mut self) -> Result<(), NcclError> {
        self.tickets.iter().for_each(|(nccl_comm, ticket)| nccl_comm.tickets.wait_for(*ticket));
        catch_panic(|| std::mem::take(&mut self.batch).run()).inspect_err(|failure| {
            for (nccl_comm, _) in &self.tickets {
                lock(&nccl_comm.records).failure.get_or_insert_with(|| failure.clone());
            }
        })
    }
}

impl Drop for QueuedBatch {
    fn drop(&mut self) {
        self.tickets.iter().for_each(|(nccl_comm, _)| nccl_comm.tickets.release());
    }
}

/// With `TORCH_NCCL_BLOCKING_WAIT`, PyTorch has no watchdog, and from 2.8 it does not wait for a synchronous call
/// either, so nobody would ever ask about a failure. Calls on the default stream are of that kind.
fn wait_if_asked(nccl_comm: &NcclComm, stream: Option<usize>) -> Result<(), NcclError> {
    static ASKED: LazyLock<bool> = LazyLock::new(|| {
        let mut values = ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"]
            .into_iter()
            .map(|name| foreign(name, parse_switch));
        values.find(|value| *value != Ok(None)) == Some(Ok(Some(true)))
    });
    if stream == Some(0) && *ASKED {
        nccl_comm.comm()?.synchronize()?;
    }
    Ok(())
}

fn make_calls(posted: Vec<DeferredCall>) -> Result<(), NcclError> {
    posted.iter().flat_map(|posted| &posted.host_stream).try_for_each(HostStream::synchronize)?;
    let (ends, calls): (Vec<_>, Vec<_>) = posted
        .into_iter()
        .map(|posted| ((posted.nccl_comm, posted.stream, posted.peer, posted.copy), posted.call))
        .unzip();
    let comms =
        ends.iter().map(|(nccl_comm, ..)| nccl_comm.comm()).collect::<Result<Vec<_>, _>>()?;
    match <[Call<'_>; 1]>::try_from(calls) {
        Ok([call]) => _ = comms[0].run(call)?,
        Err(calls) if calls.is_empty() => {}
        Err(calls) => drop(allring::group(comms.into_iter().zip(calls))?),
    }
    for (nccl_comm, stream, peer, _) in &ends {
        if stream.is_some() && !nccl_comm.blocking {
            lock(&nccl_comm.records).connected.insert(*peer);
        }
        wait_if_asked(nccl_comm, *stream)?;
    }
    Ok(())
}

/// Each communicator's jobs run in order, on a thread of their own, since they may be ranks that wait for each other.
fn run_jobs(mut jobs: Vec<AsyncJob>) -> Result<(), NcclError> {
    let in_order = |own: Vec<AsyncJob>| {
        own.into_iter().map(|job| (job.work)(job.nccl_comm)).fold(Ok(()), Result::and)
    };
    let mut lists = Vec::new();
    while let Some(first) = jobs.first().map(|job| Arc::as_ptr(&job.nccl_comm)) {
        lists.push(jobs.extract_if(.., |job| Arc::as_ptr(&job.nccl_comm) == first).collect());
    }
    let Some(last) = lists.pop() else { return Ok(()) };
    std::thread::scope(|threads| {
        let spawn = |own| {
            std::thread::Builder::new().spawn_scoped(threads, move || catch_panic(|| in_order(own)))
        };
        let started: Result<Vec<_>, _> = lists.into_iter().map(spawn).collect();
        let started = started.map_err(|error| InternalError::system("starting a thread", error))?;
        let own = in_order(last);
        started
            .into_iter()
            .filter_map(|thread| thread.join().ok())
            .fold(Ok(()), Result::and)
            .and(own)
    })
}

/// Returns the group if this was its outermost level.
fn close() -> Result<Option<NcclGroup>, NcclError> {
    GROUP.with_borrow_mut(|group| {
        group.depth =
            group.depth.checked_sub(1).ok_or_else(|| NcclError::usage("no group is open"))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })
}

export! {
    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        let Some(NcclGroup { mut batch, first_error, .. }) = close()? else { return Ok(ApiStatus::Done) };
        let Some(first_error) = first_error else { return batch.launch() };
        batch.calls.clear();
        batch.launch().and(Err(first_error))
    }

    /// As in NCCL, this ends the group without making its calls.
    fn ncclGroupSimulateEnd(estimate: *mut Estimate) {
        let Some(NcclGroup { mut batch, first_error, .. }) = close()? else { return Ok(ApiStatus::Done) };
        let calls = std::mem::take(&mut batch.calls);
        let status = batch.launch()?;
        first_error.map_or(Ok(()), Err)?;
        // A communicator's calls follow each other, and different communicators' run side by side.
        let mut times = BTreeMap::<_, Duration>::new();
        for DeferredCall { nccl_comm, call, .. } in &calls {
            *times.entry(Arc::as_ptr(nccl_comm)).or_default() += nccl_comm.comm()?.estimate(call)?;
        }
        // SAFETY: the C caller vouches for the pointer.
        unsafe { Estimate::write(estimate, times.into_values().max().unwrap_or_default()) }.map(|()| status)
    }
}
