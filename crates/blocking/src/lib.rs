//! Redirection: libc's blocking calls on fibers.
//!
//! It has two sides, which meet at the [`abi`] because they may have been built apart. In the preloaded library,
//! [`calls`] stands in for libc beneath the wrappers. In the program, [`redirect`] switches that on for a fiber, and gives
//! the library the hooks through which it parks one.

#![allow(unsafe_code)] // Both sides take raw pointers from libc's callers.

pub mod abi;
pub mod calls;
mod hooks;
mod scope;

pub use scope::{Redirected, Sets, redirect, take_over};
