//! Chooses how a large payload gets into the ring: through the cache, or past it.
//!
//! Between cores that share a cache, going through it is fastest. Between sockets or core complexes,
//! taking each line back from the reader costs several times more than a trip through memory. A virtual
//! machine does not say which case holds, and its cores move, so the sender measures.

use std::time::Instant;

use allring_reduce::{LINE, copy_reclaiming, copy_streaming, prefetch_start_for_write};

/// Shorter payloads always go through the cache.
const MIN_BYTES: usize = 16 << 10;
/// One copy in this many is timed.
const TIMED_EVERY: u32 = 4;
/// The slower way is tried again after this many laps of the ring.
const LAPS_BETWEEN_CHECKED_CALLS: u32 = 256;
/// Streaming also sends the reader to memory, so it must win by this factor.
const STREAMING_HANDICAP: f32 = 1.25;

pub(super) struct Copier {
    lap_bytes: usize,
    streaming: bool,
    /// Nanoseconds per byte through the cache, and past it. Zero until known.
    costs: [f32; 2],
    laps: u32,
    copies: u32,
    /// The bytes of this lap, and its best time, which no interruption can spoil.
    bytes: usize,
    best: f32,
}

impl Copier {
    pub(super) fn new(lap_bytes: usize) -> Self {
        Self {
            lap_bytes,
            streaming: false,
            costs: [0.0; 2],
            laps: 0,
            copies: 0,
            bytes: 0,
            best: f32::MAX,
        }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(super) unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) {
        let timed = len >= MIN_BYTES && self.copies.is_multiple_of(TIMED_EVERY);
        let start = timed.then(Instant::now);
        // SAFETY: the caller's requirements are the same.
        unsafe {
            match self.streaming {
                _ if len <= LINE => to.copy_from_nonoverlapping(from, len),
                _ if len < MIN_BYTES => {
                    prefetch_start_for_write(to, len);
                    to.copy_from_nonoverlapping(from, len)
                }
                true => copy_streaming(from, to, len),
                false => copy_reclaiming(from, to, len),
            }
        }
        if len >= MIN_BYTES {
            self.record(len, start.map(|start| start.elapsed().as_nanos() as f32));
        }
    }

    fn record(&mut self, len: usize, nanoseconds: Option<f32>) {
        self.copies = self.copies.wrapping_add(1);
        self.bytes += len;
        self.best = nanoseconds.map_or(self.best, |time| self.best.min(time / len as f32));
        if self.bytes < self.lap_bytes {
            return;
        }
        self.laps += 1;
        // The first lap after a change finds the lines where the other way left them.
        if self.laps > 1 {
            let handicap = if self.streaming { STREAMING_HANDICAP } else { 1.0 };
            self.costs[usize::from(self.streaming)] = self.best * handicap;
            if (self.costs[1] < self.costs[0]) != self.streaming
                || self.laps > LAPS_BETWEEN_CHECKED_CALLS
            {
                (self.streaming, self.laps) = (!self.streaming, 0);
            }
        }
        (self.bytes, self.best) = (0, f32::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_whichever_way_is_cheaper_as_that_changes() {
        let mut copier = Copier::new(5 * MIN_BYTES);
        for (costs, should_stream) in [([1.0, 2.0], false), ([5.0, 2.0], true), ([1.0, 2.0], false)]
        {
            let mut agreed = 0;
            for _ in 0..20_000 {
                copier.record(MIN_BYTES, Some(costs[usize::from(copier.streaming)]));
                agreed += u32::from(copier.streaming == should_stream);
            }
            assert!(agreed > 18_000, "{agreed}");
        }
    }
}
