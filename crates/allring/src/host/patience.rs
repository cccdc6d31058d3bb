//! When a waiting call warns, and when it gives up.

use std::time::{Duration, Instant};

use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, name_ranks};

use crate::member::Member;

const WARN_AFTER: Duration = Duration::from_secs(10);

/// The clock starts when the call first sleeps, so that a quick call never reads it.
#[derive(Default)]
pub(crate) struct Patience {
    since: Option<Instant>,
    warned: bool,
}

impl Patience {
    /// Revokes the communicator at the deadline. No ranks in `awaited` means any rank.
    pub(crate) fn check(
        &mut self,
        member: &Member,
        call: impl std::fmt::Display,
        awaited: &[Rank],
    ) {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let timeout = member.settings.timeout;
        let whom = || if awaited.is_empty() { "any rank".into() } else { name_ranks(awaited) };
        if waited >= timeout {
            let text = format!("{call} timed out after {timeout:?}, waiting for {}", whom());
            member
                .group
                .revoke(Fault::new(ErrorKind::Timeout, text).blaming(awaited.iter().copied()));
        } else if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            log!(Warn, Coll, member.rank(), "{call} has waited {WARN_AFTER:?} for {}", whom());
        }
    }
}
