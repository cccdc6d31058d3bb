//! The target's side of puts and signals on host memory.
//!
//! They travel as frames among the sends, and need no match. A sender whose link is full asks the target's library to
//! drain it, so a put never waits for the target's program.

use std::collections::{BTreeMap, VecDeque};

use allring_base::{InternalError, Rank, Signature};

use super::context::ProgressContext;
use super::frame::stray_frame;
use super::request::P2pRequest;
use crate::Outcome;

struct HostWindow {
    start: usize,
    bytes: usize,
}

/// This rank's parts, by their numbers, which count from 1 and are the same on all ranks.
#[derive(Default)]
pub(crate) struct HostWindows {
    by_number: BTreeMap<u32, HostWindow>,
    numbers: BTreeMap<u64, u32>,
    registered: u32,
}

impl HostWindows {
    /// # Safety
    /// The memory must be writable until it is removed.
    pub(crate) unsafe fn insert(&mut self, key: u64, start: *mut u8, bytes: usize) {
        self.registered = self.registered.wrapping_add(1).max(1);
        self.numbers.insert(key, self.registered);
        self.by_number
            .insert(self.registered, HostWindow { start: start.expose_provenance(), bytes });
    }

    pub(crate) fn remove(&mut self, key: u64) {
        self.numbers.remove(&key).and_then(|number| self.by_number.remove(&number));
    }

    pub(super) fn has_had_any(&self) -> bool {
        self.registered > 0
    }

    pub(super) fn number_of(&self, key: u64) -> Option<u32> {
        self.numbers.get(&key).copied()
    }
}

/// The signals from one peer, and the calls that wait for them.
#[derive(Default)]
pub(super) struct SignalQueue {
    unconsumed: u64,
    pub waits: VecDeque<Box<P2pRequest>>,
    /// Whether its link is read even while nothing here waits for it.
    pub is_drained: bool,
}

impl SignalQueue {
    /// Takes a frame of a put.
    pub(super) fn read(
        &mut self,
        peer: Rank,
        frame: Signature,
        payload: &[u8],
        context: &mut ProgressContext<'_>,
    ) -> Result<(), InternalError> {
        let Signature { sequence: offset, count: signals, detail: number, .. } = frame;
        if !payload.is_empty() {
            let window = context.windows.by_number.get(&number);
            let window =
                window.ok_or_else(|| InternalError::late_put(peer, context.info.rank()))?;
            if offset.saturating_add(payload.len() as u64) > window.bytes as u64 {
                return Err(stray_frame(peer, frame));
            }
            let to = std::ptr::with_exposed_provenance_mut::<u8>(window.start + offset as usize);
            // SAFETY: the range is within a window that has not been removed.
            unsafe { to.copy_from_nonoverlapping(payload.as_ptr(), payload.len()) };
        }
        self.unconsumed += signals.min(1);
        self.waits.front().inspect(|wait| context.record_progress(wait.number));
        self.finish_waits(peer, context);
        Ok(())
    }

    pub(super) fn finish_waits(&mut self, peer: Rank, context: &mut ProgressContext<'_>) {
        while self.waits.front().is_some_and(|wait| wait.args.signature.count <= self.unconsumed)
            && let Some(wait) = self.waits.pop_front()
        {
            self.unconsumed -= wait.args.signature.count;
            context.finish(wait, Outcome { source: Some(peer), algorithm: None });
        }
    }

    pub(super) fn withdraw_cancelled(&mut self) -> VecDeque<Box<P2pRequest>> {
        let (cancelled, kept) = self.waits.drain(..).partition(|wait| wait.args.is_cancelled());
        self.waits = kept;
        cancelled
    }
}
