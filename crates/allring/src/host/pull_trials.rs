//! Chooses between pulling a block and copying it twice, by timing both. What a pull costs depends on the kernel, its
//! mitigations and any hypervisor, and what a copy costs on where the cores are.
//!
//! Ranks make the same calls, so their trials coincide. They need not come to the same choice.

use std::time::Instant;

/// Each way is timed for this many calls in a row. The best counts, since a peer may be late for any of them.
const CALLS_PER_TRIAL: u32 = 4;
const CALLS_BETWEEN_TRIALS: u32 = 256;

/// One way of making one call.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    class: usize,
    pulls: bool,
    bytes: usize,
    start: Instant,
}

#[derive(Clone, Copy, Default)]
struct SizeClass {
    calls: u32,
    /// Nanoseconds for a byte with copies, and with pulls.
    best: [f32; 2],
}

/// By the number of bits in a block's size.
#[derive(Default)]
pub(super) struct PullTrials([SizeClass; 32]);

impl PullTrials {
    /// Whether a call with blocks of `bytes` should be pulled, and what to [`record`](Self::record) once it has ended.
    pub(super) fn choose(&mut self, bytes: usize) -> (bool, Option<Trial>) {
        let class = bytes.ilog2() as usize;
        let SizeClass { calls, best } = &mut self.0[class];
        let turn = std::mem::replace(calls, (*calls + 1) % CALLS_BETWEEN_TRIALS);
        if turn == 0 {
            *best = [f32::MAX; 2];
        }
        if turn >= 2 * CALLS_PER_TRIAL {
            return (best[1] < best[0], None);
        }
        let pulls = turn < CALLS_PER_TRIAL;
        (pulls, Some(Trial { class, pulls, bytes, start: Instant::now() }))
    }

    pub(super) fn record(&mut self, trial: Trial) {
        self.note(trial, trial.start.elapsed().as_nanos() as f32);
    }

    fn note(&mut self, Trial { class, pulls, bytes, .. }: Trial, nanoseconds: f32) {
        let best = &mut self.0[class].best[usize::from(pulls)];
        *best = best.min(nanoseconds / bytes as f32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_follows_whichever_way_is_faster_though_some_calls_are_late() {
        let mut trials = PullTrials::default();
        for pulls_from in [1 << 20, 0, usize::MAX] {
            let mut agreed = 0;
            for call in 0..4 * CALLS_BETWEEN_TRIALS {
                let bytes = [200_000, 3_000_000][call as usize % 2];
                let (pulls, trial) = trials.choose(bytes);
                let is_right = pulls == (bytes >= pulls_from);
                let late = if call.is_multiple_of(3) { 1e9 } else { 0.0 };
                trial.inspect(|&trial| trials.note(trial, late + if is_right { 1e5 } else { 2e5 }));
                agreed += u32::from(is_right);
            }
            assert_eq!(agreed, 4 * (CALLS_BETWEEN_TRIALS - CALLS_PER_TRIAL));
        }
    }
}
