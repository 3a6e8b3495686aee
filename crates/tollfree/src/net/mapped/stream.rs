//! What the handles of one stream share, as the surroundings of a [`Connection`]. Its lock is never held across a switch.
//!
//! A ring has one user, so a `fork` sends every stream that exists to the kernel. Those that have rings go at once, with
//! their unread bytes. The rest notice the count of forks at their next call, before a ring could carry anything.
//! `posix_spawn`, which starts most commands, runs no handler and disturbs nothing.

#![allow(unsafe_code)] // The connection knows its socket by number.

use std::cell::RefCell;
use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use slab::Slab;
use tollfree_fiber::lock;
use tollfree_observe::trace::{self, ThreadRing};
use tollfree_observe::{Reason, own};
use tollfree_runtime::deferred_closes;
use tollfree_socket::doorbell::{Doorbell, Name};
use tollfree_socket::handshake::InternalFds;
use tollfree_socket::relay::{self, show_reset};
use tollfree_socket::settings::Settings;
use tollfree_socket::{Connection, Env, Guard, Holder, Phase, Pinned, RESEND_TIMEOUT, Role, Shared};
use tollfree_sys::clock;
use tollfree_sys::events::IN;
use tollfree_sys::fd::{self, Owned};
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};
use tollfree_sys::{Errno, Kernel, Linux, Result};

/// Unanswered handshakes suggest that the peers are plain programs, and each costs some 35 system calls and a descriptor.
/// So for each this many, a stream must be used four times as often before it tries, from `BUSIER` up to the most.
const UNANSWERED: usize = 8;
const BUSIER: u32 = 1 << 10;
const MOST_STEPS: usize = 3;

/// Once its descriptor has been lent, a stream stays in the kernel for this many calls, and twice as many each further time.
/// Meanwhile the kernel's counts show whether the borrower moves any bytes.
const PROBATION: u32 = 1 << 10;
/// It takes the incoming ring only after this many reads have had to wait, as they do not if the borrower waits for them.
const PROBATION_WAITS: u32 = 16;

/// How many streams have a handshake open. It orders nothing, so every access is relaxed.
static HANDSHAKES: AtomicUsize = AtomicUsize::new(0);
/// Goes up before and after each fork, so that a stream that is made in between is not missed. SeqCst, which pairs with
/// itself: a stream that the `fork` does not find promoted sees the new count.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// Every stream, under the index of its row of counters.
static STREAMS: Mutex<Slab<Weak<Stream>>> = Mutex::new(Slab::new());

/// Doorbells that no stream has any more.
static SPARE_DOORBELLS: Mutex<Vec<&'static Doorbell>> = Mutex::new(Vec::new());

thread_local! {
    /// The lock on `STREAMS`, from one fork handler to the next, so that the child does not find it taken.
    static HELD: RefCell<Option<MutexGuard<'static, Slab<Weak<Stream>>>>> = const { RefCell::new(None) };
}

/// Makes the page of counters, so that a server can be switched before its first connection.
pub fn publish() {
    drop(streams());
}

pub fn watch_forks() {
    fork::register_with_libc(Stage::Streams, &Handlers { before: before_fork, after: after_fork });
}

fn streams() -> MutexGuard<'static, Slab<Weak<Stream>>> {
    watch_forks();
    let streams = lock(&STREAMS);
    tollfree_runtime::counters_page();
    streams
}

fn before_fork() {
    deferred_closes::before_fork();
    FORKS.fetch_add(1, SeqCst);
    let mut streams: Vec<_> = lock(&STREAMS).iter().filter_map(|(_, stream)| stream.upgrade()).collect();
    // Dropping a stream may take that lock.
    streams.retain(|stream| stream.was_promoted() && !stream.is_final());
    hand_over(&streams.iter().map(Arc::as_ref).collect::<Vec<_>>(), Reason::Shared);
    drop(streams);
    let _ = HELD.try_with(|held| held.replace(Some(lock(&STREAMS))));
}

/// Gives connections to the kernel with their unread bytes. If there is no way to, both ends get a reset.
///
/// Every peer is asked before any is waited for, and one relay takes all that remain.
#[cold]
pub fn hand_over(streams: &[&Stream], reason: Reason) {
    let open = || streams.iter().map(|stream| stream.lock_any()).filter(|locked| locked.is_unsubstituted());
    for mut locked in open() {
        locked.connection().demote(reason);
        locked.connection().ask_for_resend();
    }
    await_resends(streams);
    let (owners, jobs): (Vec<_>, Vec<_>) =
        open().filter_map(|mut locked| Some((locked.stream, locked.relay_job()?))).unzip();
    if !jobs.is_empty() {
        // SAFETY: the list holds each job's pin.
        unsafe { relay::start(jobs.iter().map(|(job, _)| job)) };
    }
    owners.into_iter().zip(jobs).for_each(|(stream, (_, pinned))| stream.lock_any().connection().unpin(pinned));
    open().for_each(|mut locked| locked.finish_handover());
}

fn await_resends(streams: &[&Stream]) {
    let deadline = clock::now() + RESEND_TIMEOUT;
    while streams.iter().filter(|stream| stream.lock_any().connection().awaits_resend()).count() > 0
        && clock::now() < deadline
    {
        std::thread::sleep(Duration::from_micros(50));
    }
}

fn after_fork(outcome: Outcome) {
    if outcome == Outcome::Child {
        deferred_closes::in_child();
    }
    FORKS.fetch_add(1, SeqCst);
    let _ = HELD.try_with(RefCell::take);
}

pub struct Stream {
    /// It has been promoted. SeqCst: pairs with `FORKS`.
    was_promoted: AtomicBool,
    /// It is the kernel's for good, and needs its lock no more.
    is_final: AtomicBool,
    /// Whether it owes waits. Relaxed: the lock orders the count itself.
    is_on_probation: AtomicBool,
    state: Mutex<State>,
}

struct State {
    shared: Shared,
    holder: Holder,
    process: Process,
    /// The descriptors of its handles.
    numbers: Vec<RawFd>,
    row: usize,
    /// How many forks there had been when it was made.
    forks: u32,
    is_substituted: bool,
}

/// A stream's view of its process.
#[derive(Default)]
pub struct Process {
    uses: u32,
    is_in_handshake: bool,
    loans: u32,
    /// The count of uses at which the last loan's probation ends, and how many more waits it needs.
    trusted_from: u32,
    waits_owed: u32,
}

// SAFETY: these are the real calls.
unsafe impl Kernel for Process {}

impl InternalFds for Process {
    /// Numbers are given out from the bottom, so this leaves the program at least three quarters of its limit.
    fn keep_fd(&self, fd: Owned) -> Option<Owned> {
        ((fd.raw() as u64) < getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2).then_some(fd)
    }

    fn close_fd(&self, _: Owned) {}

    fn add_doorbell(&self, fd: Owned, name: Name) -> Option<&'static Doorbell> {
        // A `fork` may have caught the list locked, so it is never waited for.
        let spare = SPARE_DOORBELLS.try_lock().ok().and_then(|mut spares| spares.pop());
        let doorbell = spare.unwrap_or_else(|| Box::leak(Box::default()));
        doorbell.reset(fd.into_raw(), &name);
        Some(doorbell)
    }

    fn drop_doorbell(&self, doorbell: &'static Doorbell) {
        if doorbell.release() {
            // SAFETY: `add_doorbell` owned the descriptor, and its last user has gone.
            drop(unsafe { Owned::from_raw(doorbell.fd()) });
            let _ = SPARE_DOORBELLS.try_lock().map(|mut spares| spares.push(doorbell));
        }
    }
}

impl Env for Process {
    fn settings(&self) -> &Settings<'_> {
        tollfree_runtime::settings()
    }

    fn may_promote(&self) -> bool {
        let steps = (HANDSHAKES.load(Relaxed) / UNANSWERED).checked_sub(1);
        let is_busy = steps.is_none_or(|steps| self.uses >= BUSIER << (2 * steps.min(MOST_STEPS)));
        self.uses >= self.trusted_from && (self.is_in_handshake || is_busy)
    }

    fn sees_waits(&self) -> bool {
        self.waits_owed == 0
    }

    fn trace(&self, kind: trace::Kind, subject: u32, detail: u32) {
        thread_local!(static RING: std::cell::Cell<ThreadRing> = Default::default());
        RING.with(|ring| own::trace(ring, kind, subject, detail));
    }
}

impl Stream {
    /// # Safety
    ///
    /// The caller must own the descriptor, and [drop its number](Self::drop_number) before closing it.
    pub unsafe fn new(fd: RawFd, role: Role) -> Arc<Self> {
        Arc::new_cyclic(|stream| {
            let (forks, row) = (FORKS.load(SeqCst), streams().insert(stream.clone()));
            // SAFETY: the caller answers for it.
            let (mut holder, mut shared) = (unsafe { Holder::new(fd) }, Shared::new(role));
            let process = Process::default();
            *holder.record() = own::page().and_then(|page| page.record(row));
            holder.connection(&mut shared, &process).describe();
            let state = State { shared, holder, process, numbers: vec![fd], row, forks, is_substituted: false };
            let (was_promoted, is_final, is_on_probation) = Default::default();
            Self { was_promoted, is_final, is_on_probation, state: Mutex::new(state) }
        })
    }

    #[inline]
    pub fn was_promoted(&self) -> bool {
        self.was_promoted.load(SeqCst)
    }

    #[inline]
    pub fn is_final(&self) -> bool {
        // Acquire: pairs with `Locked::reconcile`, which follows the exchange of the socket for a relay's.
        self.is_final.load(Acquire)
    }

    /// Locks it for a call on one of its descriptors.
    #[inline]
    pub fn lock(&self, fd: BorrowedFd<'_>) -> Locked<'_> {
        let mut locked = self.lock_any();
        // SAFETY: it is a handle's, and `drop_number` changes it before the handle is closed.
        unsafe { locked.state.holder.set_socket(fd.as_raw_fd()) };
        locked.state.process.uses = locked.state.process.uses.saturating_add(1);
        if locked.state.forks != FORKS.load(SeqCst) {
            locked.connection().demote(Reason::Shared);
        }
        if locked.state.process.uses == locked.state.process.trusted_from {
            locked.end_loan(fd);
        }
        locked
    }

    #[inline]
    fn lock_any(&self) -> Locked<'_> {
        let mut state = lock(&self.state);
        state.forget_inherited_row();
        Locked { stream: self, state }
    }

    /// How many bytes its row has counted in one direction.
    pub fn position(&self, is_write: bool) -> Option<u64> {
        self.lock_any().state.holder.record().map(|row| row.position(is_write))
    }

    /// Call this before lending a descriptor, which the borrower may use in any way.
    #[cold]
    pub fn lend(&self) {
        let mut locked = self.lock_any();
        let process = &mut locked.state.process;
        process.trusted_from = process.uses.saturating_add(PROBATION << process.loans);
        (process.loans, process.waits_owed) = ((process.loans + 1).min(20), PROBATION_WAITS);
        self.is_on_probation.store(true, Relaxed);
        locked.connection().marks().set_loan();
        locked.connection().yield_rings(Reason::Escaped);
        locked.connection().ask_for_resend();
        drop(locked);
        await_resends(&[self]);
        if !self.lock_any().connection().finish_handover() {
            hand_over(&[self], Reason::Escaped);
        }
    }

    /// Call this before a read that may block.
    #[inline]
    pub fn before_blocking_read(&self, fd: BorrowedFd<'_>) {
        if self.is_on_probation.load(Relaxed) && Linux.poll([(fd.as_raw_fd(), IN)], 0) == [0] {
            let process = &mut self.lock_any().state.process;
            process.waits_owed = process.waits_owed.saturating_sub(1);
            self.is_on_probation.store(process.waits_owed > 0, Relaxed);
        }
    }

    /// Makes another descriptor, under the lock so that a relay cannot miss it.
    pub fn add_number(&self, copy: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
        let mut locked = self.lock_any();
        copy().inspect(|copy| locked.state.numbers.push(copy.as_raw_fd()))
    }

    /// Call this before closing one of its descriptors.
    pub fn drop_number(&self, fd: RawFd) {
        let mut locked = self.lock_any();
        locked.state.numbers.retain(|&number| number != fd);
        let other = locked.state.numbers.first().copied();
        // SAFETY: each number is a handle's that is still open, or one that never is.
        unsafe {
            locked.state.holder.set_socket(other.unwrap_or(fd));
            if other.is_none() {
                locked.connection().before_close();
                locked.state.holder.set_socket(fd::CLOSED);
            }
        }
    }
}

impl State {
    /// A forked child must not count in its parent's page.
    #[inline]
    fn forget_inherited_row(&mut self) {
        if self.forks != FORKS.load(SeqCst) {
            let own = own::page().and_then(|page| page.record(self.row));
            self.holder.record().take_if(|record| !own.is_some_and(|own| std::ptr::eq(own, *record)));
        }
    }

    fn count_handshake(&mut self) {
        let is_open = self.holder.is_in_handshake();
        match (mem::replace(&mut self.process.is_in_handshake, is_open), is_open) {
            (false, true) => _ = HANDSHAKES.fetch_add(1, Relaxed),
            (true, false) => _ = HANDSHAKES.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: each call borrows the stream. Any that still counts was another thread's, before a `fork`.
        unsafe { self.holder.forget_calls() };
        self.holder.release_all(&self.process);
        self.count_handshake();
        self.forget_inherited_row();
        let mut streams = lock(&STREAMS);
        own::page().zip(*self.holder.record()).inspect(|(page, record)| page.retire(record));
        streams.remove(self.row);
    }
}

/// A locked stream. Dropping it acts on any change of phase.
pub struct Locked<'a> {
    stream: &'a Stream,
    state: MutexGuard<'a, State>,
}

impl Guard for Locked<'_> {
    type Env = Process;

    #[inline]
    fn connection(&mut self) -> Connection<'_, Process> {
        let state = &mut *self.state;
        state.holder.connection(&mut state.shared, &state.process)
    }

    #[inline]
    fn catch_up(&mut self) -> Result<()> {
        if self.state.shared.phase() == Phase::Relayed && self.is_unsubstituted() {
            let substitute = self.connection().substitute();
            self.substitute(substitute);
        }
        Ok(())
    }
}

impl Locked<'_> {
    fn is_unsubstituted(&self) -> bool {
        !self.state.numbers.is_empty() && !self.state.is_substituted
    }

    /// Keeps it in the kernel if the borrower has made a copy, which it may have kept or given to another process.
    #[cold]
    fn end_loan(&mut self, own: BorrowedFd<'_>) {
        let (own, numbers) = (own.as_raw_fd(), &self.state.numbers);
        let is_copy = |fd: RawFd| !numbers.contains(&fd) && Linux.inode(fd) == Linux.inode(own);
        let has_copy = std::fs::read_dir("/proc/self/fd").ok().is_none_or(|open| {
            open.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(is_copy)
        });
        if has_copy || Linux.is_close_on_exec(own) != Ok(true) || !self.connection().marks().has_loan() {
            self.connection().demote(Reason::Escaped);
        }
    }

    /// Ends a hand-over at once if it can. Otherwise returns what a relay needs.
    fn relay_job(&mut self) -> Option<(relay::Job, Pinned)> {
        if self.connection().finish_handover() {
            return None;
        }
        let Some(substitute) = self.connection().filled_substitute() else { return self.connection().relay_job().ok() };
        self.substitute(Ok(substitute));
        None
    }

    fn finish_handover(&mut self) {
        let mut connection = self.connection();
        if connection.finish_handover() {
            let _ = self.catch_up();
            return;
        }
        connection.give_up();
        // What is left of it has nothing to hand over.
        connection.take_error(0);
        connection.finish_handover();
        self.substitute(Err(Errno::CONNRESET));
    }

    #[cold]
    fn substitute(&mut self, substitute: Result<Owned>) {
        self.connection().leave(true);
        (self.state.is_substituted, *self.state.holder.dirty()) = (true, true);
        for &number in &self.state.numbers {
            // SAFETY: the number is a handle's, and stays open.
            unsafe {
                if !substitute.as_ref().is_ok_and(|substitute| fd::replace(number, substitute).is_ok()) {
                    show_reset(number);
                }
            }
        }
    }

    #[cold]
    fn reconcile(&mut self) {
        let _ = self.catch_up();
        let (phase, state) = (self.state.shared.phase(), &mut *self.state);
        if phase.has_rings() {
            self.stream.was_promoted.store(true, SeqCst);
        } else if state.holder.has_waiters() || state.numbers.is_empty() {
            return;
        } else {
            state.holder.release(phase, &state.process);
            // Release: pairs with `Stream::is_final`.
            self.stream.is_final.store(phase.is_final(), Release);
        }
        *state.holder.dirty() = false;
        state.count_handshake();
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if *self.state.holder.dirty() || self.state.holder.is_in_handshake() != self.state.process.is_in_handshake {
            self.reconcile();
        }
    }
}
