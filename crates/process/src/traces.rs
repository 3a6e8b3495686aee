//! What a child that runs on its parent's memory, as after `vfork`, leaves behind there.

use core::cell::Cell;

use tollfree_startup::Leftover;

use crate::thread;

/// All zeros is nothing.
pub struct Traces {
    /// It has installed a seccomp filter, which its parent is not under.
    pub is_confined: Cell<bool>,
    pub start: Leftover,
}

// SAFETY: zeros are valid in each field, and cells cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_traces": pub fn traces() -> Traces
}

/// Clears up after the last child that ran on this thread's memory.
pub fn clear_traces() {
    traces().start.release();
    // A confined child may have children of its own.
    if traces().is_confined.get() && !thread::current().is_vfork_child() {
        traces().is_confined.set(false);
    }
}
