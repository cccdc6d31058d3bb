//! Making and ending communicators. A handle is a number that is never reused, so a stale one is an error.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allring::{Communicator, Options, UniqueId};
use allring_control::lock;

use crate::status::{Failure, give, guard};

pub(crate) type Handle = usize;

pub(crate) struct Member {
    pub comm: Communicator,
    device: usize,
}

/// The last handle given out, and those that are in use.
static MEMBERS: Mutex<(Handle, BTreeMap<Handle, Arc<Member>>)> = Mutex::new((0, BTreeMap::new()));

fn register(comm: Communicator, device: usize) -> Handle {
    let (last, members) = &mut *lock(&MEMBERS);
    *last += 1;
    members.insert(*last, Arc::new(Member { comm, device }));
    *last
}

pub(crate) fn find(handle: Handle) -> Result<Arc<Member>, Failure> {
    lock(&MEMBERS)
        .1
        .get(&handle)
        .cloned()
        .ok_or_else(|| Failure::argument("the communicator is null or destroyed"))
}

#[repr(C)]
struct Id([u8; 128]);

/// The start of `ncclConfig_t`, which every version has.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

unsafe fn check_config(config: *const Config) -> Result<(), Failure> {
    // SAFETY: the caller vouches for a pointer that is not null.
    match unsafe { config.as_ref() } {
        Some(config) if config.magic != 0xcafe_beef => {
            Err(Failure::argument("the config was not initialised"))
        }
        Some(config) if config.blocking == 0 => {
            Err(Failure::usage("allring lacks non-blocking communicators"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn index(name: &str, value: c_int) -> Result<usize, Failure> {
    usize::try_from(value).map_err(|_| Failure::argument(format!("the {name} is {value}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut Id) -> c_int {
    // SAFETY: the C caller vouches for the pointer.
    guard(|| unsafe { give(id, Id(UniqueId::new()?.to_bytes())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    made: *mut Handle,
    size: c_int,
    id: Id,
    rank: c_int,
    config: *const Config,
) -> c_int {
    guard(|| {
        // SAFETY: the C caller vouches for the pointers.
        unsafe { give(made, 0).and(check_config(config)) }?;
        let device = allring_cuda::current_device()?;
        let mut options = Options::new().cuda_device(device);
        // As in NCCL, there is no deadline unless the user sets one.
        if std::env::var_os("ALLRING_TIMEOUT")
            .is_none_or(|value| value.as_encoded_bytes().trim_ascii().is_empty())
        {
            options = options.timeout(Duration::MAX);
        }
        let comm = Communicator::new_with(
            &UniqueId::from_bytes(&id.0)?,
            index("rank", rank)?,
            index("size", size)?,
            &options,
        )?;
        // SAFETY: as above.
        unsafe { give(made, register(comm, device)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    made: *mut Handle,
    size: c_int,
    id: Id,
    rank: c_int,
) -> c_int {
    // SAFETY: the conditions are the same.
    unsafe { ncclCommInitRankConfig(made, size, id, rank, std::ptr::null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    handle: Handle,
    colour: c_int,
    key: c_int,
    made: *mut Handle,
    config: *const Config,
) -> c_int {
    guard(|| {
        // SAFETY: the C caller vouches for the pointers.
        unsafe { give(made, 0).and(check_config(config)) }?;
        let parent = find(handle)?;
        let child = parent.comm.split(u32::try_from(colour).ok(), key.into())?;
        // SAFETY: as above.
        unsafe { give(made, child.map_or(0, |comm| register(comm, parent.device))) }
    })
}

/// Runs `last` on a communicator and forgets it. A null handle is accepted.
fn end(handle: Handle, last: fn(&Communicator)) -> c_int {
    guard(|| {
        if handle != 0 {
            let member = find(handle)?;
            lock(&MEMBERS).1.remove(&handle);
            last(&member.comm);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: Handle) -> c_int {
    end(handle, |_| {})
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: Handle) -> c_int {
    end(handle, Communicator::abort)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(handle: Handle) -> c_int {
    guard(|| if handle == 0 { Ok(()) } else { Ok(find(handle)?.comm.synchronize()?) })
}

macro_rules! queries {
    ($($name:ident = $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(handle: Handle, result: *mut c_int) -> c_int {
            let answer: fn(&Member) -> c_int = $answer;
            // SAFETY: the C caller vouches for the pointer.
            guard(|| unsafe { give(result, answer(&*find(handle)?)) })
        }
    )*};
}

queries! {
    ncclCommCount = |member| member.comm.size() as c_int;
    ncclCommUserRank = |member| member.comm.rank() as c_int;
    ncclCommCuDevice = |member| member.device as c_int;
    ncclCommGetAsyncError = |member| guard(|| Ok(member.comm.check()?));
}

/// Registering is a hint, and nothing here needs it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRegister(
    handle: Handle,
    buffer: *mut c_void,
    _: usize,
    token: *mut *mut c_void,
) -> c_int {
    // SAFETY: the C caller vouches for the pointer.
    guard(|| find(handle).and_then(|_| unsafe { give(token, buffer) }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(handle: Handle, _token: *mut c_void) -> c_int {
    guard(|| find(handle).map(drop))
}
