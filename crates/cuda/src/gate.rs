//! Where threads that share a GPU meet before they launch a collective, and again before they enqueue
//! anything else. A context has few hardware queues, and an allocation or a module load waits for every
//! kernel, so a kernel that is already waiting could otherwise block the very launch that it waits for.
//!
//! Sends and receives involve only some ranks, so they meet only afterwards, pair by pair.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use allring_control::{Group, lock};
use allring_plan::{Collective, Rank};

use crate::DeviceCall;

/// Set in a rank's count once it has dropped its communicator.
const DEPARTED: u64 = 1 << 63;

struct Counts {
    /// How many times each rank has come.
    arrivals: Vec<AtomicU64>,
    /// By rank, peer, and whether they were sends: how many transfers have been launched.
    transfers: Mutex<HashMap<(Rank, Rank, bool), u64>>,
}

pub(crate) struct Gate {
    counts: Arc<Counts>,
    rank: Rank,
    siblings: Vec<Rank>,
}

pub(crate) enum Passage {
    Open,
    Awaits(Rank),
    /// The rank will never come.
    Barred(Rank),
}

impl Gate {
    /// `siblings` are the other threads of this process that use our GPU.
    pub(crate) fn new(group: &Group, siblings: Vec<Rank>) -> Self {
        type Entry = (u64, Weak<Counts>);
        static GATES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
        let mut gates = lock(&GATES);
        gates.retain(|gate| gate.1.strong_count() > 0);
        let known =
            gates.iter().find(|gate| gate.0 == group.identity()).and_then(|gate| gate.1.upgrade());
        let counts = known.unwrap_or_else(|| {
            let arrivals = (0..group.size()).map(|_| AtomicU64::new(0)).collect();
            let counts = Arc::new(Counts { arrivals, transfers: Mutex::default() });
            gates.push((group.identity(), Arc::downgrade(&counts)));
            counts
        });
        Self { counts, rank: group.rank(), siblings }
    }

    pub(crate) fn arrive(&self) {
        self.counts.arrivals[self.rank].fetch_add(1, Release);
    }

    pub(crate) fn note_launched(&self, transfers: &[DeviceCall]) {
        for call in transfers.iter().filter(|call| self.siblings.contains(&call.root)) {
            let key = (self.rank, call.root, call.collective == Collective::Send);
            *lock(&self.counts.transfers).entry(key).or_default() += 1;
        }
    }

    /// A sibling that is still here and has yet to launch its end of one of `transfers`.
    pub(crate) fn unmatched(&self, transfers: &[DeviceCall]) -> Option<Rank> {
        let lags = |call: &&DeviceCall| {
            let (counts, sends) =
                (lock(&self.counts.transfers), call.collective == Collective::Send);
            counts.get(&(call.root, self.rank, !sends)) < counts.get(&(self.rank, call.root, sends))
                && self.counts.arrivals[call.root].load(Acquire) & DEPARTED == 0
        };
        transfers
            .iter()
            .filter(|call| self.siblings.contains(&call.root))
            .find(lags)
            .map(|call| call.root)
    }

    pub(crate) fn passage(&self) -> Passage {
        let ours = self.counts.arrivals[self.rank].load(Relaxed);
        let mut counts =
            self.siblings.iter().map(|&peer| (peer, self.counts.arrivals[peer].load(Acquire)));
        match counts.find(|(_, count)| count & !DEPARTED < ours) {
            None => Passage::Open,
            Some((peer, count)) if count & DEPARTED != 0 => Passage::Barred(peer),
            Some((peer, _)) => Passage::Awaits(peer),
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.counts.arrivals[self.rank].fetch_or(DEPARTED, Release);
    }
}
