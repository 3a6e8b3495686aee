//! A socket in the table.

pub mod names;
pub mod sharing;
pub mod slot;
pub mod watchers;
