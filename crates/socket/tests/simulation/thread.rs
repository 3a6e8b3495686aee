//! One thread, as a [`Caller`]: its signals and its sleeps, in the core and in the program's own blocking calls.

#![allow(unsafe_code)] // It passes system calls on to its process.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use libc::{MSG_DONTWAIT, pollfd};
use tollfree_socket::{Caller, InFlight, RECHECK_INTERVAL, Signals, ThreadState, WaitRequest};
use tollfree_sys::clock::{NEVER, Nanos};
use tollfree_sys::events::{self, IN};
use tollfree_sys::{Errno, Kernel, Result};

use crate::coverage::Seen;
use crate::process::{Locked, Positions, Process, SOCKET};
use crate::schedule::Handler;

/// What unwinds a call whose signal handler jumps out of it.
struct Jump;

/// A call that sleeps this often without moving a byte is polling.
const MOST_SLEEPS: u32 = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    #[default]
    BetweenCalls,
    InCall,
    /// In a call, and asleep until this time at the latest.
    Asleep(Nanos),
}

/// What the rest of the simulation can see of a thread.
#[derive(Default)]
pub struct Status {
    pub activity: Cell<Activity>,
    /// Its call would end, or take bytes, if there were any.
    pub wants_bytes: Cell<bool>,
    pub pending: Cell<Option<Handler>>,
    /// Its sleep ends on a short timer by design, since the kernel's next bytes may be repeats.
    pub is_rechecking: Cell<bool>,
    /// It is to make no further call.
    pub must_end: Cell<bool>,
    pub has_ended: Cell<bool>,
    is_on_doorbell: Cell<bool>,
}

impl Status {
    pub fn is_in_call(&self) -> bool {
        self.activity.get() != Activity::BetweenCalls
    }
}

pub struct Thread {
    pub process: Rc<Process>,
    index: usize,
    /// How often the call has slept since it last moved a byte.
    pub sleeps: Cell<u32>,
    pub last_kernel_write: Cell<Nanos>,
    /// The positions of the bytes that its read has taken. Those of two readers interleave.
    pub taken: Positions,
    state: ThreadState,
    signals: Cell<Signals>,
    is_critical: Cell<bool>,
    /// A handler without `SA_RESTART` has ended one of this call's sleeps.
    is_interrupted: Cell<bool>,
    /// Set while it is in a call of the front end for `syscall` instructions.
    raw: Cell<Option<RawCall>>,
}

#[derive(Clone, Copy, Default)]
struct RawCall {
    has_slept: bool,
    /// The signals that have been put off: whether there are any, whether one does not restart calls, and whether one jumps.
    is_aborted: bool,
    ends_call: bool,
    jumps: bool,
}

impl Thread {
    pub fn new(process: Rc<Process>, index: usize) -> Self {
        let (sleeps, last_kernel_write, taken, state, signals, is_critical, is_interrupted, raw) = Default::default();
        Self { process, index, sleeps, last_kernel_write, taken, state, signals, is_critical, is_interrupted, raw }
    }

    pub fn status(&self) -> &Status {
        &self.process.statuses[self.index]
    }

    /// Whether any holder of this end has a reader in a call.
    pub fn is_any_reading(&self) -> bool {
        let holders = self.process.world.holders(self.process.end);
        holders.iter().any(|holder| holder.statuses[1..].iter().any(Status::is_in_call))
    }

    /// Makes a read or write. Returns its result and the kinds of handler that ran, or `None` if one jumped out.
    pub fn interruptible(&self, mut call: impl FnMut() -> Result<usize>) -> Option<(Result<usize>, (bool, bool))> {
        let before = self.signals.get();
        self.sleeps.set(0);
        self.is_interrupted.set(false);
        let is_raw = self.process.program().is_raw && self.process.is_launched.get();
        let result = if is_raw { self.raw_call(call) } else { catch_jump(&mut call) };
        self.process.world.coverage.note(Seen::Jumps, result.is_none());
        let after = self.signals.get();
        Some((result?, (after != before, after.interrupting != before.interrupting)))
    }

    /// Makes a call as `tollfree-raw` does: a signal aborts its sleeps, and the handler runs when it is over.
    fn raw_call(&self, mut call: impl FnMut() -> Result<usize>) -> Option<Result<usize>> {
        loop {
            self.raw.set(Some(RawCall::default()));
            let (result, raw) = (call(), self.raw.take()?);
            self.process.world.coverage.note(Seen::AbortedCalls, result == Err(Errno::CANCELED));
            match result {
                _ if raw.jumps => return None,
                Err(Errno::CANCELED) if raw.has_slept && raw.ends_call => return Some(Err(Errno::INTR)),
                Err(Errno::CANCELED) => assert!(raw.is_aborted, "a call was aborted for no signal"),
                result => return Some(result),
            }
        }
    }

    /// Whether a signal has been put off, so that no system call may sleep.
    pub fn is_aborted(&self) -> bool {
        self.raw.get().is_some_and(|raw| raw.is_aborted)
    }

    /// Runs the handler of the pending signal, or puts it off, if there is one.
    fn run_handler(&self) -> Option<Handler> {
        let (handler, Signals { handled, interrupting }) = (self.status().pending.take()?, self.signals.get());
        self.process.world.scheduler.trace(format_args!("  a handler runs, which {handler:?}"));
        let interrupting = interrupting + u32::from(handler != Handler::Restarts);
        self.signals.set(Signals { handled: handled + 1, interrupting });
        if let Some(RawCall { has_slept, ends_call, jumps, .. }) = self.raw.get() {
            let (ends_call, jumps) = (ends_call || handler != Handler::Restarts, jumps || handler == Handler::Jumps);
            self.raw.set(Some(RawCall { has_slept, is_aborted: true, ends_call, jumps }));
        } else if handler == Handler::Jumps {
            self.is_critical.set(false);
            resume_unwind(Box::new(Jump));
        }
        Some(handler)
    }

    /// Sleeps in the kernel. Fails with `AGAIN` at the deadline, and with `INTR` once a handler has run.
    pub fn block(&self, deadline: Nanos, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let (scheduler, status) = (&self.process.world.scheduler, self.status());
        if self.is_aborted() {
            status.is_on_doorbell.set(false);
            status.is_rechecking.set(false);
            return Err(Errno::CANCELED);
        }
        let has_company = self.process.statuses.iter().any(|other| other.is_on_doorbell.get());
        let is_beside = has_company && status.wants_bytes.get() && !status.is_on_doorbell.get();
        self.process.world.coverage.note(Seen::SleepsBesideTheDoorbell, is_beside);
        assert!(!self.is_interrupted.get(), "a call slept again after a handler without SA_RESTART");
        status.activity.set(Activity::Asleep(deadline));
        scheduler.wait(deadline, || is_ready() || status.pending.get().is_some());
        self.raw.set(self.raw.get().map(|raw| RawCall { has_slept: true, ..raw }));
        status.activity.set(Activity::InCall);
        status.is_on_doorbell.set(false);
        status.is_rechecking.set(false);
        if is_ready() {
            return Ok(());
        }
        let handler = self.run_handler().ok_or(Errno::AGAIN)?;
        self.is_interrupted.set(handler != Handler::Restarts);
        Err(Errno::INTR)
    }

    /// How long a call with these flags may wait.
    pub fn timeout_for(&self, flags: i32) -> Nanos {
        let program = self.process.first_program();
        if program.is_nonblocking || flags & MSG_DONTWAIT != 0 { 0 } else { program.timeout }
    }

    /// The program's own read or write in the kernel. `step` moves some bytes, given how many have been moved, and says
    /// whether the call is complete. `is_ready` says that another step is worth taking.
    pub fn kernel_call(
        &self,
        flags: i32,
        is_ready: impl Fn() -> bool,
        mut step: impl FnMut(usize) -> Result<(usize, bool)>,
    ) -> Result<usize> {
        let (scheduler, timeout, mut done) = (&self.process.world.scheduler, self.timeout_for(flags), 0);
        scheduler.switch();
        let deadline = scheduler.now().saturating_add(timeout);
        let error = loop {
            let result = step(done);
            scheduler.trace(format_args!("  the program's own call: {result:?}"));
            match result {
                Ok((total, true)) => return Ok(total),
                Ok((total, false)) => done = total,
                Err(Errno::AGAIN) => {}
                Err(error) => break error,
            }
            match if timeout == 0 { Err(Errno::AGAIN) } else { self.block(deadline, &is_ready) } {
                Err(Errno::INTR) if done == 0 && timeout == NEVER && !self.is_interrupted.get() => {}
                Err(error) => break error,
                Ok(()) => {}
            }
        };
        if done > 0 { Ok(done) } else { Err(error) }
    }
}

fn catch_jump<T>(body: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Err(other) if !other.is::<Jump>() => resume_unwind(other),
        outcome => outcome.ok(),
    }
}

/// A thread, as the caller of a front end whose writes may be `PARTIAL`.
pub struct Call<'a, const PARTIAL: bool>(pub &'a Thread);

// SAFETY: its process answers for the calls.
unsafe impl<const PARTIAL: bool> Kernel for Call<'_, PARTIAL> {
    unsafe fn syscall<const N: usize>(&self, number: i64, arguments: [usize; N]) -> Result<usize> {
        // SAFETY: the caller answers for the arguments.
        unsafe { self.0.process.syscall(number, arguments) }
    }

    fn now(&self) -> Nanos {
        self.0.process.now()
    }

    fn cpu(&self) -> u32 {
        self.0.process.cpu()
    }

    fn has_small_quota(&self) -> bool {
        self.0.process.has_small_quota()
    }
}

impl<'a, const PARTIAL: bool> Caller for Call<'a, PARTIAL> {
    type Guard = Locked<'a>;

    const PARTIAL_WRITES: bool = PARTIAL;

    fn lock(&self, _: bool) -> Option<Locked<'a>> {
        assert!(self.0.is_critical.get(), "the lock is taken where a handler could run");
        let mut locked = self.0.process.lock_for_call();
        locked.positions = Some(&self.0.taken);
        Some(locked)
    }

    fn thread(&self) -> &ThreadState {
        &self.0.state
    }

    fn critical<T>(&self, body: impl FnOnce() -> T) -> T {
        self.0.process.world.scheduler.switch();
        self.0.run_handler();
        assert!(!self.0.is_critical.replace(true), "critical sections are nested");
        let result = body();
        self.0.is_critical.set(false);
        self.0.run_handler();
        result
    }

    fn give_way(&self) -> bool {
        self.0.run_handler().is_some()
    }

    fn signals(&self) -> Signals {
        self.0.signals.get()
    }

    fn with_cleanup<T>(
        &self,
        call: &mut InFlight,
        undo: fn(&Self, &mut InFlight),
        body: impl FnOnce(&mut InFlight) -> T,
    ) -> T {
        catch_jump(|| body(call)).unwrap_or_else(|| {
            // A second jump, from within the cleaning up, starts that again.
            while catch_jump(|| undo(self, call)).is_none() {}
            resume_unwind(Box::new(Jump))
        })
    }

    fn sleep(&self, entries: &mut [pollfd], deadline: Nanos, since: Signals, _: bool) -> Result<usize> {
        let (thread, process, world) = (self.0, &self.0.process, &self.0.process.world);
        world.scheduler.switch();
        thread.run_handler();
        if self.signals() != since {
            return Err(Errno::INTR);
        }
        let is_rechecking =
            events::requested(&entries[0]) & IN == 0 && deadline <= world.scheduler.now() + RECHECK_INTERVAL;
        thread.status().is_rechecking.set(is_rechecking);
        let is_owed = world.oracle.borrow().owed([world.moment(process.end); 2]) > 0;
        let is_excused = (is_rechecking && !is_owed) || !world.gateways.is_linked();
        thread.sleeps.update(|count| count + u32::from(thread.status().wants_bytes.get() && !is_excused));
        assert!(thread.sleeps.get() < MOST_SLEEPS, "a read polls, and does not wait for a wake-up");
        let is_on_doorbell = entries.iter().any(|entry| (0..SOCKET).contains(&entry.fd));
        let has_company = process.statuses.iter().any(|status| status.is_on_doorbell.get());
        assert!(
            !is_on_doorbell || !has_company || world.promotions.borrow().len() > 1,
            "two threads sleep on one doorbell"
        );
        world.coverage.note(Seen::WaitsForRoom, entries.len() == 1);
        thread.status().is_on_doorbell.set(is_on_doorbell);
        world.scheduler.trace(format_args!("  sleeps until {deadline}, on the doorbell: {is_on_doorbell}"));
        let outcome = thread.block(deadline, || process.fill_events(entries) > 0);
        let count = process.fill_events(entries);
        process.trace_events("wakes", entries);
        world.scheduler.switch();
        if let Err(error @ (Errno::INTR | Errno::CANCELED)) = outcome { Err(error) } else { Ok(count) }
    }

    fn parks(&self) -> bool {
        false
    }

    fn park(&self, _: &mut WaitRequest<'_>) -> Result<()> {
        unreachable!("a thread does not park")
    }
}
