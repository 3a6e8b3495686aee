//! One end of a connection, as one process holds it.

#![allow(unsafe_code)] // A pin keeps a watch beyond the borrow that it came from.

use core::cell::OnceCell;
use core::{mem, ptr};

use rustix::fd::BorrowedFd;
use tollfree_observe::{Counter, Reason, Record, trace};
use tollfree_shm::channel::Watch;
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::{RawFd, clock::Nanos};

use crate::doorbell::Doorbell;
use crate::env::Env;
use crate::handshake::{Allowance, Handshake};
use crate::kind::Kind;
use crate::layout::Channel;
use crate::options::Modes;
use crate::sharing::{Sharing, Turn};
use crate::state::{Direction, Event, Notice, Phase, Reader, Shared};

/// What each process that holds an end has for itself.
#[derive(Debug)]
pub struct Holder {
    /// A shared reference can set it, and only an exclusive one takes it away. So a borrow of the channel outlasts any change
    /// to the rest.
    pub(crate) mapped: OnceCell<Mapped>,
    pub(crate) local: Local,
}

#[derive(Debug)]
pub(crate) struct Mapped {
    pub channel: Channel,
    pub allowance: Option<Allowance>,
}

#[derive(Debug)]
pub(crate) struct Local {
    pub socket: RawFd,
    pub dirty: bool,
    pub record: Option<&'static Record>,
    pub sharing: Sharing,
    pub notice: Notice,
    pub handshake: Handshake,
    /// Only the holder that made the handshake, and its children, have it.
    pub doorbell: Option<&'static Doorbell>,
    /// The file of a channel to a gateway, which a new gateway would need.
    pub channel_file: Option<Owned>,
    /// The calls that have let go of the lock and will be back.
    pub calls: u32,
    /// How many pins there are, by who has them.
    pub pins: [u32; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PinnedBy {
    Call,
    Registration,
}

/// A watch that keeps its channel mapped until it is given to [`Connection::unpin`].
#[derive(Debug)]
pub struct Pinned {
    watch: Watch<'static>,
    by: PinnedBy,
}

impl Pinned {
    /// The incoming ring as it was last seen.
    #[inline(always)]
    pub fn watch(&self) -> Watch<'_> {
        self.watch
    }
}

impl Holder {
    /// The holder of a new socket.
    ///
    /// # Safety
    ///
    /// As for [`set_socket`](Self::set_socket).
    pub const unsafe fn new(socket: RawFd) -> Self {
        Self { mapped: OnceCell::new(), local: Local::new(socket) }
    }

    /// Joins the parts.
    #[inline(always)]
    pub fn connection<'a, E: Env>(&'a mut self, shared: &'a mut Shared, env: &'a E) -> Connection<'a, E> {
        Connection { shared, local: &mut self.local, mapped: &self.mapped, env }
    }

    /// One of this process's numbers for the socket.
    #[inline]
    pub fn socket(&self) -> RawFd {
        self.local.socket
    }

    /// Changes that number.
    ///
    /// # Safety
    ///
    /// The caller must own it or act for its owner, and change it again before it can name another file.
    #[inline]
    pub unsafe fn set_socket(&mut self, socket: RawFd) {
        self.local.socket = socket;
    }

    /// Set by the connection when its epoll registrations must be looked at again, and cleared by its front end.
    #[inline(always)]
    pub fn dirty(&mut self) -> &mut bool {
        &mut self.local.dirty
    }

    /// Where this process counts the connection's traffic.
    pub fn record(&mut self) -> &mut Option<&'static Record> {
        &mut self.local.record
    }

    /// Whether this process has the channel mapped.
    pub fn has_channel(&self) -> bool {
        self.mapped.get().is_some()
    }

    /// Whether a handshake is in progress.
    #[inline]
    pub fn is_in_handshake(&self) -> bool {
        self.local.handshake.is_open()
    }

    /// The doorbell, if this process has it.
    pub fn doorbell(&self) -> Option<&'static Doorbell> {
        self.local.doorbell
    }

    /// Drops its hold on the doorbell without counting that, as a forked child does before it counts them all again.
    pub fn forget_doorbell(&mut self) {
        self.local.doorbell = None;
    }

    /// Whether any call has let go of the lock and will be back.
    #[inline]
    pub fn has_calls(&self) -> bool {
        self.local.calls > 0
    }

    /// Whether any of them waits for the rings, and so needs the socket to stay open.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.local.pins[PinnedBy::Call as usize] > 0
    }

    /// Whether it has a channel, a handshake or a locker that the connection has moved on from.
    #[inline]
    pub fn has_leftovers(&self, phase: Phase) -> bool {
        let is_idle = || self.has_channel() || (phase == Phase::Kernel && self.local.sharing.locker.is_some());
        !phase.has_rings() && !self.has_waiters() && (is_idle() || (phase.is_final() && self.is_in_handshake()))
    }

    /// Lets go of those, unless a pin still needs the channel.
    pub fn release(&mut self, phase: Phase, env: &impl Env) {
        self.close_channel_file(env);
        if self.local.pins == [0; 2] {
            self.local.doorbell.take().inspect(|doorbell| env.drop_doorbell(doorbell));
            self.mapped.take();
        }
        if phase.is_final() {
            self.local.handshake.abandon(env.settings(), env);
        }
        if phase == Phase::Kernel {
            self.local.sharing.locker.take().into_iter().for_each(|locker| env.close_fd(locker));
        }
    }

    /// The file of its channel to a gateway.
    pub fn channel_file(&mut self) -> &mut Option<Owned> {
        &mut self.local.channel_file
    }

    /// Closes what only a new gateway would need.
    pub fn close_channel_file(&mut self, env: &impl Env) {
        self.local.channel_file.take().into_iter().for_each(|file| env.close_fd(file));
    }

    /// Lets go of everything but the socket, which has been closed.
    pub fn release_all(&mut self, env: &impl Env) {
        self.release(Phase::Kernel, env);
    }

    /// Stops counting the calls that are in flight.
    ///
    /// # Safety
    ///
    /// No call that is in flight may go on.
    pub unsafe fn forget_calls(&mut self) {
        (self.local.calls, self.local.pins[PinnedBy::Call as usize]) = (0, 0);
    }

    /// Forgets the parent's threads, counters and handshake.
    ///
    /// # Safety
    ///
    /// This must be the only thread of a child that has just been forked.
    pub unsafe fn after_fork(&mut self, shared: &mut Shared, env: &impl Env) {
        // SAFETY: the other threads are gone.
        unsafe { self.forget_calls() };
        self.local.handshake.forget(env);
        (self.local.record, shared.in_kernel, shared.kernel_watchers) = (None, [0; 2], 0);
        if self.is_shared() {
            (self.local.sharing.turn, self.local.sharing.is_announced) = (Turn::Inherited, false);
            self.connection(shared, env).announce();
        }
        if shared.phase == Phase::Counting {
            (shared.calls, shared.next_step, shared.failed_steps, shared.reader) = (0, 0, 0, Reader::Unobserved);
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if self.local.pins != [0; 2] {
            mem::forget(self.mapped.take());
        }
    }
}

impl Local {
    pub const fn new(socket: RawFd) -> Self {
        Self {
            socket,
            dirty: false,
            record: None,
            sharing: Sharing::SOLE,
            notice: Notice::Untried,
            handshake: Handshake::IDLE,
            doorbell: None,
            channel_file: None,
            calls: 0,
            pins: [0; 2],
        }
    }
}

/// A connection, for as long as its front end has it locked. No method waits for the peer's data.
pub struct Connection<'a, E> {
    pub(crate) shared: &'a mut Shared,
    pub(crate) local: &'a mut Local,
    pub(crate) mapped: &'a OnceCell<Mapped>,
    pub(crate) env: &'a E,
}

impl<'a, E: Env> Connection<'a, E> {
    /// Where it is in its life.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.shared.phase
    }

    /// Its kind, which is known once it has been promoted.
    pub fn kind(&self) -> Kind {
        self.shared.kind
    }

    /// Whether calls must look at the rings.
    #[inline]
    pub fn has_rings(&self) -> bool {
        self.channel().is_some()
    }

    #[inline(always)]
    pub(crate) fn channel(&self) -> Option<&'a Channel> {
        self.mapped.get().filter(|_| self.shared.phase.has_rings()).map(|mapped| &mapped.channel)
    }

    /// Whether a descriptor is the socket that was promoted, and not its substitute or some other file.
    pub fn is_socket(&self, fd: RawFd) -> bool {
        self.has_inode(self.env.inode(fd))
    }

    /// Whether that socket has this inode. One that was never promoted may have any.
    pub fn has_inode(&self, inode: u64) -> bool {
        self.shared.inode == inode || self.shared.inode == 0
    }

    pub(crate) fn borrow_socket(&self) -> BorrowedFd<'a> {
        // SAFETY: `set_socket`'s caller answers for the number.
        unsafe { fd::borrow(self.local.socket) }
    }

    /// Pins the incoming ring as it is now, for an epoll registration.
    pub fn pin(&mut self) -> Option<Pinned> {
        self.pin_by(PinnedBy::Registration)
    }

    #[inline]
    pub(crate) fn pin_by(&mut self, by: PinnedBy) -> Option<Pinned> {
        let watch = self.watch(self.channel()?);
        self.local.pins[by as usize] += 1;
        // SAFETY: the channel is never unmapped while a pin is counted, and `Pinned` lends the watch only with itself.
        Some(Pinned { watch: unsafe { mem::transmute::<Watch<'_>, Watch<'static>>(watch) }, by })
    }

    /// Has a pin of this connection see the ring as it is now. Call it before looking, so that no later change is missed.
    #[inline(always)]
    pub fn refresh(&self, pinned: &mut Pinned) {
        if let Some(channel) = self.channel_of(pinned) {
            // SAFETY: it is the same channel, which the pin keeps mapped.
            pinned.watch = unsafe { mem::transmute::<Watch<'_>, Watch<'static>>(self.watch(channel)) };
        }
    }

    /// Takes a pin of this connection back.
    pub fn unpin(&mut self, pinned: Pinned) {
        if self.channel_of(&pinned).is_some() {
            // A forked child starts its calls' pins from zero, even if a signal handler forked in the middle of one.
            let pins = &mut self.local.pins[pinned.by as usize];
            *pins = pins.saturating_sub(1);
        }
    }

    #[inline(always)]
    fn channel_of(&self, pinned: &Pinned) -> Option<&'a Channel> {
        self.mapped
            .get()
            .map(|mapped| &mapped.channel)
            .filter(|channel| ptr::addr_eq(channel.own(), pinned.watch.own()))
    }

    #[inline(always)]
    pub(crate) fn watch(&self, channel: &'a Channel) -> Watch<'a> {
        channel.watch(|state| self.shared.rx.next_offset(channel.peer(), state.tag()))
    }

    /// How long a call in this direction may wait, or `None` if the socket does not block.
    #[inline]
    pub fn timeout(&self, direction: Direction) -> Option<Nanos> {
        let modes = self.shared.modes.as_ref().unwrap_or(&Modes::DEFAULT);
        (!modes.nonblocking).then_some(modes.timeouts[direction as usize])
    }

    /// How its calls wait. The kernel is asked only the first time, and after a change.
    #[inline]
    pub fn modes(&mut self) -> Modes {
        let negative = self.shared.negative_timeouts;
        *self.shared.modes.get_or_insert_with(|| {
            let modes = Modes::of(self.env, self.local.socket).unwrap_or(Modes::DEFAULT);
            Modes { timeouts: [0, 1].map(|at| if negative & 1 << at != 0 { 0 } else { modes.timeouts[at] }), ..modes }
        })
    }

    /// Call this whenever the program may have changed the socket's [`Modes`].
    pub fn refresh_modes(&mut self) {
        self.shared.modes = None;
        if self.phase().has_rings() {
            self.modes();
            self.refresh_ancillary();
        }
    }

    /// Notes that the program has just set a time-out.
    pub fn set_timeout(&mut self, direction: Direction, is_negative: bool) {
        let bit = 1 << direction as u8;
        self.shared.negative_timeouts = self.shared.negative_timeouts & !bit | if is_negative { bit } else { 0 };
        self.refresh_modes();
        // No other holder could learn of it.
        if is_negative && self.is_shared() {
            self.demote(Reason::Feature);
        }
    }

    /// Notes that the program has just set or cleared `O_NONBLOCK`.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.shared.modes = self.shared.modes.map(|modes| Modes { nonblocking, ..modes });
    }

    /// Writes the connection's number and state to its counters.
    pub fn describe(&self) {
        if let Some(record) = self.local.record {
            record.describe(self.local.socket, self.shared.reason);
        }
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter, amount: usize) {
        if let Some(record) = self.local.record {
            record.add(counter, amount);
        }
    }

    pub(crate) fn set_reason(&mut self, reason: Option<Reason>) {
        match (mem::replace(&mut self.shared.reason, reason), reason) {
            (Some(_), None) => self.env.trace(trace::Kind::Promoted, self.local.socket as u32, 0),
            (None, Some(reason)) => self.env.trace(trace::Kind::Demoted, self.local.socket as u32, reason as u32),
            _ => {}
        }
        self.describe();
    }

    pub(crate) fn advance(&mut self, event: Event) {
        self.shared.phase = self.shared.phase.after(event);
        self.local.dirty = true;
    }
}
