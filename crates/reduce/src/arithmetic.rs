//! The operators, on one pair of accumulators. Written without branches so that loops vectorise.

pub(crate) trait Accumulate: Copy + Default {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn minimum(self, other: Self) -> Self;
    fn maximum(self, other: Self) -> Self;
    fn divide(self, ranks: u64) -> Self;
    /// Gives every NaN the same bits, so that no payload depends on the order of operands.
    fn canonical(self) -> Self;
}

macro_rules! integer_lanes {
    ($($type:ty as $wide:ty),*) => {$(
        impl Accumulate for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn minimum(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide(self, ranks: u64) -> Self { (self as $wide / (ranks as $wide).max(1)) as Self }
            #[inline(always)]
            fn canonical(self) -> Self { self }
        }
    )*};
}

integer_lanes!(
    i8 as i32, u8 as u32, i16 as i32, u16 as u32, i32 as i32, u32 as u32, i64 as i64, u64 as u64
);

macro_rules! float_lanes {
    ($($type:ty as $bits:ty),*) => {$(
        impl Accumulate for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self { self * other }
            /// The two picks differ only for zeros and NaN, and or-ing them keeps the sign and the NaN.
            #[inline(always)]
            fn minimum(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self { -Accumulate::minimum(-self, -other) }
            #[inline(always)]
            fn divide(self, ranks: u64) -> Self { self / ranks as Self }
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { <$bits>::MAX >> 1 } else { self.to_bits() })
            }
        }
    )*};
}

float_lanes!(f32 as u32, f64 as u64);

pub(crate) trait Combine<L> {
    const IS_SUM: bool = false;

    fn combine(left: L, right: L) -> L;
}

macro_rules! operators {
    ($($name:ident<$bound:path> = $function:expr $(, $extra:item)?;)*) => {$(
        pub(crate) struct $name;

        impl<L: $bound> Combine<L> for $name {
            $($extra)?

            #[inline(always)]
            fn combine(left: L, right: L) -> L { $function(left, right) }
        }
    )*};
}

operators! {
    Sum<Accumulate> = L::add, const IS_SUM: bool = true;;
    Prod<Accumulate> = L::multiply;
    Min<Accumulate> = L::minimum;
    Max<Accumulate> = L::maximum;
    And<std::ops::BitAnd<Output = L>> = L::bitand;
    Or<std::ops::BitOr<Output = L>> = L::bitor;
    Xor<std::ops::BitXor<Output = L>> = L::bitxor;
}
