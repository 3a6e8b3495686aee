//! Copying both ways between the connection and the relay's end of the substitute: bytes, descriptors, credentials and endings.

#![allow(unsafe_code)] // It forwards whatever control data arrived, as the kernel laid it out.

use libc::iovec;
use rustix::process::{getgid, getpid, getuid};
use tollfree_shm::mapping::Mapping;
use tollfree_sys::arch::syscall;
use tollfree_sys::events::{IN, OUT};
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use super::guard::{CREDENTIALS, Guard};
use crate::ancillary::ANONYMOUS;
use crate::buffers::{Message, Sink};
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::flags;

const CONTROL: usize = 4 << 10;
const DATA: usize = 64 << 10;

/// Fills a message. Returns how many bytes, and whether the first is urgent.
trait Read: FnMut(&mut Message<'_>) -> Result<(usize, bool)> {}

impl<F: FnMut(&mut Message<'_>) -> Result<(usize, bool)>> Read for F {}

/// One direction, and what it has read but not yet written.
struct Flow {
    /// Room for control data, then the bytes.
    memory: Mapping,
    /// Its destination cannot take descriptors.
    is_plain: bool,
    pending: core::ops::Range<usize>,
    control: usize,
    urgent: bool,
    /// The pending bytes were sent before anyone asked for credentials.
    anonymous: bool,
    ended: bool,
    /// Its source was reset, or its bytes could not be passed on.
    failed: bool,
}

impl Flow {
    fn new(is_plain: bool) -> Result<Self> {
        Ok(Self {
            memory: Mapping::private(CONTROL + DATA)?,
            is_plain,
            pending: 0..0,
            control: 0,
            urgent: false,
            anonymous: false,
            ended: false,
            failed: false,
        })
    }

    fn vector(&self, range: &core::ops::Range<usize>) -> iovec {
        iovec { iov_base: self.memory.as_ptr().wrapping_add(CONTROL + range.start).cast(), iov_len: range.len() }
    }

    /// Copies until a side would block, and passes an ending on.
    fn turn(&mut self, mut read: impl Read, from: RawFd, to: RawFd) {
        while !self.ended {
            let reading = self.pending.is_empty();
            match if reading { self.fill(&mut read) } else { self.flush(to) } {
                // The kernel has every byte now, and delivers them even if the relay dies.
                Ok(()) if self.ended => {
                    _ = Linux.set_reset_on_close(to, false).and_then(|_| Linux.shutdown(to, libc::SHUT_WR))
                }
                Ok(()) => {}
                // A destination that has hung up takes no more, so there is no waiting for the source to end.
                Err(Errno::AGAIN) if !reading || Linux.poll([(to, 0)], 0) == [0] => return,
                Err(Errno::AGAIN) => self.ended = true,
                Err(Errno::PERM | Errno::SRCH | Errno::INVAL) if !reading && !self.is_plain && self.claim_less() => {}
                // The sender is a user whom this process may not name, and whose bytes must not pass under another name.
                Err(Errno::PERM | Errno::INVAL) if !reading => (self.ended, self.failed) = (true, true),
                Err(_) => {
                    // One side failed, and the other is reset when it is closed. Until then, a Unix one refuses more.
                    let _ = Linux.set_reset_on_close(if reading { to } else { from }, true);
                    if !reading {
                        let _ = Linux.shutdown(from, libc::SHUT_RD);
                    }
                    (self.ended, self.failed) = (true, reading);
                }
            }
        }
    }

    fn fill(&mut self, read: &mut impl Read) -> Result<()> {
        let vector = self.vector(&(0..DATA));
        // SAFETY: the vector and the control buffer are this flow's own memory.
        let mut message =
            unsafe { Message::new(&vector, 1, 0, (self.memory.as_ptr(), CONTROL)) }.ok_or(Errno::INVAL)?;
        let (count, urgent) = read(&mut message)?;
        (self.pending, self.urgent) = (0..count, urgent);
        (self.control, self.ended) = (message.control_length, self.pending.is_empty());
        Ok(())
    }

    fn flush(&mut self, to: RawFd) -> Result<()> {
        let mut vector = self.vector(&self.pending);
        if self.urgent {
            vector.iov_len = 1;
        }
        let mut message = unix::message(&vector, 1);
        (message.msg_control, message.msg_controllen) = (self.memory.as_ptr().cast(), self.control);
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | if self.urgent { libc::MSG_OOB } else { 0 }) as usize;
        // SAFETY: the buffers are this flow's own memory. The control data is the kernel's, and this process's copies
        // of the descriptors in it are closed once.
        unsafe {
            if self.is_plain && unix::rights(&message).next().is_some() {
                return Err(Errno::PERM);
            }
            self.pending.start += syscall(libc::SYS_sendmsg, [to as usize, &raw mut message as usize, flags])?;
            self.urgent = false;
            // The descriptors have gone with the first byte. The credentials, which come first, go with the rest too.
            unix::rights(&message).for_each(|passed| _ = fd::close(passed));
            self.control = self.control.min(CREDENTIALS);
        }
        Ok(())
    }

    /// Changes the pending credentials to some that need less privilege to send, and name no other user. Returns false if
    /// there are none.
    fn claim_less(&mut self) -> bool {
        // SAFETY: the control data is this flow's own memory, and the kernel puts credentials first.
        let (header, credentials) = unsafe {
            (
                &*self.memory.as_ptr().cast::<libc::cmsghdr>(),
                &mut *self.memory.as_ptr().add(size_of::<libc::cmsghdr>()).cast::<[u32; 3]>(),
            )
        };
        let own = [getpid().as_raw_pid() as u32, getuid().as_raw(), getgid().as_raw()];
        if self.control == 0 || header.cmsg_type != libc::SCM_CREDENTIALS || *credentials == own {
            return false;
        }
        if credentials[0] != own[0] {
            self.anonymous = *credentials == ANONYMOUS;
            credentials[0] = own[0];
            return true;
        }
        // Without the privilege, the peer was this process's own user when it connected.
        if self.anonymous {
            *credentials = own;
        }
        self.anonymous
    }

    /// What it waits for on its source and on its destination.
    fn interests(&self) -> (u32, u32) {
        match (self.ended, self.pending.is_empty()) {
            (true, _) => (0, 0),
            (false, true) => (IN, 0),
            (false, false) => (0, OUT),
        }
    }
}

pub(super) struct Pump {
    /// Closed as soon as the connection is over, which is how its holders learn of a reset.
    inner: Option<Owned>,
    /// Only a Unix substitute needs one.
    guard: Option<Guard>,
    inward: Flow,
    outward: Flow,
}

impl Pump {
    /// Makes the pump for a substitute of this kind.
    pub fn new(inner: Owned, substitute: RawFd, kind: Kind) -> Result<Self> {
        let guard = if kind == Kind::Tcp { None } else { Some(Guard::new(&inner, substitute)?) };
        Ok(Self { inner: Some(inner), guard, inward: Flow::new(kind == Kind::Tcp)?, outward: Flow::new(false)? })
    }

    pub fn inner(&self) -> Option<&Owned> {
        self.inner.as_ref()
    }

    /// Copies what it can, given the substitute if the relay still has it. Returns whether the connection goes on.
    pub fn turn(&mut self, connection: &mut Connection<'_, impl Env>, substitute: Option<RawFd>) -> bool {
        let Some(inner) = self.inner.as_ref().map(Owned::raw) else { return false };
        let (outer, tcp) = (connection.local.socket, connection.kind() == Kind::Tcp);
        let from_peer = |message: &mut Message<'_>| {
            let urgent = Linux.queued(outer) > 0 && !connection.has_unread_ring_bytes() && Linux.at_mark(outer);
            Ok((connection.read(message, 0)?, urgent))
        };
        self.inward.turn(from_peer, outer, inner);
        let channel = connection.mapped.get().map(|mapped| &mapped.channel);
        let from_holders = |message: &mut Message<'_>| {
            let outcome = match &mut self.guard {
                Some(guard) => guard.read(inner, message),
                None => {
                    let urgent = Linux.queued(inner) > 0 && Linux.at_mark(inner);
                    message.receive(&Linux, inner, 0, DATA, false).map(|count| (count, urgent))
                }
            };
            if let (Ok((0, _)), Some(channel)) = (outcome, channel) {
                channel.own().declare(flags::FLUSHED);
            }
            outcome
        };
        self.outward.turn(from_holders, inner, outer);
        let failed = self.inward.failed || self.outward.failed;
        // Only closing passes the reset of a Unix socket on.
        if !(self.inward.ended && self.outward.ended) && (tcp || !failed) {
            return true;
        }
        match (&mut self.guard, substitute) {
            (Some(guard), _) if !failed => guard.lower(inner),
            (Some(_), Some(substitute)) => _ = Linux.send(substitute, &[0]),
            _ => {}
        }
        self.inner = None;
        false
    }

    pub fn peer_has_ended(&self) -> bool {
        self.inward.ended
    }

    pub fn holders_have_ended(&self) -> bool {
        self.outward.ended && self.inner.is_some()
    }

    /// Ends a connection whose holders have all closed the substitute.
    pub fn end(&mut self) {
        self.inner = None;
    }

    /// What to wait for on each socket before the next turn.
    pub fn interests(&self, connection: &Connection<'_, impl Env>) -> [(RawFd, u32); 3] {
        if self.inner.is_none() {
            return [(-1, 0); 3];
        }
        let (mut inward, outward) = (self.inward.interests(), self.outward.interests());
        if connection.needs_recheck() {
            inward.0 = 0;
        }
        // A socket that has hung up is always ready, so one that no flow needs is left out.
        let entry = |fd, events, needed: bool| (if events != 0 || needed { fd } else { -1 }, events);
        let arrivals = self.guard.as_ref().filter(|_| self.inner.is_some()).map(Guard::arrivals);
        let from_holders = if arrivals.is_some() { 0 } else { outward.0 };
        [
            entry(arrivals.unwrap_or(-1), outward.0, false),
            entry(connection.local.socket, inward.0 | outward.1, !self.outward.ended),
            entry(self.inner.as_ref().map_or(-1, Owned::raw), from_holders | inward.1, !self.inward.ended),
        ]
    }
}
