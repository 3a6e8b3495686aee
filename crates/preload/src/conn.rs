//! A socket in the table: its lock, its numbers, and who is inside a call on it.

use std::mem::{ManuallyDrop, offset_of};
use std::ops::{Deref, DerefMut};
use std::os::fd::{OwnedFd, RawFd};

use rustix::io::Result;
use tollfree_observe::trace::Kind;
use tollfree_socket::phase::Phase;
use tollfree_socket::settings::Settings;
use tollfree_socket::{End, Holder, Host, Stream};

use crate::epoll::{self, Mirror, Seats};
use crate::family::Kin;
use crate::lock::{Guard, Lock};
use crate::registry::REGISTRY;
use crate::table::{self, Entry};
use crate::{counters, fork, hand_back, hidden, process, thread};

pub struct Conn {
    index: usize,
    pub state: Lock<State>,
}

pub struct State {
    /// Whether the slot is in use. It stays so after the last `close` while a call is still inside.
    pub live: bool,
    /// How many of the program's numbers name the socket.
    pub numbers: u32,
    /// The calls that have let go of the lock and will be back.
    pub visitors: u32,
    /// Those of them that use the link, and so keep it mapped and the socket open.
    pub guests: u32,
    /// The numbers that guests may be asleep on, modulo 64.
    pub slept_on: u64,
    /// Whether this process has used it.
    used: bool,
    /// Set while its link is being written. A `fork` does not wait for that, so its child may get half of one.
    pub adopting: bool,
    /// Whether this process has exchanged its copies for a relay's substitute.
    pub substituted: bool,
    /// Since a `fork`, the end lives in this record instead of in `end`.
    pub kin: Option<Kin>,
    pub holder: Holder,
    pub end: End,
    pub seats: Seats,
}

impl State {
    fn new(fd: RawFd, end: End) -> Self {
        let (holder, seats) = (Holder::new(fd), Seats::default());
        let live = fd >= 0;
        Self {
            live,
            numbers: live.into(),
            visitors: 0,
            guests: 0,
            slept_on: 0,
            used: false,
            adopting: false,
            substituted: false,
            kin: None,
            holder,
            end,
            seats,
        }
    }

    /// Resets what belonged to the parent's threads and counters, in a forked child.
    pub fn forked(&mut self, conn: &'static Conn) {
        (self.visitors, self.guests, self.used) = (0, 0, false);
        self.holder.forked(conn);
        self.seats.forked();
        if std::mem::take(&mut self.adopting) {
            self.holder.forget_link();
        }
        if self.live && self.numbers == 0 {
            // Only a call in one of those threads kept it open.
            hidden::close(self.holder.socket);
            Stream::new(&mut End::default(), &mut self.holder, conn).close_descriptors();
            (self.live, self.kin) = (false, None);
        }
    }

    /// Whether closing this number would leave an epoll registration that the kernel keeps but nobody can change.
    pub fn strands_a_seat(&self, fd: RawFd) -> bool {
        self.numbers > 1 && self.seats.uses(fd)
    }
}

impl Conn {
    /// Makes a connection for a new socket.
    pub fn new(fd: RawFd, accepted: bool) -> Option<&'static Self> {
        let vacant = |index| Self { index, state: Lock::new(State::new(-1, End::default())) };
        let conn = REGISTRY.lock().conns.take(vacant)?;
        *conn.state.lock() = State::new(fd, End::new(accepted));
        Some(conn)
    }

    /// Locks it for bookkeeping, which does not count as using it.
    #[inline(always)]
    pub fn lock(&'static self) -> Held {
        Held::new(self.state.lock())
    }

    /// Locks it for a call by the program.
    #[inline(always)]
    pub fn hold(&'static self) -> Held {
        let mut held = self.lock();
        held.claim();
        held
    }

    /// Locks the connection that a number names, if it names one.
    #[inline(always)]
    pub fn lock_number(fd: RawFd) -> Option<Held> {
        loop {
            let entry @ Entry::Conn(conn) = table::get(fd) else { return None };
            let held = conn.lock();
            if table::get(fd) == entry {
                return Some(held);
            }
            held.give_up();
        }
    }

    /// Locks the connection that a number names for a call by the program.
    #[inline(always)]
    pub fn hold_number(fd: RawFd) -> Option<Held> {
        let mut held = Self::lock_number(fd)?;
        held.claim();
        Some(held)
    }
}

/// A locked connection. Dropping it unlocks, and then acts on any news, which takes the locks of epoll sets.
pub struct Held(ManuallyDrop<Guard<'static, State>>);

impl Host for Conn {
    fn settings(&self) -> &Settings<'_> {
        process::settings()
    }

    fn hide(&self, fd: OwnedFd) -> Option<RawFd> {
        // SAFETY: every connection is in a slot, and slots are never unmapped.
        hidden::copy(fd, Some(unsafe { &*std::ptr::from_ref(self) }))
    }

    fn close(&self, hidden: RawFd) {
        hidden::close(hidden);
    }

    fn may_promote(&self) -> bool {
        !fork::is_under_way()
    }

    #[inline(always)]
    fn is_off(&self) -> bool {
        counters::switches().is_off()
    }

    fn trace(&self, kind: Kind, subject: u32, detail: u32) {
        counters::trace(kind, subject, detail);
    }
}

impl Held {
    /// Takes over a guard of a connection's state, and locks its family record too.
    #[inline(always)]
    pub fn new(state: Guard<'static, State>) -> Self {
        let held = Self(ManuallyDrop::new(state));
        if held.kin.is_some() { Kin::lock(held) } else { held }
    }

    #[inline(always)]
    pub fn conn(&self) -> &'static Conn {
        let state = std::ptr::from_ref(self.0.source());
        // SAFETY: a `Lock<State>` exists only as that field of a `Conn`.
        unsafe { &*state.byte_sub(offset_of!(Conn, state)).cast() }
    }

    /// Whether another thread is waiting for the lock, or a relative may be.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.0.is_contended() || self.kin.is_some()
    }

    #[inline(always)]
    pub fn stream(&mut self) -> Stream<'_> {
        let (conn, state) = (self.conn(), &mut **self.0);
        // SAFETY: the record is locked for as long as `self` is borrowed.
        let end = state.kin.as_ref().map_or(&mut state.end, |kin| unsafe { &mut *kin.end() });
        Stream::new(end, &mut state.holder, conn)
    }

    /// Its epoll registrations as all its holders see them, if it has been through a `fork`.
    pub fn mirror(&mut self) -> Option<&mut Mirror> {
        // SAFETY: the record is locked for as long as `self` is borrowed.
        self.kin.map(|kin| unsafe { &mut *kin.registrations() })
    }

    /// Notes that this process is using the connection, and catches up with what its relatives have done to it.
    #[inline(always)]
    pub fn claim(&mut self) {
        if !self.used
            || self.kin.as_ref().is_some_and(|kin| !kin.is_active_user())
            || self.stream().phase() == Phase::Relayed
        {
            self.claim_with_care();
        }
    }

    #[inline(never)]
    fn claim_with_care(&mut self) {
        if !self.live {
            return;
        }
        if !fork::is_under_way() && !std::mem::replace(&mut self.used, true) {
            self.holder.record = counters::record(self.conn().index);
            self.stream().describe();
        }
        if let Some(kin) = self.kin {
            kin.claim(self);
        }
        let _ = self.catch_up();
    }

    /// Fails if a relay has the socket and its substitute cannot be had, so that the socket must not be used.
    #[inline(always)]
    pub fn catch_up(&mut self) -> Result<()> {
        if self.stream().phase() == Phase::Relayed && !self.substituted { hand_back::substitute(self) } else { Ok(()) }
    }

    /// Call this before this process's last copy of the socket is closed.
    pub fn let_go(&mut self) {
        let last = self.kin.as_mut().is_none_or(Kin::depart);
        match self.kin {
            Some(kin) if last => kin.adopt(self),
            Some(kin) if kin.is_user() => kin.bequeath(self),
            _ => {}
        }
        // A relative that has begun an `exit` or an `exec` is no holder, but may still write.
        if self.kin.is_none_or(Kin::is_alone) {
            self.stream().declare_count_final();
        }
        if last {
            self.stream().prepare_to_close();
        }
    }

    /// Closes the hidden descriptors of the link and the handshake.
    pub fn close_descriptors(&mut self) {
        if let Some(kin) = self.kin {
            kin.bequeath(self);
        }
        self.stream().close_descriptors();
        self.holder.news = true;
    }

    /// Whether the link is no longer needed, or the slot is not.
    #[inline(always)]
    fn has_leftovers(&mut self) -> bool {
        self.stream().has_leftovers() && self.guests == 0
            || self.is_sole_heir()
            || self.numbers == 0 && self.live && self.visitors == 0
    }

    /// Whether the end can move back out of its family record, whose lock is the slower one. Only that record has the
    /// truth about an inherited registration.
    #[inline(always)]
    fn is_sole_heir(&mut self) -> bool {
        self.kin.as_ref().is_some_and(|kin| kin.is_alone() && kin.is_user())
            && !self.stream().is_leaving()
            && !self.seats.any_inherited()
    }

    /// Drops it in line, which the compiler will not do of its own accord.
    #[inline(always)]
    pub fn release(self) {
        let conn = self.conn();
        if self.unlock() {
            settle(conn);
        }
    }

    /// Unlocks without acting on news. Returns whether [`settle`] is due, for a caller that has a set locked.
    #[inline(always)]
    #[must_use]
    pub fn unlock(self) -> bool {
        ManuallyDrop::new(self).unlock_in_place()
    }

    /// Unlocks a connection that has just been closed. Whoever closed it settles it: the caller may have a set locked.
    #[cold]
    #[inline(never)]
    fn give_up(self) {
        let _ = self.unlock();
    }

    #[inline(always)]
    fn unlock_in_place(&mut self) -> bool {
        let plain =
            self.kin.is_none() && self.numbers > 0 && matches!(self.end.phase(), Phase::Counting | Phase::Linked);
        let due = if plain { self.holder.news } else { self.unlock_record() };
        // SAFETY: `self` is not used again.
        drop(unsafe { ManuallyDrop::take(&mut self.0) });
        due
    }

    /// Unlocks the family record, if there is one. Returns whether [`settle`] is due.
    #[inline(never)]
    fn unlock_record(&mut self) -> bool {
        let due = self.holder.news || self.has_leftovers();
        if let Some(kin) = &self.kin {
            kin.unlock();
        }
        due
    }
}

impl Deref for Held {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Held {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        let conn = self.conn();
        if self.unlock_in_place() {
            settle(conn);
        }
    }
}

/// Brings the connection's epoll registrations in line with it, and then frees what it no longer needs.
#[cold]
pub fn settle(conn: &'static Conn) {
    // A `vfork` child would change only its own descriptors. The news keeps until its parent's next call.
    if thread::current().is_vfork_child() {
        return;
    }
    let mut held = conn.lock();
    loop {
        if fork::is_under_way() {
            let closed = held.numbers == 0;
            held.holder.news = true;
            let _ = held.unlock();
            // The `fork` settles it afterwards, but a `close` cannot go on until it is out of its sets.
            if !closed {
                return;
            }
            drop(REGISTRY.lock());
            held = conn.lock();
            continue;
        }
        let exchanged = held.numbers == 0 || held.catch_up().is_ok();
        held.holder.news = false;
        if !held.seats.is_empty() {
            let seats = held.seats;
            let _ = held.unlock();
            epoll::reseat(conn, seats);
            held = conn.lock();
        }
        if held.holder.news && exchanged || fork::is_under_way() {
            continue;
        }
        if held.live && held.numbers == 0 && held.visitors == 0 && held.seats.is_empty() {
            return free(held);
        }
        if held.is_sole_heir() {
            return take_home(held);
        }
        if exchanged && held.stream().has_leftovers() && held.guests == 0 && !held.seats.any_managed() {
            held.stream().release();
            held.stream().describe();
        }
        let _ = held.unlock();
        return;
    }
}

fn take_home(mut held: Held) {
    let Some(kin) = held.kin.take() else { return };
    // SAFETY: the record is still locked.
    (held.end, held.holder.holders) = (unsafe { *kin.end() }, None);
    kin.unlock();
    let _ = held.unlock();
    kin.release();
}

fn free(mut held: Held) {
    // The socket is closed before the bell, so that the peer hears of a reset from the kernel first.
    let socket = held.holder.socket;
    if table::is_hidden(socket) {
        held.let_go();
        hidden::close(socket);
    }
    held.stream().release();
    held.holder.record.take().map(counters::retire);
    held.live = false;
    let (conn, kin) = (held.conn(), held.kin);
    let _ = held.unlock();
    conn.state.lock().kin = None;
    REGISTRY.lock().conns.give_back(conn);
    if let Some(kin) = kin {
        kin.release();
    }
}
