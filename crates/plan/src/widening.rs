//! How much larger than an element a reduction's values are on their way.

use allring_base::{CollectiveArgs, DataType, Operator};

use crate::{Form, Schedule};

/// Sizes over that of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Widening {
    /// Of one rank's contribution.
    pub(crate) leaf: usize,
    /// Of a partial result. Never less.
    pub(crate) partial: usize,
}

impl Widening {
    /// For a call that does not reduce, or whose type is its own accumulator.
    pub const NONE: Self = Self { leaf: 1, partial: 1 };

    pub const COUNT: usize = 5;

    /// Partial results are wide in the fixed order, and everything is once PreMulSum has scaled it.
    #[inline]
    pub fn of(data_type: DataType, operator: Operator, ordered: bool) -> Self {
        let wide = data_type.accumulator().size() >> data_type.size().ilog2();
        match operator {
            Operator::PreMulSum => Self { leaf: wide, partial: wide },
            _ if ordered => Self { leaf: 1, partial: wide },
            _ => Self::NONE,
        }
    }

    /// As [`of`](Self::of), for a call whose input may be wide already.
    #[inline]
    pub fn of_call(call: &CollectiveArgs, ordered: bool) -> Self {
        match call.signature.has_wide_input() {
            true => Self { leaf: 2, partial: 2 },
            false => Self::of(call.data_type, call.operator, ordered),
        }
    }

    /// A number below [`Self::COUNT`].
    #[inline]
    pub fn index(self) -> usize {
        self.partial.ilog2() as usize + if self.leaf > 1 { 2 } else { 0 }
    }

    pub fn of_form(self, form: Form) -> usize {
        match form {
            Form::Leaf => self.leaf,
            Form::Partial => self.partial,
            Form::Finished => 1,
        }
    }

    /// Of the widest value in `schedule`, which decides the length of its tiles.
    pub fn widest(self, schedule: &Schedule) -> usize {
        if schedule.has_partials { self.partial } else { self.leaf }
    }

    /// Of a value that combines `count` of `size` ranks.
    pub(crate) fn of_value(self, count: usize, size: usize) -> usize {
        match count {
            _ if count == size => 1,
            1 => self.leaf,
            _ => self.partial,
        }
    }
}
