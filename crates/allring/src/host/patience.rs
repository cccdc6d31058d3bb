//! When a waiting call warns, and when it gives up.

use std::time::{Duration, Instant};

use allring_control::Cause;
use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, Signature, name_ranks};

use crate::member::Member;

const WARN_AFTER: Duration = Duration::from_secs(10);

/// The clock starts when the call first sleeps, so that a quick call never reads it.
#[derive(Default)]
pub(crate) struct Patience {
    since: Option<Instant>,
    warned: bool,
}

impl Patience {
    pub(crate) fn check(
        &mut self,
        member: &Member,
        call: &Signature,
        awaited: &[Rank],
    ) -> Result<(), Cause> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let timeout = member.settings.timeout;
        if waited >= timeout {
            let text =
                format!("{call} timed out after {timeout:?}, waiting for {}", name_ranks(awaited));
            let fault = Fault::new(ErrorKind::Timeout, text).blaming(awaited.iter().copied());
            return Err(member.group.revoke(fault));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            log!(
                Warn,
                Coll,
                member.rank(),
                "{call} has waited {WARN_AFTER:?} for {}",
                name_ranks(awaited)
            );
        }
        Ok(())
    }
}
