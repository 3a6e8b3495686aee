//! Making the relay's death a reset for the holders of a Unix substitute.
//!
//! A Unix socket resets its peer only if it is closed with something unread. So the relay leaves one byte in its end of
//! the substitute: first one of its own, and then the last that the holders wrote, which it has passed on by peeking.
//!
//! A byte that is left keeps its whole buffer charged to the writer, who could then never find room again. So it is left
//! only of a short write, and after a long one the guard is down until the next short one.

use core::mem::MaybeUninit;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tollfree_sys::events::RDHUP;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, clock};

use crate::buffers::{Message, Sink};

/// A buffer for this many bytes leaves a socket writable even with the smallest `SO_SNDBUF`.
const SHORT: usize = 256;
/// The most memory that the kernel counts for such a buffer.
pub(crate) const GUARD_MEMORY: usize = 1280;
/// The control data of a message that brings credentials and no descriptors.
pub(super) const CREDENTIALS: usize = (size_of::<libc::cmsghdr>() + size_of::<libc::ucred>()).next_multiple_of(8);

pub(super) struct Guard {
    /// Whether the first queued byte is one that must not be passed on.
    is_up: bool,
    /// Whether the last read may have left part of a long buffer.
    within_buffer: bool,
    /// An epoll set that shows new bytes. To `poll`, the socket is always readable.
    arrivals: Owned,
}

impl Guard {
    pub fn new(inner: &Owned, substitute: RawFd) -> Result<Self> {
        let arrivals = Owned::from(epoll::create(CreateFlags::empty())?);
        epoll::add(&arrivals, inner, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Linux.send(substitute, &[0])?;
        Ok(Self { is_up: true, within_buffer: false, arrivals })
    }

    /// What to poll for the holders' next bytes.
    pub fn arrivals(&self) -> RawFd {
        self.arrivals.raw()
    }

    /// Takes the byte away, so that closing the socket is a clean end.
    pub fn lower(&mut self, inner: RawFd) {
        if core::mem::take(&mut self.is_up) {
            discard(inner, 1);
        }
    }

    /// Reads what the holders have written. Returns how many bytes, and whether the first is urgent.
    pub fn read(&mut self, inner: RawFd, message: &mut Message<'_>) -> Result<(usize, bool)> {
        epoll::wait(&self.arrivals, &mut [MaybeUninit::uninit()], Some(&clock::timespec(0)))?;
        let ended = Linux.poll([(inner, RDHUP)], 0) != [0];
        let fresh = Linux.queued(inner).saturating_sub(self.is_up.into());
        if fresh == 0 && !ended {
            return Err(Errno::AGAIN);
        }
        self.lower(inner);
        let urgent = fresh > 0 && Linux.at_mark(inner);
        let peeks = (1..=SHORT).contains(&fresh) && !self.within_buffer && !urgent;
        let count = message.receive(&Linux, inner, 0, if peeks { fresh } else { message.size() }, peeks)?;
        self.within_buffer = count == message.size();
        if peeks {
            // A byte that is left would keep the descriptors that came with it open.
            self.is_up = count > 0 && message.control_length <= CREDENTIALS;
            discard(inner, count - usize::from(self.is_up));
        }
        Ok((count, urgent))
    }
}

fn discard(socket: RawFd, count: usize) {
    if count > 0 {
        let _ = Linux.recv(socket, &mut [0; SHORT][..count], 0);
    }
}
