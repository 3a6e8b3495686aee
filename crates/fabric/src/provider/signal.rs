//! Saves two system calls for each message on the tcp provider.
//!
//! That provider writes a byte to a socket for each completion, unless one is there already, in case someone sleeps on
//! the queue. The socket is in the epoll set that it polls, so its next poll reads the byte again. Out of that set, the
//! byte stays until `fi_trywait` takes it, and a sleeper who watches the socket beside the set misses nothing.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

use crate::provider::sys;

/// Takes the signal out of a new domain's set, and returns it. No manual page promises such a descriptor, so it is left
/// alone unless it is the set's only member, and is seen to behave in just that way.
///
/// # Safety
///
/// `domain` must be open, and `set` must be its completion queue's.
pub unsafe fn set_aside(domain: sys::Object, set: BorrowedFd<'_>) -> Option<RawFd> {
    let description = fs::read_to_string(format!("/proc/self/fdinfo/{}", set.as_raw_fd())).ok()?;
    let mut members = description.lines().filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next());
    let number = members.next().filter(|_| members.next().is_none())?.parse().ok()?;
    // SAFETY: it is the queue's, which is never closed.
    let signal = unsafe { BorrowedFd::borrow_raw(number) };
    // SAFETY: the domain is open.
    unsafe { sys::tollfree_shim_signal(domain) };
    let was_raised = is_readable(signal);
    // SAFETY: the domain is open.
    let may_sleep = unsafe { sys::tollfree_shim_may_sleep(domain) != 0 };
    if !may_sleep || !was_raised || is_readable(signal) {
        return None;
    }
    epoll::delete(set, signal).ok()?;
    Some(number)
}

pub fn is_readable(file: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::from_borrowed_fd(file, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
