//! The net table: one-way TCP connections that carry host memory.

mod setup;
mod stream;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use allring_control::lock;
use allring_plugin_abi::{CommConfig, Handle, Logger, NetV11, Profiler, Status};
use setup::Listener;
use stream::{Stream, Transfer};

use crate::boundary::{Failure, borrow, close, close_nothing, guard, lend, set_logger, store};
use crate::device::{self, Device};
use crate::queue::{self, Comm, Queue};

pub(crate) const fn table<P: From<&'static Device>, const N: usize>() -> NetV11<P, N> {
    NetV11 {
        name: crate::NAME.as_ptr(),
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
        test: Some(queue::test::<Stream>),
        close_send: Some(close::<Comm<Stream>>),
        close_recv: Some(close::<Comm<Stream>>),
        close_listen: Some(close::<Mutex<Listener>>),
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
        Device::get(0).map(drop)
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
        let (opened, invitation) = Listener::open(Device::get(device)?.ip)?;
        // SAFETY: NCCL gives places for both.
        unsafe {
            store(handle, invitation).and_then(|()| store(listener, lend(Mutex::new(opened))))
        }
    })
}

fn lend_comm(stream: Option<Stream>) -> *mut c_void {
    stream.map_or(null_mut(), |stream| lend(Queue::comm(stream)))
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
        let stream = setup::dial(unsafe { borrow::<[u8; Handle::LEN]>(handle.cast()) }?)?;
        // SAFETY: NCCL gives a place for the comm.
        unsafe { store(comm, lend_comm(stream)) }
    })
}

unsafe extern "C" fn accept(
    listener: *mut c_void,
    comm: *mut *mut c_void,
    _offload: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the listener comes from `listen`, and is open.
        let stream = lock(unsafe { borrow::<Mutex<Listener>>(listener) }?).accept()?;
        // SAFETY: NCCL gives a place for the comm.
        unsafe { store(comm, lend_comm(stream)) }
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
    guard(|| unsafe { queue::post::<Stream>(comm, Transfer::send(data.cast(), size)?, request) })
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
            return Err(Failure::argument("a receive takes exactly one buffer"));
        }
        // SAFETY: each array has one element.
        let (data, room) = unsafe { (*data, *sizes) };
        let transfer = Transfer::receive(data.cast(), room)?;
        // SAFETY: the comm is open, and NCCL keeps the buffer until the request is done.
        unsafe { queue::post::<Stream>(comm, transfer, request) }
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
