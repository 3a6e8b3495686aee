//! Holders that missed the handshake, because they were forked before it.
//!
//! Such a holder has no mapping, yet the ring may hold its next bytes. While the promoting process lives, the holder
//! maps the memory through that process's descriptor in `/proc`. When that process closes or exits, it copies what is
//! unread to **spare** memory that all the holders share. If it is killed the bytes are out of reach, and the holder
//! gets a reset.

#![allow(unsafe_code)] // It makes views of the spare memory.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tollfree_mem::region::Region;
use tollfree_mem::ring::Span;
use tollfree_observe::Reason;

use crate::end::Stream;
use crate::header::{Party, REGION_SIZE};
use crate::lane::Next;
use crate::link::{Link, View};
use crate::phase::Phase;
use crate::sys;

impl Stream<'_> {
    /// Gives this process a link to an end that another holder promoted, and makes that end leave.
    ///
    /// # Safety
    ///
    /// `spare` must be this end's own `REGION_SIZE` bytes, shared by all its holders, and outlast the link.
    pub unsafe fn adopt(&mut self, spare: *mut u8) {
        if self.end.phase != Phase::Linked || self.holder.has_link() {
            return;
        }
        let region = if self.end.bequeathed { None } else { self.open_origin() };
        let lost = region.is_none() && !self.end.bequeathed;
        // SAFETY: the link keeps the region, and the caller answers for `spare`.
        let view = unsafe { View::new(region.as_ref().map_or(spare, Region::as_ptr), self.end.side) };
        self.holder.link = Some(Link { view, bell: None, file: None, _region: region, _allowance: None });
        self.holder.news = true;
        if lost { self.break_off(Reason::Shared) } else { self.leave(Reason::Shared) }
    }

    fn open_origin(&self) -> Option<Region> {
        let (process, number, inode) = self.end.origin?;
        let mut path = [0; 48];
        let path = CStr::from_bytes_with_nul(sys::format(&mut path, format_args!("/proc/{process}/fd/{number}\0")));
        let path = path.ok()?;
        // The number may name another file by now, which must not even be opened.
        rustix::fs::statat(CWD, path, AtFlags::empty()).ok().filter(|status| status.st_ino == inode)?;
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = rustix::fs::openat(CWD, path, flags, Mode::empty()).ok()?;
        Region::open(file.as_fd(), REGION_SIZE).ok().filter(|_| sys::inode(file.as_raw_fd()) == inode)
    }

    /// Whether holders without a mapping depend on this process.
    fn has_heirs(&self) -> bool {
        let promoted_here = |(process, ..): (u32, _, _)| process == rustix::process::getpid().as_raw_pid() as u32;
        self.is_linked() && !self.end.bequeathed && self.end.origin.is_some_and(promoted_here)
    }

    /// Makes the end leave, and puts what is unread where the other holders will find it.
    ///
    /// # Safety
    ///
    /// As for [`adopt`](Self::adopt).
    pub unsafe fn bequeath(&mut self, spare: *mut u8) {
        let Some(view) = self.view().filter(|_| self.has_heirs()) else { return };
        self.leave(Reason::Shared);
        let unread = match self.next(view) {
            Next::Ring(span) | Next::Before(_, span) => span,
            _ => Span::EMPTY,
        };
        view.declare(Party::LEFT);
        // The copy will not show what the peer goes on to read.
        self.end.tx.abandon(view.outgoing());
        // SAFETY: the caller answers for `spare`.
        view.copy_to(unsafe { View::new(spare, view.side()) }, unread);
        self.end.bequeathed = true;
    }

    /// Call this when a holder was killed in the middle of a call, so that the end's state cannot be trusted.
    pub fn distrust(&mut self) {
        self.break_off(Reason::Shared);
        self.leave(Reason::Shared);
    }
}
