//! The system calls that only Linux has, each behind a small safe interface.

pub mod affinity;
mod biased_mutex;
pub mod environment;
pub mod fork;
pub mod futex;
pub mod locality;
mod pages;
pub mod pci;
pub mod process;
mod shared_memory;
pub mod unix_socket;

pub use biased_mutex::{BiasedGuard, BiasedMutex};
pub use pages::{DmaPages, page_size};
pub use shared_memory::{Mapping, shared_memory};
