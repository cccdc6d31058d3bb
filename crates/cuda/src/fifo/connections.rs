//! A rank's connections, each made when it is first needed. Two ranks of a host take the first path that
//! works: peer memory, shared pinned memory, or the network. A connection over the network needs no answer
//! from the peer, since a proxy thread opens its links.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use allring_base::logging::Subsystem;
use allring_base::{FifoSet, InternalError, Rank, Topic, fallbacks, log};

use super::proxied::{ProxiedFifo, ProxiedMemory};
use super::{FifoShape, ProxyDemand};
use crate::abi::{Connection, FIFO_CURSOR_BYTES, PROXIED_DIRECTLY};
use crate::context::DeviceContext;
use crate::driver::RelaxedCapture;
use crate::gpu::Gpu;
use crate::handle_exchange::{ExchangeState, HandleExchange, Refusal};
use crate::nic_memory::NicMemory;
use crate::paths::report_fallback;
use crate::shared_buffer::{MemoryKind, SharedBuffer};
use crate::suspension::MappedSet;
use crate::toolkit::Buffer;
use crate::watchdog::Watchdog;

/// What two ranks of a host have agreed on.
enum LocalPath {
    /// With why the better path failed, if it did.
    Exchanging(HandleExchange, Option<String>),
    /// The lower rank's buffer first. A rank paired with itself has one.
    Mapped(Vec<SharedBuffer>, FifoShape),
    Network,
}

struct ProxiedConnection {
    memory: Arc<ProxiedMemory>,
    /// How many of its channels have been given to the proxy threads.
    served: usize,
    /// The GPU, if its channels should have slots there too.
    direct: Option<&'static Gpu>,
    /// Kept until no kernel can use them.
    gpu_slots: Vec<Arc<NicMemory>>,
}

/// Its functions need the context to be current.
pub(crate) struct Connections {
    pub demand: Arc<ProxyDemand>,
    /// For each set, peer and channel, in that order.
    cursors: Buffer,
    /// For `Bulk`, which all collectives share, and `Messages`.
    local: HashMap<(FifoSet, Rank), LocalPath>,
    proxied: HashMap<(FifoSet, Rank), ProxiedConnection>,
    /// Those that no proxy thread has been given yet.
    pub unserved: Vec<ProxiedFifo>,
}

/// The bytes of one peer's cursors in a set.
fn cursor_bytes(device: &DeviceContext, set: FifoSet) -> usize {
    device.shapes.max_channels(set) * 2 * FIFO_CURSOR_BYTES
}

impl Connections {
    pub(crate) fn get_or_make<'a>(
        place: &'a mut Option<Self>,
        device: &DeviceContext,
        watchdog: &Arc<Watchdog>,
    ) -> Result<&'a mut Self, InternalError> {
        match place {
            Some(connections) => Ok(connections),
            None => Ok(place.insert(Self::new(device, watchdog)?)),
        }
    }

    fn new(device: &DeviceContext, watchdog: &Arc<Watchdog>) -> Result<Self, InternalError> {
        let _relaxed = RelaxedCapture::enter()?;
        let bytes: usize = FifoSet::ALL.map(|set| cursor_bytes(device, set)).iter().sum();
        Ok(Self {
            demand: Arc::new(ProxyDemand::new(watchdog, device.proxy_threads)),
            cursors: Buffer::zeroed(device.gpu, bytes * device.group.size())?,
            local: HashMap::new(),
            proxied: HashMap::new(),
            unserved: Vec::new(),
        })
    }

    /// Agrees on a path with each of `peers` that is on this host. Returns one that is still awaited, if any.
    pub(crate) fn connect_local(
        &mut self,
        device: &DeviceContext,
        set: FifoSet,
        peers: impl Iterator<Item = Rank>,
    ) -> Result<Option<Rank>, InternalError> {
        let mut awaited = None;
        for peer in peers.filter(|&peer| device.is_local(peer)) {
            let path = match self.local.entry((set, peer)) {
                Entry::Occupied(path) => path.into_mut(),
                Entry::Vacant(place) => place.insert(LocalPath::Exchanging(
                    start_exchange(device, set, peer, MemoryKind::Peer)?,
                    None,
                )),
            };
            if !path.poll(device, set, peer)? {
                awaited = Some(peer);
            }
        }
        Ok(awaited)
    }

    /// The connection that a call in `set` uses with `peer`, who is the rank itself for the aggregator. A peer on
    /// this host must have agreed on a path.
    pub(crate) fn get(
        &mut self,
        device: &DeviceContext,
        set: FifoSet,
        peer: Rank,
    ) -> Result<Connection, InternalError> {
        let rank = device.group.rank();
        let local_set = if set == FifoSet::Narrow { FifoSet::Bulk } else { set };
        let (set, [ours, theirs], shape, proxied) = match self.local.get(&(local_set, peer)) {
            Some(LocalPath::Mapped(buffers, shape)) => (
                local_set,
                [rank > peer, rank < peer].map(|end| buffers[usize::from(end)].start()),
                *shape,
                0,
            ),
            _ => {
                let shape = device.shapes.proxied(set);
                let connection = match self.proxied.entry((set, peer)) {
                    Entry::Occupied(connection) => connection.into_mut(),
                    Entry::Vacant(place) => {
                        let _relaxed = RelaxedCapture::enter()?;
                        let memory = Arc::new(ProxiedMemory::new(device.gpu, shape)?);
                        log!(
                            Info,
                            Alloc,
                            rank,
                            "{} KiB of pinned memory for rank {peer}",
                            (2 * shape.bytes()) >> 10
                        );
                        let direct = (device.gpu_direct
                            && !matches!(set, FifoSet::Aggregator | FifoSet::Puts))
                        .then_some(device.gpu);
                        place.insert(ProxiedConnection {
                            memory,
                            served: 0,
                            direct,
                            gpu_slots: Vec::new(),
                        })
                    }
                };
                let proxied = connection.direct.map_or(1, |_| PROXIED_DIRECTLY);
                (set, connection.memory.addresses(), shape, proxied)
            }
        };
        let earlier_sets =
            FifoSet::ALL[..set as usize].iter().map(|&set| cursor_bytes(device, set));
        let offset =
            earlier_sets.sum::<usize>() * device.group.size() + peer * cursor_bytes(device, set);
        Ok(Connection {
            ours,
            theirs,
            cursors: self.cursors.start() as u64 + offset as u64,
            slot_bytes: shape.slot_bytes as u32,
            channels: shape.channels as u32,
            peer: peer as u32,
            proxied,
        })
    }

    /// Notes that a launch will use the first `channels` of a proxied connection. Only those get links.
    pub(crate) fn use_channels(&mut self, set: FifoSet, peer: Rank, channels: usize) {
        if let Some(ProxiedConnection { memory, served, direct, gpu_slots }) =
            self.proxied.get_mut(&(set, peer))
        {
            for channel in *served..channels {
                let report = |fault| {
                    let text = format!("some links do without GPUDirect RDMA: {fault}");
                    fallbacks::report(Subsystem::Net, None, text);
                };
                let slots = direct
                    .and_then(|gpu| NicMemory::new(gpu, memory.slot_bytes()).map_err(report).ok());
                let slots = slots.map(Arc::new);
                gpu_slots.extend(slots.clone());
                self.unserved.push(ProxiedFifo::new(peer, set, channel, Arc::clone(memory), slots));
            }
            *served = channels.max(*served);
        }
    }

    pub(crate) fn mapped_sets(&self, rank: Rank) -> Vec<MappedSet<'_>> {
        let mut paths: Vec<_> = self.local.iter().collect();
        paths.sort_by_key(|&(&(set, peer), _)| (set as usize, peer));
        let sets = paths.into_iter().filter_map(|(&(_, peer), path)| match path {
            LocalPath::Mapped(buffers, _) => Some(MappedSet { ranks: pair(rank, peer), buffers }),
            _ => None,
        });
        sets.collect()
    }

    /// Its GPU memory that no peer maps.
    pub(crate) fn private_bytes(&self) -> usize {
        let for_nics = self.proxied.values().flat_map(|each| &each.gpu_slots);
        self.cursors.capacity() + for_nics.map(|slots| slots.bytes()).sum::<usize>()
    }

    /// Whether all that the kernels have sent would survive this process's exit.
    pub(crate) fn are_settled(&self) -> bool {
        self.proxied
            .values()
            .all(|each| (0..each.served).all(|channel| each.memory.is_settled(channel)))
    }

    /// Tells the peers that map our memory that our kernels will do no more. The others see their links end.
    pub(crate) fn depart(&self, device: &DeviceContext) {
        let mapped = self.local.iter().filter(|(_, path)| matches!(path, LocalPath::Mapped(..)));
        for (&(_, peer), _) in mapped.filter(|((_, peer), _)| *peer != device.group.rank()) {
            device.group.out_of_band().send(peer, Topic::CudaDeparture, Vec::new(), None);
        }
    }
}

fn pair(rank: Rank, peer: Rank) -> Vec<Rank> {
    if rank == peer { vec![rank] } else { vec![peer.min(rank), peer.max(rank)] }
}

fn start_exchange(
    device: &DeviceContext,
    set: FifoSet,
    peer: Rank,
    kind: MemoryKind,
) -> Result<HandleExchange, InternalError> {
    let (_relaxed, ranks) = (RelaxedCapture::enter()?, pair(device.group.rank(), peer));
    let topic = if set == FifoSet::Messages { Topic::CudaP2p } else { Topic::CudaCollective };
    HandleExchange::start(device, topic, kind, ranks, [device.shapes.mapped(set, kind).bytes(); 2])
}

impl LocalPath {
    /// Returns whether the two ranks have agreed.
    fn poll(
        &mut self,
        device: &DeviceContext,
        set: FifoSet,
        peer: Rank,
    ) -> Result<bool, InternalError> {
        let rank = device.group.rank();
        while let Self::Exchanging(exchange, failure) = self {
            let (_relaxed, kind) = (RelaxedCapture::enter()?, exchange.kind);
            let (path, name) = match exchange.poll(device)? {
                ExchangeState::Waiting(_) => return Ok(false),
                ExchangeState::Mapped { buffers, .. } => {
                    (Self::Mapped(buffers, device.shapes.mapped(set, kind)), kind.name())
                }
                ExchangeState::Refused(refusal) => {
                    if let Refusal::Failed(why) = refusal {
                        *failure = Some(why);
                    }
                    if kind == MemoryKind::Peer {
                        *exchange = start_exchange(device, set, peer, MemoryKind::Pinned)?;
                        continue;
                    }
                    (Self::Network, "the network")
                }
            };
            log!(Info, P2p, rank, "CUDA connection to rank {peer} via {name}");
            if let Some(why) = failure.as_ref().filter(|_| rank < peer) {
                report_fallback([rank, peer], name, why);
            }
            *self = path;
        }
        Ok(true)
    }
}
