//! One thing that the doctor found.

use serde::{Deserialize, Serialize};

/// The advice for a call that fails or gives a wrong result.
pub(super) const FIND_THE_PATH: &str = "Please report this, with the file that --report writes. To find the path at \
    fault, try NCCL_P2P_DISABLE=1, NCCL_NET_GDR_LEVEL=LOC and NCCL_NET=Socket in turn.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Ok,
    /// Something is absent that a job can do without.
    Note,
    /// A job may be slow, or not do what was meant.
    Warning,
    /// Something is broken.
    Error,
}

/// Every finding that is not `Ok` has advice.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Finding {
    pub check: String,
    pub level: Severity,
    pub message: String,
    pub advice: Option<String>,
    /// Whom it concerns, under a launcher.
    pub ranks: Vec<usize>,
}

impl Finding {
    pub(super) fn ok(check: &str, message: impl Into<String>) -> Self {
        let (check, message) = (check.into(), message.into());
        Self { check, level: Severity::Ok, message, advice: None, ranks: Vec::new() }
    }

    pub(super) fn note(check: &str, message: impl Into<String>, advice: &str) -> Self {
        Self { level: Severity::Note, advice: Some(advice.into()), ..Self::ok(check, message) }
    }

    pub(super) fn warning(check: &str, message: impl Into<String>, advice: &str) -> Self {
        Self { level: Severity::Warning, ..Self::note(check, message, advice) }
    }

    pub(super) fn error(check: &str, message: impl Into<String>, advice: &str) -> Self {
        Self { level: Severity::Error, ..Self::note(check, message, advice) }
    }

    pub(super) fn about(self, ranks: impl Into<Vec<usize>>) -> Self {
        Self { ranks: ranks.into(), ..self }
    }
}

/// A failure's message, without the place in our own source that a library error adds.
pub(super) fn reason(failure: &allring_testkit::Failure) -> String {
    let ours = failure.downcast_ref::<allring::Error>();
    ours.map_or_else(|| failure.to_string(), |error| error.reason().into())
}
