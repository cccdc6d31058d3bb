//! The flight recorder: a rank's latest calls, with a running hash of all of them. One thread at a time
//! writes, with plain stores, and any thread reads.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use allring_base::{CallerId, ErrorKind, InternalError, Rank, Signature};
use serde::{Deserialize, Serialize};

const SLOTS: u64 = 64;
const NO_PEER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallRecord {
    pub call: Signature,
    /// The other end of a send or receive.
    pub peer: Option<Rank>,
    /// The running hash of this call and all before it.
    pub hash: u64,
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.peer, self.call.collective()) {
            (Some(peer), Some(collective)) if collective.is_outgoing() => {
                write!(f, "{} to rank {peer}", self.call)
            }
            (Some(peer), _) => write!(f, "{} from rank {peer}", self.call),
            (None, _) => write!(f, "{}", self.call),
        }
    }
}

/// Aligned so that ranks which are threads never share a cache line.
#[repr(align(128))]
pub struct Recorder {
    begun: AtomicU64,
    /// The value of `begun` when a call last ended, for a traffic class that runs one call at a time.
    ended: AtomicU64,
    hash: AtomicU64,
    slots: [[AtomicU64; 5]; SLOTS as usize],
    callers: [AtomicU32; SLOTS as usize],
}

impl Default for Recorder {
    fn default() -> Self {
        Self {
            begun: 0.into(),
            ended: 0.into(),
            hash: 0.into(),
            slots: std::array::from_fn(|_| Default::default()),
            callers: std::array::from_fn(|_| Default::default()),
        }
    }
}

impl Recorder {
    #[inline(always)]
    pub fn record(&self, call: &Signature, peer: Option<Rank>, caller: CallerId) {
        self.store(call, peer, caller, call.hash_after(self.hash.load(Relaxed)));
    }

    /// For calls whose running hash is kept elsewhere, so that some may be left out.
    pub fn record_hashed(&self, call: &Signature, hash: u64) {
        self.store(call, None, CallerId::default(), hash);
    }

    #[inline(always)]
    fn store(&self, call: &Signature, peer: Option<Rank>, caller: CallerId, hash: u64) {
        let (number, kind) = (self.begun.load(Relaxed), call.kind_and_detail());
        let words = [call.sequence, call.count, kind, peer.map_or(NO_PEER, |p| p as u64), hash];
        for (word, value) in self.slots[(number % SLOTS) as usize].iter().zip(words) {
            // A reader that sees this word also sees that the slot's old entry is out of date.
            word.store(value, Release);
        }
        self.callers[(number % SLOTS) as usize].store(caller.0, Release);
        self.hash.store(hash, Relaxed);
        self.begun.store(number + 1, Release);
    }

    /// Returns whether a call was running.
    #[inline(always)]
    pub fn end(&self) -> bool {
        let (begun, ended) = (self.begun.load(Relaxed), self.ended.load(Relaxed));
        self.ended.store(begun, Relaxed);
        begun != ended
    }

    pub fn running(&self) -> Option<CallRecord> {
        self.recent(1).pop().filter(|last| last.call.sequence > self.ended.load(Relaxed))
    }

    pub fn begun(&self) -> u64 {
        self.begun.load(Acquire)
    }

    pub fn hash(&self) -> u64 {
        self.hash.load(Relaxed)
    }

    /// Our call with the same number as `theirs`, if it is another call. A message that an earlier call left unread is
    /// a mismatch of that call.
    pub fn differing_from(&self, theirs: &Signature) -> Option<Signature> {
        let mut made = self.recent(u64::MAX).into_iter().map(|made| made.call);
        made.find(|made| made.sequence == theirs.sequence && made != theirs)
    }

    /// Up to `max` of the latest calls, oldest first.
    pub fn recent(&self, max: u64) -> Vec<CallRecord> {
        self.recent_with_callers(max).into_iter().map(|entry| entry.0).collect()
    }

    pub(crate) fn recent_with_callers(&self, max: u64) -> Vec<(CallRecord, CallerId)> {
        let end = self.begun();
        let start = end.saturating_sub(max.min(SLOTS));
        let read = |number: u64| {
            let [sequence, count, kind, peer, hash] =
                self.slots[(number % SLOTS) as usize].each_ref().map(|word| word.load(Acquire));
            let call =
                Signature { sequence, count, kind: kind as u32, detail: (kind >> 32) as u32 };
            let caller = CallerId(self.callers[(number % SLOTS) as usize].load(Acquire));
            (CallRecord { call, peer: (peer != NO_PEER).then_some(peer as Rank), hash }, caller)
        };
        let mut entries: Vec<_> = (start..end).map(read).collect();
        let overwritten = (self.begun() + 1).saturating_sub(SLOTS).saturating_sub(start);
        entries.drain(..entries.len().min(overwritten as usize));
        entries
    }
}

/// Compares two ranks' recent collectives, where they overlap.
pub fn compare(
    one: (Rank, &[CallRecord]),
    other: (Rank, &[CallRecord]),
) -> Result<(), InternalError> {
    let counterpart = |entry: &CallRecord| {
        let counterpart =
            other.1.iter().find(|counterpart| counterpart.call.sequence == entry.call.sequence)?;
        (counterpart.hash != entry.hash).then_some((entry.call, counterpart.call))
    };
    match one.1.iter().find_map(counterpart) {
        None => Ok(()),
        Some((ours, theirs)) if ours != theirs => {
            Err(InternalError::mismatch((one.0, ours), (other.0, theirs)))
        }
        Some((ours, _)) => {
            let (low, high) = (one.0.min(other.0), one.0.max(other.0));
            let text = format!("mismatched calls: ranks {low} and {high} differ before {ours}");
            Err(InternalError::new(ErrorKind::Mismatch, text).blaming([low, high]))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recorded(counts: impl IntoIterator<Item = u64>) -> Recorder {
        let recorder = Recorder::default();
        for (sequence, count) in (1..).zip(counts) {
            recorder.record(
                &Signature { sequence, count, kind: 1, detail: 0 },
                None,
                CallerId::default(),
            );
        }
        recorder
    }

    #[test]
    fn a_difference_is_found_even_after_it_has_left_the_recorder() {
        let same = recorded(0..1000).recent(64);
        let verdict = |other: Recorder| compare((0, &same), (1, &other.recent(8)));
        assert_eq!(verdict(recorded(0..990)), Ok(()));
        let late = verdict(recorded((0..997).chain([5]))).unwrap_err().text;
        assert!(late.contains("#998 all-reduce(997 x") && late.contains("(5 x"), "{late}");
        let early = verdict(recorded([9].into_iter().chain(1..1000))).unwrap_err().text;
        assert!(early.contains("differ before #993"), "{early}");
    }

    #[test]
    fn a_reader_never_sees_a_torn_entry() {
        let recorder = Recorder::default();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for sequence in 1..3_000_000 {
                    let call = Signature { sequence, count: !sequence, kind: 1, detail: 0 };
                    recorder.record(&call, Some(sequence as Rank), CallerId::default());
                }
            });
            while !writer.is_finished() {
                let entries = recorder.recent(64);
                for (entry, sequence) in
                    entries.iter().zip(entries.first().map_or(0, |e| e.call.sequence)..)
                {
                    let seen = (entry.call.sequence, entry.call.count, entry.peer);
                    assert_eq!(seen, (sequence, !sequence, Some(sequence as Rank)));
                }
            }
        });
    }
}
