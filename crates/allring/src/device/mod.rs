//! Calls on CUDA memory: waits on the host until a call is enqueued, or until its stream has passed it.

mod enqueuing;
mod proxy;

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allring_control::{Cause, lock};
use allring_cuda::{Engine, Event, Gpu, Limits};
use allring_plan::{ErrorKind, Fault};
use allring_transport::Waiter;
pub(crate) use enqueuing::{Enqueuing, enqueue_one};
use proxy::Proxies;

use crate::Outcome;
use crate::completion::{Completion, Finished};
use crate::core::Core;
use crate::member::Member;

/// After a failure, how long to wait for the streams and for the cause.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct DeviceLane {
    /// Dropped first, but only once the engine has drained.
    proxies: Proxies,
    engine: Engine,
    member: Arc<Member>,
    /// Requests whose streams have yet to pass them, oldest first.
    flights: VecDeque<(Result<Event, Fault>, Arc<Completion>)>,
    failure_seen: Option<Instant>,
}

impl DeviceLane {
    pub(crate) fn new(gpu: &'static Gpu, member: &Arc<Member>) -> Result<Self, Fault> {
        let token = member.settings.cancel.clone();
        let limits = Limits {
            timeout: member.settings.timeout,
            cancelled: Arc::new(move || token.is_cancelled()),
        };
        let engine = Engine::new(gpu, &member.group, &member.gpus, limits)?;
        Ok(Self {
            proxies: Proxies::default(),
            engine,
            member: Arc::clone(member),
            flights: VecDeque::new(),
            failure_seen: None,
        })
    }

    /// Gives `completion` its verdict when `stream` has passed what is on it now.
    pub(crate) fn watch(&mut self, stream: *mut c_void, completion: Arc<Completion>) {
        // SAFETY: whoever made the call's buffers vouches for the stream.
        self.flights.push_back((unsafe { self.engine.mark(stream) }, completion));
    }

    pub(crate) fn progress(&mut self, finished: &mut Finished) {
        while let Some(passed) = self
            .flights
            .front()
            .map(|flight| flight.0.as_ref().map_err(Fault::clone).and_then(Event::has_passed))
            // Its buffers are in use until then, whatever has failed.
&& passed != Ok(false)
&& let Some(outcome) = self.outcome(passed)
            && let Some((_, completion)) = self.flights.pop_front()
        {
            finished.add(completion, outcome.map(|()| Outcome::default()));
        }
    }

    /// What came of some calls, given whether their streams have `passed` them. `None` means wait on.
    fn outcome(&mut self, passed: Result<bool, Fault>) -> Option<Result<(), Cause>> {
        let group = &self.member.group;
        let passed = match passed {
            Ok(passed) => passed,
            Err(fault) => return Some(Err(group.revoke(fault))),
        };
        let (kernel_failed, health) = (self.engine.kernel_failed(), self.member.check());
        if !kernel_failed && (passed || health.is_ok()) {
            return passed.then_some(Ok(()));
        }
        let overdue = self.failure_seen.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        // This keeps the first cause, if there is one.
        let cause = || group.revoke(Fault::new(ErrorKind::PeerLost, "a peer's kernel failed"));
        (overdue || passed && health.is_err()).then(|| Err(cause()))
    }
}

impl Drop for DeviceLane {
    fn drop(&mut self) {
        self.engine.drain();
    }
}

pub(crate) fn synchronize(core: &Core) -> Result<(), Cause> {
    let Some(lane) = &core.device else { return Ok(()) };
    let mut waiter = Waiter::new(core.member.crowded);
    loop {
        let mut lane = lock(lane);
        let passed = lane.engine.is_idle().map(|idle| idle && lane.engine.has_relayed_all());
        if let Some(outcome) = lane.outcome(passed) {
            return outcome;
        }
        drop(lane);
        waiter.after_poll(false, |_| {});
    }
}
