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
//! wait in an io_uring. `fs` builds files on `io`.
//!
//! A call borrows its descriptor and buffers, and returns only once the kernel has finished with them. So nothing can
//! be freed, or closed and opened again under the same number, while a call refers to it.

mod accept;
mod accept_queue;
mod backend;
mod call;
mod client;
mod counters;
mod descriptor;
mod epoll;
mod error;
mod fifo;
mod file_refs;
pub mod fs;
mod group;
pub mod io;
mod job;
mod layout;
mod op;
mod page;
mod pending;
mod polled;
mod pool;
mod pool_row;
pub mod reactor;
pub mod record_locks;
pub mod redirect;
mod remote_pool;
mod settings;
mod stall;
mod threads;
mod uring;
mod wait;
mod workers;

pub use call::blocking;
pub use client::{flush, others_ready};
pub use counters::Counters;
pub use group::Group;
pub use io::{wait_readable, wait_writable};
pub use pool::{Calls, Pool};
pub use settings::{counters_page, settings};
pub use wait::Wait;
