//! Switching redirection on for a fiber.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ops::BitOr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::{io, mem};

use tollfree_fiber as fiber;
use tollfree_fiber::host::{Host, caller_id, host};

use crate::client::Client;
use crate::redirect::abi::{HOST_SYMBOL, Hooks, SYMBOL, Services, sets};
use crate::redirect::hooks::{hooks, is_exiting, ready_for_guest, work};

static HOST: Host = fiber::own_host(ready_for_guest, work, redirect_for_guest);
static HOOKS: Hooks = hooks(&HOST);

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
    /// The reads and writes beneath `fread`, `fprintf` and the rest of stdio, also on the standard streams.
    pub const STDIO: Self = Self(sets::STDIO);
    /// `waitpid` and its variants, `system` and `pclose`.
    pub const CHILDREN: Self = Self(sets::CHILDREN);
    /// Waits for a condition variable, a semaphore, or a mutex that another thread holds.
    pub const LOCKS: Self = Self(sets::LOCKS);
    /// All of these.
    pub const ALL: Self = Self(u8::MAX as u32);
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
        if caller_id() == self.fiber {
            match host() {
                Some(host) => _ = (host.redirect)(self.earlier),
                None => _ = fiber::replace_redirected(self.earlier),
            }
        }
    }
}

/// Makes the calling fiber's ordinary libc calls park it instead of blocking its thread, so that a library that was
/// written for threads can run on fibers. Other fibers and threads are not affected, and nor are descriptors 0 to 2
/// outside stdio. [`Group::redirect`](crate::Group::redirect) does this for every fiber.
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
    let Some(caller) = caller_id() else {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "only a fiber's calls can be redirected"));
    };
    let earlier = host().map_or_else(|| redirect_for_guest(sets.0), |host| (host.redirect)(sets.0));
    Ok(Redirected {
        fiber: Some(caller),
        earlier: earlier.try_into().map_err(|_| not_loaded())?,
        not_send: PhantomData,
    })
}

/// [`Host::redirect`].
extern "C" fn redirect_for_guest(sets: u32) -> isize {
    if sets != 0 && !attach() {
        return -libc::ENOTSUP as isize;
    }
    crate::client::watch_for_stalls();
    fiber::replace_redirected(sets) as isize
}

/// Prepares the calling thread's new client, whose fibers are all to start with these sets redirected.
pub(crate) fn set_up(client: &mut Client, sets: Sets) -> io::Result<()> {
    type SetHost = extern "C" fn(&'static Host);
    static SET_HOST: OnceLock<Option<SetHost>> = OnceLock::new();
    // SAFETY: whatever defines the name is a function of this type, by the version in the name.
    let find = || unsafe { mem::transmute::<*mut c_void, Option<SetHost>>(look_up(HOST_SYMBOL)) };
    if let Some(set_host) = SET_HOST.get_or_init(find) {
        set_host(&HOST);
    }
    if sets != Sets::NONE {
        attach().then_some(()).ok_or_else(not_loaded)?;
        client.scheduler.redirected = sets.0 as u8;
        client.row.iter().for_each(|row| row.watch_for_stalls());
    }
    Ok(())
}

/// Gives the library this thread's hooks. Returns whether libc's calls come to it.
fn attach() -> bool {
    !is_exiting() && services().is_some_and(|services| (services.attach)(&HOOKS))
}

fn not_loaded() -> io::Error {
    let problem = "calls cannot be redirected, because libtollfree.so is not loaded ahead of libc or is of another \
        version: start the program with 'tollfree run --', or link it with -ltollfree";
    io::Error::new(io::ErrorKind::Unsupported, problem)
}

/// Takes a descriptor away from the preloaded library, if there is one and it has it.
pub fn take_over(fd: BorrowedFd<'_>) {
    // SAFETY: the descriptor is open, and stays so.
    services().inspect(|services| unsafe { (services.release)(fd.as_raw_fd()) });
}

/// Whether `libtollfree.so` is in the process.
pub(crate) fn is_library_loaded() -> bool {
    services().is_some()
}

fn services() -> Option<&'static Services> {
    static SERVICES: OnceLock<Option<&'static Services>> = OnceLock::new();
    // SAFETY: whatever defines the name is a function of this type, by the version in the name.
    *SERVICES.get_or_init(|| unsafe {
        Some(mem::transmute::<*mut c_void, Option<extern "C" fn() -> &'static Services>>(look_up(SYMBOL))?())
    })
}

fn look_up(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}
