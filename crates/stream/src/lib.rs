//! One connection's life.

pub mod settings;
