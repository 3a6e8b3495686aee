//! The program's side of redirection: [`redirect`] switches it on for a fiber, and gives the preloaded library the
//! hooks through which it parks one. The two sides meet at the [`abi`], because they may have been built apart.

#![allow(unsafe_code)] // The hooks take raw pointers from libc's callers.

pub mod abi;
mod hooks;
mod scope;

pub use scope::{Redirected, Sets, redirect, take_over};
pub(crate) use scope::{is_library_loaded, set_up};
