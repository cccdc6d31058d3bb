//! Reductions on host memory. Every instruction set gives the same bits.

mod arithmetic;
mod codec;
mod float_mode;
mod isa;
mod kernels;
mod norm;
mod reducer;
mod streaming;

pub use isa::InstructionSet;
pub use norm::rms_norm;
pub use reducer::{Encoding, Operand, Reducer, Target};
pub use streaming::{
    AHEAD, LINE, copy_reclaiming, copy_streaming, prefetch, prefetch_for_write,
    prefetch_start_for_write,
};
