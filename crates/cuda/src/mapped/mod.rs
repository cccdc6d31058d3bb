//! The host's side of kernels/collective.cu: collectives between ranks that can all map each other's memory.

mod fused;
mod launch;

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::offset_of;
use std::os::fd::OwnedFd;

use allring_base::{CollectiveArgs, InternalError, Rank, Topic, log};
use allring_os::shared_memory;

use self::launch::KernelPlan;
use crate::Gpu;
use crate::abi::{
    CollectiveParams, DataFlow, FUSED_WORDS, FusedParams, MAX_PEERS, PeerArgs, Protocol,
    WaitContext,
};
use crate::context::DeviceContext;
use crate::driver::sys;
use crate::gpu::Grid;
use crate::handle_exchange::{ExchangeState, HandleExchange, receive, send_to_all};
use crate::packed::Packed;
use crate::shared_buffer::{MemoryKind, SharedBuffer};
use crate::suspension::MappedSet;
use crate::sync_page::HostSyncPage;
use crate::topology::{LocalTopology, RankDevice};
use crate::watchdog::Watchdog;
use crate::windows::{DeviceWindow, Windows};

/// Finds out whether the ranks can. Its functions need the context to be current.
pub(crate) struct MappedSetup {
    topology: LocalTopology,
    peer_access: bool,
    exchange: HandleExchange,
    /// The sync page's memory, once rank 0 has sent it.
    page: Option<OwnedFd>,
}

pub(crate) enum MappedState {
    Waiting(Rank),
    Ready(MappedPeers),
    Refused,
}

pub(crate) struct MappedPeers {
    topology: LocalTopology,
    staging_buffers: Vec<SharedBuffer>,
    /// Whether our kernels can use the plain allocations of every rank.
    peer_access: bool,
    /// A bit for each kernel that the log has named.
    announced: Cell<u16>,
}

/// The calls that have yet to be enqueued, and the next stage of the first.
pub(crate) struct MappedLaunch {
    plans: VecDeque<KernelPlan>,
    stage: u32,
}

impl MappedLaunch {
    /// Whether its kernel applies a fused call's norm.
    pub(crate) fn normalizes(&self) -> bool {
        self.plans.iter().any(|plan| plan.call.norm.residual != 0)
    }
}

impl MappedSetup {
    /// `None` if the ranks are too many, or on several hosts.
    pub(crate) fn start(device: &DeviceContext) -> Result<Option<Self>, InternalError> {
        let group = &device.group;
        let ranks: Vec<_> = (0..group.size()).collect();
        if ranks.len() > MAX_PEERS || !ranks.iter().all(|&rank| device.is_local(rank)) {
            return Ok(None);
        }
        let member = |&rank: &Rank| Some((group.peer_info(rank).process, device.gpus[rank]?));
        let members: Vec<RankDevice> = ranks.iter().filter_map(member).collect();
        let topology = LocalTopology::new(&members);
        // Before the exchange, so that no peer's kernel can be waiting yet.
        let reaches = |(_, peer): &RankDevice| {
            device.paths.allow_peer_memory(device.gpu, peer)
                && Gpu::get(peer.ordinal).is_ok_and(|other| device.gpu.enable_access_to(other))
        };
        let peer_access = topology.may_go_direct() && members.iter().all(reaches);
        let page = (group.rank() == 0).then(shared_memory).transpose();
        let page = page.map_err(|error| InternalError::system("memfd_create", error))?;
        if page.is_some() {
            send_to_all(group, Topic::CudaCollective, &ranks, &(), page.as_ref())?;
        }
        let sizes = [topology.staging_bytes, topology.buffer_layout.slots as usize];
        let exchange =
            HandleExchange::start(device, Topic::CudaCollective, MemoryKind::Peer, ranks, sizes)?;
        Ok(Some(Self { topology, peer_access, exchange, page }))
    }

    pub(crate) fn poll(
        &mut self,
        device: &DeviceContext,
        watchdog: &Watchdog,
    ) -> Result<MappedState, InternalError> {
        let group = &device.group;
        if self.page.is_none() {
            self.page =
                receive::<()>(group, Topic::CudaCollective, 0)?.and_then(|message| message.1);
        }
        let Some(page) = &self.page else { return Ok(MappedState::Waiting(0)) };
        let (staging_buffers, max_blocks) = match self.exchange.poll(device)? {
            ExchangeState::Waiting(peer) => return Ok(MappedState::Waiting(peer)),
            ExchangeState::Refused(_) => return Ok(MappedState::Refused),
            ExchangeState::Mapped { buffers, max_blocks } => (buffers, max_blocks),
        };
        let mut topology = self.topology.clone();
        topology.limit_blocks(max_blocks);
        let semaphores_for = topology.time_sliced.then_some(device.gpu);
        let sync_page = HostSyncPage::map(page, group.rank(), topology.size, semaphores_for)?;
        watchdog.sync_page.get_or_init(|| sync_page);
        let (peer_access, announced) = (self.peer_access, Cell::new(0));
        Ok(MappedState::Ready(MappedPeers { topology, staging_buffers, peer_access, announced }))
    }
}

impl MappedPeers {
    /// The address of the abort flag, which is in this rank's staging buffer.
    pub(crate) fn abort_flag(&self, rank: Rank) -> u64 {
        self.staging_buffers[rank].start()
    }

    pub(crate) fn mapped_set(&self) -> MappedSet<'_> {
        MappedSet { ranks: (0..self.topology.size).collect(), buffers: &self.staging_buffers }
    }

    /// `plain` says whether the calls' buffers are plain allocations.
    pub(crate) fn plan(
        &self,
        calls: &[CollectiveArgs],
        (plain, windows): (bool, Option<&Windows>),
        rank: Rank,
        watchdog: &Watchdog,
    ) -> MappedLaunch {
        let is_reachable = self.topology.one_context || self.peer_access && plain;
        let plan = |call| {
            let windows =
                windows.filter(|_| !is_reachable).and_then(|windows| windows.around(call));
            self.plan_one(call, (is_reachable, windows), rank, watchdog)
        };
        MappedLaunch { plans: calls.iter().map(plan).collect(), stage: 0 }
    }

    fn plan_one(
        &self,
        args: &CollectiveArgs,
        (is_reachable, windows): (bool, Option<[&DeviceWindow; 2]>),
        rank: Rank,
        watchdog: &Watchdog,
    ) -> KernelPlan {
        let mut plan = launch::plan(args, &self.topology, rank, windows.is_some());
        fused::adapt(&mut plan, args, &self.topology);
        let call = &mut plan.call;
        call.wait_context =
            WaitContext { abort_flag: self.abort_flag(rank), ..watchdog.wait_context() };
        // One rank that stages makes all of them stage.
        call.reachable = u32::from(is_reachable && call.protocol == Protocol::Direct);
        if let Some([input, output]) = windows.filter(|_| call.protocol == Protocol::Direct) {
            // Ranks that use the same windows have all mapped them. A header has room for 31 bits.
            let hash = (input.number << 32 | output.number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            call.reachable = (hash >> 33) as u32 | 2;
            for (peer, args) in call.peers[..self.topology.size].iter_mut().enumerate() {
                [args.input_shift, args.output_shift] =
                    [input, output].map(|window| window.shift(peer));
            }
        }
        for (args, staging) in call.peers.iter_mut().zip(&self.staging_buffers) {
            args.staging = staging.start();
        }
        let shots = plan.fused.map_or(0, |_| 1 + usize::from(call.flow == DataFlow::TwoShot));
        let bit = 1 << (call.protocol as usize * 3 + shots);
        if self.announced.replace(self.announced.get() | bit) & bit == 0 {
            let fusion = ["", ", fused in one shot", ", fused in two shots"][shots];
            let (protocol, launches) =
                (call.protocol, if self.topology.time_sliced { ", a stage at a time" } else { "" });
            log!(
                Info,
                Tuning,
                rank,
                "{} uses the {protocol:?} kernel via peer memory, on {} blocks{launches}{fusion}",
                args.signature,
                plan.grid.blocks
            );
        }
        plan
    }

    /// Enqueues all that may go before the next launch barrier. Returns `false` if nothing was left.
    ///
    /// # Safety
    /// The context must be current, and the stream and the plan's memory valid until the stream is done.
    pub(crate) unsafe fn enqueue_next(
        &self,
        gpu: &Gpu,
        MappedLaunch { plans, stage }: &mut MappedLaunch,
        stream: sys::CUstream,
        watchdog: &Watchdog,
    ) -> Result<bool, InternalError> {
        let sync_page = watchdog.sync_page.get().filter(|_| self.topology.time_sliced);
        if sync_page.is_none() && plans.len() > 1 {
            let (params, grid) = self.fuse(plans);
            // SAFETY: the caller's requirements are the same.
            return unsafe { gpu.collectives.launch(&params, grid, stream) }.map(|()| true);
        }
        let Some(KernelPlan { call, grid, stages, fused }) = plans.front_mut() else {
            return Ok(false);
        };
        let is_last = sync_page.is_none() || stage == stages;
        let has_root = matches!(call.flow, DataFlow::ReduceGather | DataFlow::ScatterAllGather);
        let kernel = match (call.protocol, fused) {
            (_, Some(shape)) => &gpu.fused[shape],
            (Protocol::LL, _) => &gpu.small_collective,
            (Protocol::Simple, _) if !has_root && !call.signature.has_wide_input() => {
                &gpu.staged_collective
            }
            _ => &gpu.collective,
        };
        grid.early &= gpu.launches_early;
        (call.first_stage, call.last_stage) = (*stage, if is_last { u32::MAX } else { *stage });
        // SAFETY: the caller's requirements are the same.
        unsafe {
            sync_page.filter(|_| *stage > 0).map_or(Ok(()), |page| page.wait_for_peers(stream))?;
            kernel.launch(call, *grid, stream)?;
            sync_page.filter(|_| !is_last).map_or(Ok(()), |page| page.post(stream))?;
        }
        *stage += 1;
        if is_last {
            plans.pop_front();
            *stage = 0;
        }
        Ok(true)
    }

    /// Takes as many calls as one launch has room for.
    fn fuse(&self, plans: &mut VecDeque<KernelPlan>) -> (FusedParams, Grid) {
        let words_each =
            (offset_of!(CollectiveParams, peers) + self.topology.size * size_of::<PeerArgs>()) / 8;
        let calls = plans.len().min(FUSED_WORDS / words_each);
        let mut params =
            FusedParams { calls: calls as u32, words_each: words_each as u32, words: [0; _] };
        let mut grid = Grid::of(1);
        for (plan, words) in plans.drain(..calls).zip(params.words.chunks_mut(words_each)) {
            let mut packed = Packed::default();
            packed.push(&[plan.call]);
            words.copy_from_slice(&packed.words()[..words_each]);
            grid.blocks = grid.blocks.max(plan.grid.blocks);
            grid.shared_bytes = grid.shared_bytes.max(plan.grid.shared_bytes);
        }
        (params, grid)
    }
}
