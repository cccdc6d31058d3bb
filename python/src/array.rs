//! Memory that a call has borrowed from a Python object.

use std::any::Any;

use allring::{Buffers, DataType};
use pyo3::{PyErr, PyResult};

use crate::errors::invalid;

/// What an element is, beyond the numbers that it is stored as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ElementKind {
    Number,
    Bool,
    Complex,
}

pub(crate) struct Array {
    pub start: usize,
    /// In numbers, of which a complex element has two.
    pub len: usize,
    pub data_type: DataType,
    pub element_kind: ElementKind,
    /// The GPU that it is on.
    pub device: Option<usize>,
    pub read_only: bool,
    /// Whether PyTorch's allocator already keeps the memory for the call's stream.
    pub stream_ordered: bool,
    /// Keeps the memory where it is.
    pub _owner: Box<dyn Any + Send>,
}

impl Array {
    /// As an input, and as an output too unless it is read-only.
    ///
    /// # Safety
    /// As for [`Buffers::host`] or [`Buffers::cuda`], but for the memory's lifetime.
    pub(crate) unsafe fn buffers(&self, stream: usize) -> Buffers<'_> {
        let Self { start, len, data_type, .. } = *self;
        let (output, output_len) = if self.read_only { (0, 0) } else { (start, len) };
        // SAFETY: the caller's requirements are the same, and the array is borrowed.
        unsafe {
            match self.device {
                Some(_) => {
                    Buffers::cuda(data_type, start as _, len, output as _, output_len, stream as _)
                }
                None => Buffers::host(data_type, start as _, len, output as _, output_len),
            }
        }
    }

    /// `device` is the communicator's.
    pub(crate) fn check_device(&self, device: Option<usize>) -> PyResult<()> {
        match self.device.filter(|&other| Some(other) != device) {
            Some(other) => Err(invalid(format!(
                "an array on GPU {other} needs a communicator with cuda_device={other}"
            ))),
            None => Ok(()),
        }
    }
}

pub(crate) fn not_contiguous(name: &str) -> PyErr {
    invalid(format!("the {name} is not contiguous in C order"))
}
