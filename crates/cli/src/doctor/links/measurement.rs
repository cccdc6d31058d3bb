//! What was measured on one link.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::doctor) struct LinkMeasurement {
    pub ranks: [usize; 2],
    pub transport: String,
    pub same_host: bool,
    /// Half a round trip.
    pub latency_us: f64,
    /// In GB/s, in the slower direction.
    pub bandwidth: f64,
    /// What the hardware says that it can carry.
    pub rated_bandwidth: Option<f64>,
    /// Whether any byte arrived changed.
    pub damaged: bool,
    #[serde(skip)]
    pub on_gpus: bool,
}
