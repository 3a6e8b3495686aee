//! System calls, clocks and all that depends on the architecture.
//!
//! Nothing here allocates or calls libc's I/O, so it can run before `main` or in a signal handler. Without the feature
//! `libc`, it can run in a process that has none.

#![no_std]

pub mod arch;
pub mod clock;
#[cfg(feature = "libc")]
pub mod errno;
pub mod events;
pub mod fd;
pub mod fork;
mod kernel;
pub mod load;
pub mod probe;
pub mod quota;
mod result;
pub mod signals;
pub mod text;
pub mod unix;

pub use kernel::{Kernel, Linux};
pub use result::{decode, encode};
pub use rustix::fd::RawFd;
pub use rustix::io::{Errno, Result};
pub use rustix::param::page_size;

/// Gives a value cache lines of its own, so that writing a neighbour does not take them from other CPUs.
#[derive(Debug, Default)]
#[repr(C)]
pub struct CachePadded<T>(pub T, [arch::CacheAligned; 0]);

impl<T> CachePadded<T> {
    /// Pads a value.
    pub const fn new(value: T) -> Self {
        Self(value, [])
    }
}

impl<T> core::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
