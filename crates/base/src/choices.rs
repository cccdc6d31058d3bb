//! The algorithms and transports that a user can choose.

use serde::{Deserialize, Serialize};

use crate::keyword::keywords;

keywords! {
    /// The pattern of messages that carries out a collective.
    #[derive(Serialize, Deserialize)]
    #[non_exhaustive]
    Algorithm {
        /// Every rank sends its whole input to every other, and each reduces for itself.
        OneShot = "one-shot",
        /// Each piece goes straight to the rank that owns it, and from there to those that need it. For
        /// an all-reduce this is also called two-shot.
        Direct = "direct",
        /// Recursive doubling: groups of 1, 2, 4, … ranks swap whole partial results.
        Doubling = "doubling",
        /// Recursive halving to reduce, then recursive doubling to gather.
        Halving = "halving",
        /// A binomial tree.
        Tree = "tree",
        /// A ring. It does not keep the fixed order, so forcing it changes float sums' bits.
        Ring = "ring",
        /// Hierarchical: reduces inside each host before crossing the network.
        TwoLevel = "two-level",
        /// An aggregator in the network reduces. It has no schedule, and needs `ALLRING_SWITCH`.
        Switch = "switch",
        /// As two-shot, but only the first four ranks reduce, so that there are fewer messages.
        MultiLeader = "multi-leader",
    }
}

keywords! {
    /// How host memory travels between two ranks.
    #[derive(Serialize, Deserialize)]
    #[non_exhaustive]
    Transport {
        /// Shared memory.
        Shm = "shm",
        /// TCP.
        Tcp = "tcp",
        /// RDMA verbs, over InfiniBand or RoCE.
        Verbs = "verbs",
        /// An NCCL network plugin.
        Plugin = "plugin",
    }
}
