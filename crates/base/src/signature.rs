//! The description of a call that travels with its every message.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Collective, DataType, Keyword, Operator};

/// The input is f32, and only the output has the call's type.
const WIDE_INPUT: u32 = 1 << 31;
const MAX_BLOCKS: u32 = 127;

/// What ranks must agree on for one call. Any bit pattern is valid, since it comes from a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub struct Signature {
    pub sequence: u64,
    pub count: u64,
    /// Collective, type and operator, a byte each from the lowest. A collective's highest byte has `WIDE_INPUT` and its
    /// limit on thread blocks.
    pub kind: u32,
    /// The root, a message's tag, a hash of uneven counts, or the length of the rows to normalise.
    pub detail: u32,
}

impl Signature {
    #[inline]
    pub fn new(
        collective: Collective,
        data_type: DataType,
        operator: Operator,
        count: usize,
        detail: u32,
    ) -> Self {
        let kind = u32::from_le_bytes([collective as u8, data_type as u8, operator as u8, 0]);
        Self { sequence: 0, count: count as u64, kind, detail }
    }

    #[inline]
    #[must_use]
    pub fn with_options(self, wide_input: bool, max_blocks: u8) -> Self {
        let options =
            (u32::from(wide_input) * WIDE_INPUT) | u32::from(max_blocks).min(MAX_BLOCKS) << 24;
        Self { kind: self.kind | options, ..self }
    }

    #[inline]
    pub fn has_wide_input(&self) -> bool {
        self.kind & WIDE_INPUT != 0
    }

    /// The call's own limit on thread blocks, which is `usize::MAX` if it has none.
    #[inline]
    pub fn max_blocks(&self) -> usize {
        match self.kind >> 24 & MAX_BLOCKS {
            0 => usize::MAX,
            blocks => blocks as usize,
        }
    }

    /// Both in one word.
    #[inline(always)]
    pub fn kind_and_detail(&self) -> u64 {
        u64::from(self.kind) | u64::from(self.detail) << 32
    }

    /// The running hash of a series of calls, from that of those before this one.
    #[inline(always)]
    pub fn hash_after(&self, hash: u64) -> u64 {
        let mix = |hash: u64, word: u64| {
            (hash ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        mix(mix(hash, self.count), self.kind_and_detail())
    }

    pub fn collective(&self) -> Option<Collective> {
        self.field(0)
    }

    pub fn data_type(&self) -> Option<DataType> {
        self.field(1)
    }

    pub fn operator(&self) -> Option<Operator> {
        self.field(2)
    }

    fn field<K: Keyword>(&self, byte: usize) -> Option<K> {
        K::ALL.get(usize::from(self.kind.to_le_bytes()[byte])).copied()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sequence, count, kind, detail } = *self;
        let (Some(collective), Some(data_type), Some(operator)) =
            (self.collective(), self.data_type(), self.operator())
        else {
            return write!(f, "#{sequence} unknown call {kind:#x}");
        };
        // A call that has not been numbered yet has sequence 0.
        if sequence != 0 {
            write!(f, "#{sequence} ")?;
        }
        write!(f, "{collective}")?;
        if matches!(collective, Collective::Barrier | Collective::Signal)
            || collective.is_internal()
        {
            return Ok(());
        }
        if collective == Collective::WaitSignal {
            return write!(f, "({count})");
        }
        write!(f, "({count} x {}{data_type}", if self.has_wide_input() { "f32 to " } else { "" })?;
        if collective.reduces() {
            write!(f, ", {operator}")?;
        }
        match collective {
            _ if collective.has_root() => write!(f, ", root {detail}")?,
            Collective::AllReduceRmsNorm => write!(f, ", rows of {detail}")?,
            Collective::PutSignal => {}
            _ if collective.is_point_to_point() => write!(f, ", tag {detail}")?,
            _ if detail != 0 => write!(f, ", counts hashing to {detail:08x}")?,
            _ => {}
        }
        if self.max_blocks() != usize::MAX {
            write!(f, ", at most {} blocks", self.max_blocks())?;
        }
        f.write_str(")")
    }
}
