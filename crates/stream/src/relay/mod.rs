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
//! with a secret that only holders know. The relay keeps a copy for them for as long as any of them has the bell open, or, if some
//! never had the bell, is counted as a holder while the peer is still there.

#![allow(unsafe_code)] // It forks without running the program's fork handlers.

mod process;
mod pump;
mod shed;
mod substitute;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, SendFlags, SocketAddrUnix};
use rustix::process::{Pid, WaitOptions, geteuid, waitpid};
use rustix::rand::{GetRandomFlags, getrandom};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{self, Nanos, SECOND};
use tollfree_observe::Reason;

use crate::end::Stream;
use crate::events::IN;
use crate::link::View;
use crate::phase::Event;
use crate::sys;

/// How long the relay and a holder wait for each other.
const PATIENCE: Nanos = 10 * SECOND;

/// What a holder needs to fetch the substitute.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    name: u64,
    secret: [u8; 16],
    user: u32,
}

impl Ticket {
    fn new() -> Result<Self> {
        let (mut name, mut secret) = ([0; 8], [0; 16]);
        retry_on_intr(|| getrandom(&mut name, GetRandomFlags::empty()))?;
        retry_on_intr(|| getrandom(&mut secret, GetRandomFlags::empty()))?;
        Ok(Self { name: u64::from_ne_bytes(name), secret, user: geteuid().as_raw() })
    }

    fn address(&self) -> Result<SocketAddrUnix> {
        sys::abstract_name(format_args!("tollfree/relay/{:x}", self.name))
    }

    fn present(&self) -> Result<OwnedFd> {
        let socket = sys::unix_socket()?;
        net::connect(&socket, &self.address()?)?;
        if sys::credentials(socket.as_fd())?.uid != self.user {
            return Err(Errno::CONNRESET);
        }
        net::send(&socket, &self.secret, SendFlags::NOSIGNAL)?;
        Ok(socket)
    }
}

impl Stream<'_> {
    pub(crate) fn start_relay(&mut self, view: View) -> Result<()> {
        if !self.end.tcp && !substitute::can_show_credentials(self.socket()) {
            return Err(Errno::PERM);
        }
        let (ticket, listener) = (Ticket::new()?, sys::unix_socket()?);
        net::bind(&listener, &ticket.address()?)?;
        net::listen(&listener, 64)?;
        // Fetching takes two descriptors, and it will be too late to find that there are none.
        drop(sys::unix_socket()?);
        self.probe(view, clock::now());
        self.hang_up(Reason::Relayed);
        let (end, socket, holders) = (*self.end, self.holder.socket, self.holder.holders);
        detach(|| process::run(end, socket, holders, view, ticket, listener.as_fd()))?;
        self.end.ticket = Some(ticket);
        self.explain(Some(Reason::Relayed));
        self.advance(Event::Relay);
        Ok(())
    }

    /// Fetches the socket that is to take the place of this process's copies.
    ///
    /// If the relay is gone, so are the unread bytes. The result is then a socket that has been reset.
    pub fn substitute(&self) -> Result<OwnedFd> {
        match self.end.ticket.ok_or(Errno::CONNRESET).and_then(|ticket| ticket.present()).and_then(|s| collect(&s)) {
            Err(error) if !matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM) => sys::reset_socket(),
            outcome => outcome,
        }
    }
}

fn collect(socket: &OwnedFd) -> Result<OwnedFd> {
    let limit = clock::now() + PATIENCE;
    while sys::poll([(socket.as_raw_fd(), IN)], SECOND) == [0] && clock::now() < limit {}
    match sys::receive_descriptor(socket.as_fd(), &mut [0])? {
        (0, _) => Err(Errno::CONNRESET),
        (_, substitute) => substitute.ok_or(Errno::MFILE),
    }
}

/// Runs `body` in a grandchild, with every signal blocked. The child between them has no exit signal, so the program
/// gets no SIGCHLD and its `wait` finds nothing.
fn detach(body: impl FnOnce()) -> Result<()> {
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
            let grandchild = syscall(libc::SYS_clone, [libc::SIGCHLD as usize]);
            if grandchild == Ok(0) {
                // A panic must not unwind into this copy of the program.
                let _ = catch_unwind(AssertUnwindSafe(body));
            }
            let _ = syscall(libc::SYS_exit_group, [usize::from(grandchild.is_err())]);
        }
        let _ = mask(&saved, &mut 0);
        child?
    };
    match retry_on_intr(|| waitpid(Pid::from_raw(child as i32), WaitOptions::from_bits_retain(WAIT_FOR_ANY_KIND))) {
        Ok(Some((_, status))) if status.exit_status() == Some(1) => Err(Errno::AGAIN),
        _ => Ok(()),
    }
}
