//! When a waiting call warns, and when it gives up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, Signature, name_ranks};

use super::Lane;
use crate::member::Member;

const COMPARE_AFTER: Duration = Duration::from_millis(200);
const WARN_AFTER: Duration = Duration::from_secs(10);

/// The clock starts when the call first sleeps, so that a quick call never reads it.
#[derive(Default)]
pub(crate) struct Patience {
    since: Option<Instant>,
    warned: bool,
    told: BTreeSet<Rank>,
}

impl Patience {
    /// Compares notes with the peers that a collective has long waited for. This finds the mismatches in which
    /// no message arrives to be checked, as when two ranks each take the other for the root.
    pub(crate) fn compare_notes(
        &mut self,
        member: &Member,
        lane: Lane,
        call: Signature,
        awaited: &[Rank],
    ) {
        if self.since.is_none_or(|since| since.elapsed() < COMPARE_AFTER) {
            return;
        }
        for &peer in awaited.iter().filter(|&&peer| self.told.insert(peer)) {
            member.group.tell_stall(peer, lane as u8, call);
        }
        if let Some(theirs) = member.group.conflicting_stall(lane as u8, &call) {
            member.group.revoke(Fault::mismatch((member.rank(), call), theirs));
        }
    }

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
