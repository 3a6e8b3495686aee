//! The number of a fiber.

/// Tells a scheduler's living fibers apart. The numbers are small, and are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FiberId(pub(crate) u32);

impl FiberId {
    /// The fiber with this number. A scheduler panics if it is given one that it never had.
    #[inline]
    pub fn from_index(index: usize) -> Self {
        Self(index as u32)
    }

    /// The number.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
