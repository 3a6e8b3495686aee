//! One socket in one set, and the tags of the kernel's part of it.

use tollfree_shm::channel::Watch;
use tollfree_shm::hot_set::Member;
use tollfree_shm::sleep::SleepToken;
use tollfree_socket::doorbell::Doorbell;
use tollfree_socket::stamps::Stamp;
use tollfree_socket::{Guard, Pinned};
use tollfree_sys::events::READABLE;
use tollfree_sys::{RawFd, Result};

use super::mirror::{Arming, Image, Wanted};
use crate::socket::slot::{Locked, Socket};
use crate::table;

pub const EDGE: u32 = libc::EPOLLET as u32;
pub const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
pub const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;

#[derive(Default)]
pub struct Registration {
    pub socket: Option<&'static Socket>,
    pub wanted: Wanted,
    pub server: Server,
    pub due: Due,
    /// What the kernel has reported since it was last examined, of the events that may mean that the peer is gone.
    pub warnings: u32,
    /// All the events that it has been armed with while it was managed, and so that its connection knows of.
    pub noted: u32,
    pub scope: Scope,
    pub wakeup: Wakeup,
    /// It is in its set's list of those to examine again.
    pub is_rechecked: bool,
    /// When it was last examined.
    pub examined: Stamp,
    /// The outgoing ring's head at that time, if the peer's reading is an edge, as it is on a Unix socket.
    pub head: Option<u32>,
}

/// How the peer's bytes end a sleep.
#[derive(Clone, Copy, Default)]
pub enum Wakeup {
    /// They cannot, until the invitation to the ring is withdrawn.
    #[default]
    None,
    /// They take the kernel, because it is.
    Kernel,
    /// The set has this doorbell.
    Doorbell(&'static Doorbell),
}

/// Who reports a registration's events.
#[derive(Default)]
pub enum Server {
    /// The kernel, which has it exactly as the program made it.
    #[default]
    Kernel,
    /// It is managed, and this is its ring as it was last seen.
    Library(Pinned),
    /// Nobody. It was spent when its connection drained, and the kernel cannot be given a spent registration.
    Nobody,
}

/// What the next wait owes a managed registration, whatever its ring shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    #[default]
    Nothing,
    /// It must be examined.
    Look,
    /// Something has also happened that an edge-triggered registration reports.
    Edge,
}

/// Who has the last word on a registration.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Process,
    /// It has been through a `fork`, so its socket's mirror has.
    Mirrored,
    /// A `vfork` child has given it back to the kernel.
    Returned,
}

impl Registration {
    #[inline]
    pub fn is_managed(&self) -> bool {
        matches!(self.server, Server::Library(_))
    }

    /// Does to a managed registration what the kernel would. The caller deals with `EPOLLEXCLUSIVE`.
    #[inline(always)]
    pub fn change(&mut self, operation: i32, event: libc::epoll_event) -> Result<Arming> {
        self.wanted.arming = self.wanted.arming.after(operation)?;
        if self.wanted.arming == Arming::Armed {
            (self.wanted.events, self.wanted.data, self.due) = (event.events, event.u64, Due::Edge);
        }
        Ok(self.wanted.arming)
    }

    /// Notes that its event has been given to the program.
    #[inline(always)]
    pub fn fire(&mut self) {
        if self.wanted.events & ONE_SHOT != 0 {
            self.wanted.arming = Arming::Spent;
        } else if self.wanted.events & EDGE == 0 {
            self.due = Due::Look;
        }
    }

    /// Whether a sleep must end now and then, to see whether the peer has read.
    pub fn polls_head(&self) -> bool {
        self.head.is_some() && !matches!(self.wakeup, Wakeup::Doorbell(_))
    }

    /// Its set is locked, so the socket is reconciled only by its next call.
    pub fn with_socket(&self, body: impl FnOnce(&mut Locked)) {
        if let Some(mut locked) = self.socket.map(Socket::lock) {
            body(&mut locked);
            let _ = locked.unlock();
        }
    }

    pub fn image(&self) -> Image {
        Image { wanted: self.wanted, is_replaced: !matches!(self.server, Server::Kernel) }
    }
}

impl Member for Registration {
    #[inline(always)]
    fn watch(&self) -> Option<Watch<'_>> {
        if let Server::Library(pinned) = &self.server { Some(pinned.watch()) } else { None }
    }

    #[inline(always)]
    fn is_waiting(&self) -> bool {
        self.wanted.arming == Arming::Armed && self.wanted.events & READABLE != 0
    }

    #[inline(always)]
    fn is_pending(&self) -> bool {
        self.due != Due::Nothing
            || self.head.zip(self.watch()).is_some_and(|(head, it)| head != it.own().ring.head_hint())
    }

    #[inline]
    fn announce(&mut self, token: SleepToken) {
        let Some(watch) = self.watch() else { return };
        match self.wakeup {
            Wakeup::Doorbell(_) => {
                self.is_waiting().then(|| watch.sleeper().announce(token));
                if self.head.is_some() {
                    watch.own().sleepers.writer.announce(token);
                }
            }
            Wakeup::None if self.is_waiting() => {
                self.with_socket(|locked| locked.connection().begin_kernel_sleep());
                self.wakeup = Wakeup::Kernel;
            }
            _ => {}
        }
    }

    #[inline]
    fn retract(&mut self, token: SleepToken) -> bool {
        let Some(watch) = self.watch() else { return false };
        self.head.map(|_| watch.own().sleepers.writer.retract(token));
        watch.sleeper().retract(token) || matches!(self.wakeup, Wakeup::Kernel)
    }

    fn cool(&mut self) -> bool {
        if !self.polls_head() {
            return true;
        }
        self.with_socket(|locked| locked.connection().spill_next_write());
        self.watch().is_none_or(|watch| watch.own().ring.state().tail() == watch.own().ring.head_hint())
    }
}

/// The data of our own kernel registrations: a constant that is no pointer, whether it is the doorbell, and the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub fd: RawFd,
    pub is_doorbell: bool,
}

impl Tag {
    const MARK: u64 = 0xa5c3_701f_0000_0000;
    const DOORBELL: u64 = 1 << 31;

    pub fn encode(self) -> u64 {
        Self::MARK | self.fd as u64 | if self.is_doorbell { Self::DOORBELL } else { 0 }
    }

    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let tag = Self { fd: (data % Self::DOORBELL) as RawFd, is_doorbell: data & Self::DOORBELL != 0 };
        // The fewer numbers count, the less likely a program's random data is to be taken for a tag. A relative's number
        // may be beyond this process's table, but hardly beyond the kernel's usual limit.
        (data ^ Self::MARK < 2 * Self::DOORBELL && (tag.fd as usize) < table::extent().max(1 << 20)).then_some(tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_survives_the_kernel_and_no_pointer_or_number_is_one() {
        for tag in [0, 1 << 16, (1 << 20) - 1].map(|fd| [false, true].map(|is_doorbell| Tag { fd, is_doorbell })) {
            assert_eq!(tag.map(|tag| Tag::decode(tag.encode())), tag.map(Some));
        }
        let others = [0, 7, u32::MAX.into(), u64::MAX, 0x7fff_ffff_f000, Tag::MARK - 1];
        assert_eq!(others.map(Tag::decode), [None; 6]);
    }
}
