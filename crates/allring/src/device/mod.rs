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

use crate::completion::{Completion, Finished};
use crate::core::Core;
use crate::error::Origin;
use crate::job::Job;
use crate::member::Member;
use crate::{CancelToken, Communicator, Outcome};

/// After a failure, how long to wait for the streams and for the cause.
const GRACE: Duration = Duration::from_secs(2);

/// A call that somebody waits for or may cancel, and that its stream has yet to pass.
struct Flight {
    end: Result<Event, Fault>,
    completion: Arc<Completion>,
    cancel: Option<CancelToken>,
}

impl Flight {
    fn has_passed(&self) -> Result<bool, Fault> {
        self.end.as_ref().map_err(Fault::clone).and_then(Event::has_passed)
    }
}

pub(crate) struct DeviceLane {
    /// Dropped first, but only once the engine has drained.
    proxies: Proxies,
    engine: Engine,
    member: Arc<Member>,
    /// Oldest first.
    flights: VecDeque<Flight>,
    failure_seen: Option<Instant>,
}

impl DeviceLane {
    pub(crate) fn new(gpu: &'static Gpu, member: &Arc<Member>) -> Result<Self, Fault> {
        let token = member.settings.cancel.clone();
        let (holds, release) =
            (member.settings.hold_failed_streams, member.release_streams.clone());
        let limits = Limits {
            timeout: member.settings.timeout,
            cancelled: Arc::new(move || token.is_cancelled()),
            holding: Arc::new(move || holds && !release.is_cancelled()),
        };
        let mut engine = Engine::new(gpu, &member.group, &member.gpus, limits)?;
        engine.limit_blocks(member.settings.max_cuda_blocks);
        Ok(Self {
            proxies: Proxies::default(),
            engine,
            member: Arc::clone(member),
            flights: VecDeque::new(),
            failure_seen: None,
        })
    }

    /// Gives `completion` its verdict when `stream` has passed what is on it now.
    pub(crate) fn watch(&mut self, job: Job, stream: *mut c_void, completion: Arc<Completion>) {
        // SAFETY: whoever made the call's buffers vouches for the stream.
        let end = unsafe { self.engine.mark(stream) };
        self.flights.push_back(Flight { end, completion, cancel: job.cancel });
    }

    pub(crate) fn progress(&mut self, finished: &mut Finished) {
        let is_cancelled = |flight: &Flight| {
            flight.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
                && flight.has_passed() == Ok(false)
        };
        if self.flights.iter().any(is_cancelled) {
            self.member.cancel_call(&"a CUDA call");
        }
        // A call's buffers are in use until its stream has passed it, whatever has failed.
        while let Some(passed) = self.flights.front().map(Flight::has_passed)
            && passed != Ok(false)
            && let Some(outcome) = self.outcome(passed)
            && let Some(flight) = self.flights.pop_front()
        {
            finished.add(flight.completion, outcome.map(|()| Outcome::default()));
        }
    }

    fn is_idle(&self) -> Result<bool, Fault> {
        self.engine.is_idle().map(|idle| idle && self.engine.has_relayed_all())
    }

    /// How many collectives the streams have passed without a failure.
    pub(crate) fn completed(&self) -> Result<u64, Fault> {
        self.engine.completed()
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
        let held =
            self.member.settings.hold_failed_streams && !self.member.release_streams.is_cancelled();
        let overdue = self.failure_seen.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        // This keeps the first cause, if there is one.
        let cause = || group.revoke(Fault::new(ErrorKind::PeerLost, "a peer's kernel failed"));
        (overdue || (passed || held) && health.is_err()).then(|| Err(cause()))
    }
}

impl Drop for DeviceLane {
    fn drop(&mut self) {
        self.member.release_streams.cancel();
        self.engine.drain();
    }
}

pub(crate) fn synchronize(core: &Core) -> Result<(), Cause> {
    let Some(lane) = &core.device else { return Ok(()) };
    let mut waiter = Waiter::new(core.member.crowded);
    loop {
        let mut lane = lock(lane);
        let passed = lane.is_idle();
        if let Some(outcome) = lane.outcome(passed) {
            return outcome;
        }
        drop(lane);
        waiter.after_poll(false, |_| {});
    }
}

impl Communicator {
    /// For the C ABI, where a split or a shrink has a config of its own: replaces
    /// [`Options::max_cuda_blocks`](crate::Options::max_cuda_blocks) before the first CUDA call.
    #[doc(hidden)]
    pub fn set_max_cuda_blocks(&self, blocks: usize) {
        if let Ok(Some(core)) = self.core_if_made(Origin::caller("setting a limit")) {
            core.device.iter().for_each(|lane| lock(lane).engine.limit_blocks(blocks));
        }
    }

    /// Whether the streams have passed every CUDA call made or replayed so far, so that
    /// [`synchronize`](Self::synchronize) would not wait. It is `false` while another thread is making one.
    pub fn is_synchronized(&self) -> bool {
        let Ok(Some(core)) = self.core_if_made(Origin::caller("synchronize")) else { return true };
        core.device
            .as_ref()
            .is_none_or(|lane| lane.try_lock().is_ok_and(|lane| lane.is_idle() != Ok(false)))
    }
}
