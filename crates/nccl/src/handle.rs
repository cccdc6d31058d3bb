//! The state behind an `ncclComm_t` handle. A handle is a number that is never reused, so a stale one is an error.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, RwLock};

use allring::{CancelToken, Communicator, Scalar, State};
use allring_base::lock;
use allring_os::fork::PerProcess;

use crate::config::ParsedConfig;
use crate::handle_cache;
use crate::status::{ApiResult, ApiStatus, NcclError};
use crate::windows::RegisteredWindow;

pub(crate) type NcclHandle = usize;

pub(crate) struct NcclComm {
    /// Unset while a split or shrink is making it.
    comm: OnceLock<Result<Communicator, NcclError>>,
    pub device: Option<usize>,
    pub blocking: bool,
    pub max_blocks: Option<usize>,
    pub tickets: TicketLock,
    /// Set by `ncclCommRevoke`, after which the revocation is no error.
    pub revoked: AtomicBool,
    /// Ends a grow that is making it.
    pub aborted: CancelToken,
    /// Whether the latest call was on host memory.
    pub on_host: AtomicBool,
    pub records: Mutex<Records>,
}

#[derive(Default)]
pub(crate) struct Records {
    /// The first failure of work in the background.
    pub failure: Option<NcclError>,
    /// The peers of CUDA calls that have been set up, with `None` for collectives.
    pub connected: BTreeSet<Option<usize>>,
    pub operators: BTreeMap<c_int, Scalar>,
    pub operators_made: c_int,
    /// The tokens of registered buffers.
    pub registered: BTreeSet<NcclHandle>,
    pub windows: BTreeMap<NcclHandle, RegisteredWindow>,
    /// Whether the latest window was of CUDA memory, which signals then go with.
    pub signals_on_gpu: Option<bool>,
}

/// Runs a communicator's background work in FIFO order.
#[derive(Default)]
pub(crate) struct TicketLock {
    next_ticket: AtomicU64,
    now_serving: AtomicU64,
    changed: (Mutex<()>, Condvar),
}

impl TicketLock {
    pub(crate) fn is_idle(&self) -> bool {
        self.now_serving.load(Acquire) == self.next_ticket.load(Acquire)
    }

    pub(crate) fn take_ticket(&self) -> u64 {
        self.next_ticket.fetch_add(1, Release)
    }

    pub(crate) fn wait_for(&self, ticket: u64) {
        drop(
            self.changed
                .1
                .wait_while(lock(&self.changed.0), |()| self.now_serving.load(Acquire) < ticket),
        );
    }

    pub(crate) fn release(&self) {
        let _guard = lock(&self.changed.0);
        self.now_serving.fetch_add(1, Release);
        self.changed.1.notify_all();
    }
}

impl NcclComm {
    pub(crate) fn new(device: Option<usize>, parsed: ParsedConfig) -> Arc<Self> {
        let ParsedConfig { blocking, max_blocks } = parsed;
        let (comm, tickets, revoked, records) = Default::default();
        Arc::new(Self {
            comm,
            device,
            blocking,
            max_blocks,
            tickets,
            revoked,
            aborted: CancelToken::new(),
            on_host: device.is_none().into(),
            records,
        })
    }

    pub(crate) fn set(&self, comm: Result<Communicator, NcclError>) {
        self.comm.get_or_init(|| comm);
    }

    #[inline]
    pub(crate) fn comm(&self) -> Result<&Communicator, NcclError> {
        let not_ready = || NcclError::usage("the communicator is still being made");
        self.comm.get().ok_or_else(not_ready)?.as_ref().map_err(NcclError::clone)
    }

    pub(crate) fn state(&self) -> ApiResult {
        if !self.tickets.is_idle() || self.comm.get().is_none() {
            return Ok(ApiStatus::Pending);
        }
        match self.comm()?.state() {
            State::InProgress => Ok(ApiStatus::Pending),
            _ if self.revoked.load(Relaxed) => Ok(ApiStatus::Done),
            State::Failed(error) => Err(error.into()),
            _ => lock(&self.records).failure.clone().map_or(Ok(ApiStatus::Done), Err),
        }
    }
}

/// Odd, so that no handle is mistaken for the address of one of NCCL's own objects.
const FIRST_HANDLE: NcclHandle = 0x0a11_0001;
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
static TABLE: PerProcess<Table> = PerProcess::new();

struct Table {
    nccl_comms: RwLock<BTreeMap<NcclHandle, Arc<NcclComm>>>,
    /// The handles that were given out before this process was forked.
    inherited: Range<NcclHandle>,
}

impl Default for Table {
    fn default() -> Self {
        Self { nccl_comms: RwLock::default(), inherited: FIRST_HANDLE..NEXT_HANDLE.load(Relaxed) }
    }
}

pub(crate) fn fresh() -> NcclHandle {
    NEXT_HANDLE.fetch_add(2, Relaxed)
}

pub(crate) fn register(nccl_comm: &Arc<NcclComm>) -> NcclHandle {
    let (table, handle) = (TABLE.get(), fresh());
    table
        .nccl_comms
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(handle, Arc::clone(nccl_comm));
    handle_cache::add(handle, nccl_comm);
    handle
}

#[cold]
fn unknown(handle: NcclHandle) -> NcclError {
    match TABLE.get().inherited.contains(&handle) {
        true => NcclError::usage(
            "the communicator belongs to the process that this one was forked from",
        ),
        false => NcclError::argument("the communicator is null or destroyed"),
    }
}

/// `inspect` must not wait.
pub(crate) fn with<T>(
    handle: NcclHandle,
    inspect: impl FnOnce(&Arc<NcclComm>) -> T,
) -> Result<T, NcclError> {
    let nccl_comms = TABLE.get().nccl_comms.read().unwrap_or_else(PoisonError::into_inner);
    nccl_comms.get(&handle).map(inspect).ok_or_else(|| unknown(handle))
}

pub(crate) fn find(handle: NcclHandle) -> Result<Arc<NcclComm>, NcclError> {
    with(handle, Arc::clone)
}

/// A forked child's destructors may end its parent's communicators. They get an empty `NcclComm`, so nothing happens.
pub(crate) fn remove(handle: NcclHandle) -> Result<Arc<NcclComm>, NcclError> {
    let Table { nccl_comms, inherited } = TABLE.get();
    if inherited.contains(&handle) {
        return Ok(NcclComm::new(None, ParsedConfig::DEFAULT));
    }
    let removed = nccl_comms.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
    removed.inspect(|_| handle_cache::remove(handle)).ok_or_else(|| unknown(handle))
}
