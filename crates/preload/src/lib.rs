//! libc's entry points and the descriptor table.
//!
//! A wrapper looks its descriptor up in the `table`. An empty entry costs one load and a jump to libc. Otherwise it
//! names a connection, which [`tollfree_socket`] drives, or an epoll set.
//!
//! Calls reach the wrappers by their exported names, and by the jumps that `patching` puts into libc. So wrappers run
//! under libc's own locks, before `main`, in signal handlers and in `vfork` children, and are left by `longjmp` and
//! `pthread_cancel`. Three rules make that safe:
//!
//! - **Locks are taken only in a `thread::section`.** There, signals are held back and only raw system calls
//!   are made, so nothing can interrupt or unwind it.
//! - **A read, write or wait sleeps outside any section**, in libc's own function, with no lock and no destructor alive.
//!   Only a hand-back waits inside one, for a bounded time. What a sleep has
//!   registered is undone by `cancellation::with_cleanup`, which glibc runs if the sleep is abandoned.
//! - **Memory comes from `mmap`**, never from `malloc`.
//!
//! Locks nest in this order: libc's own, the registry, an epoll set, a connection, its family record, the counters, the hidden
//! descriptors.

#![allow(unsafe_code)] // Every entry point takes raw pointers from C.

mod arch;
mod array;
mod cancellation;
mod child;
mod conn;
mod counters;
mod descriptors;
mod entry;
mod epoll;
mod family;
mod fork;
mod hand_back;
mod hidden;
mod io_uring;
mod lock;
mod patching;
mod poll;
mod process;
mod quick;
mod receive;
mod redirect;
mod registry;
mod sandbox;
mod select;
mod send;
mod signals;
mod sleep;
mod table;
mod thread;
mod visit;

pub use entry::unpatched::{posix_spawn, posix_spawnp};
