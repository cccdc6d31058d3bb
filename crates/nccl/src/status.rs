//! Result codes, the last error, and the boundary that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use allring::{ErrorKind, Logging};
use allring_base::logging::printable;
use allring_base::{lock, log};
use allring_os::fork::PerProcess;

/// 2.31.0, the release that added the collectives' `Config` forms.
const VERSION: c_int = 23_100;

const SUCCESS: c_int = 0;
const CUDA_ERROR: c_int = 1;
const SYSTEM_ERROR: c_int = 2;
const INTERNAL_ERROR: c_int = 3;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;
const TIMEOUT: c_int = 8;

#[derive(Clone)]
pub(crate) struct NcclError {
    code: c_int,
    text: String,
    /// Whether the `allring` crate has had its chance to log it.
    logged: bool,
}

pub(crate) type ApiResult = Result<ApiStatus, NcclError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApiStatus {
    Done,
    Pending,
}

impl From<()> for ApiStatus {
    fn from((): ()) -> Self {
        Self::Done
    }
}

impl NcclError {
    pub(crate) fn argument(text: impl Into<String>) -> Self {
        Self { code: INVALID_ARGUMENT, text: text.into(), logged: false }
    }

    pub(crate) fn usage(text: impl Into<String>) -> Self {
        Self { code: INVALID_USAGE, text: text.into(), logged: false }
    }

    fn of(kind: ErrorKind, text: String, logged: bool) -> Self {
        let code = match kind {
            ErrorKind::Cuda => CUDA_ERROR,
            ErrorKind::System => SYSTEM_ERROR,
            ErrorKind::InvalidArgument => INVALID_ARGUMENT,
            ErrorKind::Configuration | ErrorKind::Unsupported | ErrorKind::Mismatch => {
                INVALID_USAGE
            }
            ErrorKind::Timeout => TIMEOUT,
            _ => REMOTE_ERROR,
        };
        Self { code, text, logged }
    }
}

/// Leaves out the caller's line, which is ours.
impl From<allring::Error> for NcclError {
    fn from(error: allring::Error) -> Self {
        Self::of(error.kind(), error.headline(), true)
    }
}

impl From<allring_base::InternalError> for NcclError {
    fn from(fault: allring_base::InternalError) -> Self {
        Self::of(fault.kind, fault.text, false)
    }
}

static LAST_ERROR: PerProcess<Mutex<String>> = PerProcess::new();

/// Converts a result to its code, and keeps a failure's text.
pub(crate) fn report(result: ApiResult) -> c_int {
    match result {
        Ok(ApiStatus::Done) => SUCCESS,
        Ok(ApiStatus::Pending) => IN_PROGRESS,
        Err(NcclError { code, text, .. }) => {
            *lock(LAST_ERROR.get()) = format!("allring: {}", printable(&text));
            code
        }
    }
}

#[inline(always)]
pub(crate) fn catch_panic<T>(body: impl FnOnce() -> Result<T, NcclError>) -> Result<T, NcclError> {
    let panicked =
        |_| Err(NcclError { code: INTERNAL_ERROR, text: "it panicked".into(), logged: false });
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
}

/// Runs the body of the entry point `name`, and returns its result code.
#[inline(always)]
pub(crate) fn guard<T: Into<ApiStatus>>(
    name: &str,
    body: impl FnOnce() -> Result<T, NcclError>,
) -> c_int {
    match catch_panic(body).map(Into::into) {
        Ok(ApiStatus::Done) => SUCCESS,
        other => report(other.map_err(|failure| logged(name, failure))),
    }
}

#[cold]
fn logged(name: &str, mut failure: NcclError) -> NcclError {
    if !failure.logged {
        failure.text = format!("{name}: {}", failure.text);
        if allring_base::logging::level_was_chosen() {
            log!(Warn, Init, None, "{}", failure.text);
        }
    }
    failure
}

/// Stores a result where the caller asked for it.
///
/// # Safety
/// `to` must be null or writable.
pub(crate) unsafe fn write_result<T>(to: *mut T, value: T) -> Result<(), NcclError> {
    if to.is_null() {
        return Err(NcclError::argument("a pointer for a result is null"));
    }
    // SAFETY: the caller vouches for a pointer that is not null.
    unsafe { to.write_unaligned(value) };
    Ok(())
}

pub(crate) fn index(name: &str, value: c_int) -> Result<usize, NcclError> {
    usize::try_from(value).map_err(|_| NcclError::argument(format!("the {name} is {value}")))
}

export! {
    fn ncclGetVersion(version: *mut c_int) {
        // A bad variable is for init to report.
        let _ = allring_base::logging::ensure_configured();
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(version, VERSION) }
    }
}

export_with_pnccl! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let text = match code {
            SUCCESS => c"no error",
            CUDA_ERROR => c"a CUDA call failed",
            SYSTEM_ERROR => c"a system call failed",
            INTERNAL_ERROR => c"internal error",
            INVALID_ARGUMENT => c"invalid argument",
            INVALID_USAGE => c"invalid usage",
            REMOTE_ERROR => c"a rank failed or gave up",
            IN_PROGRESS => c"still in progress",
            TIMEOUT => c"timed out",
            _ => c"unknown result code",
        };
        text.as_ptr()
    }
}

export_with_pnccl! {
    /// The text stays valid until the same thread asks again and finds that it has changed.
    fn ncclGetLastError(_handle: *const c_void) -> *const c_char {
        thread_local!(static COPY: RefCell<CString> = RefCell::default());
        let text = CString::new(&**lock(LAST_ERROR.get())).unwrap_or_default();
        let keep = |copy: &RefCell<CString>| {
            let mut copy = copy.borrow_mut();
            if *copy != text {
                *copy = text;
            }
            copy.as_ptr()
        };
        COPY.try_with(keep).unwrap_or(c"".as_ptr())
    }
}

export_with_pnccl! {
    fn ncclResetDebugInit() -> () {
        reset_logging();
    }
}

/// NCCL exports this name too, with no `pnccl` alias.
#[unsafe(export_name = "ncclResetDebugInitInternal")]
extern "C" fn reset_logging() {
    guard("ncclResetDebugInit", || Ok(Logging::new().apply()?));
}
