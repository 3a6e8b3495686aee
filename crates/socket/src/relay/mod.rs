//! The last resort for unread bytes, when their next reader is not launched and their writer does not resend them.
//!
//! ```text
//!   peer ==== real socket, and the ring's last bytes ====  relay  ==== substitute socket ==== every holder
//! ```
//!
//! Bytes cannot be put back into a socket from its reading end. So the holders exchange their socket for a
//! **substitute**. If the peer has closed and nobody else holds the socket, the substitute is simply filled. Otherwise a
//! **relay** copies between the two until the connection ends. One such process serves all the sockets of a hand-over.
//!
//! A relay makes its substitutes, and only then marks each socket as its own. Until that, nothing is given up. Each
//! launched holder finds the mark at its next call, and fetches the substitute by showing the real socket.
//!
//! If a relay dies, both sides get a reset: on TCP because its sockets have a linger time of zero until it has finished,
//! and on a Unix socket through `guard` and the flags that the peer sees.

#![allow(unsafe_code)] // It forks without running the program's fork handlers.

mod fetch;
mod guard;
mod isolate;
mod process;
mod pump;
mod substitute;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};
use tollfree_observe::Reason;
use tollfree_shm::mapping::Mapping;
use tollfree_sys::arch::{leave_library, syscall};
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

pub(crate) use self::guard::GUARD_MEMORY;
pub use self::process::Job;
use crate::buffers::{Message, Sink, vector};
use crate::connection::{Connection, Pinned};
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::flags;
use crate::state::{Event, Input};

impl<E: Env> Connection<'_, E> {
    /// If the peer has closed and this is the only holder: a substitute that has all that is left of the connection.
    pub fn filled_substitute(&mut self) -> Option<Owned> {
        let channel = self.channel()?;
        self.ask_kernel(channel, self.env.now());
        let is_half_closed = channel.peer().has_declared(flags::SHUT) && !channel.peer().has_declared(flags::CLOSED);
        // A TCP socket drops its unread bytes when it is reset.
        let is_over = self.shared.input == Input::Ended && !(self.kind() == Kind::Tcp && self.shared.health.is_reset());
        if !is_over || is_half_closed || !self.is_only_holder() || self.shared.rx.claim().may_repeat() {
            return None;
        }
        let size = self.unread(0);
        let memory = Mapping::private(size + 1).ok()?;
        let part = vector(memory.as_ptr(), size);
        // SAFETY: the memory is this call's own, and it is read only once the message is done with.
        let bytes = unsafe {
            let mut message = Message::new(&part, 1, 0, (core::ptr::null_mut(), 0))?;
            // Descriptors among the bytes end the message.
            (size == 0 || (self.peek(&mut message) == Ok(size) && !message.is_complete())).then_some(())?;
            core::slice::from_raw_parts(memory.as_ptr(), size)
        };
        let (substitute, inner) = substitute::make_plain(self.borrow_socket(), self.kind()).ok()?;
        let _ = Linux.set_option(inner.raw(), libc::SOL_SOCKET, libc::SO_SNDBUF, &[i32::MAX as u32 / 2]);
        if size > 0 && Linux.send(inner.raw(), bytes) != Ok(size) {
            return None;
        }
        if self.shared.health.error().is_some() {
            Linux.send(substitute.raw(), &[0]).ok()?;
        }
        self.set_reason(Some(Reason::Relayed));
        self.advance(Event::Relay);
        Some(substitute)
    }

    /// Describes a demoted connection to a relay that is about to [start]. Afterwards, [unpin](Self::unpin) it, and try
    /// again to [finish the hand-over](Self::finish_handover).
    pub fn relay_job(&mut self) -> Result<(Job, Pinned)> {
        let channel = self.channel().ok_or(Errno::INVAL)?;
        if !self.is_shared() {
            self.share();
        }
        self.marks().pin_to_kernel();
        self.put_token()?;
        self.ask_kernel(channel, self.env.now());
        let locker = self.local.sharing.locker.as_ref().map(|locker| self.env.inode(locker.raw()));
        let job = Job { shared: *self.shared, socket: self.local.socket, channel: channel.start(), locker };
        Ok((job, self.pin().ok_or(Errno::INVAL)?))
    }

    /// Fetches the socket that is to take the place of this process's copies.
    ///
    /// If the relay has declined, that is the socket itself. If it is gone, so are the unread bytes, and the result is a
    /// socket that has been reset.
    pub fn substitute(&self) -> Result<Owned> {
        let name = self.marks().relay().ok_or(Errno::CONNRESET);
        match name.and_then(|name| fetch::substitute(name, self.local.socket)) {
            Err(_) if self.marks().is_declined() => {
                rustix::io::fcntl_dupfd_cloexec(self.borrow_socket(), 0).map(Owned::from)
            }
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
}

/// A socket whose next read fails with `ECONNRESET`.
pub fn reset_socket() -> Result<Owned> {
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
        let _ = unsafe { syscall(libc::SYS_exit_group, [0]) };
    }
}

/// Starts one relay, and returns once it has taken those of the jobs that it can. No lock need be held.
///
/// A child prepares them, and its own child is the relay. The first has no exit signal, so the program gets no SIGCHLD.
/// It is gone by the time that this returns, so the pid on what it made is nobody's.
///
/// # Safety
///
/// The pin of each job must still be held.
pub unsafe fn start<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) {
    const WAIT_FOR_ANY_KIND: u32 = libc::__WALL as u32;
    // SAFETY: these calls change the signal mask, and copy or end the process. A copy never leaves this function, and
    // makes only system calls, so it needs none of the locks that other threads held. The caller answers for the channels.
    let child = unsafe {
        let mask = |new: &u64, old: &mut u64| {
            let arguments = [libc::SIG_SETMASK as usize, &raw const *new as usize, &raw mut *old as usize, 8];
            syscall(libc::SYS_rt_sigprocmask, arguments)
        };
        let mut saved = 0;
        let child = mask(&u64::MAX, &mut saved).and_then(|_| syscall(libc::SYS_clone, [0]));
        if child == Ok(0) {
            let _exit = ExitOnPanic;
            leave_library();
            let _ = process::run(jobs);
        }
        let _ = mask(&saved, &mut 0);
        child
    };
    if let Ok(child) = child {
        let _ =
            retry_on_intr(|| waitpid(Pid::from_raw(child as i32), WaitOptions::from_bits_retain(WAIT_FOR_ANY_KIND)));
    }
}
