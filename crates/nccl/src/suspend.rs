//! Gives up a communicator's GPU memory for a while.

use std::ffi::c_int;

use allring::{ErrorKind, MemoryStats};

use crate::group;
use crate::handle::{self, NcclHandle};
use crate::status::{NcclError, write_result};

const SUSPEND_MEMORY: c_int = 1;

/// NCCL takes a call in the wrong state for a misuse, and not for a bad argument.
fn misuse(error: allring::Error) -> NcclError {
    match error.kind() {
        ErrorKind::InvalidArgument => NcclError::usage(error.to_string()),
        _ => error.into(),
    }
}

export! {
    fn ncclCommSuspend(handle: NcclHandle, flags: c_int) {
        if flags & !SUSPEND_MEMORY != 0 {
            return Err(NcclError::argument(format!("the flags are {flags}, not NCCL_SUSPEND_MEM")));
        }
        group::run_before_calls(handle::find(handle)?, move |nccl_comm| match flags {
            SUSPEND_MEMORY => nccl_comm.comm()?.suspend().map_err(misuse),
            _ => Ok(()),
        })
    }

    fn ncclCommResume(handle: NcclHandle) {
        group::run_before_calls(handle::find(handle)?, |nccl_comm| nccl_comm.comm()?.resume().map_err(misuse))
    }

    fn ncclCommMemStats(handle: NcclHandle, statistic: c_int, value: *mut u64) {
        let MemoryStats { suspendable, persistent, is_suspended, .. } = handle::find(handle)?.comm()?.memory_stats();
        let all = [suspendable, is_suspended.into(), persistent, suspendable + persistent];
        let unknown = || NcclError::argument(format!("there is no statistic {statistic}"));
        let chosen = all.get(statistic as usize).ok_or_else(unknown)?;
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(value, *chosen as u64) }
    }
}
