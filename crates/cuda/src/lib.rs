//! Collectives on CUDA memory. The driver and NVRTC are loaded at run time, so this builds and loads
//! on a machine that has neither.

mod abi;
mod arena;
mod board;
mod cache;
mod driver;
mod engine;
mod gpu;
pub mod kernels;
mod launch;
mod memory;
mod nvrtc;
mod order;
mod setup;
mod team;
pub mod toolkit;
mod watchdog;

pub use engine::{DeviceCall, Engine, Launch, Limits, Step};
pub use gpu::{Gpu, GpuInfo, device_count};
