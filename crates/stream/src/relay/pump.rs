//! Copying both ways between the connection and the relay's end of the substitute: bytes, descriptors and endings.

#![allow(unsafe_code)] // It forwards whatever control data arrived, as the kernel laid it out.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::slice;
use std::time::Duration;

use libc::iovec;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{AncillaryDrain, Shutdown, shutdown};
use tollfree_mem::arch::syscall;
use tollfree_mem::region::{PAGE, Region};

use crate::buffers::{Message, Sink, Vectors};
use crate::end::Stream;
use crate::events::{IN, OUT};
use crate::sys;

const DATA: usize = 64 << 10;

/// One direction, and what it has read but not yet written. Its memory is a page for control data, then the bytes.
struct Flow {
    memory: Region,
    pending: std::ops::Range<usize>,
    control: usize,
    ended: bool,
}

impl Flow {
    fn new() -> Result<Self> {
        Ok(Self { memory: Region::private(PAGE + DATA)?, pending: 0..0, control: 0, ended: false })
    }

    fn vector(&self, range: &std::ops::Range<usize>) -> iovec {
        iovec { iov_base: self.memory.as_ptr().wrapping_add(PAGE + range.start).cast(), iov_len: range.len() }
    }

    /// Copies until a side would block, and passes an ending on.
    fn turn(
        &mut self,
        mut read: impl FnMut(&mut Message<'_>) -> Result<usize>,
        from: BorrowedFd<'_>,
        to: BorrowedFd<'_>,
    ) {
        while !self.ended {
            let reading = self.pending.is_empty();
            match if reading { self.fill(&mut read) } else { self.flush(to) } {
                Ok(()) if self.ended => _ = shutdown(to, Shutdown::Write),
                Ok(()) => {}
                // A destination that has hung up takes no more, so there is no waiting for the source to end.
                Err(Errno::AGAIN) if !reading || sys::poll([(to.as_raw_fd(), 0)], 0) == [0] => return,
                Err(Errno::AGAIN) => self.ended = true,
                Err(_) => {
                    // One side failed, and the other is reset when the relay exits.
                    let _ = set_socket_linger(if reading { to } else { from }, Some(Duration::ZERO));
                    self.ended = true;
                }
            }
        }
    }

    fn fill(&mut self, read: &mut impl FnMut(&mut Message<'_>) -> Result<usize>) -> Result<()> {
        let vector = self.vector(&(0..DATA));
        // SAFETY: the vector and the control buffer are this flow's own memory.
        let mut message =
            unsafe { Message::new(Vectors::new(&vector, 1).ok_or(Errno::INVAL)?, 0, (self.memory.as_ptr(), PAGE)) };
        self.pending = 0..read(&mut message)?;
        (self.control, self.ended) = (message.control_length, self.pending.is_empty());
        Ok(())
    }

    fn flush(&mut self, to: BorrowedFd<'_>) -> Result<()> {
        let (mut vector, mut message) = (self.vector(&self.pending), sys::empty_message());
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        (message.msg_control, message.msg_controllen) = (self.memory.as_ptr().cast(), self.control);
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
        // SAFETY: the buffers are this flow's own memory. The control data is the kernel's, and dropping its parsed
        // messages closes this process's copies of the descriptors in it, once.
        unsafe {
            self.pending.start += syscall(libc::SYS_sendmsg, [sys::number(to), &raw mut message as usize, flags])?;
            let control = slice::from_raw_parts_mut(self.memory.as_ptr(), std::mem::take(&mut self.control));
            AncillaryDrain::parse(control).for_each(drop);
        }
        Ok(())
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

pub(super) struct Pump<'a> {
    stream: Stream<'a>,
    inner: OwnedFd,
    inward: Flow,
    outward: Flow,
}

impl<'a> Pump<'a> {
    pub fn new(stream: Stream<'a>, inner: OwnedFd) -> Result<Self> {
        Ok(Self { stream, inner, inward: Flow::new()?, outward: Flow::new()? })
    }

    /// Copies what it can. Returns whether the connection goes on.
    pub fn turn(&mut self) -> bool {
        let (outer, inner) = (self.stream.socket(), self.inner.as_fd());
        self.inward.turn(|message| self.stream.read(message, 0), outer, inner);
        self.outward.turn(|message| message.receive(inner, 0, DATA, false), inner, outer);
        !(self.inward.ended && self.outward.ended)
    }

    /// What to wait for on each socket before the next turn.
    pub fn interests(&self) -> [(RawFd, u32); 2] {
        let (inward, outward) = (self.inward.interests(), self.outward.interests());
        // A socket that has hung up is always ready, so one that no flow needs is left out.
        let entry = |fd, events, needed: bool| (if events != 0 || needed { fd } else { -1 }, events);
        [
            entry(self.stream.holder.socket, inward.0 | outward.1, !self.outward.ended),
            entry(self.inner.as_raw_fd(), outward.0 | inward.1, !self.inward.ended),
        ]
    }
}
