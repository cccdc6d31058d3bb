//! The part of NCCL's C API that PyTorch's distributed data parallel needs, on CUDA memory. The other
//! functions that NCCL's clients import are exported too, and return an error that says they are missing.
//!
//! Each function is safe to call under the conditions that NCCL documents for it.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod calls;
mod communicators;
mod missing;
mod status;
