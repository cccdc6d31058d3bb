//! Allocation and registration. Every kind of memory works unregistered, so a registration is only a record.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use allring_control::lock;
use allring_cuda::Gpu;
use allring_cuda::toolkit::{Buffer, Stream};
use allring_plan::Fault;

use crate::handle::{self, Handle};
use crate::making::current_device;
use crate::status::{Failure, give};

/// The window flags of NCCL 2.32.
const WINDOW_FLAGS: c_int = 0xf;

#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "only the C caller uses it")] [u8; 4096]);

enum Allocation {
    Device(Buffer),
    Host(Vec<Page>),
}

static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

fn allocate(bytes: usize) -> Result<*mut c_void, Fault> {
    let mut allocation = match current_device() {
        Some(device) => Allocation::Device(Stream::new(Gpu::get(device)?)?.allocate(bytes)?),
        None => {
            let mut pages = Vec::new();
            let reserved = pages.try_reserve_exact(bytes.div_ceil(size_of::<Page>()));
            reserved
                .map_err(|error| Fault::system(format_args!("allocating {bytes} bytes"), error))?;
            Allocation::Host(pages)
        }
    };
    let start = match &mut allocation {
        Allocation::Device(buffer) => buffer.start(),
        Allocation::Host(pages) => pages.as_mut_ptr().cast(),
    };
    lock(&ALLOCATIONS).insert(start.addr(), allocation);
    Ok(start)
}

/// # Safety
/// `token` must be null or writable.
unsafe fn register(
    handle: Handle,
    start: *mut c_void,
    bytes: usize,
    token: *mut Handle,
) -> Result<(), Failure> {
    let (member, fresh) = (handle::find(handle)?, handle::fresh());
    if start.is_null() && bytes > 0 {
        return Err(Failure::argument("the buffer is null"));
    }
    // SAFETY: the caller's requirements are the same.
    unsafe { give(token, fresh) }?;
    lock(&member.records).registered.insert(fresh, start.expose_provenance());
    Ok(())
}

fn unregistered() -> Failure {
    Failure::argument("it is not registered with this communicator")
}

fn deregister(handle: Handle, token: Handle) -> Result<(), Failure> {
    let known = handle::with(handle, |member| lock(&member.records).registered.remove(&token))?;
    if token == 0 || known.is_some() { Ok(()) } else { Err(unregistered()) }
}

export! {
    fn ncclMemAlloc(start: *mut *mut c_void, bytes: usize) {
        // SAFETY: the C caller vouches for the pointer.
        unsafe { give(start, std::ptr::null_mut()) }?;
        // SAFETY: as above.
        if bytes == 0 { Ok(()) } else { unsafe { give(start, allocate(bytes)?) } }
    }

    fn ncclMemFree(start: *mut c_void) {
        let allocation = lock(&ALLOCATIONS).remove(&start.addr());
        match allocation.is_some() || start.is_null() {
            true => Ok(()),
            false => Err(Failure::argument("the memory is not from ncclMemAlloc, or is already free")),
        }
    }

    fn ncclCommRegister(handle: Handle, start: *mut c_void, bytes: usize, token: *mut Handle) {
        // SAFETY: the C caller vouches for the pointer.
        unsafe { register(handle, start, bytes, token) }
    }

    fn ncclCommDeregister(handle: Handle, token: Handle) {
        deregister(handle, token)
    }

    fn ncclCommWindowRegister(handle: Handle, start: *mut c_void, bytes: usize, window: *mut Handle, flags: c_int) {
        if flags & !WINDOW_FLAGS != 0 {
            return Err(Failure::argument(format!("the window flags are {flags:#x}")));
        }
        // SAFETY: the C caller vouches for the pointer.
        unsafe { register(handle, start, bytes, window) }
    }

    fn ncclCommWindowDeregister(handle: Handle, window: Handle) {
        deregister(handle, window)
    }

    fn ncclWinGetUserPtr(handle: Handle, window: Handle, start: *mut usize) {
        let known = handle::with(handle, |member| lock(&member.records).registered.get(&window).copied())?;
        // SAFETY: the C caller vouches for the pointer.
        unsafe { give(start, known.ok_or_else(unregistered)?) }
    }
}
