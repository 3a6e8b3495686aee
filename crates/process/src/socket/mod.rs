//! A socket in the table.

pub mod dormancy;
pub mod names;
pub mod sharing;
pub mod slot;
pub mod watchers;
