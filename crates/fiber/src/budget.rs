//! The cooperative budget, for calls that can succeed for ever without parking: a receive from a queue that is kept
//! full, or a lock that nobody else wants.
//!
//! Such a call takes two steps.
//!
//! 1. [`cooperate`], before it takes any lock or looks at anything. That yields once the turn has lasted a [`SLICE`],
//!    so the client's timers, calls and other fibers go on.
//! 2. [`admit`], if the call can fail, once it has found an item and before it takes that item. That ends a loop whose
//!    deadline has passed or whose fiber is cancelled, and still delivers what had already arrived.
//!
//! What a fiber may still take from each queue, once it is interrupted:
//!
//! | the interruption | the allowance |
//! |---|---|
//! | a deadline that passed while the fiber was taking items under it | `MIN_ALLOWANCE` |
//! | a deadline that had passed before the first item, or a cancellation | what the queue holds at the first call, if that is more |
//!
//! The allowance is a count, so it does not depend on how fast the machine is.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use crate::allowances::{Allowances, Source};
use crate::deadline::{deadline, deadline_was_ahead, interrupted};
use crate::fiber::Fiber;
use crate::host::host;
use crate::id::FiberId;
use crate::interrupt::Interrupt;
use crate::park::{may_switch, yield_now};
use crate::running::{current_id, on_fiber, with_running};
use crate::scheduler::{self, Scheduler};

/// How long a turn may last before [`cooperate`] ends it.
const SLICE: Duration = Duration::from_micros(200);
/// Upper bound on the calls between two readings of the clock, which costs about as much as the cheapest call.
const MAX_STRIDE: u32 = 16;

/// How many writes each file still takes from an interrupted caller. A buffer needs one, and a stack of encoders a few.
const LATE_WRITES: usize = 64;

thread_local! {
    /// Calls of [`cooperate`] until the clock is next read. A client's fibers share it, so a switch has nothing to
    /// reset.
    static COUNTDOWN: Cell<u32> = const { Cell::new(MAX_STRIDE) };
    static TIMED_TURN: Cell<Option<TimedTurn>> = const { Cell::new(None) };
    /// It is boxed because `dlopen` has little thread-local storage to give.
    static THREAD_ALLOWANCES: Box<RefCell<Allowances>> = Box::new(RefCell::new(Allowances::new()));
}

/// The turn in which the clock was last read.
#[derive(Clone, Copy)]
struct TimedTurn {
    /// The fiber, and the scheduler's count of turns.
    turn: (FiberId, usize),
    first_reading: Instant,
    stride: u32,
}

/// Lets the caller's siblings run if its turn has lasted long enough. Off a fiber it does nothing.
///
/// It may switch, so the caller must hold no thread lock and no borrow of what siblings share.
#[inline]
pub fn cooperate() {
    match COUNTDOWN.get() {
        0 | 1 => yield_if_slice_is_spent(),
        left => COUNTDOWN.set(left - 1),
    }
}

#[inline(never)]
fn yield_if_slice_is_spent() {
    COUNTDOWN.set(MAX_STRIDE);
    let Some(turn) = current_turn() else { return host().into_iter().for_each(|host| (host.cooperate)()) };
    let now = Instant::now();
    let timed = match TIMED_TURN.get().filter(|timed| timed.turn == turn) {
        None => TimedTurn { turn, first_reading: now, stride: MAX_STRIDE },
        Some(timed) if now - timed.first_reading < SLICE => {
            TimedTurn { stride: (timed.stride * 2).min(MAX_STRIDE), ..timed }
        }
        Some(_) => {
            yield_now();
            // The work between two calls may be long, so the next turn is timed from its first call.
            TimedTurn { turn: current_turn().unwrap_or(turn), first_reading: Instant::now(), stride: 1 }
        }
    };
    TIMED_TURN.set(Some(timed));
    COUNTDOWN.set(timed.stride);
}

fn current_turn() -> Option<(FiberId, usize)> {
    if !may_switch() {
        return None;
    }
    current_id().zip(scheduler::with(Scheduler::turns_given))
}

/// Says whether the caller may take an item that is ready in `queue`. It never switches, so a lock may be held.
///
/// `queue` only tells queues apart, by its address. `backlog` gives how many items are ready there, or an upper bound,
/// and is called only if the caller is interrupted. Do not ask for an item that the caller has waited for: the wake-up
/// that it used would be lost to other waiters.
///
/// # Errors
///
/// The caller's cancellation or deadline, once its allowance for this queue is spent. The item must then be left.
#[inline]
pub fn admit<Q>(queue: &Q, backlog: impl FnOnce() -> usize) -> Result<(), Interrupt> {
    let cannot_be_interrupted =
        with_running(Fiber::cannot_be_interrupted).unwrap_or_else(|| deadline().is_none() && host().is_none());
    if cannot_be_interrupted { Ok(()) } else { admit_slowly(std::ptr::from_ref(queue).addr(), backlog) }
}

#[inline(never)]
fn admit_slowly(queue: usize, backlog: impl FnOnce() -> usize) -> Result<(), Interrupt> {
    let state = interrupted();
    with_allowances(|allowances| allowances.spend(state, deadline(), Source::Queue(queue), backlog)).unwrap_or(Ok(()))
}

/// Says whether an interrupted caller may write to the file with this identity all the same.
///
/// Such a write may be a destructor's, which cannot report a failure. The allowance is bounded, so a loop of writes
/// still ends. A deadline that had passed when it was set asks for no write at all, and gets none.
pub fn admit_late_write(file: u64) -> bool {
    let state = interrupted();
    if state == Err(Interrupt::Deadline) && !deadline_was_ahead() {
        return false;
    }
    let spend = |allowances: &mut Allowances| {
        let met = allowances.met.take();
        let outcome = allowances.spend(state, deadline(), Source::File(file), || LATE_WRITES);
        allowances.met = met;
        outcome.is_ok()
    };
    with_allowances(spend).unwrap_or(true)
}

/// `None` on a thread that is ending, and has lost its record.
fn with_allowances<T>(f: impl FnOnce(&mut Allowances) -> T) -> Option<T> {
    if on_fiber() {
        with_running(|fiber| f(&mut fiber.allowances.borrow_mut()))
    } else {
        THREAD_ALLOWANCES.try_with(|allowances| f(&mut allowances.borrow_mut())).ok()
    }
}
