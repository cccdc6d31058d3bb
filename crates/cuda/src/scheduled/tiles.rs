//! Cuts a scheduled call into tiles and channels. Every rank cuts it alike.

use allring_base::{Collective, CollectiveArgs, ErrorKind, FifoSet, InternalError, Layout};
use allring_plan::{Form, Schedule};

use crate::abi::VECTOR;
use crate::fifo::FifoShapes;

/// A channel is only worth starting for this many bytes of a block.
const MIN_TILE_BYTES: usize = 32 << 10;
const CACHE_LINE: usize = 128;

pub(super) struct Tiling {
    pub layout: Layout,
    pub set: FifoSet,
    pub wide_forms: u32,
    /// The size of the widest form of an element.
    pub widest: usize,
    pub tile_len: usize,
    pub tiles: usize,
    pub channels: usize,
}

impl Tiling {
    pub(super) fn new(
        call: &CollectiveArgs,
        schedule: &Schedule,
        wide_partials: bool,
        aggregated: bool,
        shapes: &FifoShapes,
    ) -> Result<Self, InternalError> {
        let layout = match call.layout {
            Layout::Split { count, .. } => Layout::split(count, schedule.blocks),
            ref layout => layout.clone(),
        };
        let (element, accumulator) = (call.data_type.size(), call.data_type.accumulator().size());
        let wide_leaves = call.has_wide_leaves();
        let widens =
            wide_partials && (wide_leaves || schedule.has_partials) && accumulator > element;
        let wide_leaves = u32::from(wide_leaves) << Form::Leaf as u32;
        let wide_forms = if widens { wide_leaves | 1 << Form::Partial as u32 } else { 0 };
        let (widest, longest) = (if widens { accumulator } else { element }, layout.longest());

        // The most elements that each block of a message can have. A slot may be too small for cache lines.
        let capacity = |set| {
            let len = shapes.proxied(set).slot_bytes / schedule.width / widest;
            let grain = if len * element >= CACHE_LINE { CACHE_LINE } else { VECTOR } / element;
            (len / grain * grain, grain)
        };
        let meets_everybody = matches!(
            call.collective.pattern(),
            Collective::AllToAll | Collective::Gather | Collective::Scatter
        );
        let set = match () {
            () if aggregated => FifoSet::Aggregator,
            () if shapes.proxied(FifoSet::Narrow) == shapes.proxied(FifoSet::Bulk) => FifoSet::Bulk,
            () if meets_everybody || longest.max(1) <= capacity(FifoSet::Narrow).0 => {
                FifoSet::Narrow
            }
            () => FifoSet::Bulk,
        };
        let ((max_len, grain), max_channels) = (capacity(set), shapes.proxied(set).channels);
        if max_len == 0 {
            let text = format!(
                "on CUDA memory, this algorithm for {} cannot take so many ranks",
                call.collective
            );
            return Err(InternalError::new(ErrorKind::Unsupported, text));
        }

        let tile_len = if call.collective == Collective::AllToAllUneven {
            // No rank knows the others' counts, so the choice cannot depend on them.
            max_len
        } else {
            let channels = (longest * element / MIN_TILE_BYTES).clamp(1, max_channels);
            let slot_bytes = shapes.proxied(set).slot_bytes;
            let message = schedule.message_bytes(longest * widest / channels, slot_bytes);
            let max_len = max_len.min((message / schedule.width / widest).max(grain));
            let tiles = longest.div_ceil(max_len).max(1).next_multiple_of(channels);
            longest.div_ceil(tiles).max(1).next_multiple_of(grain)
        };
        let tiles = longest.div_ceil(tile_len).max(1);
        Ok(Self {
            layout,
            set,
            wide_forms,
            widest,
            tile_len,
            tiles,
            channels: tiles.min(max_channels),
        })
    }
}
