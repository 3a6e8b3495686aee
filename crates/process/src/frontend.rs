//! How calls reach this crate, and what a call on a socket makes of that.

use core::cell::Cell;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;

use libc::{msghdr, pollfd, timespec};
use tollfree_socket::{Caller, InFlight, Signals, ThreadState, WaitRequest};
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::{Errno, Kernel, RawFd, Result};

use crate::socket::slot::{Locked, Socket};
use crate::table::{self, Entry};
use crate::{counters, thread};

/// The classes of call that a fiber can ask to be parked in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Reads and writes.
    Sockets,
    /// `poll`, `select` and epoll.
    Waits,
}

/// One way in which a program's calls arrive. The defaults suit one that has neither cancellation nor fibers.
pub trait Frontend {
    /// Sleeps in the kernel, as a cancellation point. `mask` is the first word of a signal set.
    fn ppoll(entries: &mut [pollfd], timeout: Option<&timespec>, mask: Option<&u64>) -> Result<usize>;

    /// Sends as the program would.
    unsafe fn sendmsg(fd: RawFd, message: &msghdr, flags: i32) -> Result<usize>;

    /// Makes a call that may never enter the kernel a cancellation point all the same.
    #[inline(always)]
    fn cancellation_point() {}

    /// Runs `body`. If the thread is cancelled in it, or a signal handler jumps out of it, `undo` runs instead of the rest.
    ///
    /// Neither closure, nor anything alive in `body` outside a critical section, may have a destructor.
    #[inline(always)]
    fn with_cleanup<S, T>(state: &mut S, _undo: impl Fn(&mut S), body: impl FnOnce(&mut S) -> T) -> T {
        body(state)
    }

    /// Whether the caller is a fiber that parks in calls of this class. No signal interrupts those.
    #[inline(always)]
    fn parks(_class: Class) -> bool {
        false
    }

    /// Such a fiber's form of `ppoll`.
    fn park_in_poll(_entries: &mut [pollfd], _deadline: Nanos, _mask: Option<&u64>) -> Result<usize> {
        Err(Errno::NOSYS)
    }

    /// Such a fiber's wait for a ring.
    fn park(_request: &mut WaitRequest<'_>) -> Result<()> {
        Err(Errno::NOSYS)
    }

    /// Whether the code that is setting up an io_uring may be libuv's. `caller` is the call's third argument, which the
    /// kernel ignores.
    fn holds_libuv(_caller: usize) -> bool {
        false
    }

    /// Whether a wait that must not sleep may report nothing on the strength of a recent answer of the kernel's.
    #[inline(always)]
    fn polls_constantly() -> bool {
        false
    }

    /// Comes before each read and write, so that a fiber that never has to wait can let others run.
    #[inline(always)]
    fn cooperate(_fd: RawFd, _flags: i32) -> Result<()> {
        Ok(())
    }
}

/// The handlers that have run on this thread, unless the call parks.
#[inline]
pub fn signals<F: Frontend>(class: Class) -> Signals {
    if F::parks(class) { Signals::default() } else { thread::current().signals() }
}

/// Whether a handler has run `since` that would have ended a wait under this mask. One that the mask blocks counts as
/// having come before the wait.
pub fn is_interrupted<F: Frontend>(since: Signals, mask: Option<&u64>) -> bool {
    let is_blocked = |mask: &u64| mask >> (thread::current().last_signal.load(Relaxed) - 1) & 1 != 0;
    signals::<F>(Class::Waits) != since && !mask.is_some_and(is_blocked)
}

/// Polls until a deadline, outside a critical section. A fiber parks instead, if it does so in the call's class.
pub fn sleep<F: Frontend>(
    class: Option<Class>,
    entries: &mut [pollfd],
    deadline: Nanos,
    mask: Option<&u64>,
) -> Result<usize> {
    let timeout = clock::remaining(deadline);
    match class {
        _ if deadline == 0 => F::ppoll(entries, timeout.as_ref(), mask),
        Some(class) if F::parks(class) => F::park_in_poll(entries, deadline, mask),
        _ => counters::trace_sleep(|| F::ppoll(entries, timeout.as_ref(), mask)),
    }
}

/// A number in a call, and the socket that it named when the call last looked.
pub struct Descriptor {
    pub fd: RawFd,
    socket: Cell<Option<&'static Socket>>,
}

impl Descriptor {
    #[inline(always)]
    pub fn new(fd: RawFd) -> Self {
        Self { fd, socket: Cell::new(None) }
    }

    /// Locks the socket that the number names, or the same one `again`.
    #[inline(always)]
    pub fn lock(&self, again: bool) -> Option<Locked> {
        let mut locked = if again { self.socket.get()?.lock() } else { Socket::lock_number(self.fd)? }.for_call();
        self.socket.set(Some(locked.socket()));
        // What the call does outside the lock, it does by its own number: another copy could be closed meanwhile.
        if !again || table::get(self.fd) == Entry::of(locked.socket()) {
            // SAFETY: the number names this socket, and closing it goes through `Locked::drop_number`.
            unsafe { locked.holder().set_socket(self.fd) };
        }
        Some(locked)
    }
}

/// A read or write on a socket in the table.
pub struct Call<F>(Descriptor, PhantomData<F>);

impl<F: Frontend> Call<F> {
    /// Begins one, if this thread may use the table.
    #[inline(always)]
    pub fn begin(fd: RawFd) -> Option<Self> {
        if !thread::current().may_use_table() {
            return None;
        }
        F::cancellation_point();
        Some(Self(Descriptor::new(fd), PhantomData))
    }
}

// SAFETY: these are the real calls.
unsafe impl<F> Kernel for Call<F> {}

impl<F: Frontend> Caller for Call<F> {
    type Guard = Locked;

    #[inline(always)]
    fn lock(&self, again: bool) -> Option<Locked> {
        self.0.lock(again)
    }

    fn still_names(&self, guard: &Locked) -> bool {
        table::get(self.0.fd) == Entry::of(guard.socket())
    }

    #[inline(always)]
    fn thread(&self) -> &ThreadState {
        thread::current().state()
    }

    #[inline(always)]
    fn critical<T>(&self, body: impl FnOnce() -> T) -> T {
        // `begin` has found that this is no nested section.
        thread::current().enter();
        let result = body();
        thread::current().leave();
        result
    }

    #[inline(always)]
    fn give_way(&self) -> bool {
        thread::current().deliver_signals()
    }

    #[inline(always)]
    fn signals(&self) -> Signals {
        signals::<F>(Class::Sockets)
    }

    #[inline(always)]
    fn with_cleanup<T>(
        &self,
        call: &mut InFlight,
        undo: fn(&Self, &mut InFlight),
        body: impl FnOnce(&mut InFlight) -> T,
    ) -> T {
        F::with_cleanup(call, |call| undo(self, call), body)
    }

    fn sleep(&self, entries: &mut [pollfd], deadline: Nanos, since: Signals, blocks: bool) -> Result<usize> {
        // A call that does not block may be made under a lock, so it must not park.
        let class = blocks.then_some(Class::Sockets);
        thread::current().outside(|| {
            if self.signals() == since { sleep::<F>(class, entries, deadline, None) } else { Err(Errno::INTR) }
        })
    }

    #[inline(always)]
    fn parks(&self) -> bool {
        F::parks(Class::Sockets)
    }

    fn park(&self, request: &mut WaitRequest<'_>) -> Result<()> {
        thread::current().outside(|| F::park(request))
    }

    #[inline(always)]
    fn before_kernel_write(&self) {
        thread::current().invalidate_poll_cache();
    }
}
