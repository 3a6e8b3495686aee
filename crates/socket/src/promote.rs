//! Into the rings: calls that the kernel carries are counted, and a busy end takes one step of the handshake at a time.
//!
//! `tollfree ctl PID off` sends a promoted connection's bytes through the kernel. The shared memory stays mapped, so that
//! `on` can undo it. Each end routes only its own writes, so it also sets a flag that asks the peer to use the kernel too.

use core::sync::atomic::Ordering::Relaxed;

use tollfree_observe::{Counter, Reason};
use tollfree_shm::ring::CAPACITY;
use tollfree_sys::clock::NEVER;
use tollfree_sys::{Errno, Result};

use crate::connection::{Connection, Mapped};
use crate::doorbell::Doorbell;
use crate::env::Env;
use crate::handshake::{Established, HandshakeError};
use crate::holders::Others;
use crate::kind::{Kind, TcpCounts};
use crate::layout::{Channel, flags};
use crate::locker::Parked;
use crate::order::{Receiver, Sender};
use crate::state::{Corks, Count, Direction, Event, Input, Output, Phase, Reader, Remote};

/// A step that fails is tried again after twice as many calls, up to 2 to this power.
const MOST_DOUBLINGS: u32 = 12;
/// Likewise for a promotion that has to be made afresh.
const MOST_ROUNDS: u32 = 8;
/// The cheap steps of such a promotion are tried this often at each interval.
const TRIES_PER_INTERVAL: u32 = 8;
/// An end that waits for its gateway looks for the answer after so many calls.
const GATEWAY_STRIDE: u32 = 32;
/// One that has left its gateway for a lasting reason waits for this many calls, and twice as many each time.
const AFTER_FUTILE_ROUND: u32 = 2048;
/// A program that splices from a connection this many times in a row is likely to go on.
const MOST_SPLICES: u8 = 128;
/// So is one that begins with this many.
const FIRST_SPLICES: u8 = 4;

impl<E: Env> Connection<'_, E> {
    pub(crate) fn enter_kernel(&mut self, direction: Direction) {
        self.shared.in_kernel[direction as usize] += 1;
        match (direction, self.channel()) {
            (Direction::Out, Some(channel)) => self.close_ring(channel),
            (Direction::In, Some(channel)) => self.shared.rx.withdraw(channel.peer()),
            (Direction::Out, None) => self.time_write(),
            (Direction::In, None) => {}
        }
    }

    /// Closes the outgoing ring, so that the next bytes may take the kernel.
    #[cold]
    fn close_ring(&mut self, channel: &Channel) {
        self.check_outgoing(channel);
        self.shared.tx.close(channel.own());
    }

    pub(crate) fn return_from_kernel(&mut self, direction: Direction, moved: Result<usize>) {
        let calls = &mut self.shared.in_kernel[direction as usize];
        *calls = calls.saturating_sub(1);
        match moved {
            Ok(count @ 1..) => {
                self.count_kernel_bytes(direction, count);
                self.count_call();
                if self.phase() == Phase::Counting {
                    self.consider_promotion(direction, count);
                } else if self.channel().is_some_and(|channel| !channel.peer().has_declared(flags::ATTACHED)) {
                    // The holder that made the offer may have gone since.
                    self.check_liveness(self.env.now());
                }
            }
            // After this end's own shutdown, that error says nothing of the peer.
            Err(Errno::PIPE) if self.channel().is_some_and(|channel| channel.own().has_declared(flags::SHUT)) => {}
            Err(Errno::CONNRESET | Errno::PIPE) if self.kind() == Kind::Tcp => {
                self.shared.health = self.shared.health.after_reset();
            }
            _ => {}
        }
        if let (Direction::In, Some(channel)) = (direction, self.channel()) {
            self.renew_invitation(channel);
        }
    }

    pub(crate) fn count_kernel_bytes(&mut self, direction: Direction, count: usize) {
        match direction {
            Direction::In => {
                self.shared.rx.received_from_kernel(count);
                self.shared.spills_in_a_row = 0;
                self.count(Counter::KernelIn, count);
            }
            Direction::Out => {
                self.shared.tx.sent_by_kernel(count);
                self.shared.spills_in_a_row = self.shared.spills_in_a_row.saturating_add(1);
                self.count(Counter::KernelOut, count);
                if self.has_rings() {
                    self.shared.ring_until = self.kind().ring_lease().map_or(NEVER, |lease| self.env.now() + lease);
                }
            }
        }
    }

    /// Notes that the program waits for this socket in a way that a ring can serve.
    #[inline]
    pub fn note_wait(&mut self) {
        self.shared.reader = self.shared.reader.max(Reader::Waited);
    }

    /// Counts a wait that only the kernel can end, as it comes or goes. While there is one, the peer is not invited to
    /// the ring.
    pub fn count_kernel_watcher(&mut self, change: i32) {
        self.shared.kernel_watchers = self.shared.kernel_watchers.saturating_add_signed(change);
        match self.channel().filter(|_| self.has_own_rings()) {
            Some(channel) if change > 0 => self.shared.rx.withdraw(channel.peer()),
            Some(channel) => self.renew_invitation(channel),
            None => {}
        }
    }

    fn consider_promotion(&mut self, direction: Direction, count: usize) {
        if self.local.handshake.search().is_some() && !self.search(direction, count) {
            return;
        }
        let (busy, shared) = (self.busy_after(), &mut *self.shared);
        shared.next_step = shared.next_step.saturating_sub(1);
        let is_due = shared.next_step == 0 || self.local.handshake.is_answered();
        if shared.calls >= busy && is_due && self.mapped.get().is_none() && self.env.may_promote() {
            self.step();
        }
    }

    #[cold]
    fn step(&mut self) {
        if self.env.is_off() {
            return self.set_reason(Some(Reason::Off));
        }
        let outcome = if self.local.handshake.is_open() || self.others() != Others::InTheWay {
            let socket = self.borrow_socket();
            self.env.handshake(&mut self.local.handshake, socket, self.shared.role)
        } else if self.marks().is_pinned_to_kernel() {
            Err(HandshakeError::Never(Reason::Escaped))
        } else {
            Err(HandshakeError::NotYet(Reason::Shared))
        };
        let outcome = outcome.map_err(|error| self.consult_gateway(error));
        match outcome {
            Ok(established) => self.promote(established),
            Err(HandshakeError::Paced) => {}
            Err(HandshakeError::NotYet(reason)) if self.local.handshake.is_asking() => {
                // The failures stay counted, so that a gateway which keeps refusing is asked ever more seldom.
                self.shared.next_step = GATEWAY_STRIDE;
                self.set_reason(Some(reason));
            }
            Err(HandshakeError::Never(reason)) => self.demote(reason),
            Err(HandshakeError::NotYet(reason)) => {
                if reason == Reason::PeerLeft {
                    // The peer is launched, and its socket has probably changed hands.
                    let shared = &mut *self.shared;
                    (shared.failed_steps, shared.rounds) = (shared.rounds, (shared.rounds + 1).min(MOST_ROUNDS));
                }
                // Looking for a caller is one system call, and for other holders a few, but starting again is dozens.
                let (restart, most) = match reason {
                    Reason::Shared => (0, MOST_ROUNDS),
                    _ => (if self.local.handshake.is_open() { 0 } else { 4 }, MOST_DOUBLINGS),
                };
                // A peer that has had rings before is likely to answer in the end.
                let tries = if self.shared.rounds > 0 && restart == 0 { TRIES_PER_INTERVAL } else { 1 };
                self.shared.next_step = 1 << (self.shared.failed_steps / tries + restart).min(most);
                self.shared.failed_steps = (self.shared.failed_steps + 1).min(most * tries);
                self.set_reason(Some(reason));
            }
        }
    }

    fn promote(&mut self, established: Established) {
        let Established { channel, side, file, allowance, doorbell, kind, peer_pid, peer_user, is_remote } =
            established;
        let channel = &self.mapped.get_or_init(|| Mapped { channel, allowance }).channel;
        let peer_pid = if peer_pid == 0 { doorbell.map_or(0, Doorbell::alias) } else { peer_pid };
        let shared = &mut *self.shared;
        (shared.kind, shared.side, shared.peer_pid, shared.peer_user) = (kind, side, peer_pid, peer_user);
        (shared.inode, shared.channel_inode) = (self.env.inode(self.local.socket), self.env.inode(file.raw()));
        (shared.rx, shared.tx) = (
            Receiver::after(shared.rx.kernel_position()).for_peer(is_remote),
            Sender::after(shared.tx.kernel_position()),
        );
        shared.remote = is_remote.then(Remote::default);
        (shared.reader, shared.input) = (shared.reader.min(Reader::Waited), Input::Open);
        (shared.ring_until, shared.pause, shared.behind_at) = (kind.ring_lease().map_or(NEVER, |_| 0), None, None);
        (shared.tx.is_narrow, self.local.doorbell) = (true, doorbell);
        self.advance(Event::Established);
        self.refresh_modes();
        self.refresh_limit();
        self.refresh_cork();
        self.set_reason(Some(Reason::NotWaited));
        let parked = Parked { file, side, kind, peer_user, is_remote };
        if doorbell.is_some() && self.park(&parked) && (!is_remote || self.begin_granting(channel)) {
            self.local.sharing.uncounted = None;
            self.stop_sharing();
            channel.own().declare(flags::ATTACHED | if self.is_shared() { flags::DETACHED } else { 0 });
        } else {
            self.yield_rings(Reason::Shared);
        }
        self.wake_gateway(channel);
        let spare = if is_remote { self.local.channel_file.replace(parked.file) } else { Some(parked.file) };
        spare.into_iter().for_each(|file| self.env.close_fd(file));
    }

    /// Goes back to counting, now that the rings are drained. It is known to be busy.
    pub(crate) fn count_again(&mut self) {
        let (busy, shared) = (self.busy_after(), &mut *self.shared);
        (shared.calls, shared.failed_steps) = (shared.calls.max(busy), 0);
        (shared.next_step, shared.rounds) = (1 << shared.rounds, (shared.rounds + 1).min(MOST_ROUNDS));
        shared.reader = Reader::Waited;
        if shared.remote.take().is_some_and(|remote| remote.is_futile) {
            shared.next_step = AFTER_FUTILE_ROUND << shared.futile_rounds;
            shared.futile_rounds = (shared.futile_rounds + 1).min(MOST_DOUBLINGS as u8);
        }
    }

    /// Call this when `TCP_CORK` may have changed.
    pub fn refresh_cork(&mut self) {
        let Some(channel) = self.channel().filter(|_| self.kind() == Kind::Tcp) else { return };
        let cork = || self.env.option(self.local.socket, libc::IPPROTO_TCP, libc::TCP_CORK);
        if self.shared.corks == Corks::Ignored {
            return;
        }
        if cork().is_ok_and(|[value]| value != 0) {
            self.shared.output = Output::Corked;
            self.close_ring(channel);
        } else if self.shared.output == Output::Corked {
            self.shared.output = Output::Flushed;
            if self.shared.corks == Corks::AroundFile {
                self.shared.corks = Corks::Ignored;
            }
        }
    }

    /// Call this before `sendfile`.
    pub fn before_sendfile(&mut self) {
        if self.shared.output == Output::Corked {
            self.shared.corks = Corks::AroundFile;
        }
    }

    /// Call this before a `splice` from the socket. The kernel moves pages where a ring copies, and in fewer system calls.
    pub fn before_splice(&mut self) {
        let ((count, then), now) = (self.shared.splices, self.shared.calls);
        // A proxy also writes to the socket between two of them.
        let count = if now.wrapping_sub(then) <= 4 { count.saturating_add(1) } else { 1 };
        self.shared.splices = (count, now);
        if count == MOST_SPLICES || (count == FIRST_SPLICES && now < 2 * u32::from(count)) {
            self.demote(Reason::Feature);
        }
    }

    /// Call this when the size of the send buffer may have changed. The ring takes half as much, and then the kernel its own.
    pub fn refresh_limit(&mut self) {
        if self.has_own_rings() {
            let size = self.env.option(self.local.socket, libc::SOL_SOCKET, libc::SO_SNDBUF);
            self.shared.tx.set_limit(size.map_or(CAPACITY, |[size]| size as usize / 2));
        }
    }

    /// Invites the peer to the ring, for the first time, once the program is known to wait where a ring can serve it.
    #[cold]
    pub(crate) fn consider_inviting(&mut self, channel: &Channel) {
        let is_willing = self.shared.reader == Reader::Waited && self.may_invite() && self.env.sees_waits();
        if !is_willing || !channel.peer().has_declared(flags::ATTACHED) {
            return;
        }
        if self.kind() == Kind::Tcp {
            let Some((counts, position)) = TcpCounts::with_position(self.env, self.local.socket) else { return };
            if self.shared.count == Count::Whole && position != self.shared.rx.kernel_position() {
                return self.demote(Reason::Bypassed);
            }
            self.shared.rx.set_kernel_position(position);
            self.shared.rx.allow(counts.arrived);
        }
        self.shared.reader = Reader::Invited;
        self.shared.rx.invite(channel.peer());
        channel.own().declare(flags::COUNTING);
        self.wake_gateway(channel);
    }

    fn may_invite(&self) -> bool {
        let shared = &*self.shared;
        shared.kernel_watchers == 0 && shared.in_kernel[Direction::In as usize] == 0 && !shared.rx.is_sealed()
    }

    /// Call this when a read from the kernel, or a wait there, is over.
    pub(crate) fn renew_invitation(&mut self, channel: &Channel) {
        if self.shared.reader < Reader::Invited {
            return;
        }
        if self.may_invite() {
            self.shared.rx.invite(channel.peer());
        } else {
            self.shared.rx.publish_count(channel.peer());
        }
        self.wake_writer(channel);
        if self.is_bound() && self.shared.rx.kernel_room() == 0 && !self.shared.rx.is_open() {
            // The far writer needs the count to open its ring.
            self.wake_gateway(channel);
        }
    }

    /// A Unix socket keeps no counts. But when the ring opens, the reader has read all that the writer has sent.
    #[cold]
    pub(crate) fn check_first_count(&mut self, channel: &Channel) {
        self.shared.reader = Reader::Verified;
        // Relaxed: the ring's opening has published it.
        let sent = channel.peer().extension.sent.load(Relaxed);
        if self.shared.count == Count::Whole
            && sent >= 0
            && self.shared.remote.is_none()
            && sent != self.shared.rx.kernel_position()
        {
            self.demote(Reason::Bypassed);
        }
    }

    /// Shows the connection as promoted, now that a ring has carried bytes.
    #[inline]
    pub(crate) fn note_promoted(&mut self) {
        if self.shared.reason.is_some() && self.phase() == Phase::Promoted && self.shared.pause.is_none() {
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

    /// The same, for a fast path, which has found that this process is not diverted.
    #[inline(always)]
    pub(crate) fn heed_peers_switch(&mut self, channel: &Channel) {
        if channel.peer().has_declared(flags::OFF) | self.shared.pause.is_some() {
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
        if let Some(reason) = pause {
            self.close_ring(channel);
            if self.is_remote() {
                // Even the kernel's bytes would depend on the gateway.
                self.yield_rings(reason);
            }
        }
        if self.phase() == Phase::Promoted {
            // The ring's next byte clears the reason.
            self.set_reason(pause.or(Some(Reason::NotBusy)));
        }
    }
}
