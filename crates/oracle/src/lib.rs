//! Seeded inputs, and the results that they must give, for the tests and `allring bench`.
//!
//! This is written from the definition of the arithmetic and shares no code with the library.
#![forbid(unsafe_code)]

mod inputs;
mod norm;
mod reference;
mod rng;
mod small_floats;

use allring_base::{DataType, Operator};
pub use norm::{NormedRow, narrow};
pub use rng::Rng;

/// The kind of values in the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Finite values of mixed sign and magnitude, whose sums depend on the order.
    Ordinary,
    /// Also NaN, infinities, signed zeros, subnormals, extremes and arbitrary bits.
    Awkward,
    /// Values that combine without rounding, and so to the same result in any order.
    Exact,
}

#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub data_type: DataType,
    pub operator: Operator,
    pub ranks: usize,
    pub data: Data,
}

impl Reduction {
    /// The result of reducing these elements of the inputs that the ranks draw from `seed`.
    pub fn expected(&self, seed: u64, all: std::ops::Range<usize>) -> Vec<u8> {
        const AT_A_TIME: usize = 4096;
        let scalars: Vec<_> = (0..self.ranks).map(|rank| self.scalar(seed, rank)).collect();
        let mut result = Vec::with_capacity(all.len() * self.data_type.size());
        for start in all.clone().step_by(AT_A_TIME) {
            let elements = start..all.end.min(start + AT_A_TIME);
            let inputs = (0..self.ranks).map(|rank| self.input_range(seed, rank, elements.clone()));
            result.extend(self.apply(&inputs.collect::<Vec<_>>(), &scalars));
        }
        result
    }
}
