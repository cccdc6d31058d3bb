//! `allring._native`, which only the Python package uses. allring/_native.pyi describes it.

mod array;
mod borrow;
mod call;
mod communicator;
mod dlpack;
mod errors;
mod event_loop;
mod exception;
mod in_use;
mod norm;
mod options;
mod shared_memory;
mod stream;
mod waiting;
mod window;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::borrow::Span;
    #[pymodule_export]
    use crate::communicator::{Communicator, Request, run_exit_handlers, runs_alone, unique_id};
    #[pymodule_export]
    use crate::event_loop::{Watch, WokenKeys};
    #[pymodule_export]
    use crate::shared_memory::{CudaMemory, SharedMemory};
    #[pymodule_export]
    use crate::stream::CudaStream;
    #[pymodule_export]
    use crate::window::Window;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let handler = wrap_pyfunction!(crate::exception::note_exception, module)?;
        module.py().import("atexit")?.call_method1("register", (handler,)).map(drop)
    }
}
