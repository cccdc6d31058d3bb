//! The binary interface of NCCL's network plugins, versions 6 to 12. A plugin exports the table of
//! version N as `ncclNetPlugin_vN`.
#![forbid(unsafe_code)]

pub mod collnet;
pub mod functions;
mod properties;
mod tables;

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::fmt;

pub use properties::*;
pub use tables::*;

/// `ncclResult_t`. It is no enum, since a plugin can return any number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            0 => "ncclSuccess",
            1 => "ncclUnhandledCudaError",
            2 => "ncclSystemError",
            3 => "ncclInternalError",
            4 => "ncclInvalidArgument",
            5 => "ncclInvalidUsage",
            6 => "ncclRemoteError",
            7 => "ncclInProgress",
            code => return write!(formatter, "code {code}"),
        })
    }
}

/// What `listen` writes and the other end's `connect` reads. `connect` may keep its state here
/// between calls.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub struct Handle(pub [u8; Handle::LEN]);

impl Handle {
    pub const LEN: usize = 128;
}

/// Host memory, as a bit of `ptr_support` and as the kind of memory to register.
pub const PTR_HOST: c_int = 1;

pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const LOG_ABORT: c_int = 4;
pub const LOG_TRACE: c_int = 5;

pub type Logger = unsafe extern "C" fn(
    level: c_int,
    subsystems: c_ulong,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

pub type Profiler = unsafe extern "C" fn(
    event: *mut *mut c_void,
    kind: c_int,
    parent: *mut c_void,
    plugin_id: i64,
    details: *mut c_void,
) -> Status;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

impl CommConfig {
    pub const UNDEFINED: Self = Self { traffic_class: -1 };
}

/// The sizes that NCCL's headers give.
#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<NetV6>() == 136 && size_of::<PropertiesV6>() == 48);
    assert!(size_of::<NetV7>() == 152 && size_of::<PropertiesV7>() == 56);
    assert!(size_of::<NetV8>() == 152 && size_of::<PropertiesV8>() == 64);
    assert!(size_of::<NetV9>() == 160 && size_of::<PropertiesV9>() == 104);
    assert!(size_of::<NetV10>() == 160);
    assert!(size_of::<NetV11>() == 176 && size_of::<PropertiesV11>() == 112);
    assert!(size_of::<NetV12>() == 176 && size_of::<PropertiesV12>() == 128);
};
