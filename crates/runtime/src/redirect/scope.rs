//! Switching redirection on for a fiber.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::BitOr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::{io, mem};

use tollfree_fiber as fiber;

use crate::redirect::abi::{SYMBOL, Services, sets};
use crate::redirect::hooks::HOOKS;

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
    crate::client::watch_for_stalls();
    Ok(Redirected { fiber: fiber::current_id(), earlier: fiber::replace_redirected(sets.0), not_send: PhantomData })
}

/// Takes a descriptor away from the preloaded library, if there is one and it has it.
pub fn take_over(fd: BorrowedFd<'_>) {
    // SAFETY: the descriptor is open, and stays so.
    services().inspect(|services| unsafe { (services.release)(fd.as_raw_fd()) });
}

fn services() -> Option<&'static Services> {
    static SERVICES: OnceLock<Option<&'static Services>> = OnceLock::new();
    // SAFETY: the name is a C string, and whatever defines it is a function of this type, by the version in the name.
    *SERVICES.get_or_init(|| unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, SYMBOL.as_ptr());
        Some(mem::transmute::<*mut c_void, Option<extern "C" fn() -> &'static Services>>(symbol)?())
    })
}
