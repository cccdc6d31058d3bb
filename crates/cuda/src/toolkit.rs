//! Streams, memory and graphs: what a caller brings, for the tests and the benchmark, and for
//! the little that the library needs itself.

use std::ffi::c_void;
use std::ptr;

use allring_base::InternalError;

use crate::Gpu;
use crate::driver::{RelaxedCapture, cu, sys};

/// Runs driver calls with `$gpu`'s context current.
macro_rules! on {
    ($gpu:expr, $($call:tt)+) => { $gpu.enter().and_then(|_current| cu!($($call)+)) };
}

pub struct Stream {
    gpu: &'static Gpu,
    pub(crate) raw: sys::CUstream,
}

// SAFETY: a stream works from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self, InternalError> {
        let mut raw = ptr::null_mut();
        // SAFETY: writes one handle.
        unsafe {
            on!(gpu, cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        }?;
        Ok(Self { gpu, raw })
    }

    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    pub fn synchronize(&self) -> Result<(), InternalError> {
        // SAFETY: the stream is ours.
        unsafe { on!(self.gpu, cuStreamSynchronize(self.raw)) }
    }

    pub fn is_idle(&self) -> bool {
        // SAFETY: the stream is ours.
        unsafe { on!(self.gpu, cuStreamQuery(self.raw)) }.is_ok()
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer, InternalError> {
        Buffer::new(self.gpu, bytes)
    }

    /// Copies to the start of `buffer`, in stream order. The bytes are not needed after this returns.
    pub fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<(), InternalError> {
        // SAFETY: the buffer holds that many.
        unsafe { self.write_at(buffer.start, &bytes[..bytes.len().min(buffer.bytes)]) }
    }

    /// # Safety
    /// There must be room for the bytes at `to`.
    pub unsafe fn write_at(&self, to: u64, bytes: &[u8]) -> Result<(), InternalError> {
        // SAFETY: the caller vouches for `to`, and the driver stages pageable memory before it returns.
        unsafe {
            on!(self.gpu, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw))
        }
    }

    /// Waits for the stream, and reads the first `len` bytes.
    pub fn read(&self, buffer: &Buffer, len: usize) -> Result<Vec<u8>, InternalError> {
        let mut bytes = vec![0u8; len.min(buffer.bytes)];
        self.read_into(buffer.start, &mut bytes).map(|()| bytes)
    }

    /// Waits for the stream, and reads from an address that the driver checks.
    pub fn read_into(&self, from: u64, into: &mut [u8]) -> Result<(), InternalError> {
        let (to, bytes) = (into.as_mut_ptr().cast(), into.len());
        // SAFETY: there is room, and the copy ends before this returns.
        unsafe { on!(self.gpu, cuMemcpyDtoHAsync_v2(to, from, bytes, self.raw)) }?;
        self.synchronize()
    }

    /// Records what `enqueue` puts on the stream, instead of running it.
    pub fn capture<E: From<InternalError>>(
        &self,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let (mut graph, mut raw) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is ours.
        unsafe { on!(self.gpu, cuStreamBeginCapture_v2(self.raw, mode)) }?;
        let enqueued = enqueue();
        // SAFETY: each call writes one handle, and an instance does not need its graph.
        let made = unsafe {
            let made = on!(self.gpu, cuStreamEndCapture(self.raw, &mut graph))
                .and_then(|()| on!(self.gpu, cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
            let _ = on!(self.gpu, cuGraphDestroy(graph));
            made.map(|()| Graph { gpu: self.gpu, raw })
        };
        let graph = enqueued.and(made.map_err(E::from))?;
        // SAFETY: the instance and the stream are ours.
        unsafe { on!(self.gpu, cuGraphUpload(graph.raw, self.raw)) }?;
        self.synchronize()?;
        Ok(graph)
    }

    /// # Safety
    /// All that the captured calls used must still be valid, until the replay has run.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<(), InternalError> {
        // SAFETY: the caller vouches for the graph's contents.
        unsafe { on!(self.gpu, cuGraphLaunch(graph.raw, self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        let _ = unsafe { on!(self.gpu, cuStreamDestroy_v2(self.raw)) };
    }
}

/// Dropping it waits for all work on the GPU.
pub struct Buffer {
    gpu: &'static Gpu,
    start: u64,
    bytes: usize,
}

impl Buffer {
    pub(crate) fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self, InternalError> {
        let mut start = 0;
        // SAFETY: writes one address.
        unsafe { on!(gpu, cuMemAlloc_v2(&mut start, bytes.max(1))) }?;
        Ok(Self { gpu, start, bytes })
    }

    pub(crate) fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self, InternalError> {
        let (buffer, stream) = (Self::new(gpu, bytes)?, Stream::new(gpu)?);
        // SAFETY: the buffer is that long, and outlives the wait.
        unsafe { on!(gpu, cuMemsetD8Async(buffer.start, 0, bytes, stream.raw)) }?;
        stream.synchronize().map(|()| buffer)
    }

    pub fn start(&self) -> *mut c_void {
        self.start as *mut c_void
    }

    pub fn capacity(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _relaxed = RelaxedCapture::enter();
        // SAFETY: the allocation is ours.
        let _ = unsafe { on!(self.gpu, cuMemFree_v2(self.start)) };
    }
}

pub struct Graph {
    gpu: &'static Gpu,
    raw: sys::CUgraphExec,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the instance is ours.
        let _ = unsafe { on!(self.gpu, cuGraphExecDestroy(self.raw)) };
    }
}
