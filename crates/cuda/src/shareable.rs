//! GPU memory for the program, which a window can share with other ranks.

use std::ffi::c_void;

use allring_base::InternalError;

use crate::Gpu;
use crate::driver::RelaxedCapture;
use crate::toolkit::Buffer;
use crate::virtual_memory::VirtualMapping;

/// Dropping it waits for all work on the GPU.
pub struct ShareableMemory {
    /// The memory itself, on a GPU that has no virtual memory calls. Otherwise it is only there to be freed first,
    /// since that waits for kernels and unmapping does not.
    plain: Buffer,
    mapping: Option<VirtualMapping>,
}

impl ShareableMemory {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self, InternalError> {
        let _guards = (gpu.enter()?, RelaxedCapture::enter()?);
        let mapping =
            gpu.info.shareable.then(|| VirtualMapping::allocate(gpu, bytes)).transpose()?;
        Ok(Self { plain: Buffer::new(gpu, if mapping.is_some() { 1 } else { bytes })?, mapping })
    }

    pub fn start(&self) -> *mut c_void {
        self.mapping.as_ref().map_or(self.plain.start(), |mapping| mapping.start as _)
    }
}
