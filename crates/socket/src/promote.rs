//! Into the rings: calls that the kernel carries are counted, and a busy end takes one step of the handshake at a time.
//!
//! An operator's off switch pauses a promoted connection. That ends the ring epoch as a spill does, and keeps the channel,
//! so it can be undone. An end can close only the ring that it writes, so it shows its switch to the peer.

use tollfree_observe::{Counter, Reason};
use tollfree_sys::clock::NEVER;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Result};

use crate::connection::{Connection, Mapped};
use crate::env::Env;
use crate::handshake::{Established, HandshakeError};
use crate::kind::{Kind, TcpCounts};
use crate::layout::{Channel, flags};
use crate::state::{Direction, Event, Origin, Phase, Reader};

/// A step that fails is tried again after twice as many calls, up to 2 to this power.
const MOST_DOUBLINGS: u32 = 12;

impl<E: Env> Connection<'_, E> {
    pub(crate) fn enter_kernel(&mut self, direction: Direction) {
        self.shared.in_kernel[direction as usize] += 1;
        if let (Direction::Out, Some(channel)) = (direction, self.channel()) {
            self.close_ring(channel);
        }
    }

    /// Ends the outgoing ring's epoch, so that the next bytes may take the kernel.
    #[cold]
    fn close_ring(&mut self, channel: &Channel) {
        self.check_outgoing(channel);
        self.shared.tx.close(channel.own());
        self.withdraw_final_count();
    }

    pub(crate) fn return_from_kernel(&mut self, direction: Direction, moved: Result<usize>) {
        let calls = &mut self.shared.in_kernel[direction as usize];
        *calls = calls.saturating_sub(1);
        match moved {
            Ok(count @ 1..) => {
                self.count_kernel_bytes(direction, count);
                if self.phase() == Phase::Counting {
                    self.count_call();
                }
            }
            // After this end's own shutdown, that error says nothing of the peer.
            Err(Errno::PIPE) if self.channel().is_some_and(|channel| channel.own().has_declared(flags::SHUT)) => {}
            Err(Errno::CONNRESET | Errno::PIPE) if self.kind() == Kind::Tcp => {
                self.shared.health = self.shared.health.after_reset();
            }
            _ => {}
        }
    }

    pub(crate) fn count_kernel_bytes(&mut self, direction: Direction, count: usize) {
        match direction {
            Direction::In => {
                self.shared.rx.received_from_kernel(count);
                self.count(Counter::KernelIn, count);
            }
            Direction::Out => {
                self.shared.tx.sent_by_kernel(self.channel().map(Channel::own), count);
                self.count(Counter::KernelOut, count);
                if let Some(lease) = self.kind().ring_lease().filter(|_| self.has_rings()) {
                    self.shared.ring_until = self.env.now() + lease;
                }
            }
        }
    }

    /// Notes that the program waits for this socket in a way that a ring can serve.
    #[inline]
    pub fn note_wait(&mut self) {
        self.shared.reader = self.shared.reader.max(Reader::Waited);
    }

    /// Counts an epoll registration that only the kernel serves, as it comes or goes. While there is one, the peer is
    /// not invited to the ring.
    pub fn count_kernel_watcher(&mut self, change: i32) {
        self.shared.kernel_watchers = self.shared.kernel_watchers.saturating_add_signed(change);
    }

    /// Whether the peer may write to the ring, or has.
    pub fn has_invited(&self) -> bool {
        self.shared.reader >= Reader::Invited
    }

    /// Forgets how busy the end was, because another process is using it now.
    pub fn start_counting_again(&mut self) {
        if self.phase() == Phase::Counting {
            let shared = &mut *self.shared;
            (shared.calls, shared.next_step, shared.failed_steps, shared.reader) = (0, 0, 0, Reader::Unobserved);
        }
    }

    fn count_call(&mut self) {
        let (shared, busy) = (&mut *self.shared, self.env.settings().promote_after);
        shared.calls += u32::from(shared.calls < busy);
        shared.next_step = shared.next_step.saturating_sub(1);
        if shared.calls >= busy && shared.next_step == 0 && self.env.may_promote() {
            self.step();
        }
    }

    #[cold]
    fn step(&mut self) {
        if self.env.is_off() {
            return self.set_reason(Some(Reason::Off));
        }
        let socket = self.borrow_socket();
        match self.env.handshake(&mut self.local.handshake, socket, self.shared.role) {
            Ok(established) => self.promote(established),
            Err(HandshakeError::Paced) => {}
            Err(HandshakeError::Never(reason)) => self.demote(reason),
            Err(HandshakeError::NotYet(reason)) => {
                // Looking for a caller is one system call, but starting again is dozens.
                let restart = if self.local.handshake.is_open() { 0 } else { 4 };
                self.shared.next_step = 1 << self.shared.failed_steps.saturating_add(restart).min(MOST_DOUBLINGS);
                self.shared.failed_steps = self.shared.failed_steps.saturating_add(1);
                self.set_reason(Some(reason));
            }
        }
    }

    fn promote(&mut self, Established { channel, side, file, allowance, doorbell, kind, peer_pid }: Established) {
        let is_shared = self.local.holder_count() > 1;
        if is_shared {
            let (pid, inode) = (rustix::process::getpid().as_raw_pid() as u32, self.env.inode(file.raw()));
            self.local.file = self.env.keep_fd(file);
            self.shared.origin = Origin::Promoter { pid, fd: self.local.file.as_ref().map_or(-1, Owned::raw), inode };
        }
        let channel = &self.mapped.get_or_init(|| Mapped { channel, _allowance: Some(allowance) }).channel;
        let shared = &mut *self.shared;
        (shared.kind, shared.side, shared.peer_pid) = (kind, side, peer_pid);
        (shared.inode, shared.doorbell_inode) = (self.env.inode(self.local.socket), self.env.inode(doorbell.raw()));
        shared.ring_until = kind.ring_lease().map_or(NEVER, |_| 0);
        self.local.doorbell = Some(doorbell);
        self.take_doorbell();
        self.advance(Event::Established);
        self.refresh_modes();
        self.set_reason(Some(Reason::NotWaited));
        channel.own().declare(flags::ATTACHED);
        if is_shared && self.local.file.is_none() {
            self.demote(Reason::Descriptors);
        }
    }

    /// Invites the peer to the ring, once nothing can read or wait for this socket unseen.
    #[cold]
    pub(crate) fn consider_inviting(&mut self, channel: &Channel) {
        let shared = &*self.shared;
        let is_watched_unseen = shared.kernel_watchers > 0 || shared.in_kernel[Direction::In as usize] > 0;
        let is_willing = shared.reader == Reader::Waited && !is_watched_unseen && !shared.rx.is_sealed();
        if !is_willing || !channel.peer().has_declared(flags::ATTACHED) {
            return;
        }
        self.shared.reader = match self.kind() {
            Kind::Unix => Reader::Invited,
            Kind::Tcp => match self.tcp_position() {
                Some(position) if position == shared.rx.kernel_position() => Reader::Verified,
                Some(_) => return self.demote(Reason::Bypassed),
                None => return,
            },
        };
        self.shared.rx.invite(channel.peer());
    }

    /// How many bytes have been read from the socket. Two calls give that, and a third shows that none arrived meanwhile.
    fn tcp_position(&self) -> Option<i64> {
        let before = TcpCounts::of(self.env, self.local.socket).ok()?;
        let position = before.arrived - self.env.queued(self.local.socket) as i64;
        let after = TcpCounts::of(self.env, self.local.socket).ok()?;
        (after.established && after.arrived == before.arrived).then_some(position)
    }

    /// A Unix socket keeps no counts, but delivers at once. So during the first ring epoch, the kernel's queue is
    /// exactly what remains before the mark.
    #[cold]
    pub(crate) fn check_first_mark(&mut self, channel: &Channel) {
        let state = || channel.peer().ring.state().tag();
        let (tag, remaining) = (state(), self.env.queued(self.local.socket));
        self.shared.reader = Reader::Verified;
        if self.shared.rx.epoch() == 1
            && tag == self.shared.rx.tag()
            && self.shared.rx.is_open()
            && state() == tag
            && self.shared.rx.recount(channel.peer(), remaining)
        {
            self.demote(Reason::Bypassed);
        }
    }

    /// Shows the connection as promoted, now that a ring has carried bytes.
    #[inline]
    pub(crate) fn note_promoted(&mut self) {
        if self.shared.reason.is_some() && !self.phase().is_demoted() && self.shared.pause.is_none() {
            self.set_reason(None);
        }
    }

    /// Call this in every read and write.
    #[inline(always)]
    pub(crate) fn heed_switches(&mut self, channel: &Channel) {
        if self.env.is_off() | channel.peer().has_declared(flags::OFF) | self.shared.pause.is_some() {
            self.pause_or_resume(channel);
        }
    }

    #[cold]
    fn pause_or_resume(&mut self, channel: &Channel) {
        let own = self.env.is_off();
        let pause = own.then_some(Reason::Off).or(channel.peer().has_declared(flags::OFF).then_some(Reason::PeerOff));
        if core::mem::replace(&mut self.shared.pause, pause) == pause {
            return;
        }
        if own {
            channel.own().declare(flags::OFF);
        } else {
            channel.own().withdraw(flags::OFF);
        }
        if pause.is_some() {
            self.close_ring(channel);
        }
        if !self.phase().is_demoted() {
            // The ring's next byte clears the reason.
            self.set_reason(pause.or(Some(Reason::NotBusy)));
        }
    }
}
