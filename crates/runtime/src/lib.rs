//! Cluster calls: the system calls of many fibers enter the kernel together.
//!
//! ```text
//!   fiber --call--> queue, park          the client's own ring: one io_uring_enter (or epoll)
//!   fiber --call--> queue, park   ---->  a polled ring:         a kernel thread picks them up
//!   fiber --call--> queue, park          worker threads:        one hand-over
//!     ^                            none is ready, or the batch is at its bound      |
//!     '---------------- each result wakes its own fiber <---------------------------'
//! ```
//!
//! `io` lists the calls and `op` gives each its two forms, a ring entry and a plain system call. `call` sends one to
//! its pool and waits on a `pending`. `client` runs fibers and decides when to cross; `idle` waits in `own` as `wait`
//! says. `file_refs` says which calls must stay out of a ring.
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
pub mod record_locks;
mod remote_pool;
mod settings;
mod stall;
mod threads;
mod uring;
mod wait;
mod workers;

pub use call::blocking;
pub use client::{flush, others_ready, watch_for_stalls};
pub use counters::Counters;
pub use group::Group;
pub use io::{wait_readable, wait_writable};
pub use pool::{Calls, Pool};
pub use settings::{counters_page, may_spin, settings};
pub use wait::Wait;
