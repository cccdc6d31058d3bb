//! Communicators and requests.

use std::ops::Deref;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use allring::{CancelToken, Options, OwnedRequest, State, UniqueId};
use allring_base::lock;
use allring_launch::LaunchInfo;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{CallDescription, HeldCall};
use crate::errors::{failed, invalid, misconfigured, natural};
use crate::event_loop::{Wakers, Watch, WokenKeys};
use crate::exception::{describe_current, note_exception};
use crate::in_use::InUse;
use crate::options::{Keywords, options};
use crate::waiting::{wait, wait_unless};
use crate::window::Window;

/// How long `close` lets other threads get out of their calls, before it aborts.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[pyfunction]
pub(crate) fn unique_id(keywords: Keywords<'_>) -> PyResult<[u8; 128]> {
    Ok(UniqueId::new_with(&options(&keywords)?.0).map_err(failed)?.to_bytes())
}

fn read_id(bytes: &[u8]) -> PyResult<UniqueId> {
    let wrong_length = |_| invalid(format!("a unique id has 128 bytes, not {}", bytes.len()));
    UniqueId::from_bytes(bytes.try_into().map_err(wrong_length)?).map_err(failed)
}

/// Whether no launcher started this process. It raises if a launcher's variables are incomplete.
#[pyfunction]
pub(crate) fn runs_alone() -> PyResult<bool> {
    LaunchInfo::runs_alone().map_err(|error| misconfigured(error.to_string()))
}

#[pyfunction]
pub(crate) fn run_exit_handlers(py: Python<'_>) {
    note_exception(py);
    py.detach(allring::run_exit_handlers);
}

struct OpenCommunicator {
    comm: allring::Communicator,
    in_use: InUse,
    /// Interrupts the calls of other threads.
    closing: CancelToken,
}

impl OpenCommunicator {
    /// As [`wait`]. An interruption ends the CUDA calls too, and lets their streams go on. The program did not ask
    /// for that, and may catch the handler's exception, so a call that it spoils raises its own.
    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        interrupt: impl Fn() + Send,
        body: impl FnOnce() -> T + Send,
    ) -> PyResult<T> {
        let unreported = self.is_unreported();
        wait_unless(py, Some(&self.closing), interrupt, body)
            .map_err(|raised| self.interrupted(py, unreported, raised))
    }

    fn is_unreported(&self) -> bool {
        self.hold().is_some_and(|hold| !hold.is_reported())
    }

    /// What to raise after a signal handler has `raised`. `unreported` is from before the wait.
    fn interrupted(&self, py: Python<'_>, unreported: bool, raised: PyErr) -> PyErr {
        let revoked = unreported && matches!(self.state(), State::Failed(_));
        match revoked.then(|| py.detach(|| self.synchronize())) {
            Some(Err(error)) => {
                let error = failed(error);
                error.set_cause(py, Some(raised));
                error
            }
            _ => raised,
        }
    }

    /// Checking notes that the program has been told, if the whole communicator has failed.
    fn failed(&self, error: allring::Error) -> PyErr {
        let _ = self.check();
        failed(error)
    }
}

impl Drop for OpenCommunicator {
    fn drop(&mut self) {
        self.comm.keep_past_drop(Box::new(std::mem::take(&mut self.in_use)));
    }
}

impl Deref for OpenCommunicator {
    type Target = allring::Communicator;

    fn deref(&self) -> &Self::Target {
        &self.comm
    }
}

#[pyclass(frozen, weakref, module = "allring._native")]
pub(crate) struct Communicator {
    /// `None` once it is closed. Each call under way has a reference.
    comm: Mutex<Option<Arc<OpenCommunicator>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    device: Option<usize>,
}

type Shrunk = (Communicator, Vec<usize>, u64, u64);
type Health = (String, Option<(usize, f64)>, Vec<String>, Vec<String>);

impl Communicator {
    fn of(comm: allring::Communicator, device: Option<usize>) -> Self {
        Self {
            rank: comm.rank(),
            size: comm.size(),
            comm: Mutex::new(Some(Arc::new(OpenCommunicator {
                comm,
                in_use: InUse::default(),
                closing: CancelToken::new(),
            }))),
            device,
        }
    }

    fn open(&self) -> PyResult<Arc<OpenCommunicator>> {
        let comm = lock(&self.comm).clone();
        comm.ok_or_else(|| invalid("the communicator is closed"))
    }

    fn note_exception(&self, py: Python<'_>) {
        if let Some(text) = describe_current(py) {
            lock(&self.comm).iter().for_each(|comm| comm.note_exception(&text));
        }
    }

    fn made(
        py: Python<'_>,
        keywords: &Keywords<'_>,
        begin: impl FnOnce(&Options) -> allring::Result<allring::Communicator> + Send,
    ) -> PyResult<Self> {
        let (options, device) = options(keywords)?;
        let comm = py.detach(|| begin(&options.blocking(false))).map_err(failed)?;
        Self::once_ready(py, comm, device)
    }

    /// Init goes on in the background, so that waiting for it can be interrupted.
    fn once_ready(
        py: Python<'_>,
        comm: allring::Communicator,
        device: Option<usize>,
    ) -> PyResult<Self> {
        let token = CancelToken::new();
        let until_ready = || {
            let comm = comm;
            match comm.poll_until_done(&token) {
                // If init has succeeded, a failure in a quicker peer's first call is for our first call to report.
                Err(error) if comm.hold().is_none() => Err(error),
                _ => Ok(Self::of(comm, device)),
            }
        };
        wait(py, || token.cancel(), until_ready)?.map_err(failed)
    }

    /// For calls that take no token. An interruption revokes the communicator.
    fn wait_for<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&allring::Communicator) -> allring::Result<T> + Send,
    ) -> PyResult<T> {
        let comm = self.open()?;
        comm.wait(py, || comm.revoke(), || call(&comm))?.map_err(|error| comm.failed(error))
    }
}

#[pymethods]
impl Communicator {
    /// If `job` fails first, so does this.
    #[new]
    #[pyo3(signature = (id, rank, size, keywords, job = None))]
    fn new(
        py: Python<'_>,
        id: &[u8],
        rank: i64,
        size: i64,
        keywords: Keywords<'_>,
        job: Option<&Self>,
    ) -> PyResult<Self> {
        let job = job.map(Self::open).transpose()?;
        let (id, rank, size) = (read_id(id)?, natural("rank", rank)?, natural("size", size)?);
        Self::made(py, &keywords, move |options| match job {
            Some(job) => job.new_within(&id, rank, size, options),
            None => allring::Communicator::new_with(&id, rank, size, options),
        })
    }

    #[staticmethod]
    fn from_env(py: Python<'_>, keywords: Keywords<'_>) -> PyResult<Self> {
        Self::made(py, &keywords, allring::Communicator::from_env_with)
    }

    #[staticmethod]
    fn local(py: Python<'_>, keywords: Vec<Keywords<'_>>) -> PyResult<Vec<Self>> {
        let (options, devices): (Vec<_>, Vec<_>) =
            keywords.iter().map(options).collect::<PyResult<_>>()?;
        // A later grow or recovery inherits this, and can then be interrupted.
        let options: Vec<_> =
            options.into_iter().map(|options: Options| options.blocking(false)).collect();
        let ranks = py.detach(|| allring::Communicator::local_with(&options)).map_err(failed)?;
        Ok(ranks.into_iter().zip(devices).map(|(comm, device)| Self::of(comm, device)).collect())
    }

    fn run(&self, py: Python<'_>, description: CallDescription<'_>) -> PyResult<Option<usize>> {
        let (comm, held) = (self.open()?, HeldCall::new(description, self.device)?);
        let outcome = if held.is_on_device() {
            // The arrays that come back are freed with Python's lock.
            let run = || (comm.run(held.call()), comm.in_use.exchange([held]));
            comm.wait(py, || comm.revoke(), run)?.0
        } else {
            let (call, token) = (held.call(), &held.token);
            comm.wait(py, || token.cancel(), || comm.run(call))?
        };
        Ok(outcome.map_err(|error| comm.failed(error))?.source)
    }

    fn run_together(&self, py: Python<'_>, descriptions: Vec<CallDescription<'_>>) -> PyResult<()> {
        let held = descriptions
            .into_iter()
            .map(|call| HeldCall::new(call, self.device))
            .collect::<PyResult<Vec<_>>>()?;
        let comm = self.open()?;
        let run = || {
            let outcome = allring::group(held.iter().map(|held| (&comm.comm, held.call())));
            (outcome, comm.in_use.exchange(held))
        };
        comm.wait(py, || comm.revoke(), run)?.0.map(drop).map_err(|error| comm.failed(error))
    }

    fn start(&self, py: Python<'_>, description: CallDescription<'_>) -> PyResult<Request> {
        let (comm, held) = (self.open()?, HeldCall::new(description, self.device)?);
        let token = held.token.clone();
        let start = || comm.start(held, |held| held.call().cancel_token(&held.token));
        let owned = comm.wait(py, || comm.revoke(), start)?;
        match owned.request() {
            Ok(request) => Ok(Request {
                request,
                token,
                comm: Arc::downgrade(&comm),
                owned: Mutex::new(Some(owned)),
                polled: Mutex::default(),
                wakers: Arc::default(),
            }),
            Err(error) => {
                drop(py.detach(|| comm.in_use.exchange([owned.wait().1])));
                Err(failed(error))
            }
        }
    }

    fn register_window(&self, py: Python<'_>, memory: &Bound<'_, PyAny>) -> PyResult<Window> {
        let array = Array::of("memory", memory, 0)?;
        array.check_device(self.device)?;
        // SAFETY: the window keeps the array. It is the user who must keep off what peers put there.
        let memory = unsafe { array.buffers(0) };
        // SAFETY: as above.
        let window = self.wait_for(py, |comm| unsafe { comm.register_window(memory) })?;
        Ok(Window::new(window, array))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.open()?;
        let synchronize = || (comm.synchronize(), comm.in_use.exchange([]));
        comm.wait(py, || comm.revoke(), synchronize)?.0.map_err(|error| comm.failed(error))
    }

    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for(py, allring::Communicator::finalize)
    }

    fn split(&self, py: Python<'_>, colour: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        let colour = colour.map(|colour| natural("colour", colour)).transpose()?;
        Ok(self
            .wait_for(py, |comm| comm.split(colour, key))?
            .map(|comm| Self::of(comm, self.device)))
    }

    fn shrink(&self, py: Python<'_>, excluded: Option<Vec<i64>>) -> PyResult<Shrunk> {
        let ranks = |ranks: Vec<i64>| {
            ranks.into_iter().map(|rank| natural("rank", rank)).collect::<PyResult<Vec<_>>>()
        };
        let (comm, excluded) = (self.open()?, excluded.map(ranks).transpose()?);
        let shrink =
            || excluded.map_or_else(|| comm.shrink(), |excluded| comm.shrink_excluding(&excluded));
        let shrunk = wait(py, || comm.abort(), shrink)?.map_err(failed)?;
        Ok((
            Self::of(shrunk.communicator, self.device),
            shrunk.survivors,
            shrunk.completed,
            shrunk.completed_cuda,
        ))
    }

    fn grow(&self, py: Python<'_>, id: Option<&[u8]>, size: i64) -> PyResult<Self> {
        let (id, size) = (id.map(read_id).transpose()?, natural("size", size)?);
        let grown = self.wait_for(py, |comm| comm.grow(id.as_ref(), size))?;
        Self::once_ready(py, grown, self.device)
    }

    fn recover(&self, py: Python<'_>) -> PyResult<Self> {
        let comm = self.open()?;
        let recovered = wait(py, || comm.abort(), || comm.recover())?.map_err(failed)?;
        Self::once_ready(py, recovered, self.device)
    }

    fn recovery(&self) -> PyResult<Option<(Vec<usize>, u64, u64)>> {
        let found = self.open()?.recovery().cloned();
        Ok(found.map(|found| (found.replaced, found.completed, found.completed_cuda)))
    }

    fn suspend(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for(py, allring::Communicator::suspend)
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for(py, allring::Communicator::resume)
    }

    fn memory_stats(&self, py: Python<'_>) -> PyResult<(usize, usize, bool)> {
        let comm = self.open()?;
        let stats = py.detach(|| comm.memory_stats());
        Ok((stats.suspendable, stats.persistent, stats.is_suspended))
    }

    fn set_name(&self, name: &str) -> PyResult<()> {
        self.open()?.set_name(name).map_err(failed)
    }

    /// In seconds.
    fn set_timeouts(&self, collectives: Option<f64>, messages: Option<f64>) -> PyResult<()> {
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        self.open()?.set_timeouts(collectives.map(duration), messages.map(duration)).map_err(failed)
    }

    fn set_global_ranks(&self, ranks: Vec<usize>) -> PyResult<()> {
        self.open()?.set_global_ranks(ranks).map_err(failed)
    }

    fn check(&self) -> PyResult<()> {
        self.open()?.check().map_err(failed)
    }

    fn health(&self) -> PyResult<Health> {
        let health = self.open()?.health();
        let straggler = health.straggler.map(|late| (late.rank, late.delay.as_secs_f64()));
        Ok((health.to_string(), straggler, health.stalls, health.recent_calls))
    }

    fn revoke(&self) {
        lock(&self.comm).iter().for_each(|comm| comm.revoke());
    }

    fn revoke_after(&self, error: &str) {
        lock(&self.comm).iter().for_each(|comm| comm.revoke_after(error));
    }

    fn abort(&self, py: Python<'_>) {
        self.note_exception(py);
        lock(&self.comm).iter().for_each(|comm| comm.abort());
    }

    fn prepare_to_close(&self, py: Python<'_>) {
        self.note_exception(py);
        lock(&self.comm).iter().for_each(|comm| comm.prepare_to_close());
    }

    /// Raises if a CUDA call has failed, even through this, and the program has not been told.
    #[pyo3(signature = (abort = false))]
    fn close(&self, py: Python<'_>, abort: bool) -> PyResult<()> {
        self.note_exception(py);
        let Some(comm) = lock(&self.comm).take() else { return Ok(()) };
        let unreported = self.device.is_some() && comm.is_unreported();
        // A receive that another thread is blocked in is withdrawn, which spoils nothing that was sent.
        comm.closing.cancel();
        let (start, is_shared) = (Instant::now(), || Arc::strong_count(&comm) > 1);
        while is_shared() && !abort && start.elapsed() < CLOSE_TIMEOUT {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        }
        if is_shared() {
            comm.abort();
        }
        let outcome = match unreported {
            true => wait(py, || comm.abort(), || comm.synchronize_before_drop(abort))
                .map_err(|raised| comm.interrupted(py, unreported, raised)),
            false => Ok(Ok(())),
        };
        if abort {
            comm.abort();
        }
        py.detach(|| drop(comm));
        outcome?.map_err(failed)
    }
}

/// Ending a communicator may wait for the progress thread, which may be waiting for Python's lock.
impl Drop for Communicator {
    fn drop(&mut self) {
        let comm = lock(&self.comm).take();
        // SAFETY: this may be asked at any time.
        if self.device.is_some() && unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            // The process is exiting, and the exit handler can give a failed call its status.
            return std::mem::forget(comm);
        }
        Python::try_attach(|py| py.detach(|| drop(comm)));
    }
}

#[pyclass(frozen, module = "allring._native")]
pub(crate) struct Request {
    request: allring::Request,
    token: CancelToken,
    comm: Weak<OpenCommunicator>,
    /// A future that has been polled, so that the call counts as awaited.
    polled: Mutex<Option<allring::Request>>,
    wakers: Arc<Wakers>,
    /// Until the first wait, which lets go of the arrays.
    owned: Mutex<Option<OwnedRequest<HeldCall>>>,
}

#[pymethods]
impl Request {
    fn done(&self) -> bool {
        self.request.is_done()
    }

    fn cancel(&self) {
        self.token.cancel();
    }

    /// Starts the deadline of a send or a receive on host memory, as waiting would.
    fn start_deadline(&self) {
        let mut future = self.request.clone();
        let _ = Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop()));
        *lock(&self.polled) = Some(future);
    }

    fn watch(&self, woken: &WokenKeys, key: u64) -> Watch {
        Watch::new(self.request.clone(), &self.wakers, woken, key)
    }

    /// After `timeout` seconds it raises a plain `TimeoutError`, and the call goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        if timeout.is_some_and(f64::is_nan) {
            return Err(invalid("the timeout cannot be NaN"));
        }
        // A time too long for a `Duration` is no limit.
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let until_done = || match limit.map(|limit| self.request.wait_timeout(limit)) {
            Some(None) if !self.token.is_cancelled() => None,
            _ => Some(self.request.wait()),
        };
        let cancel = || self.cancel();
        // A strong reference would hold up `close`, so there is one only after an interruption.
        let outcome = wait(py, cancel, until_done).map_err(|raised| {
            let Some(comm) = self.comm.upgrade() else { return raised };
            let error = comm.interrupted(py, true, raised);
            py.detach(|| drop(comm));
            error
        })?;
        let outcome =
            outcome.ok_or_else(|| PyTimeoutError::new_err("the call has not ended yet"))?;
        let owned = lock(&self.owned).take();
        drop(owned.map(OwnedRequest::wait));
        Ok(outcome.map_err(failed)?.source)
    }
}
