//! Collective communication between threads, processes and hosts, on host and CUDA memory.
//!
//! Each member of a job, called a *rank*, holds a [`Communicator`], and all ranks make the same calls
//! on it in the same order. A reduction gives the same bits whatever the message size, algorithm,
//! transport or device. A dead peer or a mismatched call is an [`Error`] that names the ranks.
//!
//! ```
//! use allring::{Communicator, Op};
//!
//! let ranks = Communicator::local(4)?;
//! std::thread::scope(|threads| {
//!     for comm in &ranks {
//!         threads.spawn(move || {
//!             let mut data = vec![comm.rank() as f32; 1024];
//!             comm.all_reduce(&mut data, Op::Sum).unwrap();
//!             assert_eq!(data[0], 0.0 + 1.0 + 2.0 + 3.0);
//!         });
//!     }
//! });
//! # Ok::<(), allring::Error>(())
//! ```
#![warn(missing_docs)]

mod async_init;
mod buffers;
mod call;
mod clique;
mod closing;
mod comm_info;
mod comm_state;
mod communicator;
mod completion;
mod cuda_buffer;
mod device;
mod drive;
mod element;
mod error;
mod estimate;
mod front_end;
mod group;
mod grow;
mod health;
mod history;
mod host;
mod id;
mod init;
mod launch;
mod logging;
mod network;
mod op;
mod options;
mod pacer;
mod progress;
mod recover;
mod request;
mod rms_norm;
mod settings;
mod shared_buffer;
mod shrink;
mod split;
mod survey;
mod suspend;
mod tcp_threads;
mod timeouts;
mod validation;
mod window;

pub use allring_base::logging::LogLevel;
pub use allring_base::{Algorithm, CancelToken, DataType, ErrorKind, Transport};
pub use buffers::{Buffers, Storage};
pub use call::Call;
pub use clique::{Clique, CliqueGuard, CliqueKey, Cliques};
pub use communicator::Communicator;
pub use completion::Outcome;
pub use cuda_buffer::CudaBuffer;
pub use element::{Element, F8E4M3, F8E5M2};
pub use error::{Error, Result};
#[doc(hidden)]
pub use front_end::{note_exception, run_exit_handlers};
pub use group::group;
pub use half::{bf16, f16};
pub use health::{Health, State, Straggler};
pub use history::Recovery;
pub use id::UniqueId;
pub use launch::Launch;
pub use logging::Logging;
pub use op::{Op, Scalar};
#[doc(hidden)]
pub use options::OptionValue;
pub use options::Options;
pub use request::{OwnedRequest, Request, Scope, scope};
pub use rms_norm::RmsNorm;
pub use shared_buffer::SharedBuffer;
pub use shrink::Shrunk;
pub use suspend::MemoryStats;
pub use window::Window;

/// Compiles the README's example.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
