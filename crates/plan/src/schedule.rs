//! One rank's part in a collective.
//!
//! A call's data is divided into *blocks* (see [`crate::Layout`]), and each block into *tiles* of
//! equal length. A schedule is a list of steps that moves one tile of every block, and it is run
//! once for each tile, which is what bounds memory. A step is atomic: it waits for one message from
//! each peer that it reads and for room at each peer that it writes, and then runs to its end.
//!
//! In a *pipeline* each pass over the steps is an *iteration*, in which later steps work on older
//! tiles.

use std::collections::HashMap;

use allring_base::{Collective, Rank};

use crate::Topology;

/// How many messages of the largest size every link holds without help from its receiver.
pub const WINDOW: usize = 4;

/// Outside a pipeline, how many tiles are under way at once, so that one can be worked on while another travels.
pub const DEPTH: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Input,
    Output,
    /// Private memory: a cell for each of the step's blocks. A cell holds one tile.
    Scratch(Box<[u32]>),
    /// One message: the tile of each of the step's blocks, end to end.
    Peer(Rank),
}

/// How far data has come in a reduction, which decides how it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One rank's contribution.
    Leaf,
    /// Several contributions, in the accumulator's type.
    Partial,
    /// A result, or data that is only moved.
    Finished,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub place: Place,
    pub form: Form,
    /// After pushing this source, combine the top two values of the stack this many times.
    pub merges: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub blocks: Box<[u32]>,
    pub sources: Vec<Source>,
    /// The form of what the sources combine to.
    pub form: Form,
    pub sinks: Vec<Place>,
    /// In a pipeline, this step works on tile `n` in iteration `n + lag`.
    pub lag: usize,
}

impl Step {
    /// The peers that this step receives from.
    pub fn senders(&self) -> impl Iterator<Item = Rank> {
        self.sources.iter().filter_map(|source| source.place.peer())
    }

    /// The peers that this step sends to.
    pub fn receivers(&self) -> impl Iterator<Item = Rank> {
        self.sinks.iter().filter_map(Place::peer)
    }

    /// Whether this step of `rank` sends one piece to all the others of its [`Topology::multicast_group`].
    pub fn multicasts(&self, topology: &Topology, rank: Rank) -> bool {
        let group = topology.multicast_group(rank);
        let reached = self.receivers().filter(|peer| group.binary_search(peer).is_ok());
        self.blocks.len() == 1 && reached.count() + 1 == group.len()
    }
}

impl Place {
    #[inline]
    pub fn peer(&self) -> Option<Rank> {
        match *self {
            Self::Peer(peer) => Some(peer),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// How many blocks the data is divided into. The same on every rank.
    pub blocks: usize,
    /// No rank's message holds more blocks than this. The same on every rank.
    pub width: usize,
    /// How many messages travel one after another on the longest path.
    pub rounds: usize,
    /// Scratch cells needed for each tile under way.
    pub cells: usize,
    /// Tiles this far apart share their scratch. A power of two.
    pub depth: usize,
    /// No step lags more, and only a pipeline has a lag. The same on every rank.
    pub lag: usize,
    /// How many tiles a large call should have at least. The same on every rank.
    pub min_tiles: usize,
    /// Messages do not shrink below this for the sake of more tiles. The same on every rank.
    pub min_message_bytes: usize,
    /// If not, no rank sends or keeps a [`Form::Partial`], so tiles need no room for one. The same on every rank.
    pub has_partials: bool,
}

impl Schedule {
    /// Lets a pipeline's iterations begin with the step that runs first, which is where a cursor
    /// starts.
    pub(crate) fn rotated_to_start(mut self) -> Self {
        let first = (0..self.steps.len()).min_by_key(|&index| self.steps[index].lag).unwrap_or(0);
        self.steps[..first].iter_mut().for_each(|step| step.lag -= 1);
        self.steps.rotate_left(first);
        self
    }

    /// The most bytes in one message, if a whole block has `block_bytes` and a link takes `limit`.
    #[inline]
    pub fn message_bytes(&self, block_bytes: usize, limit: usize) -> usize {
        match self.min_tiles {
            1 => limit,
            tiles => (block_bytes / tiles)
                .saturating_mul(self.width)
                .max(self.min_message_bytes)
                .min(limit),
        }
    }

    /// Every peer that this rank talks to, ascending.
    pub fn peers(&self) -> Vec<Rank> {
        let steps = self.steps.iter();
        let mut peers: Vec<_> = steps.flat_map(|s| s.senders().chain(s.receivers())).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// The schedule for every `stride`th rank from `first` on, from one whose ranks start at 0.
    #[must_use]
    pub fn renumbered(mut self, first: Rank, stride: usize) -> Self {
        for step in &mut self.steps {
            for place in
                step.sources.iter_mut().map(|source| &mut source.place).chain(&mut step.sinks)
            {
                if let Place::Peer(peer) = place {
                    *peer = first + *peer * stride;
                }
            }
        }
        self
    }

    /// For each step, the buffer in which its piece stays as it is until its receivers have read it, even in place.
    ///
    /// A result does, if nothing else is written there. An input does if its block's output gets only a result, and
    /// there is no other way for the input to reach that: the one receiver has then read it before the result exists.
    pub fn zero_copy_sources(&self, collective: Collective) -> Vec<Option<Place>> {
        #[derive(Default)]
        struct Uses {
            input_reads: usize,
            output_writes: usize,
            keeps_partial: bool,
        }
        let mut blocks = HashMap::<u32, Uses>::new();
        for step in &self.steps {
            let writes = step.sinks.contains(&Place::Output);
            for &block in &step.blocks {
                let uses = blocks.entry(block).or_default();
                uses.input_reads += step.sources.iter().filter(|s| s.place == Place::Input).count();
                uses.output_writes += usize::from(writes);
                uses.keeps_partial |= writes && step.form != Form::Finished;
            }
        }
        let zero_copy_sources = |step: &Step| {
            let [block] = *step.blocks else { return None };
            let (uses, only) =
                (&blocks[&block], |place| matches!(&step.sources[..], [s] if s.place == place));
            let has_one_way = uses.input_reads == 1 && step.sinks.len() == 1 && !uses.keeps_partial;
            if only(Place::Input)
                && (!collective.reduces() || uses.output_writes == 0 || has_one_way)
            {
                return Some(Place::Input);
            }
            let in_output = only(Place::Output) || step.sinks.contains(&Place::Output);
            (in_output && step.form == Form::Finished && uses.output_writes == 1)
                .then_some(Place::Output)
        };
        self.steps.iter().map(|step| step.receivers().next().and(zero_copy_sources(step))).collect()
    }

    pub fn reads_output(&self) -> bool {
        self.steps.iter().flat_map(|step| &step.sources).any(|source| source.place == Place::Output)
    }
}

/// A position in a call. Outside a pipeline, tiles are taken [`DEPTH`] at a time, and each step runs
/// on all of them before the next step starts. The executor and the checker share this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub step: usize,
    pub tile: usize,
}

impl Cursor {
    #[inline]
    pub fn advance(&mut self, schedule: &Schedule, tiles: usize) {
        let next = self.tile + 1;
        if schedule.lag > 0 {
            *self = self.next_in_pipeline(schedule, tiles);
        } else if next < tiles && !next.is_multiple_of(DEPTH) {
            self.tile = next;
        } else if self.step + 1 < schedule.steps.len() {
            *self = Self { step: self.step + 1, tile: self.tile - self.tile % DEPTH };
        } else {
            *self = Self { step: 0, tile: next };
        }
    }

    /// Passes over the steps that have no tile yet, or none any more.
    fn next_in_pipeline(self, Schedule { steps, lag, .. }: &Schedule, tiles: usize) -> Self {
        let now = (self.tile + steps[self.step].lag) * steps.len() + self.step;
        let cursor = |turn: usize| {
            let (iteration, step) = (turn / steps.len(), turn % steps.len());
            let tile = iteration.checked_sub(steps[step].lag).filter(|&tile| tile < tiles)?;
            Some(Self { step, tile })
        };
        let mut turns = now + 1..(tiles + lag) * steps.len();
        turns.find_map(cursor).unwrap_or(Self { step: 0, tile: tiles })
    }
}
