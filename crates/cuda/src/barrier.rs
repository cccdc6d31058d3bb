//! A host-side barrier that threads which share a GPU pass before they launch a collective, and again
//! before they enqueue anything else. A context has few hardware queues, and an allocation or a module
//! load waits for every kernel, so a kernel that is already waiting could otherwise block the very
//! launch that it waits for.
//!
//! Sends and receives involve only some ranks, so they synchronise only afterwards, pair by pair.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use allring_base::{Collective, CollectiveArgs, Rank, lock};
use allring_control::Group;
use allring_os::fork::PerProcess;

/// Set in a rank's count once it has dropped its communicator.
const DEPARTED: u64 = 1 << 63;

struct BarrierCounts {
    /// How many times each rank has arrived.
    arrivals: Vec<AtomicU64>,
    /// The stream of each rank's latest eager call.
    streams: Vec<AtomicUsize>,
    /// By rank, peer and kind: how many messages or signals have been sent or asked for.
    transfers: Mutex<HashMap<(Rank, Rank, Collective), u64>>,
}

pub(crate) struct LaunchBarrier {
    counts: Arc<BarrierCounts>,
    rank: Rank,
    siblings: Vec<Rank>,
}

pub(crate) enum BarrierState {
    Open,
    WaitingFor(Rank),
    /// The rank will never arrive.
    Departed(Rank),
}

impl LaunchBarrier {
    /// `siblings` are the other threads of this process that use our GPU.
    pub(crate) fn new(group: &Group, siblings: Vec<Rank>) -> Self {
        type BarrierEntry = (u64, Weak<BarrierCounts>);
        static BARRIERS: PerProcess<Mutex<Vec<BarrierEntry>>> = PerProcess::new();
        let mut barriers_passed = lock(BARRIERS.get());
        barriers_passed.retain(|barrier| barrier.1.strong_count() > 0);
        let known = barriers_passed
            .iter()
            .find(|barrier| barrier.0 == group.identity())
            .and_then(|barrier| barrier.1.upgrade());
        let counts = known.unwrap_or_else(|| {
            let arrivals = (0..group.size()).map(|_| AtomicU64::new(0)).collect();
            // No stream has such an address.
            let streams = (0..group.size()).map(|rank| AtomicUsize::new(!rank)).collect();
            let counts = Arc::new(BarrierCounts { arrivals, streams, transfers: Mutex::default() });
            barriers_passed.push((group.identity(), Arc::downgrade(&counts)));
            counts
        });
        Self { counts, rank: group.rank(), siblings }
    }

    pub(crate) fn has_siblings(&self) -> bool {
        !self.siblings.is_empty()
    }

    pub(crate) fn is_sibling(&self, rank: Rank) -> bool {
        self.siblings.contains(&rank)
    }

    pub(crate) fn note_stream(&self, stream: *mut c_void) {
        // Both are names of the default stream.
        self.counts.streams[self.rank].store(stream.addr().max(1), Release);
    }

    fn stream(&self, rank: Rank) -> usize {
        self.counts.streams[rank].load(Acquire)
    }

    pub(crate) fn shares_stream_with(&self, rank: Rank) -> bool {
        self.is_sibling(rank) && self.stream(rank) == self.stream(self.rank)
    }

    /// Whether any two threads here have one stream. Those that have just passed the barrier agree on
    /// this.
    pub(crate) fn is_any_stream_shared(&self) -> bool {
        self.siblings.iter().enumerate().any(|(index, &one)| {
            let mut others = self.siblings[..index].iter().chain([&self.rank]);
            others.any(|&other| self.stream(one) == self.stream(other))
        })
    }

    pub(crate) fn arrive(&self) {
        self.counts.arrivals[self.rank].fetch_add(1, Release);
    }

    /// The host never sees a graph replay, so a captured signal counts as any number of them.
    pub(crate) fn note_launched(&self, transfers: &[CollectiveArgs], captured: bool) {
        for call in transfers.iter().filter(|call| self.siblings.contains(&call.root)) {
            let kind = call.collective.pattern();
            let count = match (kind, captured) {
                (Collective::PutSignal, true) => u64::MAX,
                (_, true) => 0,
                (Collective::WaitSignal, false) => call.signature.count,
                (_, false) => 1,
            };
            let mut counts = lock(&self.counts.transfers);
            let total = counts.entry((self.rank, call.root, kind)).or_default();
            *total = total.saturating_add(count);
        }
    }

    /// A sibling that is still here and has yet to launch its end of one of `transfers`.
    pub(crate) fn unmatched(&self, transfers: &[CollectiveArgs]) -> Option<Rank> {
        let lags = |call: &&CollectiveArgs| {
            let (counts, ours) = (lock(&self.counts.transfers), call.collective);
            let theirs = match ours {
                Collective::Send => Collective::Receive,
                Collective::Receive => Collective::Send,
                Collective::WaitSignal => Collective::PutSignal,
                _ => return false,
            };
            counts.get(&(call.root, self.rank, theirs)).unwrap_or(&0)
                < counts.get(&(self.rank, call.root, ours)).unwrap_or(&0)
                && self.counts.arrivals[call.root].load(Acquire) & DEPARTED == 0
        };
        transfers
            .iter()
            .filter(|call| self.siblings.contains(&call.root))
            .find(lags)
            .map(|call| call.root)
    }

    pub(crate) fn state(&self) -> BarrierState {
        let ours = self.counts.arrivals[self.rank].load(Relaxed);
        let mut counts =
            self.siblings.iter().map(|&peer| (peer, self.counts.arrivals[peer].load(Acquire)));
        match counts.find(|(_, count)| count & !DEPARTED < ours) {
            None => BarrierState::Open,
            Some((peer, count)) if count & DEPARTED != 0 => BarrierState::Departed(peer),
            Some((peer, _)) => BarrierState::WaitingFor(peer),
        }
    }
}

impl Drop for LaunchBarrier {
    fn drop(&mut self) {
        self.counts.arrivals[self.rank].fetch_or(DEPARTED, Release);
    }
}
