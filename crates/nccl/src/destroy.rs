//! Finalize, revoke, destroy and abort. Each of these accepts a null handle.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use allring::{ErrorKind, State};
use allring_base::lock;

use crate::group::{self, AsyncJob};
use crate::handle::{self, NcclComm, NcclHandle};
use crate::status::{ApiResult, ApiStatus, NcclError};

/// Freeing memory waits for all work on the GPU, which another failed communicator may be holding up. After
/// this long, an abort leaves that to a thread.
const FREE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn revoke(nccl_comm: &NcclComm) -> Result<(), NcclError> {
    nccl_comm.comm()?.revoke();
    nccl_comm.revoked.store(true, Relaxed);
    Ok(())
}

fn run_after_calls(
    nccl_comm: Arc<NcclComm>,
    synchronous: bool,
    work: fn(Arc<NcclComm>) -> Result<(), NcclError>,
) -> ApiResult {
    group::run_after_calls(AsyncJob { nccl_comm, work: Box::new(work), synchronous })
}

/// Waits for the streams to pass the calls that a revocation has ended.
fn quiesce(nccl_comm: &NcclComm) {
    let _ = nccl_comm.comm().map(|comm| comm.is_synchronized() || comm.synchronize().is_ok());
}

export! {
    fn ncclCommFinalize(handle: NcclHandle) {
        if handle == 0 {
            return Ok(ApiStatus::Done);
        }
        let nccl_comm = handle::find(handle)?;
        if nccl_comm.revoked.load(Relaxed) {
            return Err(NcclError::usage("the communicator has been revoked"));
        }
        run_after_calls(nccl_comm, false, |nccl_comm| {
            let comm = nccl_comm.comm()?;
            comm.synchronize()?;
            let has_failed_call = lock(&nccl_comm.records).failure.is_some();
            match comm.check() {
                // A peer's abort that has spoilt none of this rank's calls is no error in NCCL, now or when
                // PyTorch asks for the state afterwards.
                Err(error) if error.kind() == ErrorKind::Cancelled && !has_failed_call => revoke(&nccl_comm),
                outcome => Ok(outcome?),
            }
        })
    }

    fn ncclCommRevoke(handle: NcclHandle, flags: c_int) {
        if flags != 0 {
            return Err(NcclError::argument(format!("the flags are {flags}, not 0")));
        }
        if handle == 0 {
            return Ok(ApiStatus::Done);
        }
        let nccl_comm = handle::find(handle)?;
        revoke(&nccl_comm)?;
        run_after_calls(nccl_comm, false, |nccl_comm| {
            quiesce(&nccl_comm);
            Ok(())
        })
    }

    fn ncclCommDestroy(handle: NcclHandle) {
        if handle == 0 { Ok(ApiStatus::Done) } else { run_after_calls(handle::remove(handle)?, true, |_| Ok(())) }
    }

    fn ncclCommAbort(handle: NcclHandle) {
        if handle == 0 {
            return Ok(ApiStatus::Done);
        }
        let nccl_comm = handle::remove(handle)?;
        nccl_comm.aborted.cancel();
        // Clients also abort to shut down. With nothing to stop, peers may finish their last call in peace.
        if let Ok(comm) = nccl_comm.comm()
            && !(Arc::strong_count(&nccl_comm) == 1 && matches!(comm.state(), State::Ready) && comm.is_synchronized())
        {
            comm.abort();
        }
        run_after_calls(nccl_comm, true, |nccl_comm| {
            quiesce(&nccl_comm);
            let (freeing, freed) = mpsc::channel::<()>();
            // With no thread, the closure is dropped here.
            let _ = std::thread::Builder::new().name("allring-nccl".into()).spawn(move || drop((nccl_comm, freeing)));
            let _ = freed.recv_timeout(FREE_TIMEOUT);
            Ok(())
        })
    }
}
