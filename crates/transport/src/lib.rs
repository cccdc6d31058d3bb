//! Links: ordered, reliable, two-way message channels between two ranks. No call on a link blocks.

mod attempt;
mod encrypted;
mod gpu_proof;
mod gpu_slots;
mod helpers;
mod interrupt;
mod link;
mod loopback;
mod network;
pub mod plugin;
mod rails;
mod router;
mod setup_channel;
pub mod shm;
mod striped;
mod tcp;
pub mod verbs;
mod wait;
mod yielding;

pub use gpu_proof::{GpuCopies, PROOF_LEN};
pub use gpu_slots::{DirectLink, GpuSlots, MIN_DIRECT_LEN};
pub use helpers::Helpers;
pub use interrupt::before_each_sleep;
pub use link::{Link, Message};
pub use loopback::LoopbackLink;
pub use network::{LinkParams, Network, Nic};
pub use rails::NicOffer;
pub use router::{RouteSearch, Router};
pub use setup_channel::SetupChannel;
pub use striped::StripedLink;
pub use tcp::TcpLink;
pub use wait::{Backoff, Direction, Interest, Waiter};
