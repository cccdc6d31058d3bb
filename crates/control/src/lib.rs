//! The control plane: bootstrap, authentication, link setup, failure detection, hang diagnosis and shrink
//! consensus. The decisions are made by deterministic state machines that take the time as an argument,
//! separately from the socket code.

mod address;
pub mod bootstrap;
pub mod connection;
pub mod connector;
pub mod consensus;
pub mod diagnosis;
pub mod driver;
mod endpoint;
mod error_context;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handle;
pub mod handshake;
pub mod membership;
pub mod messages;
mod peer_info;
pub mod reactor;
pub mod recorder;
mod rendezvous;
mod reservation;
pub mod roster;
pub mod secret;
pub mod status;
mod status_address;
pub mod straggler;
pub mod trace;
pub mod wire;

pub use address::{
    Candidates, InterfaceFilter, MAX_ADDRESSES, RootAddress, interface_speed, resolve,
};
pub use bootstrap::{BootstrapParams, BootstrapResult};
pub use driver::ShrinkProgress;
pub use endpoint::{
    Endpoint, Group, LinkEnd, LinkKind, OutOfBandMessage, Traced, Wait, Waiting, Watcher,
    before_goodbye_at_exit, say_goodbye,
};
pub use error_context::ErrorContext;
pub use handle::BootstrapHandle;
pub use peer_info::PeerInfo;
pub use rendezvous::Rendezvous;
pub use reservation::PortReservation;
pub use status_address::StatusAddress;
pub use wire::Cause;
