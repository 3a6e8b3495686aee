//! Holders that missed the handshake, because they were forked before it.
//!
//! Such a holder has no mapping, yet the ring may hold its next bytes. While the promoting process lives, the holder
//! maps the channel through that process's descriptor in `/proc`. When that process closes or exits, it copies what is
//! unread to **spare** memory that all the holders share. If it is killed the bytes are out of reach, and the holder
//! gets a reset.

#![allow(unsafe_code)] // It views the spare memory as a channel.

use core::ffi::CStr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

use rustix::fd::AsFd;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tollfree_observe::Reason;
use tollfree_shm::ring::Span;
use tollfree_sys::fd::Owned;
use tollfree_sys::text;

use crate::connection::{Connection, Mapped};
use crate::env::Env;
use crate::layout::{Channel, flags};
use crate::order::Next;
use crate::state::Origin;

impl<E: Env> Connection<'_, E> {
    /// Whether another holder has promoted it, and this process has not mapped its channel.
    pub fn lacks_channel(&self) -> bool {
        self.phase().has_rings() && self.mapped.get().is_none()
    }

    /// Maps the channel that it [lacks](Self::lacks_channel), and demotes it.
    ///
    /// # Safety
    ///
    /// `spare` must be this end's own `FILE_SIZE` bytes, shared by all its holders, and outlast the channel.
    pub unsafe fn adopt(&mut self, spare: *mut u8) {
        let opened = self.open_origin();
        let is_lost = opened.is_none() && self.shared.origin != Origin::Saved;
        // SAFETY: the caller answers for `spare`.
        let channel = opened.unwrap_or_else(|| unsafe { Channel::at(spare, self.shared.side) });
        self.local.adopting = true;
        // SeqCst, both: they keep the channel's stores between the flag's, for `Holder::after_fork`.
        compiler_fence(SeqCst);
        self.mapped.get_or_init(|| Mapped { channel, _allowance: None });
        compiler_fence(SeqCst);
        (self.local.adopting, self.local.dirty) = (false, true);
        if is_lost { self.abort(Reason::Shared) } else { self.demote(Reason::Shared) }
    }

    fn open_origin(&self) -> Option<Channel> {
        let Origin::Promoter { pid, fd, inode } = self.shared.origin else { return None };
        let mut path = [0; 48];
        let path = CStr::from_bytes_with_nul(text::format(&mut path, format_args!("/proc/{pid}/fd/{fd}\0"))).ok()?;
        // The number may name another file by now, which must not even be opened.
        rustix::fs::statat(CWD, path, AtFlags::empty()).ok().filter(|status| status.st_ino == inode)?;
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = Owned::from(rustix::fs::openat(CWD, path, flags, Mode::empty()).ok()?);
        Channel::open(file.as_fd(), self.shared.side).ok().filter(|_| self.env.inode(file.raw()) == inode)
    }

    /// If holders without a mapping depend on this process: demotes it, and puts what is unread where they will find it.
    ///
    /// # Safety
    ///
    /// As for [`adopt`](Self::adopt).
    pub unsafe fn save_unread(&mut self, spare: *mut u8) {
        let (Origin::Promoter { pid, .. }, Some(channel)) = (self.shared.origin, self.channel()) else { return };
        if pid != rustix::process::getpid().as_raw_pid() as u32 {
            return;
        }
        self.demote(Reason::Shared);
        let unread = if let Next::Ring(span) | Next::Before(_, span) = self.next(channel) { span } else { Span::EMPTY };
        channel.own().declare(flags::LEFT);
        // The copy will not show what the peer goes on to read.
        self.shared.tx.abandon(channel.own());
        // SAFETY: the caller answers for `spare`.
        channel.copy_to(&unsafe { Channel::at(spare, self.shared.side) }, unread);
        self.shared.origin = Origin::Saved;
    }
}
