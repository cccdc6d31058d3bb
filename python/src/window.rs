//! A window, which keeps its array.

use std::sync::Mutex;

use allring_base::lock;
use pyo3::prelude::*;

use crate::array::Array;
use crate::errors::invalid;

/// It holds nothing once it is closed.
#[pyclass(frozen, module = "allring._native")]
pub(crate) struct Window(Mutex<Option<allring::Window>>);

impl Window {
    pub(crate) fn new(window: allring::Window, array: Array) -> Self {
        Self(Mutex::new(Some(window.keeping(Box::new(Mutex::new(array))))))
    }

    pub(crate) fn alias(&self) -> PyResult<allring::Window> {
        lock(&self.0)
            .as_ref()
            .map(allring::Window::alias)
            .ok_or_else(|| invalid("the window is closed"))
    }
}

#[pymethods]
impl Window {
    fn close(&self, py: Python<'_>) {
        let window = lock(&self.0).take();
        py.detach(|| drop(window));
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // While Python ends, the exit handlers see to the calls, and the memory stays.
        if Python::try_attach(|py| self.close(py)).is_none() {
            std::mem::forget(lock(&self.0).take());
        }
    }
}
