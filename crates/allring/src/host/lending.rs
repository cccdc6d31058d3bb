//! Which of a call's payloads the peers on this host read from its buffers, so that they are copied once or never.

use allring_base::{CollectiveArgs, Operator};
use allring_plan::Place;
use allring_transport::shm::{Loan, arena_offset};

use super::planner::Planner;

/// The sender of a loan waits for its release, which takes as long as copying this much.
const MIN_MAPPED_BYTES: usize = 1 << 10;
/// A smaller call gains more from the fast path.
const MIN_CALL_BYTES: usize = 8 << 10;
/// A smaller block and its copy in the link stay in the cores' own caches, where copying is cheaper than a system call.
const MIN_PULLED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Lending {
    /// Where the buffers are in the arena, if they are shared buffers.
    input: Option<usize>,
    output: Option<usize>,
    /// Whether an ordinary input is worth pulling.
    pub pulls: bool,
}

impl Lending {
    #[inline(always)]
    pub(super) fn of(args: &CollectiveArgs, planner: &Planner) -> Self {
        if args.bytes < MIN_CALL_BYTES { Self::default() } else { Self::of_large(args, planner) }
    }

    fn of_large(args: &CollectiveArgs, planner: &Planner) -> Self {
        let element = args.data_type.size();
        let input = arena_offset(args.input, args.lens[0] * element);
        Self {
            // A scaled input is not what is sent.
            input: input.filter(|_| args.operator != Operator::PreMulSum),
            output: arena_offset(args.output, args.lens[1] * element),
            // A pull saves a reduction nothing, since that reads a link's memory in place. With a root, one side is
            // idle, and its copy comes free. And a pull cannot bypass the cache.
            pulls: planner.pulls
                && !args.collective.reduces()
                && !args.collective.has_root()
                && args.layout.longest() * element >= MIN_PULLED_BYTES
                && args.bytes <= planner.streaming_from,
        }
    }

    /// For `bytes` at `offset` of the input or the output. `multicasts` says whether all the host's ranks need them.
    #[inline]
    pub(super) fn loan(
        &self,
        buffer: &Place,
        offset: usize,
        bytes: usize,
        multicasts: bool,
    ) -> Option<Loan> {
        let is_input = *buffer == Place::Input;
        match if is_input { self.input } else { self.output } {
            Some(start) => (bytes >= MIN_MAPPED_BYTES).then_some(Loan::Mapped(start + offset)),
            // For several peers, one copy into the host's segment is cheaper than pinning the pages for each.
            None => (self.pulls && is_input && !multicasts && bytes > 0).then_some(Loan::Pulled),
        }
    }
}
