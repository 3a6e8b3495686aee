//! A socket in the table.

pub mod sharing;
pub mod slot;
pub mod watchers;
