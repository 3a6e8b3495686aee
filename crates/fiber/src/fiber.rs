//! The record of one fiber. It outlives the fiber, and the next one takes it over.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::panic::Location;
use std::ptr;
use std::rc::Rc;
use std::time::Instant;

use crate::allowances::Allowances;
use crate::cancel_scope::CancelScope;
use crate::id::FiberId;
use crate::stack::Stack;

pub type Coroutine = corosensei::Coroutine<(), (), (), Stack>;
pub type Yielder = corosensei::Yielder<(), ()>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Free,
    /// Running, or waiting for a turn.
    Ready,
    Parked,
}

/// What a report of an overflow needs.
#[derive(Clone, Copy)]
pub struct Identity {
    /// Counts the scheduler's fibers from zero.
    pub serial: u64,
    pub spawned_at: &'static Location<'static>,
    pub guard: (usize, usize),
}

/// One panic's hold on the client.
#[derive(Clone, Copy)]
pub struct SwitchDelay {
    pub until: Instant,
    /// The scheduler's count of turns when the fiber was last seen unwinding. Another count means another panic.
    pub turn: usize,
}

// A turn without a time limit touches only the first cache line.
#[repr(C, align(64))]
pub struct Fiber {
    pub id: FiberId,
    /// See [`crate::delivered`].
    pub delivered: Cell<i32>,
    pub state: Cell<State>,
    pub cancelled: Cell<bool>,
    /// It has had to park while unwinding, and has not been seen to stop unwinding.
    pub unwinding: Cell<bool>,
    /// The sets of libc's calls that it has redirected.
    pub redirected: Cell<u8>,
    has_deadline: Cell<bool>,
    has_wake_at: Cell<bool>,
    /// How far below the yielder its stack ended when it last stopped. Only a hint for prefetching, so it may wrap.
    pub depth: Cell<u16>,
    /// Lives on the fiber's own stack, and is set by its first turn.
    pub yielder: Cell<*const Yielder>,
    /// Present unless the record is free. Only the scheduler touches it, and not while the fiber runs.
    pub coroutine: UnsafeCell<MaybeUninit<Coroutine>>,
    deadline: Cell<Option<Instant>>,
    /// Its deadline was still ahead when it was set.
    pub deadline_was_ahead: Cell<bool>,
    pub switch_delay: Cell<Option<SwitchDelay>>,
    wake_at: Cell<Option<Instant>>,
    /// The time of its entry among the timers.
    pub timer: Cell<Option<Instant>>,
    pub identity: Cell<Option<Identity>>,
    /// What it may still take after a cancellation or a deadline. A cancellation starts them afresh.
    pub allowances: RefCell<Allowances>,
    /// The innermost scope that it has open. This and the next are back at their defaults when it ends.
    pub cancel_scope: RefCell<Option<Rc<CancelScope>>>,
    pub sequential: Cell<bool>,
}

impl Fiber {
    pub fn new(id: FiberId) -> Self {
        Self {
            id,
            delivered: Cell::new(0),
            state: Cell::new(State::Free),
            cancelled: Cell::new(false),
            unwinding: Cell::new(false),
            has_deadline: Cell::new(false),
            has_wake_at: Cell::new(false),
            depth: Cell::new(0),
            redirected: Cell::new(0),
            yielder: Cell::new(ptr::null()),
            coroutine: UnsafeCell::new(MaybeUninit::uninit()),
            deadline: Cell::new(None),
            deadline_was_ahead: Cell::new(false),
            switch_delay: Cell::new(None),
            wake_at: Cell::new(None),
            timer: Cell::new(None),
            identity: Cell::new(None),
            allowances: RefCell::new(Allowances::new()),
            cancel_scope: RefCell::new(None),
            sequential: Cell::new(false),
        }
    }

    /// Whether it is neither cancelled nor under a deadline.
    #[inline(always)]
    pub fn cannot_be_interrupted(&self) -> bool {
        !(self.cancelled.get() | self.has_deadline.get())
    }

    #[inline(always)]
    pub fn deadline(&self) -> Option<Instant> {
        if self.has_deadline.get() { self.deadline.get() } else { None }
    }

    pub fn set_deadline(&self, at: Option<Instant>) {
        self.has_deadline.set(at.is_some());
        self.deadline.set(at);
    }

    /// When the present park is to end.
    pub fn wake_at(&self) -> Option<Instant> {
        if self.has_wake_at.get() { self.wake_at.get() } else { None }
    }

    #[inline(always)]
    pub fn set_wake_at(&self, at: Option<Instant>) {
        self.has_wake_at.set(at.is_some());
        if at.is_some() {
            self.wake_at.set(at);
        }
    }
}

#[test]
fn what_a_turn_needs_fits_one_cache_line() {
    assert!(std::mem::offset_of!(Fiber, deadline) <= 64);
}
