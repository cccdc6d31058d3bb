//! One call on seeded data, with the result that the oracle expects, for tests and `allring bench`.

mod case;
mod checked_call;
mod device;
mod norm_case;
mod shared_check;

pub use allring_base::{Collective, Keyword, Operator};
pub use allring_oracle::{Data, Reduction, Rng, narrow};
pub use case::Case;
pub use checked_call::CheckedCall;
pub use device::{TestDevice, TestMemory};
pub use norm_case::{CheckedNorm, NormCase, Quantization};
pub use shared_check::count_wrong;

/// Any error, with its message.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
