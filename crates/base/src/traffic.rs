//! The kinds of traffic between two ranks. The control plane keeps them apart, and knows only their properties.

use serde::{Deserialize, Serialize};

/// The sets of FIFOs that a rank's GPU can have with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FifoSet {
    /// For collectives.
    Bulk,
    /// For small collectives, and those in which a rank may meet every other. Their slots shrink as the job grows.
    Narrow,
    /// For sends and receives.
    Messages,
    /// To the aggregator, and back.
    Aggregator,
    /// For puts and signals to a peer whose memory is out of reach.
    Puts,
}

impl FifoSet {
    pub const ALL: [Self; 5] =
        [Self::Bulk, Self::Narrow, Self::Messages, Self::Aggregator, Self::Puts];
}

/// Each kind of traffic has its own links and its own order, so that none holds up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TrafficClass {
    Collective,
    P2p,
    /// What a proxy thread moves for one channel of a GPU.
    Proxy(FifoSet, u8),
    /// What ranks tell each other while they use the aggregator for their GPUs.
    CudaAggregation,
    /// CUDA calls, as they are enqueued. This and the rest have no links.
    Cuda,
    /// Scheduled CUDA collectives, as their kernels begin them, which includes a graph's replays.
    CudaKernel,
    /// Waits for ranks to join a shrink or a clique.
    Setup,
}

impl TrafficClass {
    pub const RECORDERS: usize = 4;
    /// Those on which the host sees every call, and all ranks make the same.
    pub const COMPARED: [Self; 2] = [Self::Collective, Self::CudaKernel];
    /// Those that hold calls as the user made them.
    pub const RECORDED: [Self; 3] = [Self::Collective, Self::Cuda, Self::P2p];

    /// Which flight recorder has the calls that lead to this traffic.
    #[inline(always)]
    pub fn recorder(self) -> usize {
        match self {
            Self::Collective | Self::Setup => 0,
            Self::P2p => 1,
            Self::Proxy(..) | Self::CudaAggregation | Self::Cuda => 2,
            Self::CudaKernel => 3,
        }
    }

    /// The class whose calls may show why a wait on this one does not end.
    pub fn compared_as(self) -> Option<Self> {
        match self {
            Self::Collective => Some(self),
            Self::CudaAggregation | Self::Cuda | Self::CudaKernel => Some(Self::CudaKernel),
            Self::P2p | Self::Proxy(..) | Self::Setup => None,
        }
    }

    /// Whether a stream waits for such a call, which leaves the rank's threads free.
    pub fn is_on_stream(self) -> bool {
        !matches!(self, Self::Collective | Self::P2p | Self::Setup)
    }

    /// What a trace calls it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Collective | Self::Setup => "collectives",
            Self::P2p => "sends and receives",
            Self::CudaAggregation => "CUDA calls through the aggregator",
            _ => "CUDA calls",
        }
    }

    /// Whether only two ranks are concerned. A proxy thread waits only for a peer to take what was sent.
    pub fn is_p2p(self) -> bool {
        matches!(self, Self::P2p | Self::Proxy(..))
    }

    /// Whether a wait says that the peer is late. A receive is often posted long before its send.
    pub fn can_be_late(self) -> bool {
        !self.is_p2p() && self != Self::Setup
    }
}

/// What an out-of-band message is about. Each topic is a FIFO.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    /// The handles of GPU memory, for collectives, for sends and receives, and for windows.
    CudaCollective,
    CudaP2p,
    CudaWindow,
    /// The same for memory that was freed while the communicator was suspended.
    CudaResume,
    /// The sender's kernels will do no more.
    CudaDeparture,
    /// The sender has given up on the aggregator, for a traffic class.
    Aggregator(TrafficClass),
    /// The memory that all ranks of the host map, and the sender's shared buffers.
    HostSegment,
    Arena,
}

impl Topic {
    /// Whether its descriptor is mapped and closed on arrival, so that a communicator which never takes the message
    /// holds no descriptor.
    pub fn is_mapped_on_arrival(self) -> bool {
        matches!(self, Self::HostSegment | Self::Arena)
    }
}
