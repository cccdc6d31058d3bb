//! The net table: one-way TCP connections that carry host memory.

mod setup;
mod stream;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use allring_base::lock;
use allring_plugin_abi::{CommConfig, Handle, Logger, NetV11, Profiler, Status};
use setup::NetListener;
use stream::{NetSocket, SocketTransfer};

use crate::boundary::{
    PluginError, borrow, close, close_nothing, guard, into_raw, refuse_encryption, set_logger,
    store,
};
use crate::device::{self, NetDevice};
use crate::queue::{self, Comm, RequestQueue};

pub(crate) const fn table<P: From<&'static NetDevice>, const N: usize>() -> NetV11<P, N> {
    NetV11 {
        name: device::PLUGIN_NAME.as_ptr(),
        init: Some(init),
        devices: Some(devices),
        get_properties: Some(device::get_properties),
        listen: Some(listen),
        connect: Some(connect),
        accept: Some(accept),
        reg_mr: Some(device::register),
        reg_mr_dma_buf: None,
        dereg_mr: Some(device::deregister),
        isend: Some(isend),
        irecv: Some(irecv),
        iflush: Some(iflush),
        test: Some(queue::test::<NetSocket>),
        close_send: Some(close::<Comm<NetSocket>>),
        close_recv: Some(close::<Comm<NetSocket>>),
        close_listen: Some(close::<Mutex<NetListener>>),
        get_device_mr: None,
        irecv_consumed: None,
        make_v_device: None,
        finalize: Some(close_nothing),
        set_net_attr: None,
    }
}

unsafe extern "C" fn init(
    context: *mut *mut c_void,
    _comm_id: u64,
    _config: *mut CommConfig,
    logger: Logger,
    _profiler: Option<Profiler>,
) -> Status {
    guard(|| {
        set_logger(logger);
        // SAFETY: NCCL gives a place for the context.
        unsafe { store(context, null_mut()) }?;
        refuse_encryption()?;
        NetDevice::get(0).map(drop)
    })
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL gives a place for the count.
    guard(|| unsafe { store(count, 1) })
}

unsafe extern "C" fn listen(
    _context: *mut c_void,
    device: c_int,
    handle: *mut Handle,
    listener: *mut *mut c_void,
) -> Status {
    guard(|| {
        let (opened, listen_handle) = NetListener::open(NetDevice::get(device)?.ip)?;
        // SAFETY: NCCL gives places for both.
        unsafe {
            store(handle, listen_handle)
                .and_then(|()| store(listener, into_raw(Mutex::new(opened))))
        }
    })
}

fn comm_into_raw(stream: Option<NetSocket>) -> *mut c_void {
    stream.map_or(null_mut(), |stream| into_raw(RequestQueue::comm(stream)))
}

unsafe extern "C" fn connect(
    _context: *mut c_void,
    _device: c_int,
    handle: *mut Handle,
    comm: *mut *mut c_void,
    _offload: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: NCCL gives a whole handle, though not an aligned one.
        let stream = setup::poll_connect(unsafe { borrow::<[u8; Handle::LEN]>(handle.cast()) }?)?;
        // SAFETY: NCCL gives a place for the comm.
        unsafe { store(comm, comm_into_raw(stream)) }
    })
}

unsafe extern "C" fn accept(
    listener: *mut c_void,
    comm: *mut *mut c_void,
    _offload: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the listener comes from `listen`, and is open.
        let stream = lock(unsafe { borrow::<Mutex<NetListener>>(listener) }?).accept()?;
        // SAFETY: NCCL gives a place for the comm.
        unsafe { store(comm, comm_into_raw(stream)) }
    })
}

/// Tags choose among the buffers of one receive, so with one buffer they say nothing.
unsafe extern "C" fn isend(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    _tag: c_int,
    _region: *mut c_void,
    _profile: *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    // SAFETY: the comm is open, and NCCL leaves the data alone until the request is done.
    guard(|| unsafe {
        queue::post::<NetSocket>(comm, SocketTransfer::send(data.cast(), size)?, request)
    })
}

unsafe extern "C" fn irecv(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    _tags: *mut c_int,
    _regions: *mut *mut c_void,
    _profiles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    guard(|| {
        if count != 1 || data.is_null() || sizes.is_null() {
            return Err(PluginError::argument("a receive takes exactly one buffer"));
        }
        // SAFETY: each array has one element.
        let (data, capacity) = unsafe { (*data, *sizes) };
        let transfer = SocketTransfer::receive(data.cast(), capacity)?;
        // SAFETY: the comm is open, and NCCL keeps the buffer until the request is done.
        unsafe { queue::post::<NetSocket>(comm, transfer, request) }
    })
}

/// Host memory needs no flush.
unsafe extern "C" fn iflush(
    _comm: *mut c_void,
    _count: c_int,
    _data: *mut *mut c_void,
    _sizes: *mut c_int,
    _regions: *mut *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    // SAFETY: NCCL gives a place for the request.
    guard(|| unsafe { store(request, null_mut()) })
}
