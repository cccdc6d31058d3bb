//! Windows, and the one-sided calls on them.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use allring::{Call, DataType, Window};
use allring_base::lock;
use allring_cuda::is_pageable;

use crate::calls::Placement;
use crate::group::{self, AsyncJob, DeferredCall, HostStream};
use crate::handle::{self, NcclComm, NcclHandle};
use crate::memory::allocation_at;
use crate::operators::data_type;
use crate::status::{ApiStatus, NcclError, index, write_result};

pub(crate) struct RegisteredWindow {
    window: Window,
    start: usize,
    on_gpu: bool,
}

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
struct WaitDescription {
    count: c_int,
    peer: c_int,
    signal: c_int,
    context: c_int,
}

fn unregistered() -> NcclError {
    NcclError::argument("the window is not registered with this communicator")
}

fn is_on_gpu(nccl_comm: &NcclComm, pointer: *const c_void) -> bool {
    nccl_comm.device.is_some() && !is_pageable(pointer)
}

/// `options` are the call's signal index, context and flags. `make` is given the peer.
///
/// # Safety
/// The stream must be valid until the call has ended.
unsafe fn describe(
    nccl_comm: &Arc<NcclComm>,
    (peer, options): (c_int, [c_int; 3]),
    (on_gpu, stream): (bool, *mut c_void),
    make: impl FnOnce(usize) -> Call<'static>,
) -> Result<DeferredCall, NcclError> {
    if options != [0; 3] {
        return Err(NcclError::argument("the signal index, the context and the flags must be 0"));
    }
    let peer = index("peer", peer)?;
    let mut call = make(peer).called_from(allring_pystack::caller_without_gil());
    // SAFETY: the caller's requirements are the same.
    let host_stream = unsafe {
        if on_gpu {
            call = call.on_stream(stream);
        }
        nccl_comm
            .device
            .filter(|_| !on_gpu)
            .map(|device| HostStream::new(device, stream))
            .transpose()?
    };
    let (nccl_comm, stream) = (Arc::clone(nccl_comm), on_gpu.then_some(stream.addr()));
    Ok(DeferredCall { nccl_comm, call, copy: None, peer: Some(peer), stream, host_stream })
}

fn signals_on_gpu(nccl_comm: &NcclComm) -> bool {
    lock(&nccl_comm.records).signals_on_gpu.unwrap_or(nccl_comm.device.is_some())
}

export! {
    fn ncclCommWindowRegister(handle: NcclHandle, start: *mut c_void, bytes: usize, made: *mut NcclHandle, _flags: c_int) {
        let (nccl_comm, token) = (handle::find(handle)?, handle::fresh());
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(made, 0) }?;
        if start.is_null() || bytes == 0 {
            return Err(NcclError::argument("the buffer is null or empty"));
        }
        // SAFETY: as above.
        unsafe { write_result(made, token) }?;
        let (on_gpu, owner, start) = (is_on_gpu(&nccl_comm, start), allocation_at(start.addr()), start.expose_provenance());
        group::run_before_calls(nccl_comm, move |nccl_comm| {
            let placement = Placement { stream: on_gpu.then(std::ptr::null_mut) };
            let memory = (std::ptr::with_exposed_provenance(start), bytes);
            // SAFETY: the C caller vouches for the memory, until it is deregistered.
            let window = unsafe { nccl_comm.comm()?.register_window(placement.buffers(DataType::U8, [memory; 2])) }?;
            let (window, mut records) = (window.keeping(Box::new(owner)), lock(&nccl_comm.records));
            records.windows.insert(token, RegisteredWindow { window, start, on_gpu });
            records.signals_on_gpu = Some(on_gpu);
            Ok(())
        })
    }

    fn ncclCommWindowDeregister(handle: NcclHandle, token: NcclHandle) {
        let nccl_comm = handle::find(handle)?;
        if token == 0 {
            return Ok(ApiStatus::Done);
        }
        let work = Box::new(move |nccl_comm: Arc<NcclComm>| {
            let removed = lock(&nccl_comm.records).windows.remove(&token);
            removed.map(drop).ok_or_else(unregistered)
        });
        group::run_after_calls(AsyncJob { nccl_comm, work, synchronous: true })
    }

    fn ncclWinGetUserPtr(handle: NcclHandle, token: NcclHandle, start: *mut usize) {
        let found = lock(&handle::find(handle)?.records).windows.get(&token).map(|window| window.start);
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(start, found.or((token == 0).then_some(0)).ok_or_else(unregistered)?) }
    }

    fn ncclPutSignal(
        input: *const c_void,
        count: usize,
        code: c_int,
        peer: c_int,
        token: NcclHandle,
        offset: usize,
        signal: c_int,
        context: c_int,
        flags: c_uint,
        handle: NcclHandle,
        stream: *mut c_void,
    ) {
        group::post(handle::find(handle).and_then(|nccl_comm| {
            let records = lock(&nccl_comm.records);
            let RegisteredWindow { window, on_gpu, .. } = records.windows.get(&token).ok_or_else(unregistered)?;
            let on_gpu = if count == 0 { *on_gpu } else { is_on_gpu(&nccl_comm, input) };
            let placement = Placement { stream: on_gpu.then_some(stream) };
            // SAFETY: the C caller vouches for the input and the stream.
            unsafe {
                let buffers = placement.buffers(data_type(code)?, [(input, count), (std::ptr::null(), 0)]);
                let make = |peer| Call::put_signal(buffers, peer, window, offset);
                describe(&nccl_comm, (peer, [signal, context, flags as c_int]), (on_gpu, stream), make)
            }
        }))
    }

    fn ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: c_uint, handle: NcclHandle, stream: *mut c_void) {
        group::post(handle::find(handle).and_then(|nccl_comm| {
            let place = (signals_on_gpu(&nccl_comm), stream);
            // SAFETY: the C caller vouches for the stream.
            unsafe { describe(&nccl_comm, (peer, [signal, context, flags as c_int]), place, Call::signal) }
        }))
    }

    fn ncclWaitSignal(count: c_int, descriptions: *const WaitDescription, handle: NcclHandle, stream: *mut c_void) {
        group::post_all(handle::find(handle).and_then(|nccl_comm| {
            let (count, place) = (index("number of descriptions", count)?, (signals_on_gpu(&nccl_comm), stream));
            if descriptions.is_null() && count > 0 {
                return Err(NcclError::argument("the descriptions are null"));
            }
            // SAFETY: the C caller vouches for that many descriptions, and for the stream.
            let wait = |number| unsafe {
                let WaitDescription { count, peer, signal, context } = descriptions.add(number).read();
                let count = index("count of signals", count)?;
                describe(&nccl_comm, (peer, [signal, context, 0]), place, |peer| Call::wait_signal(peer, count))
            };
            (0..count).map(wait).collect()
        }))
    }
}
