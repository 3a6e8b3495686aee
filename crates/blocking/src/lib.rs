//! The preloaded library's side of redirection: [`calls`] stands in for libc beneath the wrappers, and parks a fiber
//! through the hooks of its runtime's [`abi`].

#![allow(unsafe_code)] // It takes raw pointers from libc's callers.

pub mod calls;

pub use tollfree_runtime::redirect::abi;
