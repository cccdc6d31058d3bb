//! Finds out which launcher started this process, and carries rank 0's unique id to the other ranks
//! over that launcher's own channel.

mod exchange;
mod hex;
mod host;
mod job;
mod libraries;
mod mpi;
mod offer;
mod patience;
mod pmi;
mod pmix;
mod store;
mod stream;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use exchange::Exchange;
pub use job::Job;
pub use offer::Offer;
pub use patience::Patience;

/// A unique id, as bytes.
pub type Id = [u8; 128];

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
