//! Tables that are indexed by a fiber's number.

/// A fiber's entry in a table that grows as it must.
pub fn entry<T: Default>(table: &mut Vec<T>, fiber: usize) -> &mut T {
    if fiber >= table.len() {
        table.resize_with(fiber + 1, T::default);
    }
    &mut table[fiber]
}
