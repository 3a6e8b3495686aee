//! A process's view of its sockets, with one function for each system call.
//!
//! Each function looks its descriptor up in the [`table`]. An entry names a connection, which [`tollfree_socket`]
//! drives, or an [`epoll`] set. The function takes the program's own call as a closure, `direct`, and makes it when the
//! kernel can answer alone. Nothing here exports or calls a name of libc's: a [`Frontend`] and a [`Platform`] supply
//! what depends on the program's runtime.
//!
//! These functions run under libc's own locks, before `main`, in signal handlers and in `vfork` children, and are left
//! by `longjmp` and `pthread_cancel`. Three rules make that safe:
//!
//! - **Locks are taken only in a [critical section](thread::critical).** There, signal handlers are held back and only
//!   raw system calls are made, so nothing can interrupt or unwind it.
//! - **A read, write or wait sleeps outside any critical section**, with no lock and no destructor alive. Only a
//!   hand-over to the kernel waits inside one, for a bounded time and with no lock. [`Frontend::with_cleanup`] undoes what an abandoned sleep registered.
//! - **Memory comes from `mmap`**, never from `malloc`.
//!
//! Locks nest in this order: libc's own, the slabs, an epoll set, a socket, the doorbells, the counters, the
//! internal descriptors. No lock is shared between processes.
//!
//! Every public `unsafe` function has the same contract: its arguments are those of a call that the program has just
//! made, and are valid as that call's manual page requires.

#![no_std]
#![allow(unsafe_code, clippy::missing_safety_doc)] // System calls take raw pointers, under the contract above.

mod action;
mod counters;
pub mod descriptors;
mod doorbells;
pub mod epoll;
pub mod exec;
pub mod fork;
mod fork_shared;
mod frontend;
pub mod handover;
mod held;
mod internal_fds;
pub mod io;
mod io_uring;
pub mod lifecycle;
mod lock;
pub mod messages;
mod passing;
pub mod platform;
pub mod poll;
pub mod program;
pub mod sandbox;
pub mod select;
pub mod signals;
mod slab;
mod socket;
pub mod sockets;
pub mod splice;
pub mod start;
pub mod syscall;
pub mod table;
mod tap;
pub mod thread;
mod traces;
mod unread;
pub mod view;

pub use frontend::{Class, Frontend};
pub use platform::Platform;
