//! A program's own io_uring, whose requests no wrapper sees.
//!
//! The first submission sends the whole process back to the kernel. libuv, and so Node and uvloop, would always meet
//! that: it batches its `epoll_ctl` calls through a ring. It does as well without one, so it is told that the kernel has
//! no io_uring, as under Docker's default profile.

use tollfree_process::platform;
use tollfree_trap::Object;

const IORING_SETUP_SQPOLL: u32 = 2;

/// What to do about a call to `io_uring_setup`.
pub enum Setup {
    Allow,
    /// The ring is libuv's.
    Refuse,
    /// A kernel thread will take its requests, so it submits with no call at all.
    Polled,
}

/// `parameters` starts with the sizes of the two queues, and the flags. `caller` is an address in the calling code.
pub fn judge_setup(entries: u32, parameters: &[u32; 3], caller: usize) -> Setup {
    let polled = parameters[2] & IORING_SETUP_SQPOLL != 0;
    // libuv has one ring for epoll, and before 1.49 a polled one for files. It is often linked into a larger program,
    // whose other rings are not its own.
    let like_libuv = entries == if polled { 64 } else { 256 };
    let holds_libuv = || Object::find(|object| object.contains(caller).then(|| object.defines(c"uv_loop_init")));
    if like_libuv && platform::is_active() && holds_libuv() == Some(true) {
        Setup::Refuse
    } else if polled {
        Setup::Polled
    } else {
        Setup::Allow
    }
}
