//! Carrying on at full size, with replacements for the ranks that died.

use allring_base::{ErrorKind, InternalError, TrafficClass};

use crate::error::CallSite;
use crate::history::Recovery;
use crate::init::{self, InitRole};
use crate::settings::CommSettings;
use crate::{Communicator, Result, shrink};

impl Communicator {
    /// Revokes this communicator if nothing has, and makes a new one with the same ranks and options. Every rank that
    /// is still there calls this. The replacement of one that died makes the init call that the first process made.
    /// Afterwards all of them can ask for the [`recovery`](Self::recovery).
    ///
    /// The ranks meet at the address of `allring run`, or else at [`Options::address`](crate::Options::address), where
    /// rank 0 or its replacement listens. This waits for all ranks, up to the [timeout](crate::Options::timeout), even
    /// if more of them die meanwhile.
    #[track_caller]
    pub fn recover(&self) -> Result<Self> {
        let call_site = CallSite::caller("recover");
        let state = self.comm_state(None, call_site)?;
        let info = &state.info;
        let attempt = || {
            if !info.group.is_world() {
                let text =
                    "a communicator from a split or a shrink cannot recover: recover its parent";
                return Err(InternalError::invalid(text));
            }
            let address = info.settings.meeting_address().ok_or_else(no_address)?;
            state.give_up("is recovering from a failure");
            let history = info.history.ended_after(shrink::finish_calls(state)?);
            let init_timeout = info.timeouts.of(TrafficClass::Setup);
            let settings = CommSettings { rejoins: true, init_timeout, ..info.settings.clone() };
            init::join_at(address, self.rank(), self.size(), settings, InitRole::Survivor(history))
        };
        attempt().map_err(|fault| call_site.error(self.origin(), fault))
    }

    /// What the recovery that made this communicator found. `None` if all its ranks are new, and until init has
    /// succeeded.
    pub fn recovery(&self) -> Option<&Recovery> {
        let state = self.comm_state_if_ready(CallSite::caller("recover")).ok()??;
        state.info.recovery.as_ref()
    }
}

fn no_address() -> InternalError {
    let text = "a replacement could not find this job: start it with `allring run`, or set \
                NCCL_COMM_ID and ALLRING_JOB_KEY on every rank";
    InternalError::new(ErrorKind::Configuration, text)
}
