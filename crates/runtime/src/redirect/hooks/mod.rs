//! The hooks through which the preloaded library parks a fiber.

mod closing;
mod mutexes;

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use libc::{iovec, pollfd, sockaddr, socklen_t};
use rustix::event::PollFlags;
use tollfree_fiber as fiber;
use tollfree_fiber::host::{Host, Job};
use tollfree_socket::WaitRequest;
use tollfree_sys::Errno;
use tollfree_sys::clock::Nanos;
use tollfree_sys::fd::borrow;

use self::closing::{parked_on, waiting_for};
use crate::io::{self as calls, Locks, Position};
use crate::reactor::{self, instant};
use crate::redirect::abi::{Hooks, MutexStep, Transfer};
use crate::sources::first_of;

/// The hooks of a runtime with these fibers.
pub const fn hooks(fibers: &'static Host) -> Hooks {
    Hooks {
        sets: redirected,
        before_close,
        closes,
        mutex,
        transfer,
        accept,
        ready,
        wait,
        work,
        futex,
        shielded,
        is_exiting,
        fibers,
    }
}

/// Runs a hook. Siblings share the thread's `errno`, and the runtime's own calls must not be redirected in their turn.
#[inline]
fn hook(body: impl FnOnce() -> io::Result<usize>) -> isize {
    // SAFETY: the thread's `errno` lasts as long as the thread, which a fiber never leaves.
    let (errno, sets) = (unsafe { *libc::__errno_location() }, fiber::replace_redirected(0));
    let outcome = body().map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM));
    fiber::replace_redirected(sets);
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    tollfree_sys::encode(outcome)
}

/// A fiber that calls `exit` drops its thread's thread-locals, and then flushes stdio. It must not park after that.
struct EndsRedirection;

impl Drop for EndsRedirection {
    fn drop(&mut self) {
        fiber::replace_redirected(0);
    }
}

/// The first call on a thread starts to watch for that.
pub extern "C" fn is_exiting() -> bool {
    thread_local!(static AT_EXIT: EndsRedirection = const { EndsRedirection });
    AT_EXIT.try_with(|_| ()).is_err()
}

extern "C" fn redirected() -> u32 {
    fiber::redirected()
}

extern "C" fn before_close(first: c_uint, last: c_uint) {
    crate::client::flush();
    reactor::take_in_events();
    closing::before_close(first as usize..=last as usize);
}

extern "C" fn closes(fd: RawFd) -> u32 {
    closing::closes(fd)
}

// Each hook below is given pointers that are valid as `Hooks` says, and descriptors that the kernel will judge.

unsafe extern "C" fn mutex(step: MutexStep, mutex: *mut libc::pthread_mutex_t, timeout: u64) -> bool {
    // SAFETY: the thread's `errno` lasts as long as the thread. The program's mutex is valid for the call that it is making.
    unsafe {
        let errno = *libc::__errno_location();
        let may_go_on = (*mutex.cast::<mutexes::Mutex>()).step(step, timeout);
        *libc::__errno_location() = errno;
        may_go_on
    }
}

unsafe extern "C" fn transfer(kind: Transfer, fd: RawFd, parts: *const iovec, count: usize, limit: u64) -> isize {
    // SAFETY: the descriptor is that of the program's call.
    let fd = unsafe { borrow(fd) };
    let position = if limit == u64::MAX { Position::Cursor } else { Position::At(limit) };
    // SAFETY: the library passes only a list that it has checked and that has some bytes, so neither the list nor a
    // lone part is null. Both kinds of slice are laid out as an `iovec`. A longer list goes to the kernel unread.
    let (to, from) = unsafe {
        (|| ptr::read(parts.cast::<IoSliceMut<'_>>()), slice::from_raw_parts(parts.cast::<IoSlice<'_>>(), count))
    };
    // SAFETY: as above.
    let all =
        || (0..count).map(|index| unsafe { ptr::read(parts.add(index).cast::<IoSliceMut<'_>>()) }).collect::<Vec<_>>();
    let call = || match (kind, count) {
        (Transfer::Receive, 1) => calls::recv(fd, &mut to(), rustix::net::RecvFlags::empty(), instant(limit)),
        (Transfer::Receive, _) => calls::recv_vectored(fd, &mut all(), instant(limit)),
        (Transfer::Send, 1) => calls::send(fd, &from[0], instant(limit)),
        (Transfer::Send, _) => calls::send_vectored(fd, from, instant(limit)),
        (Transfer::ReceiveDatagram, _) => calls::recv_redirected_datagram(fd, &mut all(), instant(limit)),
        (Transfer::SendDatagram, _) => calls::send_redirected_datagram(fd, from, instant(limit)),
        (Transfer::Read, 1) => calls::read(fd, &mut [to()], position, Locks::Unknown),
        (Transfer::Read, _) => calls::read(fd, &mut all(), position, Locks::Unknown),
        (Transfer::Write, _) => calls::write(fd, from, position, Locks::Unknown),
    };
    // A call on a disk ends by itself.
    hook(|| if matches!(kind, Transfer::Read | Transfer::Write) { call() } else { parked_on(fd.as_raw_fd(), call) })
}

unsafe extern "C" fn accept(fd: RawFd, name: *mut sockaddr, length: *mut socklen_t, deadline: Nanos) -> isize {
    hook(|| {
        // SAFETY: the descriptor is that of the program's call.
        let listener = unsafe { borrow(fd) };
        let (socket, peer) = parked_on(fd, || calls::accept_blocking(listener, instant(deadline)))?;
        if let Some(peer) = peer.filter(|_| !name.is_null()) {
            // SAFETY: the caller's `length` says how much room there is at `name`.
            unsafe {
                let room = length.replace(peer.addr_len()).min(peer.addr_len());
                name.cast::<u8>().copy_from_nonoverlapping(peer.as_ptr().cast(), room as usize);
            }
        }
        Ok(socket.into_raw_fd() as usize)
    })
}

unsafe extern "C" fn ready(entries: *const pollfd, count: usize, deadline: Nanos) -> isize {
    // SAFETY: the caller has this many entries.
    let entries = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(entries, count) } };
    let wait = |entry: pollfd, until| {
        let events = PollFlags::from_bits_retain(entry.events as u16);
        // SAFETY: the descriptor is one of the program's call.
        let fd = unsafe { borrow(entry.fd) };
        waiting_for(entry.fd, || calls::wait_for_redirected(fd, events, until))
    };
    hook(|| {
        let (until, open) = (instant(deadline), || entries.iter().copied().filter(|entry| entry.fd >= 0));
        let any = match open().next() {
            None if until.is_some_and(|until| until <= Instant::now()) => {
                // A loop of very short sleeps is a wait for a sibling.
                fiber::yield_now();
                fiber::interrupted().map(|()| false)?
            }
            Some(entry) if open().nth(1).is_none() => wait(entry, until)?,
            None => fiber::sleep(until.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())))
                .map(|()| false)?,
            // A fiber for each entry puts all their calls in one batch.
            Some(_) => {
                let any = &Cell::new(false);
                let note = |outcome: io::Result<bool>| {
                    if outcome.as_ref().is_err_and(calls::is_interrupt) {
                        return outcome.map(drop);
                    }
                    any.set(any.get() || outcome.unwrap_or(true));
                    Ok(())
                };
                first_of(open().map(|entry| move || note(wait(entry, until)))).map(|()| any.get())?
            }
        };
        if any { Ok(0) } else { Err(Errno::AGAIN.into()) }
    })
}

extern "C" fn wait(request: &mut WaitRequest<'_>) -> isize {
    hook(|| waiting_for(request.socket, || Ok(reactor::wait(request).map(|()| 0)?)))
}

pub unsafe extern "C" fn work(function: Job, argument: *mut c_void) {
    let argument = argument as usize;
    hook(|| {
        // SAFETY: the caller answers for the function, and is parked until it has returned.
        crate::call::blocking(move || unsafe { function(argument as *mut c_void) });
        Ok(0)
    });
}

unsafe extern "C" fn futex(word: *const AtomicU32, expected: u32, is_shared: bool, deadline: Nanos) -> isize {
    // SAFETY: the word is part of the object that the program's call waits for.
    hook(|| crate::futex::wait(unsafe { &*word }, expected, is_shared, instant(deadline)).map(|()| 0))
}

unsafe extern "C" fn shielded(function: Job, argument: *mut c_void) {
    // SAFETY: the caller answers for the function.
    fiber::shielded(|| unsafe { function(argument) });
}

/// [`Host::ready`].
pub unsafe extern "C" fn ready_for_guest(fd: RawFd, events: u16, deadline: Nanos) -> isize {
    // SAFETY: the caller keeps the descriptor open.
    let (fd, events) = (unsafe { borrow(fd) }, PollFlags::from_bits_retain(events));
    hook(|| calls::wait_for_any_kind(fd, events, instant(deadline)).map(usize::from))
}
