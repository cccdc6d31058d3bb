//! Calls on CUDA memory: waits on the host until a call is enqueued, or until the stream has passed it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allring_control::Cause;
use allring_cuda::{DeviceCall, Engine, Gpu, Launch, Limits, Step};
use allring_plan::{ErrorKind, Fault};
use allring_transport::{Backoff, Interest};

use crate::host::Patience;
use crate::job::Job;
use crate::member::Member;

/// After a failure, how long `synchronize` waits for the streams and for the cause.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct DeviceLane {
    engine: Engine,
}

impl DeviceLane {
    pub(crate) fn new(gpu: &'static Gpu, member: &Member) -> Result<Self, Fault> {
        let token = member.settings.cancel.clone();
        let limits = Limits {
            timeout: member.settings.timeout,
            cancelled: Arc::new(move || token.is_cancelled()),
        };
        Ok(Self { engine: Engine::new(gpu, &member.group, &member.gpus, limits)? })
    }

    /// An error here leaves the communicator working.
    pub(crate) fn prepare(
        &mut self,
        job: &Job,
        stream: *mut std::ffi::c_void,
    ) -> Result<Launch, Fault> {
        let used = |start: *const u8, len| if len == 0 { 0 } else { start as u64 };
        let call = DeviceCall {
            collective: job.collective,
            data_type: job.data_type,
            root: job.root,
            input: used(job.input, job.lens[0]),
            output: used(job.output, job.lens[1]),
            scalar: job.scalar.map_or([0; 8], |scalar| scalar.bytes),
            scalar_on_device: job.scalar.is_some_and(|scalar| scalar.on_device),
            layout: &job.layout,
            signature: job.signature,
            stream,
        };
        // SAFETY: whoever made the buffers vouches for them and for the stream.
        unsafe { self.engine.prepare(&call) }
    }

    pub(crate) fn enqueue(
        &mut self,
        member: &Member,
        job: &Job,
        mut launch: Launch,
    ) -> Result<(), Cause> {
        self.engine.kernel_failed();
        member.check()?;
        let (mut backoff, mut patience) = (Backoff::new(member.crowded), Patience::default());
        loop {
            // Looked at before the poll, which then finishes a launch that must not be left halfway.
            let health = member.check();
            match self.engine.poll(&mut launch).map_err(|fault| member.group.revoke(fault))? {
                Step::Enqueued => return health,
                Step::Waiting(_) if backoff.pause() => {}
                Step::Waiting(peer) => {
                    let _ = patience.check(member, &job.signature, &[peer]);
                    Interest::nap(backoff.waited());
                }
            }
            health?;
        }
    }

    /// Returns `None` while there is more to wait for. `failed` is when a failure was first seen.
    pub(crate) fn outcome(
        &self,
        member: &Member,
        failed: &mut Option<Instant>,
    ) -> Option<Result<(), Cause>> {
        let idle = match self.engine.is_idle() {
            Ok(idle) => idle,
            Err(fault) => return Some(Err(member.group.revoke(fault))),
        };
        let (kernel_failed, health) = (self.engine.kernel_failed(), member.check());
        if !kernel_failed && (idle || health.is_ok()) {
            return idle.then_some(Ok(()));
        }
        let overdue = failed.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        let unexplained =
            || member.group.revoke(Fault::new(ErrorKind::PeerLost, "a peer's kernel failed"));
        (overdue || idle && health.is_err()).then(|| Err(unexplained()))
    }
}
