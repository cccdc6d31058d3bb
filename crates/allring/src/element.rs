//! The Rust types that a buffer can hold.

use crate::{DataType, bf16, f16};

pub(crate) mod sealed {
    #[allow(unreachable_pub, reason = "a public trait that users cannot name")]
    pub trait Sealed {}
}

/// A type that collectives can move and reduce. Any bits are a valid value of it.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// This type, as a value.
    const TYPE: DataType;
}

/// The bits of a [`DataType::F8E4M3`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of a [`DataType::F8E5M2`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

macro_rules! elements {
    ($($type:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const TYPE: DataType = DataType::$variant;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(F8E4M3 => F8E4M3, F8E5M2 => F8E5M2, f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
