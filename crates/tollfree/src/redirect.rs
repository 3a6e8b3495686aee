//! Redirection: the switch, and the hooks through which the preloaded library parks a fiber.

#![allow(unsafe_code)] // The hooks take raw pointers from libc's callers.

mod closing;
mod mutexes;

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::ops::BitOr;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::rc::Rc;
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use libc::{iovec, pollfd, sockaddr, socklen_t};
use rustix::event::PollFlags;
use rustix::io::Errno;
use tollfree_fiber as fiber;
use tollfree_mem::clock::Nanos;
use tollfree_runtime::io::{self as calls, Locks, Position};
use tollfree_socket::host::{self, Hooks, MutexStep, Services, Transfer, Vigil, sets};
use tollfree_socket::sys::borrow;

use self::closing::{parked_on, waiting_for};
use crate::vigil::{self, instant};

/// Sets of libc's calls, to be [redirected](redirect). Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sets(u32);

impl Sets {
    /// No call.
    pub const NONE: Self = Self(0);
    /// Connecting, accepting, sending and receiving, and `read` and `write` on a socket.
    pub const SOCKETS: Self = Self(sets::SOCKETS);
    /// `poll`, `select`, `epoll_wait` and their variants.
    pub const WAITS: Self = Self(sets::WAITS);
    /// `sleep`, `usleep`, `nanosleep`, `clock_nanosleep` and `thrd_sleep`.
    pub const SLEEPS: Self = Self(sets::SLEEPS);
    /// Opening, reading, writing and syncing files, pipes and devices.
    pub const FILES: Self = Self(sets::FILES);
    /// `getaddrinfo`, `getnameinfo` and the `gethostby*_r` functions.
    pub const NAMES: Self = Self(sets::NAMES);
    /// All of these.
    pub const ALL: Self = Self(sets::SOCKETS | sets::WAITS | sets::SLEEPS | sets::FILES | sets::NAMES);
}

impl BitOr for Sets {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A scope in which calls are redirected. Dropping it gives its fiber the earlier sets back.
#[derive(Debug)]
#[must_use = "calls are redirected only until this is dropped"]
pub struct Redirected {
    fiber: Option<fiber::FiberId>,
    earlier: u32,
    not_send: PhantomData<*const ()>,
}

impl Drop for Redirected {
    fn drop(&mut self) {
        if fiber::current_id() == self.fiber {
            fiber::replace_redirected(self.earlier);
        }
    }
}

/// Makes the calling fiber's ordinary libc calls park it instead of blocking its thread, so that a library that was
/// written for threads can run on fibers. Other fibers and threads, and descriptors 0 to 2, are not affected.
///
/// Each such call becomes a point at which the fiber may wait, so the rules of [`Group::run`](crate::Group::run) apply
/// to it. In particular, if it is made under a `std` lock that a sibling then asks for, the client stalls. A sibling
/// that asks for a pthread mutex parks.
///
/// # Errors
///
/// `InvalidInput` off a fiber. `Unsupported` if `libtollfree.so` was neither preloaded, as by `tollfree run`, nor
/// linked.
pub fn redirect(sets: Sets) -> io::Result<Redirected> {
    if !fiber::on_fiber() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "only a fiber's calls can be redirected"));
    }
    if sets != Sets::NONE && !services().is_some_and(|services| (services.attach)(&HOOKS)) {
        let problem = "calls cannot be redirected, because libtollfree.so is not loaded ahead of libc or is of another \
            version: start the program with 'tollfree run --', or link it with -ltollfree";
        return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
    }
    tollfree_runtime::watch_for_stalls();
    Ok(Redirected { fiber: fiber::current_id(), earlier: fiber::replace_redirected(sets.0), not_send: PhantomData })
}

/// Takes a descriptor away from the preloaded library, if there is one and it has it.
pub(crate) fn take_over(fd: BorrowedFd<'_>) {
    services().inspect(|services| (services.release)(fd.as_raw_fd()));
}

/// Runs a closure out of the preloaded library's sight, if there is one.
pub(crate) fn unwrapped(closure: &mut dyn FnMut()) {
    match services() {
        // SAFETY: the job is the closure, which the library calls once, on this thread.
        Some(services) => host::as_job(closure, |job, argument| unsafe { (services.unwrapped)(job, argument) }),
        None => closure(),
    }
}

fn services() -> Option<&'static Services> {
    static SERVICES: OnceLock<Option<&'static Services>> = OnceLock::new();
    // SAFETY: the name is a C string, and whatever defines it is a function of this type, by the version in the name.
    *SERVICES.get_or_init(|| unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, host::SYMBOL.as_ptr());
        Some(mem::transmute::<*mut c_void, Option<extern "C" fn() -> &'static Services>>(symbol)?())
    })
}

static HOOKS: Hooks = Hooks { sets: redirected, before_close, closes, mutex, transfer, accept, ready, keep, work };

/// Runs a hook. Siblings share the thread's `errno`, and the runtime's own calls must not be redirected in their turn.
#[inline]
fn hook(body: impl FnOnce() -> io::Result<usize>) -> isize {
    // SAFETY: the thread's `errno` lasts as long as the thread, which a fiber never leaves.
    let (errno, sets) = (unsafe { *libc::__errno_location() }, fiber::replace_redirected(0));
    let outcome = body().map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM));
    fiber::replace_redirected(sets);
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    host::encode(outcome)
}

extern "C" fn redirected() -> u32 {
    fiber::redirected()
}

extern "C" fn before_close(first: c_uint, last: c_uint) {
    tollfree_runtime::flush();
    vigil::take_in_events();
    closing::before_close(first as usize..=last as usize);
}

extern "C" fn closes(fd: RawFd) -> u32 {
    closing::closes(fd)
}

// Each hook below is given pointers that are valid as `Hooks` says, and descriptors that the kernel will judge.

unsafe extern "C" fn mutex(step: MutexStep, mutex: *mut libc::pthread_mutex_t, patience: u64) -> bool {
    // SAFETY: the thread's `errno` lasts as long as the thread. The program's mutex is valid for the call that it is making.
    unsafe {
        let errno = *libc::__errno_location();
        let may_go_on = (*mutex.cast::<mutexes::Mutex>()).step(step, patience);
        *libc::__errno_location() = errno;
        may_go_on
    }
}

unsafe extern "C" fn transfer(kind: Transfer, fd: RawFd, parts: *const iovec, count: usize, limit: u64) -> isize {
    let (fd, position) = (borrow(fd), if limit == u64::MAX { Position::Cursor } else { Position::At(limit) });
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
        let (socket, peer) = parked_on(fd, || calls::accept_blocking(borrow(fd), instant(deadline)))?;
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
        waiting_for(entry.fd, || calls::wait_for_redirected(borrow(entry.fd), events, until))
    };
    hook(|| {
        let (until, open) = (instant(deadline), || entries.iter().copied().filter(|entry| entry.fd >= 0));
        let any = match open().next() {
            None if until.is_some_and(|until| until <= std::time::Instant::now()) => {
                // A loop of very short sleeps is a wait for a sibling.
                fiber::yield_now();
                fiber::interrupted().map(|()| false)?
            }
            Some(entry) if open().nth(1).is_none() => wait(entry, until)?,
            // A fiber for each entry puts all their calls in one batch.
            _ => first_of(open().map(|entry| move || drop(wait(entry, None))), until)?,
        };
        if any { Ok(0) } else { Err(Errno::AGAIN.into()) }
    })
}

/// Runs waits side by side until one ends. Returns false if `until` comes first.
fn first_of(
    waits: impl Iterator<Item = impl FnOnce() + 'static>,
    until: Option<std::time::Instant>,
) -> io::Result<bool> {
    let (caller, over, mut waiting) = (fiber::current_id(), Rc::new(Cell::new(false)), Vec::new());
    let run = || {
        for wait in waits {
            let over = over.clone();
            waiting.push(fiber::spawn(move || {
                wait();
                over.set(true);
                if let Some(caller) = caller {
                    fiber::wake(caller);
                }
            })?);
        }
        while !over.get() && until.is_none_or(|until| std::time::Instant::now() < until) {
            fiber::interrupted()?;
            fiber::park(fiber::earlier(until, fiber::deadline()));
        }
        Ok(over.get())
    };
    let outcome = run();
    // Their calls must be over before the caller can close a descriptor.
    waiting.iter().for_each(fiber::JoinHandle::cancel);
    waiting.into_iter().for_each(|wait| drop(wait.join()));
    outcome
}

unsafe extern "C" fn keep(vigil: &mut Vigil) -> isize {
    hook(|| waiting_for(vigil.socket, || Ok(vigil::keep(vigil).map(|()| 0)?)))
}

unsafe extern "C" fn work(function: host::Job, argument: *mut c_void) {
    let argument = argument as usize;
    hook(|| {
        // SAFETY: the caller answers for the function, and is parked until it has returned.
        tollfree_runtime::blocking(move || unsafe { function(argument as *mut c_void) });
        Ok(0)
    });
}
