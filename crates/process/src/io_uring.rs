//! A program's own io_uring, whose requests no wrapper sees.
//!
//! The first submission sends the whole process back to the kernel. libuv, and so Node and uvloop, would always meet
//! that: it batches its `epoll_ctl` calls through a ring. It does as well without one, so it is told that the kernel has
//! no io_uring, as under Docker's default profile.

use tollfree_observe::Reason;
use tollfree_sys::{Errno, Result};

use crate::{lifecycle, platform};

const IORING_SETUP_SQPOLL: u32 = 2;

/// Call this before `io_uring_setup`. `parameters` starts with the sizes of the two queues, and the flags.
pub fn before_setup(entries: u32, parameters: [u32; 3], holds_libuv: impl FnOnce() -> bool) -> Result<()> {
    let polled = parameters[2] & IORING_SETUP_SQPOLL != 0;
    // libuv has one ring for epoll, and before 1.49 a polled one for files. It is often linked into a larger program,
    // whose other rings are not its own.
    if entries == if polled { 64 } else { 256 } && platform::is_active() && holds_libuv() {
        return Err(Errno::NOSYS);
    }
    // A kernel thread takes a polled ring's requests, so it submits with no call at all.
    if polled { before_submission() } else { Ok(()) }
}

/// Call this before anything is submitted, which can name any socket.
pub fn before_submission() -> Result<()> {
    lifecycle::stop(Reason::IoUring)
}
