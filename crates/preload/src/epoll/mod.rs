//! epoll sets that hold connections.
//!
//! A connection's registration is the kernel's, exactly as the program made it, until the connection is linked. It then
//! becomes **managed**: the program's events and data are kept here, and the kernel watches the real socket and the bell
//! by edge, under a **tag** that `epoll_wait` takes out of the results. So `epoll_ctl` needs no system call, and a sleep
//! is one `epoll_wait` on the program's own set.
//!
//! ```text
//!                linked                          idle for many waits
//!   the kernel's  ---->  managed and hot  ------------------------------>  managed and cold
//!        ^               each wait looks  <------------------------------  the peer rings for it
//!        |               at its ring        a tagged event, or epoll_ctl
//!        +------ unlinked: the program's registration is put back
//! ```
//!
//! A wait therefore costs what is busy, not what is registered.
//!
//! A set whose readiness others can see, because it is polled, nested or used by a second process, is **exposed**: all
//! its connections go back to the kernel. A forked child can do that only for the connections that it has, through their
//! [mirrors](mirror). So while a child holds the set, no other registration becomes managed.

mod control;
mod hot;
mod mirror;
mod seats;
mod wait;

use std::os::fd::RawFd;
use std::ptr;

use rustix::io::Result;
use tollfree_mem::clock::{self, Nanos};
use tollfree_observe::Reason;
use tollfree_socket::Watch;

pub use self::control::control;
pub use self::mirror::Mirror;
pub use self::seats::{Seats, reseat};
pub use self::wait::wait;
use crate::array::Array;
use crate::conn::{self, Conn};
use crate::family::Kin;
use crate::lock::{Guard, Lock};
use crate::registry::REGISTRY;
use crate::table::{self, Entry};
use crate::{hand_back, process};

#[derive(Default)]
pub struct Set {
    pub state: Lock<State>,
}

#[derive(Default)]
pub struct State {
    /// One of the program's numbers for the set, and how many it has.
    fd: RawFd,
    numbers: u32,
    /// Changes when the set is closed, so that a sleeper can tell.
    generation: u32,
    /// By descriptor number.
    registrations: Array<Registration>,
    hot: Array<RawFd>,
    /// Connections that must be settled once the set is unlocked.
    unsettled: Array<&'static Conn>,
    sleepers: u32,
    /// How many events the rings gave last time.
    batch: usize,
    /// When the kernel last answered.
    answered: Nanos,
    /// When the kernel last had nothing for the program. Zero makes the next wait ask.
    checked: Nanos,
    /// The last wait ran out of room, so the next starts with the rings.
    rings_first: bool,
    /// The program waits on it through the wrappers.
    waited: bool,
    exposed: bool,
    /// It came through `fork`, so its registrations are the parent's.
    inherited: bool,
    /// It must be exposed: a `fork` had no room for its record or its mirrors, or a `vfork` child has passed it on.
    unshareable: bool,
    kin: Option<Kin>,
    /// Tells it from every other set of this process and its relatives. It is set at its first `fork`.
    identity: u64,
    /// When to look again at the registrations that stayed the kernel's because a child held the set, if there are any.
    postponed: Option<Nanos>,
}

/// A connection in a set.
#[derive(Clone, Copy, Default)]
struct Registration {
    conn: Option<&'static Conn>,
    /// What the program asked for.
    events: u32,
    data: u64,
    /// The ring as it was last seen. Only a managed registration has one.
    watch: Option<Watch>,
    /// The program has deleted it. The kernel's part stays, so that adding it again is free.
    deleted: bool,
    /// It has been managed while it asked for reading, so the connection knows that the program waits for it.
    awaited: bool,
    /// It is one-shot, and has fired.
    spent: bool,
    /// It was spent when its connection left. The kernel cannot be given a spent registration, so it has none.
    parked: bool,
    /// It has been through a `fork`, so its connection's mirror has the last word.
    mirrored: bool,
    hot: bool,
    /// It must be examined even if the ring has not changed.
    dirty: bool,
    /// Something has happened that an edge-triggered registration reports.
    edge: bool,
    /// The kernel has reported something that may mean that the peer is gone.
    suspicious: bool,
    /// The waits since it last had news, and how many of them slept.
    idle: u16,
    naps: u8,
    /// When it last had news.
    active: Nanos,
    /// At most this many rings are unread on its bell.
    rings: u8,
}

impl Set {
    /// Makes a set for a new epoll descriptor.
    pub fn new(fd: RawFd) -> Option<&'static Self> {
        let set = REGISTRY.lock().sets.take(|_| Self::default())?;
        let mut state = set.state.lock();
        (state.fd, state.numbers) = (fd, 1);
        Some(set)
    }

    /// Locks the set that a number names, for a call by the program.
    #[inline(always)]
    fn hold(fd: RawFd) -> Option<(&'static Self, Guard<'static, State>)> {
        loop {
            let entry @ Entry::Set(set) = table::get(fd) else { return None };
            let mut state = set.state.lock();
            if table::get(fd) != entry {
                continue;
            }
            if state.exposed || !state.is_contested() {
                return Some((set, state));
            }
            drop(state);
            let _ = set.expose();
        }
    }

    /// Unlocks, and settles the connections that were waiting for that.
    #[inline(always)]
    fn release(&'static self, state: Guard<'static, State>) {
        if !state.unsettled.is_empty() {
            self.settle(state);
        }
    }

    #[cold]
    fn settle(&'static self, mut state: Guard<'static, State>) {
        while let Some(conn) = state.unsettled.pop() {
            drop(state);
            conn::settle(conn);
            state = self.state.lock();
        }
    }

    /// Counts a copy of the number `fd`. Returns false if that no longer names the set.
    pub fn add_number(&'static self, fd: RawFd) -> bool {
        let mut state = self.state.lock();
        let same = table::get(fd) == Entry::Set(self);
        state.numbers += u32::from(same);
        same
    }

    /// Forgets a number that has left the table, and the whole set with its last number.
    pub fn drop_number(&'static self, fd: RawFd) {
        let mut state = self.state.lock();
        state.numbers = state.numbers.saturating_sub(1);
        if state.numbers > 0 {
            state.fd = table::numbers_of(Entry::Set(self)).next().filter(|_| state.fd == fd).unwrap_or(state.fd);
            return;
        }
        state.depart();
        for fd in 0..state.registrations.len() as RawFd {
            if let Some(conn) = state.registrations[fd as usize].conn {
                state.with_connection(conn.lock(), |state, held| state.remove(self, fd, held));
            }
        }
        let (kin, generation, unsettled) =
            (state.kin, state.generation.wrapping_add(1), std::mem::take(&mut state.unsettled));
        *state = State { generation, unsettled, ..State::default() };
        self.release(state);
        REGISTRY.lock().sets.give_back(self);
        if let Some(kin) = kin {
            kin.release()
        }
    }

    /// Hands all its connections back to the kernel, now and in future.
    #[cold]
    pub fn expose(&'static self) -> Result<()> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.exposed, true) {
            return Ok(());
        }
        if let Some(state_kin) = state.kin {
            Kin::expose(state_kin)
        }
        // From here on, this process puts the program's registrations back as if they were its own.
        state.inherited = false;
        drop(state);
        let outcome = hand_back::several(self.members().map(|(fd, _)| fd), Reason::Nested);
        self.members().for_each(|(_, conn)| conn::settle(conn));
        outcome
    }

    /// Exposes as much of it as a `vfork` child can reach, under its own `number` for the set. Its parent does the rest at
    /// its next call on the set.
    #[cold]
    pub fn expose_in_vfork_child(&'static self, number: RawFd) -> Result<()> {
        self.state.lock().unshareable = true;
        let outcome = hand_back::several(self.members().map(|(fd, _)| fd), Reason::Nested);
        for (fd, conn) in self.members() {
            let mut state = self.state.lock();
            if state.member(fd, conn).is_some() {
                state.with_connection(conn.lock(), |state, held| state.restore_in_vfork_child(self, number, fd, held));
            }
        }
        outcome
    }

    /// Its connections, with their numbers. The set must be unlocked at each step.
    fn members(&self) -> impl Iterator<Item = (RawFd, &'static Conn)> + Clone {
        let length = self.state.lock().registrations.len() as RawFd;
        (0..length).filter_map(|fd| {
            let conn = self.state.lock().registrations.get(fd as usize)?.conn?;
            (table::get(fd) == Entry::Conn(conn)).then_some((fd, conn))
        })
    }
}

impl State {
    /// Whether another process uses the set too, or may.
    #[inline(always)]
    fn is_contested(&mut self) -> bool {
        self.inherited && self.is_still_inherited() || self.kin.is_some_and(Kin::is_exposed) || self.unshareable
    }

    #[cold]
    fn is_still_inherited(&mut self) -> bool {
        if self.kin.is_some_and(Kin::is_sole_holder) {
            // The parent has gone, as a daemon's does. Without connections in it, the set is simply this process's.
            self.inherited = self.registrations.iter().any(|registration| registration.conn.is_some());
        }
        self.inherited
    }

    /// Whether another process holds the set, and so may come to use it.
    #[inline]
    fn is_shared(&self) -> bool {
        self.kin.is_some_and(|kin| kin.holders() > 1)
    }

    /// Whether a registration may become managed now.
    fn may_manage(&mut self, fd: RawFd) -> bool {
        let unknown_to_relatives = self.is_shared() && !self.registrations[fd as usize].mirrored;
        if unknown_to_relatives {
            self.postponed.get_or_insert(0);
        }
        !unknown_to_relatives && !self.exposed && !self.kin.is_some_and(Kin::is_exposed)
    }

    /// Runs `body` on a connection while the set is locked. This is the only way to: dropping a `Held` settles its
    /// connection, which locks the set.
    #[inline(always)]
    fn with_connection<T>(&mut self, mut held: conn::Held, body: impl FnOnce(&mut Self, &mut conn::Held) -> T) -> T {
        let (result, conn) = (body(self, &mut held), held.conn());
        if held.unlock() {
            self.settle_later(conn);
        }
        result
    }

    #[cold]
    fn settle_later(&mut self, conn: &'static Conn) {
        // Without the memory, the connection is settled by its next call.
        let _ = self.unsettled.push(conn);
    }

    pub fn needs_record(&self) -> bool {
        self.numbers > 0 && self.kin.is_none() && !self.exposed
    }

    /// Counts the child of a `fork` that is about to happen as a holder.
    pub fn share(&mut self, enrol: impl FnOnce() -> Option<Kin>) {
        if self.needs_record() {
            self.kin = enrol();
            self.unshareable = self.kin.is_none();
            self.identity =
                self.kin.map_or(0, |_| clock::now() << 22 ^ process::identity() ^ ptr::from_ref(self) as u64);
        }
        self.kin.as_mut().map(Kin::add_child);
    }

    /// Mirrors its registrations for that child, once their connections have records.
    pub fn mirror_all(&mut self) {
        if self.inherited || self.exposed {
            return;
        }
        for fd in 0..self.registrations.len() as RawFd {
            if let Some(conn) = self.registrations[fd as usize].conn {
                self.with_connection(conn.lock(), |state, held| state.start_mirroring(fd, held));
            }
        }
    }

    /// Stops counting the child of a `fork` that has failed.
    pub fn fork_failed(&mut self) {
        self.kin.inspect(|kin| kin.remove_child());
    }

    pub fn forked(&mut self) {
        (self.inherited, self.sleepers) = (self.numbers > 0, 0);
        self.kin.as_mut().map(Kin::list_child);
    }

    pub fn depart(&mut self) {
        self.kin.as_mut().map(Kin::depart);
    }
}
