//! Ending communicators. Each of these accepts a null handle.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use allring::State;

use crate::group::{self, Chore};
use crate::handle::{self, Handle, Member};
use crate::status::{Answer, Failure, Progress};

/// Freeing memory waits for all work on the GPU, which another failed communicator may be holding up. After
/// this long, an abort leaves that to a thread.
const FREEING: Duration = Duration::from_secs(1);

pub(crate) fn revoke(member: &Member) -> Result<(), Failure> {
    member.comm()?.revoke();
    member.revoked.store(true, Relaxed);
    Ok(())
}

fn conclude(
    member: Arc<Member>,
    awaited: bool,
    work: fn(Arc<Member>) -> Result<(), Failure>,
) -> Answer {
    group::conclude(Chore { member, work: Box::new(work), awaited })
}

/// Waits for the streams to pass the calls that a revocation has ended.
fn quiesce(member: &Member) {
    let _ = member.comm().map(|comm| comm.is_synchronized() || comm.synchronize().is_ok());
}

export! {
    fn ncclCommFinalize(handle: Handle) {
        if handle == 0 {
            return Ok(Progress::Done);
        }
        let member = handle::find(handle)?;
        if member.revoked.load(Relaxed) {
            return Err(Failure::usage("the communicator has been revoked"));
        }
        conclude(member, false, |member| Ok(member.comm()?.synchronize().and(member.comm()?.check())?))
    }

    fn ncclCommRevoke(handle: Handle, flags: c_int) {
        if flags != 0 {
            return Err(Failure::argument(format!("the flags are {flags}, not 0")));
        }
        if handle == 0 {
            return Ok(Progress::Done);
        }
        let member = handle::find(handle)?;
        revoke(&member)?;
        conclude(member, false, |member| {
            quiesce(&member);
            Ok(())
        })
    }

    fn ncclCommDestroy(handle: Handle) {
        if handle == 0 { Ok(Progress::Done) } else { conclude(handle::remove(handle)?, true, |_| Ok(())) }
    }

    fn ncclCommAbort(handle: Handle) {
        if handle == 0 {
            return Ok(Progress::Done);
        }
        let member = handle::remove(handle)?;
        // Clients also abort to shut down. With nothing to stop, peers may finish their last call in peace.
        if let Ok(comm) = member.comm()
            && !(Arc::strong_count(&member) == 1 && matches!(comm.state(), State::Ready) && comm.is_synchronized())
        {
            comm.abort();
        }
        conclude(member, true, |member| {
            quiesce(&member);
            let (freeing, freed) = mpsc::channel::<()>();
            // With no thread, the closure is dropped here.
            let _ = std::thread::Builder::new().name("allring-nccl".into()).spawn(move || drop((member, freeing)));
            let _ = freed.recv_timeout(FREEING);
            Ok(())
        })
    }
}
