//! Collectives on CUDA memory. The driver and NVRTC are loaded at run time, so this builds and loads
//! on a machine that has neither.

mod abi;
mod barrier;
mod cache;
mod collectives;
mod context;
mod deferred_free;
mod devices;
mod driver;
mod executor;
mod fifo;
mod gpu;
mod handle_exchange;
mod hold;
pub mod kernels;
mod mapped;
mod memory;
mod nic_memory;
mod norm;
pub mod nvrtc;
mod one_sided;
mod open_gpus;
mod order;
mod p2p;
mod packed;
mod paths;
mod registration;
mod scheduled;
mod shareable;
mod shared_buffer;
mod stall;
pub mod survey;
mod suspension;
mod sync_page;
pub mod toolkit;
mod topology;
mod virtual_memory;
mod watchdog;
mod windows;
mod workspace;

pub use abi::MIN_DIRECT_BYTES;
pub use context::DeviceContext;
pub use devices::{current_device, device_count};
pub use executor::{DeviceExecutor, PendingLaunch};
pub use fifo::{
    AGGREGATOR_THREAD, FifoShape, FifoShapes, MAX_PROXY_THREADS, ProxiedFifo, ProxiedSlot,
    ProxyDemand,
};
pub use gpu::{Gpu, GpuInfo};
pub use hold::{Hold, end_process, has_unreported_fault};
pub use memory::{StreamCopy, is_pageable};
pub use nic_memory::NicMemory;
pub use order::{Event, is_captured, synchronize_stream};
pub use paths::{P2pLevel, PathSettings};
pub use scheduled::{ChosenSchedule, SchedulePlanner};
pub use shareable::ShareableMemory;
pub use stall::StallTimer;
pub use watchdog::WatchdogSettings;
pub use windows::{PendingWindow, WindowPart};
