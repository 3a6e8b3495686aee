//! The last resort for unread bytes: a process that stands between the program and the connection.
//!
//! ```text
//!   peer ==== real socket, and the ring's last bytes ====  relay  ==== substitute socket ==== every holder
//! ```
//!
//! Bytes cannot be put back into a socket from its reading end. So the holders exchange their socket for a
//! **substitute** of the same kind, and the relay copies between the two until the connection ends.
//!
//! The holder that starts the relay fetches the substitute at once. Others fetch it when they next touch the connection,
//! with a secret that only holders know. The relay keeps a copy for them for as long as any of them has the doorbell open, or, if some
//! never had the doorbell, is counted as a holder while the peer is still there.
//!
//! The substitute is made before anything is given up. If the relay dies, both sides get a reset: on TCP because its
//! sockets have a linger time of zero until it has finished, and on a Unix socket through [`guard`] and the flags that
//! the peer sees.

#![allow(unsafe_code)] // It forks without running the program's fork handlers.

mod guard;
mod isolate;
mod key;
mod process;
mod pump;
mod substitute;

use core::mem::ManuallyDrop;
use core::ptr;

use rustix::io::retry_on_intr;
use rustix::net;
use rustix::process::{Pid, WaitOptions, waitpid};
use tollfree_observe::Reason;
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

pub(crate) use self::guard::GUARD_MEMORY;
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::state::{Event, RelayKey};

impl<E: Env> Connection<'_, E> {
    pub(crate) fn start_relay(&mut self, channel: &Channel) -> Result<()> {
        let would_misname_peer = || self.kind() == Kind::Unix && !substitute::can_show_credentials(self.local.socket);
        if !self.env.may_start_relay() || would_misname_peer() {
            return Err(Errno::PERM);
        }
        let (key, listener) = (RelayKey::new(self.local.socket)?, unix::socket()?);
        net::bind(&listener, &key.address()?)?;
        net::listen(&listener, 64)?;
        // Fetching takes two descriptors, and it will be too late to find that there are none.
        drop(unix::socket()?);
        self.ask_kernel(channel, self.env.now());
        // Relatives share the original, so the relay would see it change after the fork.
        let shared = *self.shared;
        // SAFETY: the relay is a process of its own. It discards the heap, so it needs these copies on its stack, and
        // never drops the channel's.
        let run = |pair| unsafe {
            process::run(shared, self.local, &ManuallyDrop::new(ptr::read(self.mapped)), key, &listener, pair);
        };
        detach(|| substitute::make(self.borrow_socket(), self.kind()), run)?;
        channel.own().declare(flags::RELAYED);
        self.hang_up(Reason::Relayed);
        self.shared.relay = Some(key);
        self.set_reason(Some(Reason::Relayed));
        self.advance(Event::Relay);
        Ok(())
    }

    /// Fetches the socket that is to take the place of this process's copies.
    ///
    /// If the relay is gone, so are the unread bytes. The result is then a socket that has been reset.
    pub fn substitute(&self) -> Result<Owned> {
        match self.shared.relay.ok_or(Errno::CONNRESET).and_then(|key| key.fetch_substitute()) {
            Err(error) if !matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                // The peer must not take the closing of the real socket for a clean end either.
                if self.is_socket(self.local.socket) {
                    let _ = self.env.set_reset_on_close(self.local.socket, true);
                }
                reset_socket()
            }
            outcome => outcome,
        }
    }

    /// The pid that `SO_PEERCRED` gave before a relay took the socket over.
    pub fn relayed_peer(&self) -> Option<i32> {
        self.shared.relay.map(|key| key.peer as i32)
    }
}

/// A socket whose next read fails with `ECONNRESET`.
fn reset_socket() -> Result<Owned> {
    let (near, _far) = unix::pair()?;
    Linux.send(near.raw(), &[0]).map(|_| near)
}

/// Makes the kernel itself give a reset on `fd`, for a holder that has lost bytes and will not come through this crate.
/// With no descriptor to spare, that works only for TCP.
///
/// # Safety
///
/// The caller must own the descriptor, or act for its owner.
pub unsafe fn show_reset(fd: RawFd) {
    // SAFETY: the caller answers for it.
    if reset_socket().and_then(|reset| unsafe { fd::replace(fd, &reset) }).is_err() {
        let _ = Linux.disconnect(fd);
    }
}

/// Ends a copy of the program before a panic can unwind into the program's frames.
struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        // SAFETY: it takes no pointer.
        let _ = unsafe { syscall(libc::SYS_exit_group, [libc::EIO as usize]) };
    }
}

/// Runs `prepare` in a child and then `body` in a grandchild, with every signal blocked. The child has no exit signal, so
/// the program gets no SIGCHLD. It is gone by the time that this returns, so the pid on what it made is nobody's.
fn detach<T>(prepare: impl FnOnce() -> Result<T>, body: impl FnOnce(T)) -> Result<()> {
    const WAIT_FOR_ANY_KIND: u32 = libc::__WALL as u32;
    // SAFETY: these calls change the signal mask, and copy or end the process. A copy never leaves this function, and
    // makes only system calls, so it needs none of the locks that other threads held.
    let child = unsafe {
        let mask = |new: &u64, old: &mut u64| {
            let arguments = [libc::SIG_SETMASK as usize, &raw const *new as usize, &raw mut *old as usize, 8];
            syscall(libc::SYS_rt_sigprocmask, arguments)
        };
        let mut saved = 0;
        mask(&u64::MAX, &mut saved)?;
        let child = syscall(libc::SYS_clone, [0]);
        if child == Ok(0) {
            let start = || {
                let prepared = prepare()?;
                syscall(libc::SYS_clone, [libc::SIGCHLD as usize]).map(|pid| (pid == 0).then(|| body(prepared)))
            };
            let _on_panic = ExitOnPanic;
            let error = start().err();
            let _ = syscall(libc::SYS_exit_group, [error.map_or(0, Errno::raw_os_error) as usize]);
        }
        let _ = mask(&saved, &mut 0);
        child?
    };
    match retry_on_intr(|| waitpid(Pid::from_raw(child as i32), WaitOptions::from_bits_retain(WAIT_FOR_ANY_KIND))) {
        Ok(Some((_, status))) => match status.exit_status() {
            Some(error @ 1..) => Err(Errno::from_raw_os_error(error)),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}
