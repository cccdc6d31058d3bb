//! One rank's CUDA calls. Enqueuing a call is a resumable state machine, since it may have to wait for
//! peers on the host: to swap arenas the first time, and at the gate.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allring_control::{Group, Topic, Watcher, shared_memory};
use allring_log::log;
use allring_plan::{Collective, DataType, ErrorKind, Fault, Layout, Rank, Signature};

use crate::abi::{MAX_PEERS, Protocol};
use crate::arena::Arena;
use crate::board::Board;
use crate::driver::{RelaxedCapture, sys};
use crate::launch::{self, Plan};
use crate::memory::{Pinned, inspect};
use crate::order::{Order, is_capturing};
use crate::setup::{Swap, Swapped, receive, send_to_all};
use crate::team::{Seat, Team};
use crate::watchdog::Watchdog;
use crate::{Gpu, GpuInfo};

/// What ends a wait.
#[derive(Clone)]
pub struct Limits {
    pub timeout: Duration,
    pub cancelled: Arc<dyn Fn() -> bool + Send + Sync>,
}

/// A valid call on device memory. An address is 0 where the rank has no such buffer.
pub struct DeviceCall<'a> {
    pub collective: Collective,
    pub data_type: DataType,
    pub root: Rank,
    pub input: u64,
    pub output: u64,
    /// An element in the first bytes, or its address.
    pub scalar: [u8; 8],
    pub scalar_on_device: bool,
    pub layout: &'a Layout,
    pub signature: Signature,
    pub stream: *mut c_void,
}

/// What came of polling a launch.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Enqueued,
    Waiting(Rank),
}

/// A call on its way onto its stream.
pub struct Launch {
    plan: Plan,
    stream: sys::CUstream,
    captured: bool,
    /// How many times the rank has come to the gate, and whether it is still there.
    gates: u32,
    at_gate: bool,
}

// SAFETY: a stream works from any thread.
unsafe impl Send for Launch {}

enum State {
    /// Nothing is allocated until the first call.
    Unused,
    Swapping(Swap, Option<OwnedFd>),
    Ready(Ready),
}

struct Ready {
    arenas: Vec<Arena>,
    watchdog: Arc<Watchdog>,
    /// Whether our kernels can use the plain allocations of every rank.
    peer_access: bool,
}

pub struct Engine {
    gpu: &'static Gpu,
    group: Group,
    limits: Limits,
    seats: Vec<Seat>,
    /// Or why the ranks cannot be one.
    team: Result<Team, Fault>,
    /// The other threads of this process that use our GPU.
    siblings: Vec<Rank>,
    order: Order,
    state: State,
    announced: Vec<Protocol>,
}

impl Engine {
    /// `gpus` holds each rank's GPU, if it has one.
    pub fn new(
        gpu: &'static Gpu,
        group: &Group,
        gpus: &[Option<GpuInfo>],
        limits: Limits,
    ) -> Result<Self, Fault> {
        let (rank, size) = (group.rank(), group.size());
        let seats: Vec<_> =
            (0..size).filter_map(|rank| Some((group.card(rank).process, gpus[rank]?))).collect();
        let unsupported = |text: &str, rank| {
            Fault::new(ErrorKind::Unsupported, format!("rank {rank} {text}")).blaming([rank])
        };
        let team = if let Some(rank) = gpus.iter().position(Option::is_none) {
            Err(unsupported("has no CUDA device", rank))
        } else if let Some(rank) = (0..size).find(|&r| {
            group.card(r).host != group.card(0).host || r >= MAX_PEERS || !seats[r].1.shareable
        }) {
            Err(unsupported("cannot share device memory with rank 0", rank))
        } else {
            Ok(Team::new(&seats))
        };
        let ours = (group.card(rank).process, gpu.info.uuid);
        let is_sibling = |&peer: &Rank| {
            peer != rank
                && gpus[peer].is_some_and(|gpu| (group.card(peer).process, gpu.uuid) == ours)
        };
        let siblings = (0..size).filter(is_sibling).collect();
        let order = gpu.enter().and_then(|_current| Order::new(gpu))?;
        Ok(Self {
            gpu,
            group: group.clone(),
            limits,
            seats,
            team,
            siblings,
            order,
            state: State::Unused,
            announced: Vec::new(),
        })
    }

    /// Checks a call. Nothing is enqueued, or sent, until the first poll.
    ///
    /// # Safety
    /// The stream must be valid, and the buffers too until the stream has passed the call.
    pub unsafe fn prepare(&mut self, call: &DeviceCall<'_>) -> Result<Launch, Fault> {
        let team = self.team.as_ref().map_err(Fault::clone)?;
        let _current = self.gpu.enter()?;
        let scalar = if call.scalar_on_device { u64::from_ne_bytes(call.scalar) } else { 0 };
        let mut plain = true;
        for (name, address) in [("input", call.input), ("output", call.output), ("scalar", scalar)]
        {
            plain &= address == 0 || inspect(name, address)?;
        }
        let mut plan = launch::plan(call, team, self.group.rank());
        plan.call.reachable = plain.into();
        if !self.announced.contains(&plan.call.protocol) {
            self.announced.push(plan.call.protocol);
            let (protocol, pace) =
                (plan.call.protocol, if team.stepped { ", a stage at a time" } else { "" });
            let Signature { count, .. } = call.signature;
            log!(
                Info,
                Tuning,
                self.group.rank(),
                "{} of {count} x {} uses the {protocol:?} kernel on {} of {} blocks{pace}, via peer memory",
                call.collective,
                call.data_type,
                plan.blocks,
                team.blocks
            );
        }
        let stream = call.stream.cast();
        // SAFETY: the caller vouches for the stream.
        Ok(Launch {
            plan,
            stream,
            captured: unsafe { is_capturing(stream) }?,
            gates: 0,
            at_gate: false,
        })
    }

    /// Enqueues what it can. Launches are polled one at a time, in order, until each is enqueued. An
    /// error is fatal to the communicator.
    pub fn poll(&mut self, launch: &mut Launch) -> Result<Step, Fault> {
        let _current = self.gpu.enter()?;
        if let Some(peer) = self.set_up()? {
            return Ok(Step::Waiting(peer));
        }
        let (State::Ready(ready), Ok(team)) = (&self.state, &self.team) else {
            return Ok(Step::Enqueued);
        };
        let (board, stream, captured) = (&ready.watchdog.board, launch.stream, launch.captured);
        let rings = if team.stepped { launch.plan.stages.next_multiple_of(2) } else { 0 };
        loop {
            if !captured && !self.siblings.is_empty() {
                if !std::mem::replace(&mut launch.at_gate, true) {
                    board.reach_gate();
                }
                // Once a kernel is out, the rest must follow it even after a failure.
                let hopeless = launch.gates > 0 && self.group.cause().is_some();
                match self.siblings.iter().find(|&&peer| board.is_behind(peer) && !hopeless) {
                    Some(&peer) if board.has_departed(peer) && board.is_behind(peer) => {
                        let cause = self.group.revoke(self.group.missing(peer));
                        if launch.gates == 0 {
                            return Err(cause.fault);
                        }
                    }
                    Some(&peer) => return Ok(Step::Waiting(peer)),
                    None => {}
                }
                launch.at_gate = false;
            }
            let stage = launch.gates;
            launch.gates += 1;
            let Plan { call, blocks, shared_bytes, stages } = &mut launch.plan;
            // SAFETY: `prepare`'s caller vouches for the stream and the buffers, and dropping the engine
            // waits for the stream before it frees the rest.
            unsafe {
                match stage {
                    0 => {
                        ready.complete(call, team);
                        self.order.before_call(stream, captured)?;
                    }
                    _ if stage <= rings => board.listen(stage - 1, stream)?,
                    _ => return self.order.after_call(stream, captured).map(|()| Step::Enqueued),
                }
                if team.stepped {
                    (call.first_stage, call.last_stage) =
                        (stage, if stage < *stages { stage } else { u32::MAX });
                }
                if stage <= *stages {
                    self.gpu.collective.launch(call, *blocks, *shared_bytes, stream)?;
                }
                if stage < rings {
                    board.ring(stage, stream)?;
                }
            }
        }
    }

    /// Returns the rank that set-up is waiting for, if it is not complete.
    #[inline]
    fn set_up(&mut self) -> Result<Option<Rank>, Fault> {
        if matches!(self.state, State::Ready(_)) { Ok(None) } else { self.continue_set_up() }
    }

    #[cold]
    fn continue_set_up(&mut self) -> Result<Option<Rank>, Fault> {
        let _relaxed = RelaxedCapture::enter()?;
        let (gpu, group, team) = (self.gpu, &self.group, self.team.as_ref().map_err(Fault::clone)?);
        if let State::Unused = self.state {
            let ranks: Vec<_> = (0..team.size).collect();
            let page = (group.rank() == 0)
                .then(shared_memory)
                .transpose()
                .map_err(|error| Fault::system("memfd_create", error))?;
            if page.is_some() {
                send_to_all(group, Topic::Collective, &ranks, &(), page.as_ref())?;
            }
            let swap = Swap::start(
                gpu,
                group,
                Topic::Collective,
                ranks,
                team.arena_bytes,
                team.geometry.slots as usize,
            )?;
            self.state = State::Swapping(swap, page);
        }
        let State::Swapping(swap, page) = &mut self.state else { return Ok(None) };
        if page.is_none() {
            *page = receive::<()>(group, Topic::Collective, 0)?.and_then(|parcel| parcel.1);
        }
        let Some(page) = page else { return Ok(Some(0)) };
        let arenas = match swap.poll(group)? {
            Swapped::Waiting(peer) => return Ok(Some(peer)),
            Swapped::Unreachable(reason) => return Err(Fault::new(ErrorKind::Unsupported, reason)),
            Swapped::Mapped(arenas) => arenas,
        };
        let watchdog = Arc::new(Watchdog {
            group: group.clone(),
            limits: self.limits.clone(),
            // SAFETY: all zeros is a status with nothing to report, and the context is current.
            status: unsafe { Pinned::zeroed(gpu, 0) }?,
            board: Board::map(page, group.rank(), team.size, team.stepped.then_some(gpu))?,
            memory: Mutex::default(),
        });
        group.watch(Arc::downgrade(&watchdog) as _);
        let reaches =
            |seat: &Seat| Gpu::get(seat.1.ordinal).is_ok_and(|other| gpu.enable_access_to(other));
        let peer_access = team.may_go_direct() && self.seats.iter().all(reaches);
        self.state = State::Ready(Ready { arenas, watchdog, peer_access });
        Ok(None)
    }

    /// Whether the streams have passed every call so far.
    pub fn is_idle(&self) -> Result<bool, Fault> {
        self.gpu.enter().and_then(|_current| self.order.is_idle())
    }

    /// Whether a kernel has failed. If it found the cause, the group has it when this returns.
    pub fn kernel_failed(&self) -> bool {
        let State::Ready(Ready { watchdog, .. }) = &self.state else { return false };
        let failed = watchdog.kernel_failed();
        if failed {
            watchdog.look();
        }
        failed
    }
}

impl Ready {
    /// Adds what a plan cannot know before set-up.
    fn complete(&self, call: &mut crate::abi::Call, team: &Team) {
        call.status = self.watchdog.status.address();
        call.timeout_ns = self.watchdog.limits.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        call.reachable = u32::from(team.one_context || self.peer_access && call.reachable != 0);
        call.arenas
            .iter_mut()
            .zip(&self.arenas)
            .for_each(|(address, arena)| *address = arena.start);
    }
}

impl Drop for Engine {
    /// Waits for the kernels, which end at their deadline or on a failure if not before.
    fn drop(&mut self) {
        while let Ok(false) = self.is_idle() {
            std::thread::sleep(Duration::from_micros(100));
        }
        // A failure that nobody has asked about must still reach the peers and the log.
        self.kernel_failed();
        if let State::Ready(ready) = &self.state {
            ready.watchdog.board.depart();
        }
    }
}
