//! One rank's CUDA calls. Enqueuing is a resumable state machine, since it may have to wait for peers
//! on the host: to exchange memory handles the first time, and at the launch barrier.

mod memory;

use std::ffi::c_void;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use allring_base::{CollectiveArgs, ErrorKind, FifoSet, InternalError, Rank, Signature};
use allring_control::Watcher;

use crate::abi::{ABORT_FLAG_COUNTS, NormParams, OneSidedParams};
use crate::barrier::{BarrierState, LaunchBarrier};
use crate::collectives::Collectives;
use crate::context::DeviceContext;
use crate::deferred_free;
use crate::driver::{RelaxedCapture, sys};
use crate::fifo::{Connections, ProxiedFifo, ProxyDemand, ReplayDemands};
use crate::mapped::MappedLaunch;
use crate::memory::inspect;
use crate::order::{Event, StreamOrder, is_captured};
use crate::p2p::{self, P2pLaunch};
use crate::registration::WatcherRegistration;
use crate::scheduled::{SchedulePlanner, ScheduledLaunch};
use crate::suspension::Suspension;
use crate::toolkit::Stream;
use crate::watchdog::{Watchdog, WatchdogSettings};
use crate::windows::Windows;
use crate::workspace::Workspace;
use crate::{norm, one_sided};

enum LaunchPlan {
    Mapped(MappedLaunch),
    Scheduled(ScheduledLaunch),
    P2p(P2pLaunch),
    OneSided(OneSidedParams),
    /// It is all on the stream.
    Launched,
}

/// Collectives, or sends and receives, on their way onto one stream. A fused or a one-sided call is alone.
pub struct PendingLaunch {
    calls: Vec<CollectiveArgs>,
    /// Whether the buffers are plain allocations.
    plain: bool,
    pub stream: *mut c_void,
    pub captured: bool,
    /// Made once the ranks are connected.
    plan: Option<LaunchPlan>,
    /// Whether a fused call's norm needs a launch of its own.
    needs_norm: bool,
    begun: bool,
    at_barrier: bool,
    /// The executor's own stream, if it runs there because a sibling's kernel is on the same stream.
    side: Option<*mut c_void>,
}

impl PendingLaunch {
    pub fn signature(&self) -> Signature {
        self.calls[0].signature
    }

    pub fn is_point_to_point(&self) -> bool {
        self.calls[0].is_point_to_point()
    }

    fn target(&self) -> *mut c_void {
        self.side.unwrap_or(self.stream)
    }

    /// Whether part of it is on the stream, so that it must be polled to its end even after a failure.
    pub fn has_begun(&self) -> bool {
        self.begun
    }
}

pub struct DeviceExecutor {
    device: DeviceContext,
    settings: WatchdogSettings,
    planner: Box<dyn SchedulePlanner>,
    barrier: LaunchBarrier,
    order: StreamOrder,
    /// Nothing below is allocated until a call needs it.
    watchdog: Option<WatcherRegistration<Watchdog>>,
    collectives: Collectives,
    connections: Option<Connections>,
    windows: Option<Windows>,
    replays: ReplayDemands,
    /// For arguments that are too long for a kernel's parameter.
    workspace: Workspace,
    side_stream: Option<Stream>,
    suspension: Option<Suspension>,
}

impl DeviceExecutor {
    pub fn new(
        device: DeviceContext,
        settings: WatchdogSettings,
        planner: Box<dyn SchedulePlanner>,
    ) -> Result<Self, InternalError> {
        let DeviceContext { gpu, group, gpus, .. } = &device;
        let rank = group.rank();
        let place = |rank: Rank| (group.peer_info(rank).process, gpus[rank].map(|gpu| gpu.uuid));
        let siblings =
            (0..group.size()).filter(|&peer| peer != rank && place(peer) == place(rank)).collect();
        Ok(Self {
            barrier: LaunchBarrier::new(group, siblings),
            order: StreamOrder::new(gpu)?,
            device,
            settings,
            planner,
            watchdog: None,
            collectives: Collectives::default(),
            connections: None,
            windows: None,
            replays: ReplayDemands::default(),
            workspace: Workspace::default(),
            side_stream: None,
            suspension: None,
        })
    }

    /// Whether a launch may have several collectives. Threads that share a GPU pass a barrier for each.
    pub fn can_fuse(&self) -> bool {
        !self.barrier.has_siblings()
    }

    /// Limits the blocks in a launch. It has no effect after the first call.
    pub fn limit_blocks(&mut self, max_blocks: usize) {
        if self.watchdog.is_none() {
            self.device.max_blocks = max_blocks.max(1);
        }
    }

    /// Checks collectives, or sends and receives. Nothing is enqueued, or sent, until the launch is
    /// connected.
    ///
    /// # Safety
    /// The stream must be valid, and the buffers too until the stream has passed the calls.
    pub unsafe fn prepare(
        &self,
        calls: Vec<CollectiveArgs>,
        stream: *mut c_void,
    ) -> Result<PendingLaunch, InternalError> {
        let DeviceContext { gpu, gpus, .. } = &self.device;
        if self.suspension.is_some() {
            return Err(InternalError::invalid("the communicator is suspended: resume it first"));
        }
        let _current = gpu.enter()?;
        // SAFETY: the caller vouches for the stream.
        let captured = unsafe { is_captured(gpu, stream) }?;
        let mut plain = true;
        for call in &calls {
            let mut involved =
                if call.is_point_to_point() { call.root..call.root + 1 } else { 0..gpus.len() };
            if let Some(rank) = involved.find(|&rank| gpus[rank].is_none()) {
                return Err(InternalError::new(
                    ErrorKind::Unsupported,
                    format!("rank {rank} has no CUDA device"),
                )
                .blaming([rank]));
            }
            if call.is_point_to_point() && self.barrier.is_sibling(call.root) {
                self.require_concurrent_kernels("send to each other")?;
            }
            let [input, output] = call.addresses();
            let scalar = if call.scalar_on_device { u64::from_ne_bytes(call.scalar) } else { 0 };
            for (name, address) in [("input", input), ("output", output), ("scalar", scalar)] {
                plain &= address == 0 || inspect(name, address, captured)?;
            }
            if let Some(NormParams { residual, weight, quantized, scales, .. }) = norm::params(call)
            {
                let arrays = [
                    ("residual", residual),
                    ("weight", weight),
                    ("quantised output", quantized),
                    ("scale", scales),
                ];
                for (name, address) in arrays.into_iter().filter(|array| array.1 != 0) {
                    inspect(name, address, captured)?;
                }
            }
            if call.collective.is_one_sided() {
                one_sided::describe(&self.device, self.windows.as_ref(), call)?;
            }
        }
        Ok(PendingLaunch {
            calls,
            plain,
            stream,
            captured,
            plan: None,
            needs_norm: true,
            begun: false,
            at_barrier: false,
            side: None,
        })
    }

    /// Fails if a kernel that waits for a sibling's would keep that from being launched.
    fn require_concurrent_kernels(&self, action: &str) -> Result<(), InternalError> {
        if !(self.device.gpu.info.launch_blocking && self.barrier.has_siblings()) {
            return Ok(());
        }
        let text = format!("with CUDA_LAUNCH_BLOCKING=1, threads that share a GPU cannot {action}");
        Err(InternalError::new(ErrorKind::Unsupported, text))
    }

    /// The context must be current.
    fn start_watchdog(&mut self) -> Result<(), InternalError> {
        if self.watchdog.is_none() {
            let registration = Watchdog::start(&self.device, self.settings.clone())?;
            deferred_free::open(&registration.watcher);
            self.watchdog = Some(registration);
        }
        Ok(())
    }

    /// Sets up what a launch needs, and returns the rank that it waits for, if any. Launches are connected and
    /// enqueued one at a time, in order. An error of either is fatal to the communicator.
    pub fn connect(&mut self, launch: &mut PendingLaunch) -> Result<Option<Rank>, InternalError> {
        if launch.plan.is_some() {
            return Ok(None);
        }
        let _current = self.device.gpu.enter()?;
        self.start_watchdog()?;
        let watchdog = &self.watchdog.as_ref().expect("it has been started").watcher;
        if !launch.captured {
            self.barrier.note_stream(launch.stream);
        }
        let (device, calls) = (&self.device, &launch.calls);
        if calls[0].collective.is_one_sided() {
            let mut params = one_sided::describe(device, self.windows.as_ref(), &calls[0])?;
            if params.connection.proxied != 0 {
                let connections =
                    Connections::get_or_make(&mut self.connections, device, watchdog)?;
                one_sided::connect(device, connections, &mut params)?;
            }
            params.wait_context = watchdog.wait_context();
            launch.plan = Some(LaunchPlan::OneSided(params));
            return Ok(None);
        }
        if calls[0].is_point_to_point() {
            let connections = Connections::get_or_make(&mut self.connections, device, watchdog)?;
            let awaited = connections.connect_local(
                device,
                FifoSet::Messages,
                calls.iter().map(|call| call.root),
            )?;
            if awaited.is_none() {
                launch.plan = Some(LaunchPlan::P2p(p2p::plan(device, connections, calls)?));
            }
            return Ok(awaited);
        }
        let awaited = self.collectives.connect(device, watchdog, &mut self.connections)?;
        match (&mut self.collectives, &mut self.connections) {
            (Collectives::Mapped(peers), _) => {
                let plan = peers.plan(
                    calls,
                    (launch.plain, self.windows.as_ref()),
                    device.group.rank(),
                    watchdog,
                );
                launch.needs_norm = !plan.normalizes();
                launch.plan = Some(LaunchPlan::Mapped(plan));
            }
            (Collectives::Scheduled(scheduled), Some(connections)) => {
                let plan = scheduled.plan(device, connections, &mut *self.planner, calls)?;
                launch.plan = Some(LaunchPlan::Scheduled(plan));
                self.require_concurrent_kernels(
                    "make collectives with ranks that they cannot map",
                )?;
            }
            _ => {}
        }
        Ok(awaited)
    }

    /// The FIFOs that need a proxy thread, since this was last asked. They must have one before a launch is
    /// enqueued, since that can block until its kernel ends.
    pub fn take_unserved(&mut self) -> Option<(Vec<ProxiedFifo>, &Arc<ProxyDemand>)> {
        let connections =
            self.connections.as_mut().filter(|connections| !connections.unserved.is_empty())?;
        Some((take(&mut connections.unserved), &connections.demand))
    }

    /// Enqueues what it can of a launch that is connected, and returns the rank that the rest waits for, if any.
    pub fn enqueue(&mut self, launch: &mut PendingLaunch) -> Result<Option<Rank>, InternalError> {
        let _current = self.device.gpu.enter()?;
        let awaited = match launch.is_point_to_point() {
            true => self.enqueue_transfers(launch)?,
            false => self.enqueue_collectives(launch)?,
        };
        if awaited.is_none() {
            self.finish_launch(launch)?;
        }
        Ok(awaited)
    }

    fn enqueue_transfers(
        &mut self,
        launch: &mut PendingLaunch,
    ) -> Result<Option<Rank>, InternalError> {
        if !launch.begun {
            if !launch.captured
                && launch.calls.iter().any(|call| self.barrier.shares_stream_with(call.root))
            {
                // SAFETY: `prepare`'s caller vouches for the stream.
                launch.side = Some(unsafe { self.fork(&[launch.stream]) }?);
            }
            self.launch_next(launch)?;
            self.barrier.note_launched(&launch.calls, launch.captured);
        }
        let waits = !launch.captured && self.device.group.cause().is_none();
        Ok(self.barrier.unmatched(&launch.calls).filter(|_| waits))
    }

    fn enqueue_collectives(
        &mut self,
        launch: &mut PendingLaunch,
    ) -> Result<Option<Rank>, InternalError> {
        loop {
            if let Some(peer) = self.pass_barrier(launch)? {
                return Ok(Some(peer));
            }
            // The threads then pass the barrier again, so that all have forked before any kernel waits.
            if !launch.captured
                && !launch.begun
                && launch.side.is_none()
                && self.barrier.is_any_stream_shared()
            {
                // SAFETY: `prepare`'s caller vouches for the stream.
                launch.side = Some(unsafe { self.fork(&[launch.stream]) }?);
            } else if !self.launch_next(launch)? {
                return Ok(None);
            }
        }
    }

    /// Enqueues all that may go before the next launch barrier. Returns `false` if nothing was left.
    fn launch_next(&mut self, launch: &mut PendingLaunch) -> Result<bool, InternalError> {
        let (gpu, stream): (_, sys::CUstream) = (self.device.gpu, launch.target().cast());
        let (Some(WatcherRegistration { watcher: watchdog, .. }), Some(plan)) =
            (&self.watchdog, &mut launch.plan)
        else {
            unreachable!("a launch is enqueued once it is connected")
        };
        // SAFETY: `prepare`'s caller vouches for the stream and the buffers, and dropping the executor waits for the
        // stream before it frees the rest. `before_call` makes the launch follow those before it.
        unsafe {
            if !std::mem::replace(&mut launch.begun, true) {
                self.order.before_call(stream, launch.captured)?;
            }
            match (&mut *plan, &self.collectives, &self.connections) {
                (LaunchPlan::Mapped(plan), Collectives::Mapped(peers), _) => {
                    return peers.enqueue_next(gpu, plan, stream, watchdog);
                }
                (
                    LaunchPlan::Scheduled(ScheduledLaunch { params, arguments, grid }),
                    _,
                    Some(connections),
                ) => {
                    self.replays.before_launch(
                        &connections.demand,
                        params.proxies,
                        stream,
                        launch.captured,
                    )?;
                    params.arguments = self.workspace.pass(gpu, arguments, stream)?;
                    params.wait_context = watchdog.wait_context();
                    gpu.scheduled.launch(params, *grid, stream)?;
                }
                (LaunchPlan::P2p(P2pLaunch { params, arguments, grid }), _, Some(connections)) => {
                    self.replays.before_launch(
                        &connections.demand,
                        params.proxies,
                        stream,
                        launch.captured,
                    )?;
                    params.arguments = self.workspace.pass(gpu, arguments, stream)?;
                    params.wait_context = watchdog.wait_context();
                    gpu.transfers.launch(params, *grid, stream)?;
                }
                (LaunchPlan::OneSided(params), _, connections) => {
                    if let Some(Connections { demand, .. }) = connections {
                        self.replays.before_launch(
                            demand,
                            params.proxies,
                            stream,
                            launch.captured,
                        )?;
                    }
                    let is_outgoing = launch.calls[0].collective.is_outgoing();
                    let kernel = if is_outgoing { &gpu.put_signal } else { &gpu.wait_signal };
                    kernel.launch(params, one_sided::grid(&self.device, params), stream)?;
                }
                _ => return Ok(false),
            }
        }
        *plan = LaunchPlan::Launched;
        Ok(true)
    }

    /// Makes later calls, and later work on the caller's stream, follow a launch.
    fn finish_launch(&mut self, launch: &PendingLaunch) -> Result<(), InternalError> {
        // SAFETY: `prepare`'s caller vouches for the stream and the buffers.
        unsafe {
            if launch.needs_norm {
                norm::enqueue(&self.device, &launch.calls[0], launch.target().cast())?;
            }
            self.order.after_call(launch.target().cast(), launch.captured)?;
            launch.side.map_or(Ok(()), |side| self.join(side, &[launch.stream]))
        }
    }

    /// Returns the sibling that the launch must wait for, if any. A capture runs nothing, and so needs
    /// no barrier.
    fn pass_barrier(&self, launch: &mut PendingLaunch) -> Result<Option<Rank>, InternalError> {
        if launch.captured {
            return Ok(None);
        }
        if !std::mem::replace(&mut launch.at_barrier, true) {
            self.barrier.arrive();
        }
        let group = &self.device.group;
        match self.barrier.state() {
            BarrierState::WaitingFor(peer) if !launch.has_begun() || group.cause().is_none() => {
                return Ok(Some(peer));
            }
            BarrierState::Departed(peer) if !launch.has_begun() => {
                return Err(group.diagnosis().missing(peer));
            }
            _ => launch.at_barrier = false,
        }
        Ok(None)
    }

    /// Returns a stream of the executor's own, which from now on follows all of `streams`.
    ///
    /// # Safety
    /// The streams must be valid.
    pub unsafe fn fork(&mut self, streams: &[*mut c_void]) -> Result<*mut c_void, InternalError> {
        let gpu = self.device.gpu;
        let side = match &self.side_stream {
            Some(side) => side.handle(),
            None => self.side_stream.insert(Stream::new(gpu)?).handle(),
        };
        // SAFETY: the caller vouches for the streams.
        streams
            .iter()
            .try_for_each(|&stream| unsafe { Event::after(gpu, stream)?.block_stream(side) })
            .map(|()| side)
    }

    /// Makes `streams` follow what was put on `side`.
    ///
    /// # Safety
    /// The streams must be valid.
    pub unsafe fn join(
        &self,
        side: *mut c_void,
        streams: &[*mut c_void],
    ) -> Result<(), InternalError> {
        // SAFETY: the caller vouches for the streams.
        unsafe {
            Event::after(self.device.gpu, side)
                .and_then(|end| streams.iter().try_for_each(|&stream| end.block_stream(stream)))
        }
    }

    /// An event that follows what is on `stream` now.
    ///
    /// # Safety
    /// The stream must be valid.
    pub unsafe fn mark(&self, stream: *mut c_void) -> Result<Event, InternalError> {
        // SAFETY: the caller vouches for the stream.
        unsafe { Event::after(self.device.gpu, stream) }
    }

    /// Whether the streams have passed every call so far.
    pub fn is_idle(&self) -> Result<bool, InternalError> {
        self.order.is_idle()
    }

    fn watchdog(&self) -> Option<&Watchdog> {
        self.watchdog.as_ref().map(|registration| &*registration.watcher)
    }

    /// Whether another communicator's failed call holds a stream, so that our calls may be stuck behind it.
    pub fn may_be_held_up(&self) -> bool {
        let is_other = |other| self.watchdog().is_some_and(|own| !std::ptr::eq(own, other));
        deferred_free::with_open(|open| {
            open.iter().any(|other| is_other(Arc::as_ptr(other)) && other.holds_stream())
        })
    }

    /// How many collectives have succeeded. One that is still running may not be counted.
    pub fn completed(&self) -> Result<u64, InternalError> {
        let Some(watchdog) = self.watchdog() else { return Ok(0) };
        if let Some(Suspension { completed: Some(completed), .. }) = self.suspension {
            return Ok(completed);
        }
        let abort_flag = match &self.collectives {
            Collectives::Mapped(peers) => peers.abort_flag(self.device.group.rank()),
            _ => watchdog.wait_context().abort_flag,
        };
        let _guards = (self.device.gpu.enter()?, RelaxedCapture::enter()?);
        let mut counts = [[0; 8]; 2];
        Stream::new(self.device.gpu)?
            .read_into(abort_flag + ABORT_FLAG_COUNTS, counts.as_flattened_mut())?;
        let [calls, blocks_owed] = counts.map(i64::from_ne_bytes);
        Ok((calls - i64::from(blocks_owed > 0)) as u64)
    }

    /// Whether every send that a kernel gave to a proxy thread has left this process.
    pub fn is_proxy_idle(&self) -> bool {
        self.connections.as_ref().is_none_or(Connections::are_settled)
    }

    /// Whether a kernel has failed. If it found the cause, the group has it when this returns.
    pub fn kernel_failed(&self) -> bool {
        self.watchdog()
            .filter(|watchdog| watchdog.kernel_failed())
            .inspect(|watchdog| watchdog.poll())
            .is_some()
    }

    /// Waits for the kernels, which end at their deadline or on a failure if not before.
    pub fn drain(&self) {
        while let Ok(false) = self.is_idle() {
            self.kernel_failed();
            std::thread::sleep(Duration::from_micros(100));
        }
        // A failure that nobody has asked about must still reach the peers and the log, and the last calls the
        // flight recorder.
        self.watchdog().inspect(|watchdog| watchdog.poll());
    }
}

impl Drop for DeviceExecutor {
    fn drop(&mut self) {
        self.drain();
        // This ends the registration, so that the control thread has let go before anything is freed.
        let Some(watchdog) = self.watchdog.take().map(|own| Arc::clone(&own.watcher)) else {
            return;
        };
        watchdog.sync_page.get().inspect(|sync_page| sync_page.depart());
        self.connections.iter().for_each(|connections| connections.depart(&self.device));
        if let (Some(windows), Ok(_current)) = (&self.windows, self.device.gpu.enter()) {
            let _relaxed = RelaxedCapture::enter();
            windows.depart(&self.device);
        }
        let Self { collectives, connections, windows, replays, workspace, .. } = self;
        deferred_free::close(
            watchdog,
            (take(collectives), take(connections), take(windows), take(replays), take(workspace)),
        );
    }
}
