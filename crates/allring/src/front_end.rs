//! What the C ABI and the Python package need beyond the public API.

use allring_base::{InternalError, lock};
use allring_control::say_goodbye;
use allring_cuda::{Hold, StallTimer};

use crate::comm_info::{FRAMEWORK_JOB, set_global_ranks};
use crate::communicator::Communicator;
use crate::device::exit::EXIT_TIMEOUT;
use crate::device::{self, DeviceQueue, synchronize_unless};
use crate::error::CallSite;
use crate::progress::all_states;

/// For a process that is about to end by `_exit`: does what `exit` would have.
#[doc(hidden)]
pub fn run_exit_handlers() {
    device::exit::finish_all();
    say_goodbye();
}

/// For a Python program that is ending with an exception: lets every communicator's peers say so.
#[doc(hidden)]
pub fn note_exception(text: &str) {
    all_states().iter().for_each(|state| state.info.group.diagnosis().note_exception(text));
}

impl Communicator {
    /// As [`note_exception`], for a communicator that is being closed.
    #[doc(hidden)]
    pub fn note_exception(&self, text: &str) {
        if let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("closing")) {
            state.info.group.diagnosis().note_exception(text);
        }
    }

    /// As [`revoke`](Self::revoke), and the peers' errors quote `error`, which came from another communicator.
    #[doc(hidden)]
    pub fn revoke_after(&self, error: &str) {
        if let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("revoking")) {
            state.revoke(&format!("revoked the communicator after {error:?}"));
        }
    }

    /// For a framework's subgroup: each member's rank in the whole job, which messages then give.
    #[doc(hidden)]
    pub fn set_global_ranks(&self, ranks: Vec<usize>) -> crate::Result<()> {
        let call_site = CallSite::caller("naming");
        let group = &self.comm_state(None, call_site)?.info.group;
        if ranks.len() != self.size() {
            let text = format!("there are {} global ranks for {} ranks", ranks.len(), self.size());
            return Err(call_site.error(group, InternalError::invalid(text)));
        }
        set_global_ranks(group, ranks, FRAMEWORK_JOB);
        Ok(())
    }

    /// For a front end that waits for its calls before it drops the communicator: from now on the peers' libraries
    /// take whatever it sends.
    #[doc(hidden)]
    pub fn prepare_to_close(&self) {
        if let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("closing")) {
            state.info.mark_exiting();
        }
    }

    /// For the C ABI, where a split or a shrink has a config of its own: replaces
    /// [`Options::max_cuda_blocks`](crate::Options::max_cuda_blocks) before the first CUDA call.
    #[doc(hidden)]
    pub fn set_max_cuda_blocks(&self, blocks: usize) {
        if let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("setting a limit")) {
            state.device.iter().for_each(|queue| lock(queue).executor.limit_blocks(blocks));
        }
    }

    /// For the other front ends: what the program knows of a failure. `None` until init has succeeded.
    #[doc(hidden)]
    pub fn hold(&self) -> Option<&Hold> {
        Some(&self.comm_state_if_ready(CallSite::caller("the communicator")).ok()??.info.hold)
    }

    /// For a front end that is about to drop the communicator: [`synchronize`](Self::synchronize), except that it
    /// does not wait behind another communicator's held stream. If `leaving`, it aborts and fails in that case, and
    /// also when a call has waited for a peer for as long as an exit would let it.
    #[doc(hidden)]
    pub fn synchronize_before_drop(&self, leaving: bool) -> crate::Result<()> {
        let (call_site, mut stall) = (CallSite::caller("close"), StallTimer::default());
        let state = self.comm_state(None, call_site)?;
        let should_stop = |queue: &mut DeviceQueue| {
            let held_up = queue.is_held_up();
            if leaving
                && (held_up || stall.elapsed(false) >= EXIT_TIMEOUT)
                && state.info.check().is_ok()
            {
                state.abort();
            }
            held_up
        };
        synchronize_unless(state, should_stop)
            .map_err(|cause| call_site.revoked(self.origin(), cause))
    }

    /// For a front end that is about to drop the communicator: keeps `arrays` until its CUDA calls have ended.
    #[doc(hidden)]
    pub fn keep_past_drop(&self, arrays: Box<dyn Send>) {
        if let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("close"))
            && let Some(queue) = &state.device
        {
            lock(queue).arrays = Some(arrays);
        }
    }
}
