//! One call on seeded data, with the result that the oracle expects, for tests and `allring bench`.

mod case;
mod device;
mod trial;

pub use allring_oracle::{Data, Reduction, Rng};
pub use allring_plan::{Collective, Keyword, Operator};
pub use case::Case;
pub use device::Device;
pub use trial::Trial;

/// Any error, with its message.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
