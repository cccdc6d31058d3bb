//! Result codes, and the boundary that no panic crosses.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use allring::ErrorKind;
use allring_control::lock;

/// 2.18.0, the release that added `ncclCommSplit`, which is the newest function that works here.
const VERSION: c_int = 21_800;

const CUDA_ERROR: c_int = 1;
const SYSTEM_ERROR: c_int = 2;
const INTERNAL_ERROR: c_int = 3;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;

pub(crate) struct Failure(c_int, String);

impl Failure {
    pub(crate) fn argument(text: impl Into<String>) -> Self {
        Self(INVALID_ARGUMENT, text.into())
    }

    pub(crate) fn usage(text: impl Into<String>) -> Self {
        Self(INVALID_USAGE, text.into())
    }

    fn of(kind: ErrorKind, text: String) -> Self {
        let code = match kind {
            ErrorKind::Cuda => CUDA_ERROR,
            ErrorKind::System => SYSTEM_ERROR,
            ErrorKind::InvalidArgument => INVALID_ARGUMENT,
            ErrorKind::Configuration | ErrorKind::Unsupported | ErrorKind::Mismatch => {
                INVALID_USAGE
            }
            _ => REMOTE_ERROR,
        };
        Self(code, text)
    }
}

impl From<allring::Error> for Failure {
    fn from(error: allring::Error) -> Self {
        Self::of(error.kind(), format!("{} failed: {}", error.operation(), error.reason()))
    }
}

impl From<allring_plan::Fault> for Failure {
    fn from(fault: allring_plan::Fault) -> Self {
        Self::of(fault.kind, fault.text)
    }
}

static LAST_ERROR: Mutex<&CStr> = Mutex::new(c"");

/// Runs the body of an entry point, and returns its result code.
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    // Callers keep the pointers that they are given, so each distinct text is kept for good.
    static TEXTS: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());
    let panicked = |_| Err(Failure(INTERNAL_ERROR, "allring panicked".into()));
    let Err(Failure(code, text)) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
    else {
        return 0;
    };
    let (text, mut texts) =
        (CString::new(text.replace('\0', " ")).unwrap_or_default(), lock(&TEXTS));
    let kept = texts.get(&*text).copied().unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    texts.insert(kept);
    *lock(&LAST_ERROR) = kept;
    code
}

/// Stores a result where the caller asked for it.
pub(crate) unsafe fn give<T>(to: *mut T, value: T) -> Result<(), Failure> {
    if to.is_null() {
        return Err(Failure::argument("a pointer for a result is null"));
    }
    // SAFETY: the caller vouches for a pointer that is not null.
    unsafe { to.write_unaligned(value) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> c_int {
    // SAFETY: the C caller vouches for the pointer.
    guard(|| unsafe { give(version, VERSION) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let text = match code {
        0 => c"no error",
        CUDA_ERROR => c"a CUDA call failed",
        SYSTEM_ERROR => c"a system call failed",
        INTERNAL_ERROR => c"internal error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"a rank failed or gave up",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *mut c_void) -> *const c_char {
    lock(&LAST_ERROR).as_ptr()
}
