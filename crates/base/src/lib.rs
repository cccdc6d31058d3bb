//! What every other crate uses: ranks, types, operators, errors, logging and the table of variables. A forked child
//! may use all of it.

mod args;
mod cancel;
mod choices;
mod collective;
mod data_type;
mod error;
pub mod fallbacks;
mod global_ranks;
mod keyword;
mod layout;
pub mod logging;
mod operator;
mod rank;
mod signature;
mod stopwatch;
mod sync;
mod traffic;
pub mod variables;

pub use args::{CallerId, CollectiveArgs, ExtraArgs, NormArgs, PutTarget};
pub use cancel::{CancelToken, cancellations};
pub use choices::{Algorithm, Transport};
pub use collective::{BufferShape, Collective, RootRole};
pub use data_type::DataType;
pub use error::{ErrorKind, InternalError};
pub use global_ranks::{with_global_ranks, with_local_ranks};
pub use keyword::Keyword;
pub use layout::{Extent, Layout};
pub use operator::Operator;
pub use rank::{MAX_RANKS, Rank, name_ranks};
pub use signature::Signature;
pub use stopwatch::Stopwatch;
pub use sync::lock;
pub use traffic::{FifoSet, Topic, TrafficClass};
