//! The fiber runtime: the system calls of many fibers enter the kernel together.
//!
//! ```text
//!   fiber --call--> queue, park          the client's back end: one io_uring_enter (or epoll)
//!   fiber --call--> queue, park   ---->  a polled io_uring:     a kernel thread picks them up
//!   fiber --call--> queue, park          worker threads:        one hand-over
//!     ^                            none is ready, or the batch is at its bound      |
//!     '---------------- each result wakes its own fiber <---------------------------'
//! ```
//!
//! `io` lists the calls, and `op` gives each its two forms: an io_uring entry and a direct system call. `call` sends a
//! call to its pool, and `pending` waits for the result. `client` runs fibers and decides when to submit the batch.
//! When no fiber is ready, it sleeps in its `backend` for as long as `wait` says. `file_refs` says which calls must not
//! wait in an io_uring. `fs` builds files on `io`. `syscall` takes any other call, by its number.
//!
//! A call borrows its descriptor and buffers, and returns only once the kernel has finished with them. So nothing can
//! be freed, or closed and opened again under the same number, while a call refers to it.

mod accept;
mod accept_queue;
mod backend;
mod call;
mod client;
mod control;
mod counters;
pub mod deferred_closes;
mod descriptor;
mod epoll;
mod error;
mod fifo;
mod file_refs;
pub mod fs;
mod futex;
mod group;
mod handle;
pub mod io;
mod job;
mod layout;
mod monitor;
mod op;
mod page;
mod pending;
mod polled;
mod pool;
mod pool_row;
mod private;
mod process;
pub mod reactor;
pub mod record_locks;
pub mod redirect;
mod remote_pool;
mod running;
mod settings;
mod signal;
pub mod sources;
mod stall;
mod syscall;
mod threads;
mod uring;
mod wait;
mod workers;

pub use call::blocking;
pub use client::{close_connection, flush, others_ready};
pub use counters::Counters;
pub use group::Group;
pub use handle::GroupHandle;
pub use io::{wait_readable, wait_writable};
pub use monitor::Monitor;
pub use op::note_if_signal;
pub use pool::{Calls, Pool};
pub use process::Child;
pub use settings::{counters_page, settings};
pub use signal::Signals;
pub use sources::select_arms;
pub use syscall::{Syscall, batch};
pub use wait::Wait;
