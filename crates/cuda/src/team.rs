//! How a communicator's ranks share GPUs, and what follows from that. Every rank works out the same.

use crate::GpuInfo;
use crate::abi::{ALARM_BYTES, Geometry, HELLO_BYTES, MAX_PEERS};

/// Blocks for a rank that has its GPU to itself, which leaves most of it for computing.
const BLOCKS_ALONE: usize = 32;
/// Each block has slots of its own.
const MOST_STAGING_BLOCKS: usize = 64;
/// What a block's loads keep in flight. A stage that moves less spends most of its time on signals.
const BLOCK_LOAD: usize = 64 << 10;

/// A rank's process and GPU.
pub(crate) type Seat = (u64, GpuInfo);

#[derive(Clone, Debug)]
pub(crate) struct Team {
    pub size: usize,
    pub one_process: bool,
    /// Whether all ranks are threads on one GPU, which can always use each other's buffers.
    pub one_context: bool,
    /// Whether some ranks' kernels cannot run together, so that streams must do the waiting.
    pub stepped: bool,
    /// The most blocks in a launch.
    pub blocks: usize,
    pub geometry: Geometry,
    pub arena_bytes: usize,
    /// The room for a rank's slots.
    slot_bytes: usize,
    /// A rank's share of the part of the L2 that staging can stay in.
    cache_share: usize,
}

impl Team {
    pub(crate) fn new(seats: &[Seat]) -> Self {
        let size = seats.len();
        let sharers = |seat: &Seat| {
            seats.iter().filter(|other| other.1.uuid == seat.1.uuid).copied().collect::<Vec<_>>()
        };
        let takes_turns = |seat: &Seat| {
            let others = sharers(seat);
            let threads = others.iter().filter(|other| other.0 == seat.0).count();
            threads < others.len() && !seat.1.mps || threads > 1 && seat.1.launch_blocking
        };
        let stepped = seats.iter().any(takes_turns);
        // Blocks that wait for each other must all be resident. One for each multiprocessor leaves room
        // for as many again, such as a second communicator's.
        let fair_share = |seat: &Seat| match sharers(seat).len() {
            _ if stepped => seat.1.multiprocessors,
            1 => BLOCKS_ALONE.min(seat.1.multiprocessors),
            ranks => seat.1.multiprocessors / ranks,
        };
        let one_process = seats.iter().all(|seat| seat.0 == seats[0].0);
        let one_context = one_process && seats.iter().all(|seat| seat.1.uuid == seats[0].1.uuid);
        let most = if one_context && !stepped { usize::MAX } else { MOST_STAGING_BLOCKS };
        let blocks = seats.iter().map(fair_share).min().unwrap_or(1).clamp(1, most);

        // The user's data passes through the L2 too, and a large L2 keeps some lines twice.
        let cache_share =
            seats.iter().map(|seat| seat.1.l2_bytes / 3 / sharers(seat).len()).min().unwrap_or(0);
        // All peers' lines must fit in a block's shared memory.
        let line_capacity = if size <= 8 { 4096 } else { 2048 };
        let mailboxes = blocks * 2 * size;
        let mut end = 0;
        let mut place = |bytes: usize| {
            end = (end + bytes).next_multiple_of(1024);
            end as u32
        };
        let geometry = Geometry {
            counters: place(ALARM_BYTES),
            flags: place(blocks * 16),
            hellos: place(blocks * MAX_PEERS * 8),
            lines: place(mailboxes * HELLO_BYTES),
            slots: place(mailboxes * 2 * line_capacity),
            line_capacity: line_capacity as u32,
            tile: 0,
            padding: 0,
        };
        let mut team = Self {
            size,
            one_process,
            one_context,
            stepped,
            blocks,
            geometry,
            arena_bytes: geometry.slots as usize,
            slot_bytes: if stepped { 40 << 20 } else { 16 << 20 },
            cache_share,
        };
        team.limit_blocks(blocks);
        team.slot_bytes = team.slots() * team.geometry.tile as usize;
        team.arena_bytes += if one_context { 0 } else { team.slot_bytes };
        team
    }

    fn slots(&self) -> usize {
        self.blocks * 2 * (self.size - 1).max(1)
    }

    /// Uses at most `most` blocks, and shares the same arena out among them.
    pub(crate) fn limit_blocks(&mut self, most: usize) {
        self.blocks = self.blocks.min(most);
        // Where a stage costs a context switch, slots are large. Otherwise they should stay in the L2.
        let wanted = match self.stepped {
            true => 1 << 20,
            false => {
                let cached = 1 << (self.cache_share / self.slots()).max(1).ilog2();
                let least = (BLOCK_LOAD / (self.size - 1).max(1)).next_power_of_two();
                usize::clamp(cached, least, 2 * BLOCK_LOAD)
            }
        };
        self.geometry.tile = (wanted.min(self.slot_bytes / self.slots()) / 8192 * 8192) as u32;
    }

    /// Whether peers may use each other's buffers. A launch that finds that they cannot falls back to
    /// staging, which takes more stages than a stream was told to wait for.
    pub(crate) fn may_go_direct(&self) -> bool {
        self.one_context || self.one_process && !self.stepped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From each rank's process and GPU.
    fn team(places: &[(u64, u128)], mps: bool) -> Team {
        let seat = |&(process, uuid)| {
            let gpu = GpuInfo {
                uuid,
                multiprocessors: 132,
                l2_bytes: 50 << 20,
                mps,
                ..GpuInfo::default()
            };
            (process, gpu)
        };
        Team::new(&places.iter().map(seat).collect::<Vec<_>>())
    }

    #[test]
    fn only_processes_that_share_a_gpu_without_mps_take_turns() {
        assert!(team(&[(1, 7), (2, 7)], false).stepped);
        assert!(!team(&[(1, 7), (2, 7)], true).stepped);
        assert!(!team(&[(1, 7), (1, 7)], false).stepped);
        assert!(!team(&[(1, 7), (2, 8)], false).stepped);
    }

    #[test]
    fn waiting_blocks_fit_the_gpu_and_arenas_fit_the_budget() {
        for (size, mps) in (1..=MAX_PEERS as u64).flat_map(|size| [(size, false), (size, true)]) {
            let team = team(&(0..size).map(|process| (process, 7)).collect::<Vec<_>>(), mps);
            assert!(team.stepped || team.blocks * team.size <= 132);
            assert!(team.geometry.tile >= 8192 && team.arena_bytes <= 52 << 20, "{team:?}");
        }
    }

    #[test]
    fn fewer_blocks_get_larger_slots_in_the_same_arena() {
        for (size, most) in (2..=MAX_PEERS as u64).flat_map(|size| [(size, 1), (size, 7)]) {
            let whole = team(&(0..size).map(|process| (process, 7)).collect::<Vec<_>>(), true);
            let mut team = whole.clone();
            team.limit_blocks(most);
            let Geometry { slots, tile, .. } = team.geometry;
            assert!(team.blocks == most && tile >= whole.geometry.tile);
            assert!(slots as usize + team.slots() * tile as usize <= whole.arena_bytes);
        }
    }
}
