//! What the launcher asks the supervisor to run.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct JobSpec {
    pub size: usize,
    pub program: Vec<OsString>,
    /// Set for every rank.
    pub variables: Vec<(OsString, OsString)>,
    /// Whether each line of output gets its rank in front.
    pub labelled: bool,
    /// How many ranks that fail are replaced, in all.
    pub max_restarts: u32,
}
