//! The CollNet table: all-reduce through an aggregator. Its ranks are NCCL's nodes.

mod settings;
mod worker;

use std::ffi::{c_int, c_void};
use std::ptr::{dangling_mut, null_mut};

use allring_control::secret::{fingerprint, random};
use allring_plugin_abi::collnet::CollNetV11;
use allring_plugin_abi::{Handle, Logger, Status};
use allring_switch::AllReduceTask;
use settings::{CollNetSettings, reduction};
use worker::{CollNetWorker, label};

use crate::boundary::{
    PluginError, borrow, close, close_nothing, guard, into_raw, refuse_encryption, set_logger,
    store,
};
use crate::device::{self, MAX_REQUEST_BYTES, NetDevice};
use crate::queue::{self, Comm, RequestQueue};

pub(crate) const fn table<P: From<&'static NetDevice>, const N: usize>() -> CollNetV11<P, N> {
    CollNetV11 {
        name: device::PLUGIN_NAME.as_ptr(),
        init: Some(init),
        devices: Some(devices),
        get_properties: Some(device::get_properties),
        listen: Some(listen),
        connect: Some(connect),
        reduce_support: Some(reduce_support),
        reg_mr: Some(device::register),
        reg_mr_dma_buf: None,
        dereg_mr: Some(device::deregister),
        iallreduce: Some(iallreduce),
        iallgather: None,
        ireducescatter: None,
        iflush: Some(iflush),
        test: Some(queue::test::<CollNetWorker>),
        close_coll: Some(close::<Comm<CollNetWorker>>),
        close_listen: Some(close_nothing),
        make_v_device: None,
        finalize: Some(close_nothing),
    }
}

unsafe extern "C" fn init(context: *mut *mut c_void, _comm_id: u64, logger: Logger) -> Status {
    guard(|| {
        set_logger(logger);
        // SAFETY: NCCL gives a place for the context.
        unsafe { store(context, null_mut()) }?;
        refuse_encryption()?;
        CollNetSettings::read_variables()
    })
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL gives a place for the count.
    guard(|| unsafe { store(count, CollNetSettings::current().is_some().into()) })
}

/// A handle is random, and all ranks' handles together name the job. The listener holds nothing,
/// since NCCL does not close it if `connect` fails.
unsafe extern "C" fn listen(
    _context: *mut c_void,
    _device: c_int,
    handle: *mut Handle,
    listener: *mut *mut c_void,
) -> Status {
    guard(|| {
        let bytes = random().map_err(|error| PluginError::system("getrandom", error))?;
        // SAFETY: NCCL gives places for both.
        unsafe { store(handle, Handle(bytes)).and_then(|()| store(listener, dangling_mut())) }
    })
}

unsafe extern "C" fn connect(
    handles: *mut *mut Handle,
    ranks: c_int,
    rank: c_int,
    _listener: *mut c_void,
    comm: *mut *mut c_void,
) -> Status {
    guard(|| {
        if handles.is_null() || !(0..ranks).contains(&rank) {
            return Err(PluginError::argument(format_args!(
                "no handle for rank {rank} of {ranks}"
            )));
        }
        let unset = || PluginError::new(Status::INVALID_USAGE, "ALLRING_SWITCH is not set");
        let settings = CollNetSettings::current().ok_or_else(unset)?;
        // SAFETY: NCCL gives a whole handle for each rank, though not aligned ones.
        let read = |rank| unsafe { borrow::<[u8; Handle::LEN]>((*handles.add(rank)).cast()) };
        let all = (0..ranks as usize).map(|rank| read(rank).map(|bytes| &bytes[..]));
        let job = fingerprint(&all.collect::<Result<Vec<_>, _>>()?);
        let worker = CollNetWorker::join(settings, job, ranks as usize, rank as usize)?;
        // SAFETY: NCCL gives a place for the comm.
        unsafe { store(comm, into_raw(RequestQueue::comm(worker))) }
    })
}

unsafe extern "C" fn reduce_support(
    data_type: c_int,
    operator: c_int,
    supported: *mut c_int,
) -> Status {
    // SAFETY: NCCL gives a place for the answer.
    guard(|| unsafe { store(supported, reduction(data_type, operator).is_some().into()) })
}

unsafe extern "C" fn iallreduce(
    comm: *mut c_void,
    input: *mut c_void,
    output: *mut c_void,
    count: usize,
    data_type: c_int,
    operator: c_int,
    _input_region: *mut c_void,
    _output_region: *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    guard(|| {
        let (data_type, operator) = reduction(data_type, operator).ok_or_else(|| {
            PluginError::argument(format_args!(
                "cannot reduce type {data_type} by operator {operator}"
            ))
        })?;
        if count > MAX_REQUEST_BYTES / data_type.size() {
            return Err(PluginError::argument(format_args!(
                "{count} elements are too many at once"
            )));
        }
        if count > 0 && (input.is_null() || output.is_null()) {
            return Err(PluginError::argument("a buffer is null"));
        }
        let label = label(data_type, operator);
        let task = AllReduceTask { label, input: input.cast(), output: output.cast(), count };
        // SAFETY: the comm is open, and NCCL leaves both buffers alone until the request is done.
        unsafe { queue::post::<CollNetWorker>(comm, task, request) }
    })
}

/// Host memory needs no flush.
unsafe extern "C" fn iflush(
    _comm: *mut c_void,
    _data: *mut c_void,
    _size: c_int,
    _region: *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    // SAFETY: NCCL gives a place for the request.
    guard(|| unsafe { store(request, null_mut()) })
}
