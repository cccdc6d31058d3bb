//! Allocation and registration. Every kind of memory works unregistered, so a registration is only a record.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use allring_base::{InternalError, lock};
use allring_cuda::Gpu;
use allring_cuda::toolkit::{Buffer, Stream};
use allring_os::fork::PerProcess;
use allring_transport::shm::SharedPages;

use crate::handle::{self, NcclHandle};
use crate::init::current_device;
use crate::status::{NcclError, write_result};

enum Allocation {
    Device(Buffer),
    Host(SharedPages),
}

static ALLOCATIONS: PerProcess<Mutex<BTreeMap<usize, Allocation>>> = PerProcess::new();

fn allocate(bytes: usize) -> Result<*mut c_void, InternalError> {
    let allocation = match current_device() {
        Some(device) => Allocation::Device(Stream::new(Gpu::get(device)?)?.allocate(bytes)?),
        None => Allocation::Host(SharedPages::new(bytes).map_err(|error| {
            InternalError::system(format_args!("allocating {bytes} bytes"), error)
        })?),
    };
    let start = match &allocation {
        Allocation::Device(buffer) => buffer.start(),
        Allocation::Host(pages) => pages.start().cast(),
    };
    lock(ALLOCATIONS.get()).insert(start.addr(), allocation);
    Ok(start)
}

fn unregistered() -> NcclError {
    NcclError::argument("it is not registered with this communicator")
}

export! {
    fn ncclMemAlloc(start: *mut *mut c_void, bytes: usize) {
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(start, std::ptr::null_mut()) }?;
        // SAFETY: as above.
        if bytes == 0 { Ok(()) } else { unsafe { write_result(start, allocate(bytes)?) } }
    }

    fn ncclMemFree(start: *mut c_void) {
        let allocation = lock(ALLOCATIONS.get()).remove(&start.addr());
        match allocation.is_some() || start.is_null() {
            true => Ok(()),
            false => Err(NcclError::argument("the memory is not from ncclMemAlloc, or is already free")),
        }
    }

    fn ncclCommRegister(
        handle: NcclHandle,
        start: *mut c_void,
        bytes: usize,
        token: *mut NcclHandle,
    ) {
        let (nccl_comm, fresh) = (handle::find(handle)?, handle::fresh());
        if start.is_null() && bytes > 0 {
            return Err(NcclError::argument("the buffer is null"));
        }
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(token, fresh) }?;
        lock(&nccl_comm.records).registered.insert(fresh);
        Ok(())
    }

    fn ncclCommDeregister(handle: NcclHandle, token: NcclHandle) {
        let known = handle::with(handle, |nccl_comm| lock(&nccl_comm.records).registered.remove(&token))?;
        if token == 0 || known { Ok(()) } else { Err(unregistered()) }
    }

    /// A window is a pointer to device memory, which clients' kernels follow. So, as NCCL does where it has no
    /// symmetric memory, this succeeds with a null one.
    fn ncclCommWindowRegister(
        handle: NcclHandle,
        start: *mut c_void,
        bytes: usize,
        window: *mut NcclHandle,
        _flags: c_int,
    ) {
        handle::find(handle)?;
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(window, 0) }?;
        if start.is_null() || bytes == 0 { Err(NcclError::argument("the buffer is null or empty")) } else { Ok(()) }
    }

    fn ncclCommWindowDeregister(handle: NcclHandle, window: NcclHandle) {
        handle::find(handle)?;
        if window == 0 { Ok(()) } else { Err(unregistered()) }
    }

    fn ncclWinGetUserPtr(handle: NcclHandle, _window: NcclHandle, start: *mut *mut c_void) {
        handle::find(handle)?;
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(start, std::ptr::null_mut()) }
    }
}
