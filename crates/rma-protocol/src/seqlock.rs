//! A sequence lock for one writer, whose readers never wait and never write.
//!
//! The writer changes a **stamp** and then the data. A reader finds the stamp that it wants, copies the data, and finds
//! the stamp unchanged. Stamp and data are relaxed accesses, which the two fences here order.
//!
//! A reader must learn by other means that the write with its stamp is complete. A link's reader learns it from the
//! ring's tail.

use crate::atomic::Ordering::{Acquire, Release};
use crate::atomic::fence;

/// Replaces the stamp and the data.
#[inline(always)]
pub fn write(write_stamp: impl FnOnce(), write_data: impl FnOnce()) {
    write_stamp();
    // Release: pairs with the fence in `read`. A reader that copied any of the new data then sees the new stamp.
    fence(Release);
    write_data();
}

/// Copies the data, unless a write has replaced the wanted stamp. `read_data` may see torn data, which is discarded.
#[inline(always)]
pub fn read<T>(has_wanted_stamp: impl Fn() -> bool, read_data: impl FnOnce() -> T) -> Option<T> {
    if !has_wanted_stamp() {
        return None;
    }
    let data = read_data();
    // Acquire: pairs with the fence in `write`.
    fence(Acquire);
    has_wanted_stamp().then_some(data)
}
