//! Where threads that share a GPU meet before they launch a collective, and again before they enqueue
//! anything else. A context has few hardware queues, and an allocation or a module load waits for every
//! kernel, so a kernel that is already waiting could otherwise block the very launch that it waits for.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use allring_control::{Group, lock};
use allring_plan::Rank;

/// Set in a rank's count once it has dropped its communicator.
const DEPARTED: u64 = 1 << 63;

/// How many times each rank has come.
type Counts = [AtomicU64];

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
        type Entry = ((SocketAddr, u64), Weak<Counts>);
        static GATES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
        let mut gates = lock(&GATES);
        gates.retain(|gate| gate.1.strong_count() > 0);
        let known =
            gates.iter().find(|gate| gate.0 == group.identity()).and_then(|gate| gate.1.upgrade());
        let counts = known.unwrap_or_else(|| {
            let counts = (0..group.size()).map(|_| AtomicU64::new(0)).collect();
            gates.push((group.identity(), Arc::downgrade(&counts)));
            counts
        });
        Self { counts, rank: group.rank(), siblings }
    }

    pub(crate) fn arrive(&self) {
        self.counts[self.rank].fetch_add(1, Release);
    }

    pub(crate) fn passage(&self) -> Passage {
        let ours = self.counts[self.rank].load(Relaxed);
        let mut counts = self.siblings.iter().map(|&peer| (peer, self.counts[peer].load(Acquire)));
        match counts.find(|(_, count)| count & !DEPARTED < ours) {
            None => Passage::Open,
            Some((peer, count)) if count & DEPARTED != 0 => Passage::Barred(peer),
            Some((peer, _)) => Passage::Awaits(peer),
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.counts[self.rank].fetch_or(DEPARTED, Release);
    }
}
