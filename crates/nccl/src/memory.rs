//! Allocation and registration. Every kind of memory works unregistered, so a buffer's registration is only a record.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use allring::{CudaBuffer, SharedBuffer};
use allring_base::lock;
use allring_os::fork::PerProcess;

use crate::handle::{self, NcclHandle};
use crate::init::current_device;
use crate::status::{NcclError, write_result};

/// A window has a reference too, so memory that is freed first stays until that is deregistered.
type Allocation = Arc<dyn Any + Send + Sync>;

/// Each with its size, by address.
static ALLOCATIONS: PerProcess<Mutex<BTreeMap<usize, (Allocation, usize)>>> = PerProcess::new();

fn allocate(bytes: usize) -> Result<*mut c_void, NcclError> {
    let (start, allocation): (_, Allocation) = match current_device() {
        Some(device) => {
            CudaBuffer::new(device, bytes).map(|buffer| (buffer.start(), Arc::new(buffer) as _))?
        }
        None => SharedBuffer::<u8>::zeroed(bytes)
            .map(|mut buffer| (buffer.as_mut_ptr().cast(), Arc::new(buffer) as _))?,
    };
    lock(ALLOCATIONS.get()).insert(start.addr(), (allocation, bytes));
    Ok(start)
}

/// The memory from `ncclMemAlloc` that holds `address`.
pub(crate) fn allocation_at(address: usize) -> Option<Allocation> {
    let allocations = lock(ALLOCATIONS.get());
    let (start, (allocation, bytes)) = allocations.range(..=address).next_back()?;
    (address - start < *bytes).then(|| Arc::clone(allocation))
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
}
