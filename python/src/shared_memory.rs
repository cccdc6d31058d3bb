//! The memory behind `allring.empty`.

use std::ffi::c_int;

use allring_transport::shm::SharedPages;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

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
