//! What the handles of one stream share. Its lock is never held across a switch.

#![allow(unsafe_code)] // The bell is kept by number, and a link holds pointers to its mapping.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Result;
use rustix::process::{Resource, getrlimit};
use tollfree_mem::clock::{self, Nanos};
use tollfree_observe::Reason;
use tollfree_observe::trace::{Kind, ThreadRing as Seat};
use tollfree_socket::phase::Phase;
use tollfree_socket::settings::Settings;
use tollfree_socket::{End, Holder, Host, MOMENT, Stream, sys};

use super::fork;
use crate::net::promotion::{self, Row};

/// Unanswered handshakes suggest that the peers are plain programs, and each costs some 35 system calls and a descriptor.
/// So for each this many, a connection must be used four times as often before it tries, from `BUSIER` up to the most.
const UNANSWERED: usize = 8;
const BUSIER: u32 = 1 << 10;
const MOST_STEPS: usize = 3;

/// How many connections have a handshake open. It orders nothing, so every access is relaxed.
static MEETINGS: AtomicUsize = AtomicUsize::new(0);

pub struct Connection {
    /// It is the kernel's for good, and needs its lock no more.
    settled: AtomicBool,
    state: Mutex<State>,
}

pub struct State {
    end: End,
    holder: Holder,
    local: Local,
    /// The descriptors of its handles.
    numbers: Vec<RawFd>,
    /// The calls that have let go of the lock, and still look at the rings.
    pub guests: u32,
    enlisted: bool,
    substituted: bool,
    row: Row,
}

// SAFETY: the link's pointers lead to shared memory, which belongs to no thread.
unsafe impl Send for State {}

/// The connection's view of its process.
struct Local {
    /// How many forks there had been when it was made.
    forks: u32,
    uses: u32,
    meeting: bool,
}

impl Host for Local {
    fn settings(&self) -> &Settings<'_> {
        promotion::settings()
    }

    /// Numbers are given out from the bottom, so this leaves the program at least three quarters of its limit.
    fn hide(&self, fd: OwnedFd) -> Option<RawFd> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        ((fd.as_raw_fd() as u64) < limit / 2).then(|| fd.into_raw_fd())
    }

    fn close(&self, hidden: RawFd) {
        // SAFETY: `hide` gave up its ownership of this number, and the stream closes it once.
        drop(unsafe { OwnedFd::from_raw_fd(hidden) });
    }

    fn may_promote(&self) -> bool {
        let steps = (MEETINGS.load(Relaxed) / UNANSWERED).checked_sub(1);
        self.meeting || steps.is_none_or(|steps| self.uses >= BUSIER << (2 * steps.min(MOST_STEPS)))
    }

    #[inline]
    fn is_off(&self) -> bool {
        tollfree_observe::own::switches().is_off()
    }

    fn trace(&self, kind: Kind, subject: u32, detail: u32) {
        thread_local!(static SEAT: Cell<Seat> = Cell::default());
        if let Some(page) = tollfree_observe::own::page().filter(|page| page.trace.is_on()) {
            let mut seat = SEAT.get();
            page.trace.record(&mut seat, kind, subject, detail);
            SEAT.set(seat);
        }
    }
}

impl Connection {
    pub fn new(fd: RawFd, accepted: bool) -> Arc<Self> {
        let (row, mut holder, end) = (Row::new(), Holder::new(fd), End::new(accepted));
        holder.record = row.record();
        let local = Local { forks: fork::count(), uses: 0, meeting: false };
        let mut state =
            State { end, holder, local, numbers: vec![fd], guests: 0, enlisted: false, substituted: false, row };
        state.stream().describe();
        Arc::new(Self { settled: AtomicBool::new(false), state: Mutex::new(state) })
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        // Acquire: pairs with `Held::tidy`, which follows the exchange of the socket for a relay's.
        self.settled.load(Acquire)
    }

    /// Locks it for a call on one of its descriptors.
    #[inline]
    pub fn lock(self: &Arc<Self>, fd: BorrowedFd<'_>) -> Held<'_> {
        let mut held = self.lock_any();
        held.holder.socket = fd.as_raw_fd();
        held.local.uses = held.local.uses.saturating_add(1);
        if held.local.forks != fork::count() {
            held.holder.record = held.row.record();
            held.hand_back(Reason::Shared);
        }
        held
    }

    #[inline]
    pub fn lock_any(self: &Arc<Self>) -> Held<'_> {
        Held { connection: self, state: tollfree_fiber::lock(&self.state) }
    }

    /// Makes another descriptor, under the lock so that a relay cannot miss it.
    pub fn add_number(self: &Arc<Self>, copy: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
        let mut held = self.lock_any();
        copy().inspect(|copy| held.numbers.push(copy.as_raw_fd()))
    }

    /// Call this before closing one of its descriptors.
    pub fn drop_number(self: &Arc<Self>, fd: RawFd) {
        let mut held = self.lock_any();
        held.numbers.retain(|&number| number != fd);
        held.holder.socket = held.numbers.first().copied().unwrap_or(fd);
        if held.numbers.is_empty() {
            held.stream().prepare_to_close();
        }
    }
}

impl State {
    #[inline]
    pub fn stream(&mut self) -> Stream<'_> {
        Stream::new(&mut self.end, &mut self.holder, &self.local)
    }

    /// Gives the connection to the kernel with its unread bytes. If there is no way to, both ends get a reset.
    #[cold]
    pub fn hand_back(&mut self, reason: Reason) {
        self.begin_hand_back(reason);
        self.finish_hand_back(clock::now() + MOMENT);
    }

    /// Asks the peer to send the unread bytes again.
    pub fn begin_hand_back(&mut self, reason: Reason) {
        if !self.numbers.is_empty() {
            self.stream().begin_hand_back(reason);
        }
    }

    /// Waits for them until `deadline`, and then starts a relay.
    pub fn finish_hand_back(&mut self, deadline: Nanos) {
        if self.numbers.is_empty() || self.substituted {
            return;
        }
        let mut outcome = Ok(());
        crate::redirect::unwrapped(&mut || outcome = self.stream().finish_hand_back(deadline));
        if outcome.is_err() {
            self.stream().distrust();
            // What is left of the link has nothing to hand over.
            self.stream().take_error(0);
            let _ = self.stream().finish_hand_back(0);
        } else if self.end.phase() != Phase::Relayed {
            return;
        }
        self.substituted = true;
        let substitute = outcome.and_then(|()| self.stream().substitute());
        for &number in &self.numbers {
            if !substitute.as_ref().is_ok_and(|substitute| sys::exchange(number, substitute.as_fd()).is_ok()) {
                sys::show_reset(number);
            }
        }
    }

    fn count_meeting(&mut self) {
        match (std::mem::replace(&mut self.local.meeting, self.holder.is_meeting()), self.local.meeting) {
            (false, true) => _ = MEETINGS.fetch_add(1, Relaxed),
            (true, false) => _ = MEETINGS.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.stream().release();
        self.count_meeting();
    }
}

/// A locked connection. Dropping it acts on any change of phase.
pub struct Held<'a> {
    connection: &'a Arc<Connection>,
    state: MutexGuard<'a, State>,
}

impl Held<'_> {
    #[cold]
    fn tidy(&mut self) {
        match self.end.phase() {
            Phase::Counting => {}
            Phase::Linked if std::mem::replace(&mut self.enlisted, true) => {}
            Phase::Linked => fork::enlist(self.connection),
            Phase::Kernel | Phase::Relayed if self.guests > 0 || self.numbers.is_empty() => return,
            Phase::Kernel | Phase::Relayed => {
                self.stream().release();
                // Release: pairs with `Connection::is_settled`.
                self.connection.settled.store(true, Release);
            }
        }
        self.holder.news = false;
        self.count_meeting();
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.holder.news || self.holder.is_meeting() != self.local.meeting {
            self.tidy();
        }
    }
}

impl std::ops::Deref for Held<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl std::ops::DerefMut for Held<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
