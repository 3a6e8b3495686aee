//! The front end for glibc: the functions that take the place of libc's.
//!
//! A wrapper in `entry` looks its descriptor up. One that is not in the table costs a load and a jump to libc. Otherwise
//! the wrapper calls [`tollfree_process`], and turns the result into `errno`. Calls reach the wrappers by their exported
//! names, and by the jumps that `patching` puts into libc at the `start`. `sites` finds the `syscall`
//! instructions of all other code. `glibc` supplies sleeping and cancellation.

#![allow(unsafe_code)] // Every entry point takes raw pointers from C.

#[macro_use]
mod wrappers;

mod cleanup;
mod entry;
mod glibc;
mod next;
mod patching;
mod sites;
mod start;

pub use entry::locks::{
    pthread_cond_broadcast, pthread_cond_destroy, pthread_cond_init, pthread_cond_signal, pthread_cond_timedwait,
    pthread_cond_wait,
};
pub use entry::unpatched::{posix_spawn, posix_spawnp};
