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
//!
//! The substitute is made before anything is given up. If the relay dies, both sides get a reset: on TCP because its
//! sockets have a linger time of zero until it has finished, and on a Unix socket through [`guard`] and the flags that
//! the peer sees.

#![allow(unsafe_code)] // It forks without running the program's fork handlers.

mod guard;
mod process;
mod pump;
mod shed;
mod substitute;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{self, SendFlags, SocketAddrUnix};
use rustix::process::{Pid, WaitOptions, geteuid, waitpid};
use rustix::rand::{GetRandomFlags, getrandom};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{self, Nanos, SECOND};
use tollfree_observe::Reason;

pub(crate) use self::guard::GUARD_MEMORY;
use crate::end::Stream;
use crate::events::IN;
use crate::header::Party;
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
    /// What `SO_PEERCRED` gave as the pid on the real socket.
    peer: u32,
}

impl Ticket {
    fn new(real: BorrowedFd<'_>) -> Result<Self> {
        let (mut name, mut secret) = ([0; 8], [0; 16]);
        retry_on_intr(|| getrandom(&mut name, GetRandomFlags::empty()))?;
        retry_on_intr(|| getrandom(&mut secret, GetRandomFlags::empty()))?;
        Ok(Self { name: u64::from_ne_bytes(name), secret, user: geteuid().as_raw(), peer: sys::credentials(real)?.pid })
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
        let (ticket, listener) = (Ticket::new(self.socket())?, sys::unix_socket()?);
        net::bind(&listener, &ticket.address()?)?;
        net::listen(&listener, 64)?;
        // Fetching takes two descriptors, and it will be too late to find that there are none.
        drop(sys::unix_socket()?);
        self.probe(view, clock::now());
        let (end, socket, holders) = (*self.end, self.holder.socket, self.holder.holders);
        let make = || substitute::make(self.socket(), self.end.tcp);
        detach(make, |pair| process::run(end, socket, holders, view, ticket, listener.as_fd(), pair))?;
        view.declare(Party::RELAYED);
        self.hang_up(Reason::Relayed);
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
            Err(error) if !matches!(error, Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                // The peer must not take the closing of the real socket for a clean end either.
                if self.is_socket(self.holder.socket) {
                    let _ = set_socket_linger(self.socket(), Some(Duration::ZERO));
                }
                sys::reset_socket()
            }
            outcome => outcome,
        }
    }

    /// The pid that `SO_PEERCRED` gave before a relay took the socket over.
    pub fn relayed_peer(&self) -> Option<i32> {
        self.end.ticket.map(|ticket| ticket.peer as i32)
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
            // A panic must not unwind into this copy of the program.
            let error = catch_unwind(AssertUnwindSafe(start)).unwrap_or(Err(Errno::IO)).err();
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
