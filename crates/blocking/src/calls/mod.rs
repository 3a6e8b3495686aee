//! On a fiber that has asked for it, the layer that stands in for libc.
//!
//! It lies **beneath** the wrappers. Where a wrapper, or the jump past one, would call libc's function, it comes here
//! instead, so promotion and bookkeeping are the same on a fiber as on a thread. Each function returns `None` to let libc
//! have the call after all. A call that would wait does one of three things, through the runtime's [`Hooks`](crate::abi::Hooks):
//!
//! - a plain transfer joins the client's batch;
//! - any other that has a form that does not wait is tried in that form, and parks for readiness between tries;
//! - the rest run on a worker thread.
//!
//! A parked fiber is like a thread that blocks every signal: handlers run, and its call goes on. These functions are never
//! in a handler, so they may allocate. Their pointers are the program's, and valid for the call that it made.

#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)] // The paragraph above is the contract.

pub mod children;
pub mod conditions;
mod context;
pub mod files;
mod limit;
pub mod mutexes;
pub mod once;
mod retry;
pub mod rwlocks;
pub mod semaphores;
pub mod sockets;
pub mod stdio;
mod stdio_locks;
pub mod waits;

pub use context::{AT_ONCE, before_close, hooks, is_possible, on_worker, park, within_libc};
pub use limit::Limit;

/// Prepares this thread for redirection through its runtime's hooks.
pub fn attach(hooks: &'static crate::abi::Hooks) {
    stdio_locks::find_list_lock();
    context::set_hooks(hooks);
}
