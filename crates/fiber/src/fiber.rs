//! The record of one fiber. It outlives the fiber, and the next one takes it over.

use std::cell::{Cell, UnsafeCell};
use std::panic::Location;
use std::ptr;
use std::time::Instant;

use crate::stack::Stack;

pub type Coroutine = corosensei::Coroutine<(), (), (), Stack>;
pub type Yielder = corosensei::Yielder<(), ()>;

/// Tells a scheduler's living fibers apart. The numbers are small, and are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FiberId(pub(crate) u32);

impl FiberId {
    /// The number.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Free,
    Ready,
    Running,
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

// In this order, a turn touches two cache lines.
#[repr(C, align(64))]
pub struct Fiber {
    pub id: FiberId,
    pub state: Cell<State>,
    pub cancelled: Cell<bool>,
    /// It has had to park while unwinding, and has not been seen to stop unwinding.
    pub unwinding: Cell<bool>,
    /// The sets of libc's calls that it has redirected.
    pub redirected: Cell<u8>,
    /// Lives on the fiber's own stack, and is set by its first turn.
    pub yielder: Cell<*const Yielder>,
    pub deadline: Cell<Option<Instant>>,
    /// When the present park is to end.
    pub wake_at: Cell<Option<Instant>>,
    /// Only the scheduler touches it, and not while the fiber runs.
    pub coroutine: UnsafeCell<Option<Coroutine>>,
    /// The time of its entry among the timers.
    pub timer: Cell<Option<Instant>>,
    pub identity: Cell<Option<Identity>>,
}

impl Fiber {
    pub fn new(id: FiberId) -> Self {
        Self {
            id,
            state: Cell::new(State::Free),
            cancelled: Cell::new(false),
            unwinding: Cell::new(false),
            redirected: Cell::new(0),
            yielder: Cell::new(ptr::null()),
            deadline: Cell::new(None),
            wake_at: Cell::new(None),
            coroutine: UnsafeCell::new(None),
            timer: Cell::new(None),
            identity: Cell::new(None),
        }
    }
}
