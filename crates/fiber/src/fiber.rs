//! The record of one fiber, and the switches to and from its stack. A record outlives its fiber, and is used again.
//!
//! The state changes only here, so a record that is not free always has a coroutine.

#![allow(unsafe_code)] // Stack switching.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::panic::Location;
use std::ptr;
use std::rc::Rc;
use std::time::Instant;

use corosensei::CoroutineResult;
use tollfree_observe::group::Label;
use tollfree_sys::arch::{prefetch, stack_pointer};

use crate::allowances::Allowances;
use crate::cancel_scope::{CancelScope, outwards};
use crate::id::FiberId;
use crate::locals::Locals;
use crate::stack::Stack;

type Coroutine = corosensei::Coroutine<(), (), (), Stack>;
type Yielder = corosensei::Yielder<(), ()>;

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

/// How long one panic keeps its fiber from switching. See [`unwinding`](crate::unwinding).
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
    delivered: Cell<i32>,
    state: Cell<State>,
    pub cancelled: Cell<bool>,
    /// The fiber has had to park while unwinding, and has not been seen to stop unwinding.
    pub unwinding: Cell<bool>,
    /// The sets of libc's calls that the fiber has redirected.
    pub redirected: Cell<u8>,
    has_deadline: Cell<bool>,
    has_wake_at: Cell<bool>,
    /// How far below the yielder the stack ended at the last switch. Only a hint for prefetching, so it may wrap.
    depth: Cell<u16>,
    /// Lives on the fiber's own stack, and is set by its first turn.
    yielder: Cell<*const Yielder>,
    /// Present unless the record is free. It is borrowed for the whole of each turn.
    coroutine: UnsafeCell<MaybeUninit<Coroutine>>,
    deadline: Cell<Option<Instant>>,
    /// The deadline was still ahead when it was set.
    pub deadline_was_ahead: Cell<bool>,
    pub switch_delay: Cell<Option<SwitchDelay>>,
    wake_at: Cell<Option<Instant>>,
    /// The time of the fiber's entry among the timers.
    pub timer: Cell<Option<Instant>>,
    pub identity: Cell<Option<Identity>>,
    /// What `tollfree doctor` reads of a fiber that is stuck.
    pub label: Cell<Label>,
    /// What the fiber may still take after a cancellation or a deadline. A cancellation starts them afresh.
    pub allowances: RefCell<Allowances>,
    /// Stopping the group cancels it. A scope's fibers and a loop's follow their owner instead.
    pub is_root: Cell<bool>,
    /// The innermost open scope. This field and the rest are back at their defaults when the fiber ends.
    pub cancel_scope: RefCell<Option<Rc<CancelScope>>>,
    pub sequential: Cell<bool>,
    pub locals: RefCell<Option<Box<Locals>>>,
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
            label: Cell::default(),
            allowances: RefCell::new(Allowances::new()),
            cancel_scope: RefCell::new(None),
            sequential: Cell::new(false),
            is_root: Cell::new(false),
            locals: RefCell::new(None),
        }
    }

    /// Whether it is inside a shield of its own, and not cancelled there.
    #[cold]
    pub fn is_shielded(&self) -> bool {
        !self.cancelled.get() && outwards(self.cancel_scope.borrow().as_deref()).any(|scope| scope.is_shield)
    }

    /// Calls `f` with the fiber's name. It allocates nothing, so a signal handler may call it.
    pub fn with_name<T>(&self, f: impl FnOnce(Option<&str>) -> T) -> T {
        let locals = self.locals.try_borrow();
        f(locals.as_ref().ok().and_then(|locals| locals.as_ref()?.name.as_deref()))
    }

    #[inline(always)]
    pub fn state(&self) -> State {
        self.state.get()
    }

    /// Gives the record a new fiber, which is ready.
    ///
    /// # Safety
    ///
    /// The record must be free. It must stay in place until the fiber has ended, and so must all that `body` borrows.
    #[inline(always)]
    pub unsafe fn start(&self, stack: Stack, body: impl FnOnce()) {
        let enter = move |yielder: &Yielder, ()| {
            self.yielder.set(yielder);
            body();
        };
        // SAFETY: the caller answers for the borrows. The record is free, so nothing refers to its coroutine.
        unsafe { (*self.coroutine.get()).write(Coroutine::with_stack_unchecked(stack, enter)) };
        self.state.set(State::Ready);
    }

    /// Switches to the fiber until it next suspends itself. Returns whether it has ended instead.
    ///
    /// # Safety
    ///
    /// The fiber must be ready and not running. If it ends, the caller must [`free`](Self::free) the record next.
    #[inline(always)]
    pub unsafe fn resume(&self) -> bool {
        // SAFETY: a ready record has a coroutine, and nothing else refers to it while the fiber is not running.
        unsafe { (*self.coroutine.get()).assume_init_mut() }.resume(()) == CoroutineResult::Return(())
    }

    /// Frees the record, and returns the fiber's stack.
    ///
    /// # Safety
    ///
    /// [`resume`](Self::resume) must just have reported the fiber's end.
    #[inline(always)]
    pub unsafe fn free(&self) -> Stack {
        self.state.set(State::Free);
        // SAFETY: the record had a coroutine, and nothing reads that of a free record.
        unsafe { (*self.coroutine.get()).assume_init_read() }.into_stack()
    }

    /// Switches back to the scheduler, and stays ready.
    ///
    /// # Safety
    ///
    /// The caller must be this fiber.
    #[inline(always)]
    pub unsafe fn suspend(&self) {
        self.depth.set((self.yielder.get() as usize).wrapping_sub(stack_pointer()) as u16);
        // SAFETY: the fiber is running, so its yielder is set and is on the present stack.
        unsafe { &*self.yielder.get() }.suspend(());
    }

    /// Switches back to the scheduler, until [`unpark`](Self::unpark).
    ///
    /// # Safety
    ///
    /// The caller must be this fiber.
    #[inline(always)]
    pub unsafe fn park(&self) {
        self.state.set(State::Parked);
        // SAFETY: the caller's promise.
        unsafe { self.suspend() }
    }

    /// Makes a parked fiber ready. Returns whether it was parked, in which case the caller must queue it.
    #[inline(always)]
    #[must_use]
    pub fn unpark(&self) -> bool {
        let was_parked = self.state.get() == State::Parked;
        if was_parked {
            self.state.set(State::Ready);
        }
        was_parked
    }

    /// Starts fetching the parts of the stack that the next switch to this fiber touches.
    #[inline(always)]
    pub fn prefetch_stack(&self) {
        // A switch writes beside the yielder, and has saved registers below the depth. The offsets are only hints.
        let top = self.yielder.get() as usize;
        let bottom = top.wrapping_sub(self.depth.get().into());
        [top, bottom.wrapping_sub(24), bottom.wrapping_add(40)].into_iter().for_each(prefetch);
    }

    #[inline(always)]
    pub fn delivered(&self) -> i32 {
        self.delivered.get()
    }

    /// # Safety
    ///
    /// As for [`set_delivered`](crate::set_delivered).
    #[inline(always)]
    pub unsafe fn set_delivered(&self, value: i32) {
        self.delivered.set(value);
    }

    /// Whether the fiber is neither cancelled nor under a deadline.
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
