//! The control plane: how ranks find and authenticate each other, open links, and learn that a peer
//! has gone. The decisions are state machines that take time as an argument; the sockets are apart.

mod address;
mod bootstrap;
mod card;
mod connection;
mod endpoint;
pub mod handshake;
pub mod membership;
mod rendezvous;
mod reservation;
mod secret;
mod switchboard;
mod ticket;
pub mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::{InterfaceFilter, resolve};
pub use bootstrap::{Application, Meeting};
pub use card::Card;
pub use endpoint::{Endpoint, Group, Medium, Parcel, Watcher, shared_memory};
pub use rendezvous::Rendezvous;
pub use reservation::Reservation;
pub use ticket::Ticket;
pub use wire::{Cause, Topic};

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
