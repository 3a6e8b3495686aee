//! `epoll_wait`.

use core::ffi::c_int;
use core::marker::PhantomData;
use core::mem::{self, MaybeUninit};
use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use libc::epoll_event;
use tollfree_observe::Reason;
use tollfree_shm::policy::Peer;
use tollfree_shm::sleep::SleepToken;
use tollfree_shm::wait::{Step, Wait};
use tollfree_socket::{Guard as _, LIVENESS_TTL, RECHECK_INTERVAL, Signals, TRIM_AFTER};
use tollfree_sys::arch::{SYS_EPOLL_WAIT, syscall};
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::{Errno, Linux, RawFd, Result, probe};

use super::registration::Registration;
use super::set::{Set, State};
use crate::frontend::{self, Class, Frontend};
use crate::lock::Guard;
use crate::{counters, handover, table, thread};

/// The longest sleep in a set that a child holds too. The child may close its copy of a socket and then use the set, which
/// only this process can put right.
const RECHECK: Nanos = SECOND;
/// How often to look whether a peer has read, where that is an edge and no doorbell can tell.
const HEAD_INTERVAL: Nanos = 50 * MILLI;
/// How often to ask whether the children are gone, while registrations wait for that.
const POSTPONEMENT: Nanos = 10 * MILLI;

/// Whether this is a well-formed wait on a set in the table.
#[inline]
pub fn is_tracked_wait(fd: RawFd, room: c_int) -> bool {
    let is_sound = (1..=c_int::MAX / size_of::<epoll_event>() as c_int).contains(&room);
    is_sound && table::get(fd).get::<Set>().is_some() && thread::current().may_use_table()
}

/// `epoll_wait` and its forms, for which [`is_tracked_wait`] holds. `kernel` is the program's own call, with a time-out
/// that ends at the time that it is given.
#[inline(always)]
pub unsafe fn epoll_wait<F: Frontend>(
    fd: RawFd,
    (events, room): (*mut epoll_event, c_int),
    timeout: Nanos,
    mask: Option<&u64>,
    kernel: impl Fn(Nanos) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the program lends the list.
    if !unsafe { probe::is_writable(events, 1) } {
        // The kernel fails only once it has an event to report, so it must know of them all.
        return handover::one(fd, Reason::Nested).and_then(|()| kernel(clock::now().saturating_add(timeout)));
    }
    F::cancellation_point();
    let (now, first) = (clock::now(), events.cast::<MaybeUninit<epoll_event>>());
    // Our own events pass through the list. A program may wait with the one structure that it also registers with.
    // SAFETY: the program lends the list.
    let before = unsafe { first.read() };
    let mut wait = EpollWait::<F> {
        fd,
        out: (events, room as usize),
        count: 0,
        now,
        deadline: now.saturating_add(timeout),
        mask,
        signals: frontend::signals::<F>(Class::Waits),
        turn: Turn::NotAsked,
        has_aged: false,
        is_kernel_only: false,
        set: None,
        asleep: None,
        slept: None,
        kernel: &kernel,
        frontend: PhantomData,
    };
    // Only a wait that sleeps can be abandoned, so the first look needs no clean-up.
    let result = match thread::critical(|| wait.poll(None)) {
        Step::Done(result) => result,
        _ if wait.is_kernel_only => wait.wait_in_kernel(&kernel),
        _ => wait.run(),
    };
    if !matches!(result, Ok(1..)) {
        // SAFETY: as above.
        unsafe { first.write(before) };
    }
    result
}

/// Whether the kernel has had its say since anything last changed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    NotAsked,
    /// It must be asked, even if no ring has an event.
    Due,
    /// It is to be asked before a spin.
    Stale,
    Asked,
}

struct EpollWait<'a, F> {
    fd: RawFd,
    /// The program's list, which `kernel` writes too, and how many events are in it.
    out: (*mut epoll_event, usize),
    count: usize,
    now: Nanos,
    deadline: Nanos,
    mask: Option<&'a u64>,
    signals: Signals,
    turn: Turn,
    has_aged: bool,
    /// Whether the last look found the set [kernel-only](State::is_kernel_only).
    is_kernel_only: bool,
    /// The set that the last look found, and its generation.
    set: Option<(&'static Set, u32)>,
    /// While it is one of that set's sleepers: the token that it has announced, and when its sleep ends.
    asleep: Option<(Option<SleepToken>, Nanos)>,
    /// What the last sleep gave.
    slept: Option<Result<usize>>,
    /// As an object, it lets every form share one copy of the wait's loop.
    kernel: &'a dyn Fn(Nanos) -> Result<usize>,
    frontend: PhantomData<F>,
}

impl<F: Frontend> Wait for EpollWait<'_, F> {
    type Output = Result<usize>;

    #[inline(always)]
    fn poll(&mut self, after_spin: Option<Nanos>) -> Step<Result<usize>> {
        if let Some(failure) = self.slept {
            return Step::Done(failure);
        }
        if let Some(now) = after_spin {
            (self.now, self.turn) = (now, Turn::NotAsked);
        }
        let (now, has_expired) = (self.now, self.now >= self.deadline);
        let Some((set, mut state)) = Set::lock_number(self.fd) else {
            self.set = None;
            let is_over = self.count > 0 || (has_expired && self.turn == Turn::Asked);
            return if is_over { Step::Done(Ok(self.count)) } else { Step::Idle { now, deadline: self.deadline } };
        };
        if !state.is_waited_on || state.postponed.is_some_and(|until| now >= until) {
            state.reconsider(now);
        }
        if !state.rechecked.is_empty() && now >= state.rechecked_at + RECHECK_INTERVAL {
            state.recheck(now);
        }
        let is_stale =
            now.saturating_sub(state.checked) > LIVENESS_TTL || thread::current().poll_is_stale.load(Relaxed);
        self.is_kernel_only = state.is_kernel_only();
        if !self.is_kernel_only || self.turn == Turn::Due {
            self.collect(&mut state, is_stale);
        }
        let is_settled = state.dirty.is_empty();
        let is_recent = || F::polls_constantly() && !is_stale && !state.doorbells.is_empty();
        if self.count > 0 || (has_expired && is_settled && (self.turn == Turn::Asked || is_recent())) {
            state.wake_sleepers();
            set.release(state);
            return Step::Done(Ok(self.count));
        }
        if has_expired || !is_settled {
            // Reconciling may give registrations back to the kernel, whose answer is then out of date.
            self.turn = if has_expired { Turn::Due } else { Turn::NotAsked };
            set.release(state);
            return Step::Again;
        }
        if is_stale && self.turn == Turn::NotAsked {
            self.turn = Turn::Stale;
        }
        self.set = Some((set, state.generation));
        Step::Idle { now, deadline: self.deadline }
    }

    fn peer(&mut self, woke_peer: bool) -> Peer {
        let state = if F::parks(Class::Waits) { None } else { self.lock() };
        state.map_or(Peer::Absent, |state| state.registrations.peer(&Linux, woke_peer))
    }

    fn before_spin(&mut self, _: Nanos) -> bool {
        if self.turn == Turn::Stale {
            self.turn = Turn::Due;
        }
        self.turn != Turn::Due
    }

    #[inline]
    fn has_changed(&mut self) -> bool {
        let is_any_ready = self.set.is_some_and(|(set, _)| set.state.lock().is_any_ready());
        is_any_ready || thread::current().deliver_signals()
    }

    fn announce(&mut self, token: SleepToken) {
        if let Some(mut state) = self.lock() {
            let trim_at = state.trim(self.now);
            state.registrations.announce(token);
            state.sleepers += 1;
            let longest = match () {
                () if !state.rechecked.is_empty() => RECHECK_INTERVAL,
                () if state.registrations.hot().any(Registration::polls_head) => HEAD_INTERVAL,
                () if state.is_shared() && !state.registrations.keys().is_empty() => RECHECK,
                () => NEVER,
            };
            self.asleep = Some((Some(token), self.deadline.min(trim_at).min(self.now.saturating_add(longest))));
        }
    }

    fn sleep(&mut self) {
        let until = self.asleep.map_or(self.deadline, |(_, until)| until);
        self.slept = Some(thread::current().outside(|| self.call_kernel(self.kernel, until)));
    }

    fn retract(&mut self, _: SleepToken) {
        (self.now, self.turn) = (clock::now(), Turn::NotAsked);
        match self.leave_sleepers() {
            Some(mut state) => self.take_outcome(&mut state),
            None => self.take_outcome(&mut State::default()),
        }
    }
}

impl<F: Frontend> EpollWait<'_, F> {
    #[inline(never)]
    fn run(&mut self) -> Result<usize> {
        F::with_cleanup(self, Self::abandon, |wait| {
            thread::critical(|| thread::current().state().for_bytes.wait(&Linux, wait))
        })
    }

    /// Waits in a kernel-only set, which has no ring to spin on. It still counts as a sleeper, since another thread may
    /// promote a connection meanwhile. The sleep is in this frame, because each return after it is mispredicted.
    #[inline(never)]
    fn wait_in_kernel(&mut self, kernel: &impl Fn(Nanos) -> Result<usize>) -> Result<usize> {
        F::with_cleanup(
            self,
            Self::abandon,
            #[inline(always)]
            |wait| {
                if thread::critical(|| wait.join_sleepers()) {
                    wait.slept = Some(wait.call_kernel(kernel, wait.deadline));
                    thread::critical(|| wait.retract(SleepToken::ALWAYS));
                }
            },
        );
        if self.is_kernel_only && self.count > 0 { Ok(self.count) } else { self.run() }
    }

    /// Returns whether the set is still kernel-only.
    fn join_sleepers(&mut self) -> bool {
        let Some(mut state) = self.lock().filter(|state| state.is_kernel_only()) else { return false };
        state.sleepers += 1;
        self.asleep = Some((None, self.deadline));
        true
    }

    /// Call this outside a critical section.
    #[inline(always)]
    fn call_kernel(&self, kernel: &(impl Fn(Nanos) -> Result<usize> + ?Sized), until: Nanos) -> Result<usize> {
        match frontend::is_interrupted::<F>(self.signals, self.mask) {
            true => Err(Errno::INTR),
            false => counters::trace_sleep(
                #[inline(always)]
                || kernel(until),
            ),
        }
    }

    /// Takes in what the last sleep gave.
    fn take_outcome(&mut self, state: &mut State) {
        match self.slept.take_if(|slept| slept.is_ok()) {
            Some(returned) => self.take_answer(state, returned.unwrap_or(0)),
            None if self.slept.is_some() => state.wake_sleepers(),
            None => {}
        }
        self.is_kernel_only = state.is_kernel_only();
    }

    /// Ends a wait that will never return.
    fn abandon(&mut self) {
        thread::critical(|| self.leave_sleepers().map(|mut state| state.wake_sleepers()));
    }

    /// Locks the set of the last look, unless it has been closed since, or a signal handler has forked.
    fn lock(&self) -> Option<Guard<'static, State>> {
        let (set, generation) = self.set?;
        Some(set.state.lock()).filter(|state| state.generation == generation && !state.is_inherited)
    }

    fn leave_sleepers(&mut self) -> Option<Guard<'static, State>> {
        let ((token, _), mut state) = (self.asleep.take()?, self.lock()?);
        state.sleepers = state.sleepers.saturating_sub(1);
        token.inspect(|&token| state.registrations.retract(token));
        Some(state)
    }

    #[inline(always)]
    fn out(&mut self) -> &mut [epoll_event] {
        // SAFETY: the program lends the list, and no slice is kept across a call of the kernel's.
        unsafe { slice::from_raw_parts_mut(self.out.0, self.out.1) }
    }

    /// Gathers events from the kernel and from the rings, so that neither can hide the other.
    #[inline(always)]
    fn collect(&mut self, state: &mut State, is_stale: bool) {
        let rings_first = self.count == 0 && mem::take(&mut state.rings_first) && state.is_any_ready();
        // With no ring ready, the sleep that follows asks the kernel anyway.
        let must_ask = self.turn == Turn::Due || (self.turn != Turn::Asked && is_stale && state.is_any_ready());
        if self.count == 0 && must_ask && !rings_first {
            self.ask(state);
        }
        let follows_kernel = state.scan(self.now, !mem::replace(&mut self.has_aged, true));
        if follows_kernel && self.count == 0 && !rings_first && !must_ask {
            self.ask(state);
            state.scan(self.now, false);
        }
        let from_kernel = self.count;
        self.count += state.harvest(&mut self.out()[from_kernel..]);
        if from_kernel > 0 && !follows_kernel {
            let count = self.count;
            self.out()[..count].rotate_left(from_kernel);
        }
        // The kernel has the next turn, whatever the rings still hold.
        state.rings_first &= !rings_first;
    }

    /// Asks the kernel without waiting.
    #[inline(never)]
    fn ask(&mut self, state: &mut State) {
        // SAFETY: the kernel writes at most that many events.
        let returned = unsafe { syscall(SYS_EPOLL_WAIT, [state.fd as usize, self.out.0 as usize, self.out.1, 0, 0]) };
        self.take_answer(state, returned.unwrap_or(0));
    }

    fn take_answer(&mut self, state: &mut State, returned: usize) {
        self.count = state.take_tagged(&mut self.out()[..returned]);
        thread::current().poll_is_stale.store(false, Relaxed);
        // In a full list, our own events may have crowded the program's out.
        let is_complete = returned < self.out.1;
        state.answered = self.now;
        state.checked = if self.count == 0 && is_complete { self.now } else { 0 };
        self.turn = if self.count > 0 || is_complete { Turn::Asked } else { Turn::NotAsked };
    }
}

impl State {
    /// Whether all its events come from the kernel, and a sleep need not end early.
    #[inline(always)]
    fn is_kernel_only(&self) -> bool {
        self.registrations.hot().next().is_none()
            && self.doorbells.is_empty()
            && self.rechecked.is_empty()
            && self.dirty.is_empty()
            && !self.is_shared()
    }

    /// Has each connection give its idle pages back, now and then. Returns when a sleep must end for that.
    fn trim(&mut self, now: Nanos) -> Nanos {
        if self.doorbells.is_empty() {
            return NEVER;
        }
        if now < self.trimmed + TRIM_AFTER {
            return self.trimmed + TRIM_AFTER;
        }
        self.trimmed = now;
        let mut is_owed = false;
        for fd in self.registrations.keys().filter(|&fd| self.registrations[fd].is_managed()) {
            self.registrations[fd].with_socket(|locked| is_owed |= locked.connection().trim(now) != NEVER);
        }
        if is_owed { now + TRIM_AFTER } else { NEVER }
    }

    /// Has each socket reconciled, if its registration may become managed now.
    #[cold]
    fn reconsider(&mut self, now: Nanos) {
        if mem::replace(&mut self.is_waited_on, true) {
            self.fork.as_ref().inspect(|fork| fork.forget_killed());
            self.postponed = self.is_shared().then_some(now + POSTPONEMENT);
            if self.postponed.is_some() {
                return;
            }
        }
        for fd in self.registrations.keys() {
            self.registrations[fd].socket.inspect(|socket| self.reconcile_later(socket));
        }
    }
}
