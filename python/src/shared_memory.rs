//! The memory behind `allring.empty`.

use std::ffi::c_int;

use allring::CudaBuffer;
use allring_transport::shm::SharedPages;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::errors::failed;

/// A shared buffer, as writable bytes for the buffer protocol.
#[pyclass(frozen, module = "allring._native")]
pub(crate) struct SharedMemory {
    pages: SharedPages,
    len: usize,
}

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(len: usize) -> PyResult<Self> {
        let pages = SharedPages::new(len).map_err(|error| {
            PyMemoryError::new_err(format!("allocating {len} bytes failed: {error}"))
        })?;
        Ok(Self { pages, len })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut pyo3::ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, len) = (this.get().pages.start().cast(), this.get().len as isize);
        // SAFETY: Python vouches for the view, which keeps this object alive.
        let code =
            unsafe { pyo3::ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) };
        if code == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

#[pyclass(frozen, subclass, module = "allring._native")]
pub(crate) struct CudaMemory {
    #[pyo3(get)]
    address: usize,
    /// `None` only during the drop.
    buffer: Option<CudaBuffer>,
}

#[pymethods]
impl CudaMemory {
    #[new]
    fn new(py: Python<'_>, device: usize, len: usize) -> PyResult<Self> {
        let buffer = py.detach(|| CudaBuffer::new(device, len)).map_err(failed)?;
        Ok(Self { address: buffer.start().addr(), buffer: Some(buffer) })
    }
}

/// Freeing waits for the GPU, whose kernels may be waiting for another thread's call.
impl Drop for CudaMemory {
    fn drop(&mut self) {
        let mut buffer = self.buffer.take();
        Python::try_attach(|py| py.detach(|| drop(buffer.take())));
        std::mem::forget(buffer);
    }
}
