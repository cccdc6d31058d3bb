//! A communicator's CUDA calls, from their launch until their streams have passed them.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use allring_base::{CancelToken, CollectiveArgs, InternalError, Stopwatch, TrafficClass};
use allring_control::Cause;
use allring_cuda::{DeviceContext, DeviceExecutor, Event, Gpu, WatchdogSettings};
use allring_transport::Interest;

use super::proxy::Proxies;
use crate::Outcome;
use crate::comm_info::CommInfo;
use crate::completion::{Completion, Finished};
use crate::host::GpuPlanner;

/// After a failure, how long to wait for the streams.
pub(crate) const GRACE: Duration = Duration::from_secs(2);
/// How long a communicator that is closing waits for calls that may be behind another's held stream.
const HELD_STREAM_TIMEOUT: Duration = Duration::from_millis(500);

/// The CUDA event that marks the end of a call which may be waited for or cancelled.
struct PendingEvent {
    end: Result<Event, InternalError>,
    completion: Arc<Completion>,
    cancel: Option<CancelToken>,
}

impl PendingEvent {
    fn has_passed(&self) -> Result<bool, InternalError> {
        self.end.as_ref().map_err(InternalError::clone).and_then(Event::has_passed)
    }
}

pub(crate) struct DeviceQueue {
    /// Dropped first, but only once the executor has drained.
    pub(super) proxies: Proxies,
    pub executor: DeviceExecutor,
    pub(super) info: Arc<CommInfo>,
    /// Oldest first.
    pending_events: VecDeque<PendingEvent>,
    /// Runs from when a failure is first seen.
    failing: Stopwatch,
    /// Whether it has been given a call.
    pub(super) used: bool,
    /// How many collectives it has been given. Unknown once a graph has some, since the host sees no replay.
    pub(super) collectives: Option<u64>,
    /// Runs while another communicator holds a stream.
    held_up: Stopwatch,
    /// Dropped after the executor.
    pub arrays: Option<Box<dyn Send>>,
}

impl DeviceQueue {
    pub(crate) fn new(gpu: &'static Gpu, info: &Arc<CommInfo>) -> Result<Self, InternalError> {
        let (token, timeouts) = (info.settings.cancel.clone(), Arc::clone(&info.timeouts));
        let watchdog = WatchdogSettings {
            timeout: Arc::new(move || timeouts.of(TrafficClass::Cuda)),
            cancelled: Arc::new(move || token.is_cancelled()),
            holds_streams: info.settings.hold_failed_streams,
            hold: Arc::clone(&info.hold),
            peer_timeout: info.settings.peer_timeout,
        };
        let device = DeviceContext {
            gpu,
            group: info.group.clone(),
            gpus: info.gpus.clone(),
            shapes: info.fifo_shapes,
            paths: info.settings.cuda_paths,
            max_blocks: info.settings.max_cuda_blocks,
            proxy_threads: info.topology.proxy_threads,
            gpu_direct: super::gpu_direct::is_usable(gpu, info),
        };
        let executor = DeviceExecutor::new(device, watchdog, Box::new(GpuPlanner::new(info)))?;
        Ok(Self {
            proxies: Proxies::new(info),
            executor,
            info: Arc::clone(info),
            pending_events: VecDeque::new(),
            failing: Stopwatch::default(),
            used: false,
            collectives: Some(0),
            held_up: Stopwatch::default(),
            arrays: None,
        })
    }

    /// Gives `completion` its result when `stream` has passed what is on it now.
    pub(crate) fn watch(
        &mut self,
        args: CollectiveArgs,
        stream: *mut c_void,
        completion: Arc<Completion>,
    ) {
        // SAFETY: whoever made the call's buffers vouches for the stream.
        let end = unsafe { self.executor.mark(stream) };
        self.pending_events.push_back(PendingEvent { end, completion, cancel: args.cancel });
    }

    pub(crate) fn progress(&mut self, finished: &mut Finished) {
        let is_cancelled = |pending: &PendingEvent| {
            pending.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
                && pending.has_passed() == Ok(false)
        };
        if self.pending_events.iter().any(is_cancelled) {
            self.info.cancel_call(&"a CUDA call");
        }
        // The stream stays held until the program retrieves the error.
        if self.info.group.cause().is_some() && self.executor.kernel_failed() {
            self.pending_events
                .iter()
                .for_each(|pending| finished.add_failing(&pending.completion));
        }
        // A call's buffers are in use until its stream has passed it, whatever has failed.
        while let Some(passed) = self.pending_events.front().map(PendingEvent::has_passed)
            && passed != Ok(false)
            && let Some(outcome) = self.outcome(passed)
            && let Some(pending) = self.pending_events.pop_front()
        {
            finished.add(pending.completion, outcome.map(|()| Outcome::default()));
        }
    }

    pub(crate) fn drain_links(&mut self, interest: &mut Interest) -> bool {
        self.proxies.drain(interest)
    }

    pub(crate) fn is_idle(&self) -> Result<bool, InternalError> {
        self.executor.is_idle().map(|idle| idle && self.executor.is_proxy_idle())
    }

    /// Whether calls that have not run seem to be behind another communicator's held stream. Ask often.
    pub(crate) fn is_held_up(&mut self) -> bool {
        if !self.executor.may_be_held_up() {
            self.held_up = Stopwatch::default();
        }
        self.held_up.elapsed() >= HELD_STREAM_TIMEOUT
    }

    /// How many collectives the streams have passed without a failure.
    pub(crate) fn completed(&self) -> Result<u64, InternalError> {
        self.executor.completed()
    }

    /// What came of some calls, given whether their streams have `passed` them. `None` means wait on.
    pub(super) fn outcome(
        &mut self,
        passed: Result<bool, InternalError>,
    ) -> Option<Result<(), Cause>> {
        let group = &self.info.group;
        let passed = match passed {
            Ok(passed) => passed,
            Err(fault) => return Some(Err(group.revoke(fault))),
        };
        let (kernel_failed, health) = (self.executor.kernel_failed(), self.info.check());
        if !kernel_failed && (passed || health.is_ok()) {
            return passed.then_some(Ok(()));
        }
        let cause = health.err()?;
        (passed || self.failing.elapsed() >= GRACE).then_some(Err(cause))
    }
}

impl Drop for DeviceQueue {
    fn drop(&mut self) {
        self.info.hold.close();
        self.executor.drain();
    }
}
