//! A socket that several processes hold. They share no lock, so one that is stopped or killed holds nobody up.
//!
//! One process at a time has the rings: the one that promoted the connection. Any other holder **takes its turn** before
//! its first call:
//!
//! 1. It puts the user's [mark](crate::marks) on the socket. From then on nobody else promotes it.
//! 2. It finds the last channel: in its own memory since a `fork`, in the [locker], or as an [export](crate::export).
//! 3. It seals both rings. Their bytes go to whoever reads first, and then all go on through the kernel.
//!
//! A process promotes the connection afresh once it is the only user, and each other holder could find the new channel.
//! It parks the file before it looks for other users, and they mark the socket before they look for the file. So at least
//! one of the two sees the other.
//!
//! Relatives by `fork` are a [`Family`], and are counted in memory. Once a socket has left its family, each family that
//! holds it has a token among its marks. A killed holder leaves a count too high or a token behind, which costs only speed.
//!
//! A socket that has no channel may also go through a `fork` **uncounted**. Then nobody promotes it while another process of
//! that family is left, and it stays in the kernel for good if it leaves the family meanwhile.

use core::mem;
use core::sync::atomic::Ordering::SeqCst;

use rustix::fd::AsFd;
use tollfree_observe::Reason;
use tollfree_shm::relatives::Relatives;
use tollfree_sys::fd::Owned;
use tollfree_sys::{RawFd, Result};

use crate::connection::{Connection, Holder, Mapped};
use crate::env::Env;
use crate::layout::{Channel, flags};
use crate::locker::{self, Parked};
use crate::marks::{Marks, Token};
use crate::order::{self, Receiver, Sender};
use crate::sharing::{Family, Turn};
use crate::state::{Count, Event, Health, Notice, Phase, Reader, Remote, Shared};

/// What the other holders mean for a promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Others {
    None,
    /// They are idle, and have the locker.
    Idle,
    /// One is a user, or could not find the channel.
    InTheWay,
}

impl Holder {
    /// Whether the socket may have other holders.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.local.sharing.turn != Turn::Sole
    }

    /// Whether neither [`take_turn`](Self::take_turn) nor [`Connection::follow_others`] has anything to do.
    #[inline(always)]
    pub fn has_turn(&self) -> bool {
        match self.local.sharing.turn {
            Turn::Sole => true,
            Turn::Taken => self.mapped.get().is_some_and(|mapped| !order::is_sealed(mapped.channel.peer())),
            _ => false,
        }
    }

    /// Whether this process has made a call since another could.
    pub fn is_user(&self) -> bool {
        matches!(self.local.sharing.turn, Turn::Sole | Turn::Taken | Turn::Reserved)
    }

    /// Call this before using the socket in any way.
    pub fn take_turn(&mut self, shared: &mut Shared, env: &impl Env) {
        let turn = self.local.sharing.turn;
        if !matches!(turn, Turn::Sole | Turn::Taken) && !shared.phase.is_final() {
            self.connection(shared, env).mark_as_user();
            if turn == Turn::Inherited {
                self.connection(shared, env).take_over_rings();
            }
            let is_live = |mapped: &Mapped| shared.phase.has_rings() && !order::is_sealed(mapped.channel.peer());
            let is_lost = mem::take(&mut self.local.sharing.has_missed);
            if is_lost || (!self.mapped.get().is_some_and(is_live) && self.adopt_parked(shared, env).is_err()) {
                // The ring may hold its next bytes.
                shared.remote = None;
                let _ = Channel::private().map(|empty| self.adopt(shared, env, empty));
                self.connection(shared, env).give_up();
            }
        }
    }

    /// Like [`take_turn`](Self::take_turn), for the last holder, which is about to close the socket.
    pub fn take_last_turn(&mut self, shared: &mut Shared, env: &impl Env) {
        if self.has_channel() || self.local.sharing.locker.is_some() {
            self.take_turn(shared, env);
        }
    }

    fn adopt_parked(&mut self, shared: &mut Shared, env: &impl Env) -> Result<()> {
        let Some(locker) = &self.local.sharing.locker else { return Ok(()) };
        let Some(Parked { file, side, kind, peer_user, is_remote }) = env.with_room(|| locker::peek(env, locker))?
        else {
            return Ok(());
        };
        let inode = env.inode(file.raw());
        if inode != shared.channel_inode {
            let channel = Channel::open(file.as_fd(), side)?;
            (shared.kind, shared.side, shared.peer_user, shared.channel_inode) = (kind, side, peer_user, inode);
            shared.remote = is_remote.then(Remote::default);
            self.adopt(shared, env, channel);
        }
        Ok(())
    }

    /// Takes over a channel that another process promoted. An earlier one has been drained by then.
    pub(crate) fn adopt(&mut self, shared: &mut Shared, env: &impl Env, channel: Channel) {
        self.local.doorbell.take().inspect(|doorbell| env.drop_doorbell(doorbell));
        self.close_channel_file(env);
        let earlier = self.mapped.take();
        // An epoll set that came through `fork` may still watch it.
        if mem::take(&mut self.local.pins) != [0; 2] {
            mem::forget(earlier);
        }
        self.mapped.get_or_init(|| Mapped { channel, allowance: None });
        (shared.phase, shared.inode) = (Phase::Promoted, env.inode(self.local.socket));
        self.connection(shared, env).take_over_rings();
        self.connection(shared, env).announce();
    }

    /// Gives it a locker, or takes that away, while it has one holder. Returns the one that it had.
    pub fn replace_locker(&mut self, locker: Option<Owned>) -> Option<Owned> {
        mem::replace(&mut self.local.sharing.locker, locker)
    }

    /// Its locker.
    pub fn locker(&self) -> Option<RawFd> {
        self.local.sharing.locker.as_ref().map(Owned::raw)
    }

    /// Whether this process has the user's mark.
    pub fn is_marked(&self) -> bool {
        self.local.sharing.turn == Turn::Taken
    }

    /// Whether its token is that of a copy in a message.
    pub fn came_in_message(&self) -> bool {
        self.local.sharing.token().is_some_and(Token::is_for_receiver)
    }

    /// Whether the socket has ever left this process's family.
    pub fn has_token(&self) -> bool {
        self.local.sharing.token().is_some()
    }

    /// Whether forks may pass over it from now on: it has nothing but the socket, and no other process holds that.
    pub fn try_to_pass_over(&self) -> bool {
        let (local, has_handshake) = (&self.local, !self.local.handshake.is_idle());
        let has_more = self.has_channel() || has_handshake || local.doorbell.is_some() || self.locker().is_some();
        if has_more || local.dirty || self.has_calls() || local.sharing.has_relatives() {
            return false;
        }
        // A relative that comes back from an `exec` finds this flag, or else is counted here. One that has left for good made
        // its token first.
        local.sharing.family.inspect(|family| family.is_passed_over.store(true, SeqCst));
        !local.sharing.has_relatives() && !self.has_token()
    }

    /// Notes that a `fork` has passed over it, and so given it to one of these.
    pub fn add_uncounted(&mut self, relatives: Relatives) {
        let sharing = &mut self.local.sharing;
        // Earlier ones are counted by a segment that the later ones have inherited.
        sharing.uncounted.get_or_insert(relatives);
        if sharing.turn == Turn::Sole {
            sharing.turn = Turn::Due;
        }
    }

    /// Moves what the relatives must share into a family, or with `None` out of it.
    pub fn set_family(&mut self, family: Option<&'static Family>) {
        let sharing = &mut self.local.sharing;
        (sharing.token, sharing.family) = (sharing.token(), family);
        if let Some(family) = family {
            family.token.store(sharing.token.map_or(0, Token::to_bits), SeqCst);
            family.is_reserved.store(sharing.turn == Turn::Reserved, SeqCst);
        }
    }
}

impl<'a, E: Env> Connection<'a, E> {
    /// The marks on its socket.
    pub fn marks(&self) -> Marks<'a, E> {
        Marks(self.env, self.local.socket)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.local.sharing.turn != Turn::Sole
    }

    pub(crate) fn has_own_rings(&self) -> bool {
        self.has_rings() && self.local.sharing.turn != Turn::Inherited
    }

    fn mark_as_user(&mut self) {
        let is_marked = self.marks().set_user(true).is_ok();
        let sharing = &mut self.local.sharing;
        let was_reserved = mem::replace(&mut sharing.turn, Turn::Taken) == Turn::Reserved;
        if let Some(family) = sharing.family.filter(|_| was_reserved || !is_marked) {
            family.is_reserved.store(!is_marked, SeqCst);
        }
        if !is_marked {
            self.demote(Reason::Shared);
        }
        self.shared.count = Count::Partial;
    }

    fn take_over_rings(&mut self) {
        let Some(channel) = self.channel() else { return };
        channel.own().declare(flags::AGAIN | flags::DETACHED | flags::OTHER_WRITERS);
        self.shared.rx = Receiver::take_over(channel.peer()).for_peer(self.is_remote());
        self.shared.tx = Sender::take_over(channel.own());
        self.wake_gateway(channel);
        (self.shared.reader, self.shared.pause) = (Reader::Verified, None);
        if self.phase() == Phase::Aborted {
            self.shared.rx.abandon(channel.peer());
            self.shared.tx.abandon(channel.own());
        }
        self.yield_rings(Reason::Shared);
    }

    /// Takes in what other holders have done, while this process does not have the rings to itself.
    pub fn follow_others(&mut self) {
        if !self.is_shared() {
            return;
        }
        // Any of them may have changed the socket's modes.
        self.shared.modes = None;
        let Some(channel) = self.channel() else { return };
        if channel.own().has_declared(flags::REPORTED) && self.shared.health.is_reset() {
            self.shared.health = Health::Reset;
        }
        self.refresh_modes();
        self.next(channel);
    }

    /// Call this before another process may get the socket, in the process that has it. If it is idle here, the other can
    /// then be its only user.
    pub fn share(&mut self) {
        let is_idle = self.local.calls == 0 && self.shared.kernel_watchers == 0 && self.local.pins == [0; 2];
        let turn = self.local.sharing.turn;
        if let Some(channel) = self.channel().filter(|_| turn == Turn::Sole) {
            channel.own().declare(flags::DETACHED);
        }
        self.local.sharing.turn = match turn {
            Turn::Sole | Turn::Reserved if !is_idle => Turn::Reserved,
            Turn::Taken if !is_idle || self.marks().set_user(false).is_err() => Turn::Taken,
            Turn::Inherited => Turn::Inherited,
            _ => Turn::Due,
        };
        let sharing = &self.local.sharing;
        if let Some(family) = sharing.family.filter(|_| matches!(turn, Turn::Sole | Turn::Reserved)) {
            family.is_reserved.store(sharing.turn == Turn::Reserved, SeqCst);
        }
        self.announce();
    }

    /// Lets a relay tell this holder from one that has been killed.
    pub fn announce(&mut self) {
        if self.has_rings() && self.is_shared() && !self.local.sharing.is_announced {
            self.local.sharing.is_announced = self.marks().set_holder().is_ok();
        }
    }

    /// Ends a handshake that is under way, unless this process is a user. Its name must be free for whichever is next.
    pub fn make_way(&mut self) {
        if self.local.sharing.turn == Turn::Due {
            self.local.handshake.abandon(self.env.settings(), self.env);
        }
    }

    /// Puts this family's token on the socket, because the socket is about to leave the family.
    pub(crate) fn put_token(&mut self) -> Result<()> {
        // A `fork` that is under way has not added its child to the kernel's count yet.
        if self.local.sharing.uncounted.is_some_and(|relatives| !self.env.may_promote() || !relatives.is_alone()) {
            self.marks().pin_to_kernel();
        }
        let sharing = &mut self.local.sharing;
        let fresh = Token::fresh(self.env, sharing.locker.is_some() && !sharing.is_reserved(), false);
        match sharing.family {
            Some(family) => _ = family.token.compare_exchange(0, fresh.to_bits(), SeqCst, SeqCst),
            None => _ = sharing.token.get_or_insert(fresh),
        }
        self.marks().set_token(self.local.sharing.token().unwrap_or(fresh), true)
    }

    /// Puts the token back, in a process that counts as a holder again after an `exec` that failed.
    pub fn rejoin(&mut self) {
        self.local.sharing.token().map(|token| self.marks().set_token(token, true));
        let sharing = &mut self.local.sharing;
        sharing.has_missed |= sharing.count_unparked(0) != sharing.unparked;
    }

    /// Call this once the family counts this process again. It cannot know of the children that were not counted meanwhile.
    pub fn pin_if_passed_over(&self) {
        if self.local.sharing.family.is_some_and(|family| family.is_passed_over.load(SeqCst)) {
            self.marks().pin_to_kernel();
        }
    }

    /// Call this before this process may cease to be a holder, and its family's count goes down.
    pub fn prepare_to_leave(&mut self) {
        self.local.sharing.unparked = self.local.sharing.count_unparked(0);
    }

    /// Call this when this process ceases to be a holder, with whether it was the last of its family. Returns whether it
    /// was the last of all.
    pub fn leave(&mut self, is_last_relative: bool) -> bool {
        let sharing = &self.local.sharing;
        if let Some(family) = sharing.family.filter(|_| sharing.turn == Turn::Reserved) {
            family.is_reserved.store(false, SeqCst);
        }
        let Some(token) = sharing.token().filter(|_| is_last_relative) else { return is_last_relative };
        let marks = self.marks();
        marks.set_token(token, false).is_ok() && !marks.has_near_holders(None) && !marks.has_far_holders(None)
    }

    /// Whether a holder that is not launched may have the socket.
    pub fn has_escaped(&self) -> bool {
        self.is_shared() && self.marks().is_pinned_to_kernel()
    }

    /// Lets the next user find the rings sealed, and the peer's later bytes in the kernel.
    pub fn end_turn(&mut self) {
        if self.local.sharing.turn != Turn::Inherited {
            self.yield_rings(Reason::Shared);
        }
    }

    /// Takes the user's mark off for a process that is not going to close the socket: one that calls `exec`.
    pub fn unmark(&mut self) {
        if self.local.sharing.turn == Turn::Taken {
            let _ = self.marks().set_user(false);
            self.local.sharing.turn = Turn::Due;
        }
    }

    /// Call this when this process's marks have gone: it has closed one of its numbers, or they were a `vfork` child's.
    pub fn forget_announcement(&mut self) {
        self.local.sharing.is_announced = false;
    }

    /// Closing any of a process's numbers for the socket takes its mark off. So call this before, and
    /// [`mark_again`](Self::mark_again) afterwards: a token stands in for the mark meanwhile.
    ///
    /// Keep the connection locked throughout. The `close` would also free exported bytes that another thread is reading.
    pub fn cover_mark(&self) -> Option<Token> {
        let token = Token::fresh(self.env, false, true);
        (self.local.sharing.turn == Turn::Taken && self.marks().set_token(token, true).is_ok()).then_some(token)
    }

    /// Undoes [`cover_mark`](Self::cover_mark).
    pub fn mark_again(&self, token: Token) {
        if self.local.sharing.turn != Turn::Taken || self.marks().set_user(true).is_ok() {
            let _ = self.marks().set_token(token, false);
        }
    }

    /// Whether this process is the only holder, by the kernel's word and its family's.
    pub fn is_only_holder(&self) -> bool {
        let (sharing, marks) = (&self.local.sharing, self.marks());
        let has_strangers = |own| marks.has_far_holders(Some(own)) || marks.has_near_holders(Some(own));
        let has_relatives = || sharing.has_relatives() || sharing.has_uncounted_holders();
        !self.is_shared() || !(has_relatives() || sharing.token().is_some_and(has_strangers))
    }

    pub(crate) fn others(&self) -> Others {
        let (sharing, marks) = (&self.local.sharing, self.marks());
        if !self.is_shared() {
            return Others::None;
        }
        // A relative makes its token before it leaves, so the count comes first.
        let (has_relatives, own) = (sharing.has_relatives(), sharing.token());
        // Likewise, an uncounted one pins the socket before it leaves.
        let has_obstacle = || sharing.has_uncounted_holders() || marks.has_obstacle(own);
        if sharing.turn != Turn::Taken || sharing.is_reserved() || has_obstacle() {
            Others::InTheWay
        } else if !has_relatives && (own.is_none() || !marks.has_near_holders(own)) {
            Others::None
        } else if sharing.locker.is_some() {
            Others::Idle
        } else {
            Others::InTheWay
        }
    }

    /// Leaves a new channel for the other holders. Returns whether it may be used.
    pub(crate) fn park(&self, parked: &Parked) -> bool {
        let locker = self.local.sharing.locker.as_ref();
        locker.inspect(|locker| locker::clear(self.env, locker));
        match self.others() {
            Others::None if self.local.sharing.family.is_none() => true,
            // A relative that is not counted may be in an `exec` that is about to fail.
            Others::None if locker.is_none() => {
                self.local.sharing.count_unparked(1);
                self.others() == Others::None
            }
            Others::None | Others::Idle => {
                locker.is_some_and(|locker| locker::park(self.env, locker, parked).is_ok())
                    && self.others() != Others::InTheWay
            }
            Others::InTheWay => false,
        }
    }

    /// Goes back to being the only holder, if it is, and has no family any more.
    pub fn stop_sharing(&mut self) {
        let sharing = &self.local.sharing;
        if sharing.turn == Turn::Taken && sharing.family.is_none() && self.others() == Others::None {
            self.local.sharing.token.take().map(|token| self.marks().set_token(token, false));
            let _ = self.marks().set_user(false);
            self.local.sharing.uncounted = None;
            self.local.sharing.locker.take().into_iter().for_each(|locker| self.env.close_fd(locker));
            (self.local.sharing.turn, self.local.notice) = (Turn::Sole, self.local.notice.max(Notice::Unknown));
            self.channel().inspect(|channel| channel.own().withdraw(flags::DETACHED));
        }
    }

    /// Frees the parked channel, now that nothing in it is owed to anyone. Only a user can have parked a later one.
    pub(crate) fn clear_locker(&self) {
        let sharing = &self.local.sharing;
        sharing.locker.as_ref().filter(|_| sharing.turn == Turn::Taken).inspect(|it| locker::clear(self.env, it));
    }

    /// Whether a relay has taken the socket, as it may have at another holder's request.
    pub(crate) fn notice_relay(&mut self) -> bool {
        let is_taken = |marks: Marks<'_, E>| marks.relay().is_some() && !marks.is_declined();
        if self.has_rings() && self.is_shared() && !self.env.is_relay() && is_taken(self.marks()) {
            self.set_reason(Some(Reason::Relayed));
            self.advance(Event::Relay);
        }
        self.phase() == Phase::Relayed
    }
}
