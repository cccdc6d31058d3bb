//! Which of a call's payloads the peers on this host read from its buffers, so that they are copied once or never.

use std::ops::RangeInclusive;

use allring_base::{CollectiveArgs, Operator};
use allring_plan::Place;
use allring_transport::shm::{BufferRef, arena_offset};

use super::pull_trials::{PullTrials, Trial};
use crate::comm_info::CommInfo;

/// The sender of a reference waits for its release, which takes as long as copying this much.
const MIN_MAPPED_BYTES: usize = 1 << 10;
/// A smaller call gains more from the fast path.
const MIN_CALL_BYTES: usize = 8 << 10;
/// A smaller block and its copy in the link stay in the cores' own caches, where copying is cheaper than a system
/// call. A larger one would keep a call from being cancelled for too long.
const PULLED_BYTES: RangeInclusive<usize> = 32 << 10..=16 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct ZeroCopy {
    /// Where the buffers are in the arena, if they are shared buffers.
    input: Option<usize>,
    output: Option<usize>,
    /// Whether any rank may have an ordinary input pulled, and whether this one does.
    pub may_pull: bool,
    is_pulled: bool,
    pub trial: Option<Trial>,
}

#[inline(always)]
fn shared(args: &CollectiveArgs) -> [Option<usize>; 2] {
    if args.bytes < MIN_CALL_BYTES {
        return [None; 2];
    }
    let element = args.data_type.size();
    // A scaled input is not what is sent.
    let input = arena_offset(args.input, args.lens[0] * args.input_size())
        .filter(|_| args.operator != Operator::PreMulSum);
    [input, arena_offset(args.output, args.lens[1] * element)]
}

fn block_bytes(args: &CollectiveArgs) -> usize {
    args.layout.longest() * args.data_type.size()
}

impl ZeroCopy {
    #[inline(always)]
    pub(super) fn has_shared_buffers(args: &CollectiveArgs) -> bool {
        shared(args) != [None; 2]
    }

    /// A pull saves a reduction nothing, since that reads a link's memory in place. With a root, one side is idle, and
    /// its copy comes free.
    pub(super) fn may_pull(args: &CollectiveArgs, info: &CommInfo) -> bool {
        info.settings.single_copy
            && !args.collective.reduces()
            && !args.collective.has_root()
            && PULLED_BYTES.contains(&block_bytes(args))
    }

    pub(super) fn new(args: &CollectiveArgs, trials: &mut PullTrials, info: &CommInfo) -> Self {
        let ([input, output], may_pull) = (shared(args), Self::may_pull(args, info));
        let (is_pulled, trial) =
            if may_pull { trials.choose(block_bytes(args)) } else { (false, None) };
        Self { input, output, may_pull, is_pulled, trial }
    }

    /// For `bytes` at `offset` of the input or the output.
    #[inline]
    pub(super) fn reference(
        &self,
        buffer: &Place,
        offset: usize,
        bytes: usize,
    ) -> Option<BufferRef> {
        let is_input = *buffer == Place::Input;
        match if is_input { self.input } else { self.output } {
            Some(start) => (bytes >= MIN_MAPPED_BYTES).then_some(BufferRef::Mapped(start + offset)),
            None => (self.is_pulled && is_input && bytes > 0).then_some(BufferRef::Pulled),
        }
    }
}
