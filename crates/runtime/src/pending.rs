//! A fiber's wait for the result of its one call. The pool knows the call by the fiber's number, and delivers a count
//! or a negated error number, exactly once.
//!
//! ```text
//!   queued or in flight --- result ---------------------------------------> done
//!            '--- cancel, deadline or time-out ---> cancelled --- result ---^
//! ```
//!
//! There is no other way out, so the fiber never leaves before the pool has let go. A cancelled call that still
//! succeeded is reported as the success that it was.

#![allow(unsafe_code)] // A result lets the fiber leave, and free what its call borrows.

use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use tollfree_fiber::{self as fiber, FiberId};

/// The call's own time limit was reached. No call that is made here fails with this code by itself.
pub const EXPIRED: Errno = Errno::TIME;

/// What a fiber holds in place of a result. It says where the call is, in case an io_uring has to be abandoned.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum PendingIn {
    /// In an io_uring, where it only waits for a socket's readiness.
    UringSocket = i32::MIN,
    /// In an io_uring, where a kernel thread or a device may be working on it.
    UringFile,
    /// With a worker, or in an epoll set.
    Other,
}

/// A request to cancel can miss a call that is moving between the kernel's queues, so it is repeated.
const CANCEL_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct PendingCall {
    pub fiber: FiberId,
}

impl PendingCall {
    /// Marks the calling fiber as having a call pending.
    ///
    /// # Safety
    ///
    /// A fiber has room for one result. So until this call has its result or is withdrawn, the fiber must run no code
    /// that could start another.
    #[inline(always)]
    pub unsafe fn new(pending: PendingIn) -> Self {
        // SAFETY: whoever made the fiber's last `PendingCall` promised that it would be over by now.
        unsafe { fiber::set_delivered(pending as i32) };
        Self { fiber: fiber::current_id().expect("only a fiber queues calls") }
    }

    /// Ends a call that the fiber itself has taken back before it did anything.
    ///
    /// # Safety
    ///
    /// No pool may still hold the call.
    pub unsafe fn withdrawn(self) {
        // SAFETY: the caller's promise.
        unsafe { fiber::set_delivered(-libc::ECANCELED) };
    }

    #[inline(always)]
    fn result(self) -> Option<Result<usize>> {
        match fiber::delivered()? {
            count @ 0.. => Some(Ok(count as usize)),
            pending if pending <= PendingIn::Other as i32 => None,
            error => Some(Err(Errno::from_raw_os_error(-error))),
        }
    }

    /// Parks until the result is in. If the fiber should stop first, `cancel` asks the pool to hurry.
    #[inline(always)]
    pub fn wait(self, until: Option<Instant>, cancel: impl Fn()) -> Result<usize> {
        fiber::park(fiber::earlier(until, fiber::deadline()));
        match fiber::delivered() {
            Some(count @ 0..) => Ok(count as usize),
            _ => self.wait_longer(until, cancel),
        }
    }

    #[cold]
    #[inline(never)]
    fn wait_longer(self, until: Option<Instant>, cancel: impl Fn()) -> Result<usize> {
        let reason = loop {
            if let Some(result) = self.result() {
                return result;
            }
            if let Err(reason) = should_stop(until) {
                break reason;
            }
            fiber::park(fiber::earlier(until, fiber::deadline()));
        };
        loop {
            cancel();
            if self.result().is_none() {
                fiber::park(Some(Instant::now() + CANCEL_RETRY));
            }
            match self.result() {
                Some(Err(Errno::CANCELED | Errno::INTR)) => return Err(reason),
                Some(result) => return result,
                None => {}
            }
        }
    }

    /// Parks until the result is in, whatever happens.
    pub fn wait_uninterruptibly(self) {
        while self.result().is_none() {
            fiber::park(None);
        }
    }
}

/// Fails if the caller is cancelled, or has reached its deadline or `until`.
pub fn should_stop(until: Option<Instant>) -> Result<()> {
    fiber::interrupted()?;
    if until.is_some_and(|until| until <= Instant::now()) { Err(EXPIRED) } else { Ok(()) }
}
