//! What a reduction computes, and on which numbers.

#![allow(unsafe_code)] // It views numbers as bytes.

use std::slice;

/// How the nodes' values are combined, place by place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap on overflow.
    Sum,
    /// Integers wrap on overflow.
    Product,
    /// A NaN loses to any number.
    Min,
    /// A NaN loses to any number.
    Max,
    /// For integers only.
    And,
    /// For integers only.
    Or,
    /// For integers only.
    Xor,
}

/// What can be reduced: `u8`, `i32`, `u32`, `i64`, `u64`, `f32` and `f64`.
pub trait Number: sealed::Element {}

pub mod sealed {
    /// Any bits must be a value, with no padding.
    pub trait Element: Copy + Default {
        /// Its place among the signature's types.
        const CODE: u8;
        const IS_INTEGER: bool;
        fn combine(reduction: super::Reduction, lower: Self, higher: Self) -> Self;
    }
}

macro_rules! numbers {
    ($is_integer:literal, $($number:ty = $code:literal),*; |$lower:ident, $higher:ident| $arms:tt) => {$(
        impl Number for $number {}

        impl sealed::Element for $number {
            const CODE: u8 = $code;
            const IS_INTEGER: bool = $is_integer;

            #[inline(always)]
            fn combine(reduction: Reduction, $lower: Self, $higher: Self) -> Self {
                use Reduction::*;
                match reduction $arms
            }
        }
    )*};
}

numbers!(true, u8 = 0, i32 = 1, u32 = 2, i64 = 3, u64 = 4; |lower, higher| {
    Sum => lower.wrapping_add(higher),
    Product => lower.wrapping_mul(higher),
    Min => lower.min(higher),
    Max => lower.max(higher),
    And => lower & higher,
    Or => lower | higher,
    Xor => lower ^ higher,
});

// A team refuses the bitwise ones before it combines anything.
numbers!(false, f32 = 5, f64 = 6; |lower, higher| {
    Sum => lower + higher,
    Product => lower * higher,
    Min => lower.min(higher),
    Max | And | Or | Xor => lower.max(higher),
});

impl Reduction {
    /// Combines `theirs` into `own`. Two nodes that combine each other's values get the same bits, if exactly one of
    /// them `is_lower`.
    #[inline(never)]
    pub(crate) fn merge<T: Number>(self, own: &mut [T], theirs: &[T], is_lower: bool) {
        // Each has a loop of its own, which the compiler can vectorise.
        macro_rules! loops {
            ($($name:ident),*) => {
                match self {$(
                    Self::$name => own.iter_mut().zip(theirs).for_each(|(own, &theirs)| {
                        let (lower, higher) = if is_lower { (*own, theirs) } else { (theirs, *own) };
                        *own = T::combine(Self::$name, lower, higher);
                    }),
                )*}
            };
        }
        loops!(Sum, Product, Min, Max, And, Or, Xor);
    }
}

#[inline]
pub fn bytes<T: Number>(values: &[T]) -> &[u8] {
    // SAFETY: a number has no padding.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

#[inline]
pub fn bytes_mut<T: Number>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: a number has no padding, and any bits are one.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}

pub fn numbers_in<T: Number>(words: &mut [u64]) -> &mut [T] {
    // SAFETY: no number is longer or more aligned than a word, and any bits are one.
    unsafe { slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words) / size_of::<T>()) }
}
