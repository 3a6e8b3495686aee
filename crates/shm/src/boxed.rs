//! A box that never calls `malloc`.

use tollfree_sys::Result;

use crate::array::Array;

/// One value in a mapping of its own, which takes at least a page.
pub struct Boxed<T>(Array<T>);

impl<T> Boxed<T> {
    /// Moves a value there.
    pub fn new(value: T) -> Result<Self> {
        let mut array = Array::new();
        array.push(value).map(|()| Self(array))
    }

    /// The value.
    pub fn get(&self) -> &T {
        &self.0[0]
    }

    /// The value, to change.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.0[0]
    }
}

impl<T> Drop for Boxed<T> {
    fn drop(&mut self) {
        self.0.pop();
    }
}
