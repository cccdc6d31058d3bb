//! What crosses to NCCL: statuses, log lines and objects.

use std::ffi::{CString, c_int, c_ulong, c_void};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use allring_base::logging::printable;
use allring_base::variables::{self, parse_switch};
use allring_base::{ErrorKind, InternalError, lock};
use allring_plugin_abi::{LOG_INFO, LOG_WARN, Logger, Status};

/// `NCCL_INIT | NCCL_NET`.
const SUBSYSTEMS: c_ulong = 0x11;

static LOGGER: Mutex<Option<Logger>> = Mutex::new(None);

#[derive(Clone)]
pub(crate) struct PluginError {
    status: Status,
    cause: String,
}

impl PluginError {
    pub(crate) fn new(status: Status, cause: impl Display) -> Self {
        Self { status, cause: cause.to_string() }
    }

    pub(crate) fn argument(cause: impl Display) -> Self {
        Self::new(Status::INVALID_ARGUMENT, cause)
    }

    pub(crate) fn system(action: impl Display, error: impl Display) -> Self {
        Self::new(Status::SYSTEM_ERROR, format_args!("{action}: {error}"))
    }
}

impl From<InternalError> for PluginError {
    fn from(fault: InternalError) -> Self {
        let status = match fault.kind {
            ErrorKind::Configuration => Status::INVALID_USAGE,
            _ => Status::SYSTEM_ERROR,
        };
        Self::new(status, fault)
    }
}

pub(crate) fn refuse_encryption() -> Result<(), PluginError> {
    let text = "ALLRING_ENCRYPT is set, but neither this plugin nor NCCL's sockets encrypt: use allring's libnccl";
    match variables::ENCRYPT.read(parse_switch)? {
        Some(true) => Err(PluginError::new(Status::INVALID_USAGE, text)),
        _ => Ok(()),
    }
}

pub(crate) fn set_logger(logger: Logger) {
    *lock(&LOGGER) = Some(logger);
}

pub(crate) fn log_info(message: impl Display) {
    log(LOG_INFO, message);
}

fn log(level: c_int, message: impl Display) {
    let line = CString::new(printable(&format!("NET/allring: {message}")));
    let logger = *lock(&LOGGER);
    if let (Some(logger), Ok(line)) = (logger, line) {
        // SAFETY: the strings are terminated, and the format takes one.
        unsafe { logger(level, SUBSYSTEMS, c"allring".as_ptr(), 0, c"%s".as_ptr(), line.as_ptr()) };
    }
}

/// Runs the body of a table's function. A failure or a panic becomes a warning and a status.
pub(crate) fn guard(body: impl FnOnce() -> Result<(), PluginError>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(PluginError::new(Status::INTERNAL_ERROR, format_args!("the plugin panicked: {text}")))
    });
    match outcome {
        Ok(()) => Status::SUCCESS,
        Err(PluginError { status, cause }) => {
            log(LOG_WARN, cause);
            status
        }
    }
}

/// Stores a result for NCCL.
///
/// # Safety
/// `out` must be null or writable. It need not be aligned.
pub(crate) unsafe fn store<T>(out: *mut T, value: T) -> Result<(), PluginError> {
    if out.is_null() {
        return Err(PluginError::argument("the place for a result is null"));
    }
    // SAFETY: the caller vouches for it.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

/// Gives NCCL an object to keep until it calls [`close`].
pub(crate) fn into_raw<T>(object: T) -> *mut c_void {
    Box::into_raw(Box::new(object)).cast()
}

/// # Safety
/// `object` must be null, or a `T` from [`into_raw`] that stays open for `'a`.
pub(crate) unsafe fn borrow<'a, T>(object: *mut c_void) -> Result<&'a T, PluginError> {
    // SAFETY: the caller vouches for it.
    unsafe { object.cast::<T>().as_ref() }.ok_or_else(|| PluginError::argument("an object is null"))
}

/// # Safety
/// `object` must be null, or a `T` from [`into_raw`] that is not used again.
pub(crate) unsafe extern "C" fn close<T>(object: *mut c_void) -> Status {
    guard(|| {
        if !object.is_null() {
            // SAFETY: the caller vouches for it.
            drop(unsafe { Box::from_raw(object.cast::<T>()) });
        }
        Ok(())
    })
}

/// Closes an object that holds nothing.
pub(crate) extern "C" fn close_nothing(_: *mut c_void) -> Status {
    Status::SUCCESS
}
