//! The fixed facts about a communicator, as one rank sees them: its group, settings and topology.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use allring_base::variables::{self, foreign};
use allring_base::{
    CollectiveArgs, ErrorKind, FifoSet, InternalError, Keyword, Rank, TrafficClass, log,
};
use allring_control::{Cause, Endpoint, Group, Wait, Waiting, wire};
use allring_cuda::{FifoShapes, Gpu, GpuInfo, Hold, P2pLevel};
use allring_plan::{Placement, Topology, message_limit};
use allring_switch::Mode;
use allring_transport::Router;
use serde::{Deserialize, Serialize};

use crate::history::{History, Recovery};
use crate::network::{self, NetworkCandidate, NetworkOffer};
use crate::settings::CommSettings;
use crate::tcp_threads::{TcpThreads, proxy_threads};
use crate::timeouts::Timeouts;
use crate::{Algorithm, Transport};

/// The settings and devices that a rank publishes in its peer info.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankConfig {
    transport: Option<Transport>,
    algorithm: Option<Algorithm>,
    reproducible: bool,
    checksum: bool,
    gpu: Option<GpuInfo>,
    network: NetworkOffer,
    socket_threads: Option<usize>,
    /// Set if there is an aggregator.
    switch_mode: Option<Mode>,
    /// Its job's port and size, and its global rank.
    pytorch_rank: Option<([usize; 2], Rank)>,
    /// Set if it is recovering.
    history: Option<History>,
    init_number: Option<u64>,
    rejoins: bool,
}

impl RankConfig {
    /// Opens the rank's GPU and network, if it has them.
    pub(crate) fn of(
        settings: &CommSettings,
        rank: Rank,
        history: Option<History>,
    ) -> Result<Self, InternalError> {
        let CommSettings { transport, algorithm, reproducible, checksum, .. } = *settings;
        let mut gpu = settings.cuda_device.map(Gpu::get).transpose()?.map(|gpu| gpu.info);
        if let (Some(gpu), Some(P2pLevel::SameGpu)) = (&mut gpu, settings.cuda_paths.p2p_level) {
            gpu.island = gpu.address;
        }
        Ok(Self {
            transport,
            algorithm,
            reproducible,
            checksum,
            gpu,
            switch_mode: settings.switch.as_ref().map(|_| settings.switch_mode),
            pytorch_rank: pytorch_rank(),
            history,
            init_number: settings.init_number,
            rejoins: settings.rejoins,
            socket_threads: settings.socket_threads,
            network: NetworkCandidate::new(settings)?.offer(&network::locality(settings, rank)),
        })
    }

    /// The settings that all ranks must share, by variable.
    fn agreed(&self) -> [(&'static str, String); 6] {
        let shown = |value: Option<String>| value.unwrap_or_else(|| "unset".into());
        [
            (variables::TRANSPORT.name, shown(self.transport.map(|value| value.to_string()))),
            (variables::ALGO.name, shown(self.algorithm.map(|value| value.to_string()))),
            (variables::REPRODUCIBLE.name, u8::from(self.reproducible).to_string()),
            (variables::CHECKSUM.name, u8::from(self.checksum).to_string()),
            (variables::SWITCH.name, shown(self.switch_mode.map(|_| "set".into()))),
            (variables::SWITCH_MODE.name, shown(self.switch_mode.map(|mode| mode.name().into()))),
        ]
    }
}

pub(crate) struct CommInfo {
    pub group: Group,
    pub settings: CommSettings,
    pub timeouts: Arc<Timeouts>,
    pub topology: Topology,
    /// What ranks that do not share memory use, unless that is TCP.
    pub network: Option<Arc<Router>>,
    pub tcp_threads: TcpThreads,
    pub gpus: Vec<Option<GpuInfo>>,
    pub fifo_shapes: FifoShapes,
    /// Equal on all the communicator's ranks.
    pub identity: u64,
    pub history: History,
    pub recovery: Option<Recovery>,
    /// Whether ranks outnumber cores on this machine.
    pub oversubscribed: bool,
    /// Ranks on this machine.
    pub local_ranks: usize,
    /// The cores that they may use between them.
    pub cores: usize,
    /// Decides what a failed CUDA call does with its stream.
    pub hold: Arc<Hold>,
    /// The size of this rank's windows of CUDA memory, in all.
    pub cuda_window_bytes: AtomicUsize,
    /// Set once the communicator is being dropped, or the process is exiting.
    closing: AtomicBool,
    exiting: AtomicBool,
    endpoint: Arc<Endpoint>,
}

impl CommInfo {
    pub(crate) fn new(
        group: Group,
        endpoint: Arc<Endpoint>,
        settings: CommSettings,
    ) -> Result<Self, InternalError> {
        let (rank, size) = (group.rank(), group.size());
        let configs = read_configs(&group)?;
        if group.is_world()
            && let Some((ranks, job_size)) = pytorch_ranks(&configs)
        {
            match ranks.iter().copied().eq(0..job_size) {
                true => group.diagnosis().describe(|whole| whole.job = Some(FRAMEWORK_JOB)),
                false => set_global_ranks(&group, ranks, FRAMEWORK_JOB),
            }
        }
        let history_of = |config: &RankConfig| config.history.filter(|_| group.is_world());
        let histories: Vec<_> = configs.iter().map(history_of).collect();
        let (history, recovery) = History::begin(&histories, rank, group.identity())?;
        let socket_threads: Vec<_> = configs.iter().map(|config| config.socket_threads).collect();
        let (gpus, offers): (Vec<_>, Vec<_>) =
            configs.into_iter().map(|config| (config.gpu, config.network)).unzip();
        let nics = network::nics(&group, &offers);
        let placement = |rank: Rank| Placement {
            host: group.peer_info(rank).host,
            gpu: gpus[rank].map(|gpu| gpu.address),
            island: gpus[rank].map_or(0, |gpu| gpu.island),
            nic: nics[rank],
        };
        let mut topology = Topology::new(&(0..size).map(placement).collect::<Vec<_>>());
        topology.local_transport = settings.transport.unwrap_or(Transport::Shm);
        if let (Some(Transport::Shm), [_, other, ..]) = (settings.transport, topology.hosts()) {
            let text = format!(
                "ALLRING_TRANSPORT is shm, but ranks 0 and {} cannot share memory",
                other[0]
            );
            return Err(InternalError::new(ErrorKind::Configuration, text).blaming([0, other[0]]));
        }
        let mut network = None;
        if topology.slowest_transport() != Transport::Shm {
            (topology.remote_transport, network) =
                NetworkCandidate::new(&settings)?.negotiate(rank, offers, &settings);
        }
        let machines = machine_loads(&group);
        let oversubscription = |&(ranks, cores): &(usize, usize)| ranks as f64 / cores as f64;
        topology.oversubscription = machines.values().map(oversubscription).fold(1.0, f64::max);
        let (local_ranks, cores) = machines[&group.peer_info(rank).machine];
        log!(
            Info,
            Init,
            rank,
            "rank {rank} of {size} on {} host(s); this machine has {local_ranks} rank(s) on {cores} core(s)",
            topology.hosts().len()
        );
        let used = |&transport: &Transport| {
            (0..size).any(|peer| peer != rank && topology.transport(rank, peer) == transport)
        };
        group.diagnosis().describe(|description| {
            description.transports = Transport::ALL.iter().copied().filter(used).collect();
            description.device = settings.cuda_device;
        });
        let core_share = |rank| {
            let (ranks, cores) = machines[&group.peer_info(rank).machine];
            cores / ranks
        };
        let proxies = |rank: Rank| proxy_threads(socket_threads[rank], core_share(rank));
        topology.proxy_threads = (0..size).map(proxies).min().unwrap_or(1);
        let oversubscribed = local_ranks > cores;
        Ok(Self {
            tcp_threads: TcpThreads::new(&group, &topology, &socket_threads, core_share),
            identity: group.identity(),
            fifo_shapes: FifoShapes::new(&topology, &gpus),
            history,
            recovery,
            cores,
            group,
            timeouts: Arc::new(Timeouts::new(settings.timeout)),
            settings,
            topology,
            network,
            gpus,
            oversubscribed,
            local_ranks,
            hold: Arc::default(),
            cuda_window_bytes: 0.into(),
            exiting: false.into(),
            closing: false.into(),
            endpoint,
        })
    }

    /// This rank's `CommInfo` for a group that is made of the `members` of this one. Messages give their global ranks,
    /// unless the new one takes the place of a whole job.
    pub(crate) fn sibling(
        &self,
        group: Group,
        members: &[Rank],
        is_subgroup: bool,
    ) -> Result<Self, InternalError> {
        let ours = self.group.context().description();
        if is_subgroup || ours.is_subgroup {
            set_global_ranks(
                &group,
                members.iter().map(|&rank| ours.global_rank(rank).unwrap_or(rank)).collect(),
                ours.job.unwrap_or(self.group.label()),
            );
        }
        Self::new(group, Arc::clone(&self.endpoint), self.settings.clone())
    }

    #[inline]
    pub(crate) fn rank(&self) -> Rank {
        self.group.rank()
    }

    /// Whether links to `peer` use TCP because no NIC of the network has reached it.
    pub(crate) fn has_fallen_back(&self, peer: Rank) -> bool {
        self.network.as_ref().is_some_and(|router| router.has_given_up_on(peer))
    }

    /// What a link with `peer` uses. GPUs of one host use a link only if they may not, or cannot, share memory.
    pub(crate) fn transport(&self, peer: Rank, class: TrafficClass) -> Transport {
        match class {
            TrafficClass::Proxy(..) => self.topology.remote_transport,
            _ => self.topology.transport(self.rank(), peer),
        }
    }

    /// The most bytes in one message of a link.
    pub(crate) fn link_limit(&self, class: TrafficClass) -> usize {
        match class {
            TrafficClass::Proxy(set, _) => self.fifo_shapes.proxied(set).slot_bytes,
            _ => message_limit(&self.topology),
        }
    }

    /// The most bytes of one link that are drained into memory. Puts that are not waited for can exceed the windows
    /// only by overwriting each other, so their sender is then made to wait.
    pub(crate) fn drain_limit(&self, class: TrafficClass) -> usize {
        const SPARE_BYTES: usize = 16 << 20;
        match class {
            TrafficClass::Proxy(FifoSet::Puts, _) => {
                self.cuda_window_bytes.load(Relaxed) + SPARE_BYTES
            }
            _ => usize::MAX,
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(Relaxed) || self.exiting.load(Relaxed)
    }

    /// Has the links ask their peers to drain them, ahead of the closing itself.
    pub(crate) fn mark_exiting(&self) {
        self.exiting.store(true, Relaxed);
    }

    /// Returns whether this is the first time.
    pub(crate) fn begin_closing(&self) -> bool {
        !self.closing.swap(true, Relaxed)
    }

    /// Fails with the communicator's first cause once it has been revoked, or its token cancelled.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<(), Cause> {
        match self.group.cause() {
            Some(cause) => Err(cause.clone()),
            None if self.settings.cancel.is_cancelled() => Err(self.cancel("was cancelled")),
            None => Ok(()),
        }
    }

    /// As `check`, and revokes the communicator if the call has been cancelled.
    #[inline(always)]
    pub(crate) fn check_for(&self, args: &CollectiveArgs) -> Result<(), Cause> {
        self.check()?;
        if args.is_cancelled() { Err(self.cancel_call(&args.signature)) } else { Ok(()) }
    }

    #[cold]
    pub(crate) fn cancel_call(&self, call: &dyn Display) -> Cause {
        self.hold.release();
        self.cancel(&format!("cancelled {call}"))
    }

    /// Reports a stalled call to the hang detector, and revokes the communicator at its deadline. An
    /// empty `awaited` means any rank.
    pub(crate) fn check_deadline(
        &self,
        wait: &mut Wait,
        class: TrafficClass,
        call: &dyn Display,
        awaited: &[Rank],
        blocking: bool,
    ) {
        let waiting = Waiting { class, call, awaited, blocking, timeout: self.timeouts.of(class) };
        if let Err(fault) = wait.check(&self.group, waiting) {
            self.group.revoke(fault);
        }
    }

    /// Revokes the communicator because of something that this rank did.
    #[cold]
    pub(crate) fn cancel(&self, what: &str) -> Cause {
        self.group.revoke(InternalError::cancelled(self.rank(), what))
    }
}

/// Stands for the job of PyTorch or another framework. Any other job goes by its communicator's label.
pub(crate) const FRAMEWORK_JOB: u32 = 0;

pub(crate) fn set_global_ranks(group: &Group, ranks: Vec<Rank>, job: u32) {
    let differ = !ranks.iter().copied().eq(0..group.size());
    group.diagnosis().describe(|description| {
        (description.global_ranks, description.is_subgroup) = (differ.then_some(ranks), true);
        description.job = Some(job);
    });
}

/// PyTorch gives each subgroup an init of its own, so only its variables tell a rank's place in the whole job.
fn pytorch_rank() -> Option<([usize; 2], Rank)> {
    let number = |name| foreign(name, str::parse::<usize>).ok().flatten();
    // Without it, RANK may be the number of a node whose workers have all inherited it.
    number("LOCAL_RANK")?;
    Some(([number("MASTER_PORT")?, number("WORLD_SIZE")?], number("RANK")?))
}

/// The ranks' global ranks and the job's size, if they are all of one PyTorch job.
fn pytorch_ranks(configs: &[RankConfig]) -> Option<(Vec<Rank>, usize)> {
    let job = configs[0].pytorch_rank?.0;
    let in_job =
        |config: &RankConfig| config.pytorch_rank.filter(|own| own.0 == job).map(|own| own.1);
    let ranks = configs.iter().map(in_job).collect::<Option<Vec<_>>>()?;
    (HashSet::<_>::from_iter(&ranks).len() == ranks.len()).then_some((ranks, job[1]))
}

fn read_configs(group: &Group) -> Result<Vec<RankConfig>, InternalError> {
    let read = |rank| {
        let bad = |error| {
            InternalError::new(ErrorKind::Protocol, format!("rank {rank} sent {error}"))
                .blaming([rank])
        };
        wire::decode::<RankConfig>(&group.peer_info(rank).profile).map_err(bad)
    };
    let configs = (0..group.size()).map(read).collect::<Result<Vec<_>, _>>()?;
    let first = configs[0].agreed();
    for (rank, config) in configs.iter().enumerate() {
        if let Some(((name, ours), (_, theirs))) =
            first.iter().zip(config.agreed()).find(|(a, b)| *a != b)
        {
            let text = format!("{name} is {ours} on rank 0, but {theirs} on rank {rank}");
            return Err(InternalError::new(ErrorKind::Configuration, text).blaming([0, rank]));
        }
    }
    check_init_numbers(&configs)?;
    Ok(configs)
}

/// A replacement starts again with its first init, which must not be matched with the others' second.
fn check_init_numbers(configs: &[RankConfig]) -> Result<(), InternalError> {
    let mut numbers = configs
        .iter()
        .enumerate()
        .filter_map(|(rank, config)| Some((rank, config.init_number? + 1)));
    let Some((first, ours)) =
        numbers.next().filter(|_| configs.iter().any(|config| config.rejoins))
    else {
        return Ok(());
    };
    numbers.find(|other| other.1 != ours).map_or(Ok(()), |(other, theirs)| {
        let text = format!(
            "this is init {ours} of rank {first}, but init {theirs} of rank {other}: a job that replaces its ranks \
             should make one communicator, and split that"
        );
        Err(InternalError::new(ErrorKind::Mismatch, text).blaming([first, other]))
    })
}

/// For each machine, its ranks and the cores that they may use between them.
fn machine_loads(group: &Group) -> HashMap<u64, (usize, usize)> {
    let mut machines: HashMap<u64, (usize, Vec<u64>)> = HashMap::new();
    for peer_info in group.all_peer_infos() {
        let (ranks, cores) = machines.entry(peer_info.machine).or_default();
        *ranks += 1;
        cores.resize(cores.len().max(peer_info.cores.len()), 0);
        cores.iter_mut().zip(&peer_info.cores).for_each(|(all, own)| *all |= own);
    }
    let count =
        |cores: &[u64]| cores.iter().map(|word| word.count_ones() as usize).sum::<usize>().max(1);
    machines
        .into_iter()
        .map(|(machine, (ranks, cores))| (machine, (ranks, count(&cores))))
        .collect()
}
