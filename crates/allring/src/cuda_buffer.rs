//! CUDA memory that other ranks can map.

use std::ffi::c_void;
use std::fmt;

use allring_cuda::{Gpu, ShareableMemory};

use crate::Result;
use crate::error::CallSite;

/// Memory on a GPU that the other ranks of its host can map, once it is registered as a [`Window`](crate::Window).
/// Dropping it waits for all work on the GPU.
pub struct CudaBuffer(ShareableMemory);

impl CudaBuffer {
    /// Allocates `bytes`, rounded up to the driver's granularity of 2 MiB. Their values are undefined.
    #[track_caller]
    pub fn new(device: usize, bytes: usize) -> Result<Self> {
        let call_site = CallSite::caller("allocation");
        let memory = Gpu::get(device).and_then(|gpu| ShareableMemory::new(gpu, bytes));
        memory.map(Self).map_err(|fault| call_site.error(None, fault))
    }

    /// Its address on the GPU.
    pub fn start(&self) -> *mut c_void {
        self.0.start()
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudaBuffer").field(&self.start()).finish()
    }
}
