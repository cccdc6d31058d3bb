//! What a collective does, as plain data: each algorithm's schedule, the cost model that picks one, and a checker
//! that proves a schedule right. No I/O.
#![forbid(unsafe_code)]

mod algorithms;
mod builder;
pub mod check;
mod cost;
pub mod order;
mod schedule;
mod topology;
mod widening;

pub use algorithms::{Plan, Problem, SCHEDULED, aggregated_all_reduce, schedule};
pub use cost::prices::{self, message_limit};
pub use cost::{Choice, CostModel, aggregation_pays, predict, predict_message};
pub use schedule::{Cursor, DEPTH, Form, Place, Schedule, Source, Step, WINDOW};
pub use topology::{Nic, Placement, Topology};
pub use widening::Widening;

/// An algorithm that connects a rank to more peers than this is used only where there is no other,
/// which keeps a job's connections near n log n.
const MAX_FAN_OUT: usize = 16;
