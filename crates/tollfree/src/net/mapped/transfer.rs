//! A read or write by a thread or a fiber, as a caller of [`tollfree_socket`]. `direct` is the same call through the kernel.

#![allow(unsafe_code)] // Buffers are lent as raw vectors.

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use libc::pollfd;
use tollfree_fiber as fiber;
use tollfree_runtime::io::{self as calls, Control};
use tollfree_runtime::reactor::{self, THREAD, instant};
use tollfree_socket::buffers::{Message, Source, Vectors, vector};
use tollfree_socket::recv::Received;
use tollfree_socket::{Caller, Direction, Guard, Signals, ThreadState, WaitRequest, recv, send};
use tollfree_sys::clock::{NEVER, Nanos};
use tollfree_sys::{Errno, Kernel, Result, events, fd};

use super::stream::{Locked, Stream};

const MOST_BUFFERS: usize = libc::UIO_MAXIOV as usize;

/// A stream, and the descriptor of the handle that a call is made on.
pub type Target<'a> = (&'a Arc<Stream>, BorrowedFd<'a>);

#[inline]
pub fn read(
    target: Target<'_>,
    buffers: &mut [IoSliceMut<'_>],
    flags: i32,
    until: Option<Instant>,
    direct: impl FnOnce(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
) -> io::Result<usize> {
    let (count, list) = (buffers.len().min(MOST_BUFFERS), &raw mut *buffers);
    // SAFETY: an `IoSliceMut` is laid out as an `iovec`. The sink is not used once `direct` has the buffers.
    let (sink, direct) = unsafe { (Message::new(list.cast(), count, 0, (ptr::null_mut(), 0)), || direct(&mut *list)) };
    if time_left(until) > 0 {
        target.0.before_blocking_read(target.1);
    }
    Call::run(target, Direction::In, until, |call| {
        recv::recv(call, &mut sink.ok_or(Errno::INVAL)?, flags, || call.keep_error(direct())).result()
    })
}

#[inline]
pub fn write(
    target: Target<'_>,
    buffers: &[IoSlice<'_>],
    until: Option<Instant>,
    direct: impl Fn() -> io::Result<usize>,
) -> io::Result<usize> {
    // SAFETY: an `IoSlice` is laid out as an `iovec`, and the buffers are borrowed for as long as the source is used.
    let source = unsafe { Vectors::new(buffers.as_ptr().cast(), buffers.len().min(MOST_BUFFERS)) };
    Call::run(target, Direction::Out, until, |call| {
        let (source, direct) = (source.ok_or(Errno::INVAL)?, || call.keep_error(direct()));
        match source.size() {
            0 => send::send_through_kernel(call, 0, 0, direct),
            size if target.0.was_promoted() && send::try_send(call, &source) => Ok(size),
            // A write that has moved some bytes ends there, so the rest is always the whole.
            _ => send::send(call, &source, 0, direct, |_, _, _| direct()),
        }
    })
}

pub fn write_through_kernel(target: Target<'_>, direct: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    Call::run(target, Direction::Out, None, |call| {
        send::send_through_kernel(call, usize::MAX, 0, || call.keep_error(direct()))
    })
}

pub fn read_with_control(
    target: Target<'_>,
    buffer: &mut [u8],
    control: &mut Control,
    until: Option<Instant>,
) -> io::Result<usize> {
    let (buffer, control, flags) = (&raw mut *buffer, &raw mut *control, libc::MSG_CMSG_CLOEXEC);
    let part = vector(buffer.cast(), buffer.len());
    target.0.before_blocking_read(target.1);
    // SAFETY: both buffers are borrowed for the call, and the sink is not used once `direct` has them.
    Call::run(target, Direction::In, until, |call| unsafe {
        let mut sink = Message::new(&part, 1, flags, (*control).room()).ok_or(Errno::INVAL)?;
        let direct = || call.keep_error(calls::recv_with_control(target.1, &mut *buffer, &mut *control, until));
        let received = recv::recv(call, &mut sink, flags, direct);
        if matches!(received, Received::Emulated(_)) {
            ((*control).length, (*control).is_truncated) = (sink.control_length, sink.control_truncated);
        }
        received.result()
    })
}

/// Peeks at a byte. `in_kernel` answers in place of the kernel's own peek, which would take the socket's error.
pub fn is_readable(
    target: Target<'_>,
    may_wait: bool,
    in_kernel: impl FnOnce() -> io::Result<bool>,
) -> io::Result<bool> {
    let (wait, until) = if may_wait { (0, None) } else { (libc::MSG_DONTWAIT, Some(Instant::now())) };
    let direct = |_: &mut [IoSliceMut<'_>]| if in_kernel()? { Ok(1) } else { Err(Errno::AGAIN.into()) };
    match read(target, &mut [IoSliceMut::new(&mut [0])], libc::MSG_PEEK | wait, until, direct) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Err(error) if calls::is_interrupt(&error) => Err(error),
        Err(error) => {
            // It is the next read's.
            target.0.lock(target.1).connection().defer(Errno::from_io_error(&error).unwrap_or(Errno::IO));
            Ok(true)
        }
    }
}

struct Call<'a> {
    target: Target<'a>,
    direction: Direction,
    until: Option<Instant>,
    thread: &'a ThreadState,
    /// What the kernel's call failed with, which may say more than a number.
    error: Cell<Option<io::Error>>,
}

impl Call<'_> {
    #[inline]
    fn run(
        target: Target<'_>,
        direction: Direction,
        until: Option<Instant>,
        body: impl FnOnce(&Call<'_>) -> Result<usize>,
    ) -> io::Result<usize> {
        fiber::interrupted()?;
        let outcome = THREAD.with(|thread| {
            let call = Call { target, direction, until, thread, error: Cell::new(None) };
            body(&call).map_err(|error| call.error.take().unwrap_or(error.into()))
        });
        fiber::cooperate();
        outcome
    }

    fn keep_error(&self, outcome: io::Result<usize>) -> Result<usize> {
        outcome.map_err(|error| {
            let number = Errno::from_io_error(&error).unwrap_or(Errno::IO);
            self.error.set(Some(error));
            number
        })
    }
}

fn time_left(until: Option<Instant>) -> Nanos {
    until.map_or(NEVER, |until| until.saturating_duration_since(Instant::now()).as_nanos().try_into().unwrap_or(NEVER))
}

// SAFETY: these are the real calls.
unsafe impl Kernel for Call<'_> {}

impl<'a> Caller for Call<'a> {
    type Guard = Locked<'a>;

    const PARTIAL_WRITES: bool = true;

    #[inline]
    fn lock(&self, _: bool) -> Option<Locked<'a>> {
        Some(self.target.0.lock(self.target.1))
    }

    fn thread(&self) -> &ThreadState {
        self.thread
    }

    /// The reader that a writer waits for may be a sibling, or have a sibling to wake it.
    fn give_way(&self) -> bool {
        let has_siblings = self.direction == Direction::Out && self.parks() && tollfree_runtime::others_ready();
        has_siblings.then(fiber::yield_now).is_some()
    }

    fn timeout(&self, _: &mut Locked<'a>, _: Direction) -> Option<Nanos> {
        Some(time_left(self.until))
    }

    /// A fiber gets here only with one entry that asks for anything: the doorbell, or a socket whose rings are gone.
    fn sleep(&self, entries: &mut [pollfd], deadline: Nanos, _: Signals, _: bool) -> Result<usize> {
        fiber::interrupted()?;
        let until = fiber::earlier(instant(deadline), fiber::deadline());
        let wanted = [0, 1].map(|at| entries.get(at).map_or((-1, 0), |entry| (entry.fd, events::requested(entry))));
        let timeout = if self.parks() { 0 } else { time_left(fiber::earlier(until, fiber::blocks_until())) };
        match wanted[0] {
            _ if !self.parks() => {}
            (_, 0) => fiber::park(until),
            // SAFETY: the call in flight keeps the descriptor open. A failure only ends the sleep early.
            (number, _) => _ = tollfree_runtime::wait_readable(unsafe { fd::borrow(number) }, until),
        }
        entries.iter_mut().zip(self.poll(wanted, timeout)).for_each(|(entry, events)| entry.revents = events as i16);
        Ok(entries.len())
    }

    #[inline]
    fn parks(&self) -> bool {
        fiber::on_fiber() && fiber::may_switch()
    }

    fn park(&self, request: &mut WaitRequest<'_>) -> Result<()> {
        reactor::wait(request)
    }
}
