//! Creates communicators: init, split, shrink and grow.

use std::ffi::c_int;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allring::{CancelToken, Communicator, Options, UniqueId};
use allring_base::{MAX_RANKS, variables};
use allring_control::BootstrapHandle;
use allring_control::bootstrap::Issued;
use allring_os::unix_socket::abstract_address;

use crate::config::{Config, ParsedConfig};
use crate::handle::{self, NcclComm, NcclHandle};
use crate::status::{ApiResult, ApiStatus, NcclError, index, write_result};
use crate::{encryption, group};

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;
const KEEP_RANK: c_int = -1;
/// With no deadline, a newcomer that never comes would stop a job that was working.
const GROW_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
#[repr(C)]
struct NcclUniqueId([u8; 128]);

/// With no GPU, a communicator takes only host memory.
pub(crate) fn current_device() -> Option<usize> {
    allring_cuda::current_device().ok()
}

/// `allring run --nccl` warns unless it hears from some rank.
fn tell_launcher() -> std::io::Result<()> {
    let Ok(Some(name)) = variables::LAUNCH_SOCKET.text() else { return Ok(()) };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(&[], &abstract_address(&name)?).map(drop)
}

fn options(device: Option<usize>) -> Result<Options, NcclError> {
    // It fails if the launcher has ended, or has heard from enough ranks to fill its socket.
    let _ = tell_launcher();
    let options = encryption::apply(Options::new().hold_failed_streams(true))?;
    let options = device.into_iter().fold(options, Options::cuda_device);
    // As in NCCL, there is no deadline unless the user sets one.
    Ok(if variables::TIMEOUT.text()?.is_some() { options } else { options.timeout(Duration::MAX) })
}

fn new_id() -> Result<[u8; 128], NcclError> {
    Ok(UniqueId::new_with(&options(None)?)?.to_bytes())
}

/// Frees the thread and the port of an id that nobody will use, if this process made it.
fn withdraw(id: NcclUniqueId) {
    BootstrapHandle::from_bytes(&id.0)
        .ok()
        .as_ref()
        .and_then(Issued::find)
        .inspect(Issued::withdraw);
}

/// Where the caller wants a handle.
#[derive(Clone, Copy)]
struct HandleOut(*mut NcclHandle);

impl HandleOut {
    /// Clears it.
    ///
    /// # Safety
    /// `to` must be null, or writable for as long as this is used.
    unsafe fn new(to: *mut NcclHandle) -> Result<Self, NcclError> {
        // SAFETY: the caller's requirements are the same.
        unsafe { write_result(to, 0) }.map(|()| Self(to))
    }

    /// The caller has the handle before `make` waits, so that another thread can abort it.
    fn fill(self, nccl_comm: &Arc<NcclComm>, make: impl FnOnce() -> ApiResult) -> ApiResult {
        let handle = handle::register(nccl_comm);
        // SAFETY: `new` was given a writable pointer.
        unsafe { write_result(self.0, handle) }?;
        make().inspect_err(|_| {
            // SAFETY: as above.
            let _ = (handle::remove(handle), unsafe { write_result(self.0, 0) });
        })
    }
}

/// # Safety
/// The pointers must be null or valid.
unsafe fn init(
    out: *mut NcclHandle,
    size: c_int,
    id: NcclUniqueId,
    rank: c_int,
    config: *const Config,
) -> ApiResult {
    // SAFETY: the caller's requirements are the same.
    let (out, parsed, name) = unsafe {
        (HandleOut::new(out)?, Config::parse(config, ParsedConfig::DEFAULT)?, Config::name(config)?)
    };
    let (id, rank, size) =
        (UniqueId::from_bytes(&id.0)?, index("rank", rank)?, index("size", size)?);
    let nccl_comm = NcclComm::new(current_device(), parsed);
    let options =
        parsed.max_blocks.into_iter().fold(options(nccl_comm.device)?, Options::max_cuda_blocks);
    // SAFETY: as above.
    let options = unsafe { Config::net(config) }?.into_iter().fold(options, Options::net);
    nccl_comm.set(Ok(Communicator::new_with(&id, rank, size, &options.blocking(false))?));
    let wait = move |nccl_comm: Arc<NcclComm>| {
        let comm = nccl_comm.comm()?;
        comm.poll_until_done(&CancelToken::new())?;
        Ok(name.iter().try_for_each(|name| comm.set_name(name))?)
    };
    out.fill(&nccl_comm, || group::run_before_calls(Arc::clone(&nccl_comm), wait))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Child {
    /// The rank joins none, and gets a null handle.
    None,
    Part,
    /// Its failure in the background is no failure of the parent.
    Grown,
}

/// Makes a communicator from another.
///
/// # Safety
/// The pointers must be null or valid.
unsafe fn create_child(
    parent: Arc<NcclComm>,
    out: *mut NcclHandle,
    config: *const Config,
    kind: Child,
    make: impl FnOnce(&NcclComm, &CancelToken) -> Result<Option<Communicator>, NcclError>
    + Send
    + 'static,
) -> ApiResult {
    let inherited = ParsedConfig { blocking: parent.blocking, max_blocks: parent.max_blocks };
    // SAFETY: the caller's requirements are the same.
    let (out, parsed, name) =
        unsafe { (HandleOut::new(out)?, Config::parse(config, inherited)?, Config::name(config)?) };
    let child = NcclComm::new(parent.device, parsed);
    let pending_child = Arc::clone(&child);
    let work = move |parent: Arc<NcclComm>| {
        let created = make(&parent, &pending_child.aborted);
        if let (Ok(Some(comm)), Some(blocks)) = (&created, parsed.max_blocks) {
            comm.set_max_cuda_blocks(blocks);
        }
        if let (Ok(Some(comm)), Some(name)) = (&created, name) {
            // It fails only where init has.
            let _ = comm.set_name(&name);
        }
        let outcome = created.as_ref().map(drop).map_err(NcclError::clone);
        created.transpose().into_iter().for_each(|comm| pending_child.set(comm));
        if kind == Child::Grown && !parent.blocking { Ok(()) } else { outcome }
    };
    if kind != Child::None {
        out.fill(&child, || group::run_before_calls(parent, work))
    } else {
        group::run_before_calls(parent, work)
    }
}

export! {
    fn ncclGetUniqueId(id: *mut NcclUniqueId) {
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(id, NcclUniqueId([0; 128])).and_then(|()| write_result(id, NcclUniqueId(new_id()?))) }
    }

    fn ncclCommInitRank(out: *mut NcclHandle, size: c_int, id: NcclUniqueId, rank: c_int) {
        // SAFETY: the C caller vouches for the pointer.
        unsafe { init(out, size, id, rank, std::ptr::null()) }
    }

    fn ncclCommInitRankConfig(
        out: *mut NcclHandle,
        size: c_int,
        id: NcclUniqueId,
        rank: c_int,
        config: *const Config,
    ) {
        // SAFETY: the C caller vouches for the pointers.
        unsafe { init(out, size, id, rank, config) }
    }

    /// All ranks use the first id for the rendezvous.
    fn ncclCommInitRankScalable(
        out: *mut NcclHandle,
        size: c_int,
        rank: c_int,
        count: c_int,
        ids: *const NcclUniqueId,
        config: *const Config,
    ) {
        if ids.is_null() || !(1..=size).contains(&count) {
            return Err(NcclError::argument("there must be at least one id, and at most one for each rank"));
        }
        // SAFETY: the C caller gives that many.
        let ids = unsafe { std::slice::from_raw_parts(ids, count as usize) };
        ids.iter().filter(|id| id.0 != ids[0].0).copied().for_each(withdraw);
        // SAFETY: the C caller vouches for the pointers.
        unsafe { init(out, size, ids[0], rank, config) }
    }

    fn ncclCommInitAll(out: *mut NcclHandle, size: c_int, devices: *const c_int) {
        let (size, has_gpu) = (index("size", size)?, current_device().is_some());
        if out.is_null() || size > MAX_RANKS {
            return Err(NcclError::argument(format!("it needs an array for at most {MAX_RANKS} communicators")));
        }
        let device = |rank: usize| match devices.is_null() {
            true => Ok(has_gpu.then_some(rank)),
            // SAFETY: the C caller gives a device for each rank.
            false => index("device", unsafe { devices.add(rank).read() }).map(Some),
        };
        let devices = (0..size).map(device).collect::<Result<Vec<_>, _>>()?;
        let options = devices.iter().copied().map(options).collect::<Result<Vec<_>, _>>()?;
        for comm in Communicator::local_with(&options)? {
            let (rank, nccl_comm) = (comm.rank(), NcclComm::new(devices[comm.rank()], ParsedConfig::DEFAULT));
            nccl_comm.set(Ok(comm));
            // SAFETY: the C caller gives room for each rank.
            unsafe { write_result(out.add(rank), handle::register(&nccl_comm)) }?;
        }
        Ok(ApiStatus::Done)
    }

    fn ncclCommSplit(
        handle: NcclHandle,
        colour: c_int,
        key: c_int,
        out: *mut NcclHandle,
        config: *const Config,
    ) {
        let colour = (colour != NO_COLOUR).then(|| index("colour", colour)).transpose()?;
        let split = move |parent: &NcclComm, _: &_| {
            let (comm, colour) = (parent.comm()?, colour.map(|colour| colour as u32));
            Ok(match parent.revoked.load(Relaxed) {
                true => comm.shrink_excluding(&[])?.communicator.split(colour, key.into())?,
                false => comm.split(colour, key.into())?,
            })
        };
        // SAFETY: the C caller vouches for the pointers.
        unsafe { create_child(handle::find(handle)?, out, config, colour.map_or(Child::None, |_| Child::Part), split) }
    }

    /// Only one member makes this id, so `NCCL_COMM_ID` has no part in it.
    fn ncclCommGetUniqueId(handle: NcclHandle, id: *mut NcclUniqueId) {
        handle::find(handle)?;
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(id, NcclUniqueId([0; 128])) }?;
        let made = UniqueId::new_with(&options(None)?.address(""))?;
        // SAFETY: as above.
        unsafe { write_result(id, NcclUniqueId(made.to_bytes())) }
    }

    fn ncclCommGrow(
        handle: NcclHandle,
        size: c_int,
        id: *const NcclUniqueId,
        rank: c_int,
        out: *mut NcclHandle,
        config: *const Config,
    ) {
        // SAFETY: the C caller vouches for the pointer.
        let id = unsafe { id.as_ref() }.copied();
        if handle == 0 {
            let id = id.ok_or_else(|| NcclError::argument("a newcomer needs the id"))?;
            // SAFETY: the C caller vouches for the pointers.
            return unsafe { init(out, size, id, rank, config) };
        }
        let (parent, size) = (handle::find(handle)?, index("size", size)?);
        if rank != KEEP_RANK {
            return Err(NcclError::argument(format!("a member keeps its rank, and passes -1, not {rank}")));
        }
        let id = id.map(|id| UniqueId::from_bytes(&id.0)).transpose()?;
        let grow = move |parent: &NcclComm, aborted: &CancelToken| {
            let grown = parent.comm()?.grow_within(id.as_ref(), size, GROW_TIMEOUT)?;
            match grown.poll_until_done(aborted) {
                // Once init has succeeded, a failure is for the first call to report.
                Err(error) if grown.hold().is_none() => Err(error.into()),
                _ => Ok(Some(grown)),
            }
        };
        // SAFETY: the C caller vouches for the pointers.
        unsafe { create_child(parent, out, config, Child::Grown, grow) }
    }

    fn ncclCommShrink(
        handle: NcclHandle,
        ranks: *const c_int,
        count: c_int,
        out: *mut NcclHandle,
        config: *const Config,
        flags: c_int,
    ) {
        let (parent, count) = (handle::find(handle)?, index("number of ranks", count)?);
        let (rank, size) = parent.comm().map(|comm| (comm.rank(), comm.size()))?;
        if ranks.is_null() && count > 0 || count >= size || flags & !SHRINK_ABORT != 0 {
            return Err(NcclError::argument("it needs a list of fewer ranks than there are, and flags of 0 or 1"));
        }
        // SAFETY: the C caller gives that many.
        let excluded = (0..count).map(|at| index("rank to exclude", unsafe { ranks.add(at).read() }));
        let excluded = excluded.collect::<Result<Vec<_>, _>>()?;
        if let Some(bad) = excluded.iter().find(|&&excluded| excluded == rank || excluded >= size) {
            return Err(NcclError::argument(format!("rank {rank} of {size} cannot exclude rank {bad}")));
        }
        // SAFETY: the C caller vouches for the pointers, which are checked before anything is revoked.
        unsafe { HandleOut::new(out).and(Config::parse(config, ParsedConfig::DEFAULT)) }?;
        if flags == SHRINK_ABORT {
            crate::destroy::revoke(&parent)?;
        }
        let shrink = move |parent: &NcclComm, _: &_| Ok(Some(parent.comm()?.shrink_excluding(&excluded)?.communicator));
        // SAFETY: as above.
        unsafe { create_child(parent, out, config, Child::Part, shrink) }
    }
}
