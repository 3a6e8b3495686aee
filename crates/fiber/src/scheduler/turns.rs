//! Giving ready fibers their turns.

#![allow(unsafe_code)] // Stack switching.

use std::ptr;

use tollfree_observe::trace::Kind;
use tollfree_sys::arch::prefetch;

use crate::fiber::{Fiber, State};
use crate::running::{on_fiber, run_turn};
use crate::scheduler::{Scheduler, with};

/// With no more fibers ready than this, their stacks are likely to be in the cache.
const CACHED: usize = 16;

/// How a fiber's turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// It is still ready.
    Yielded,
    /// It parked or ended.
    Stopped,
}

impl Scheduler {
    /// Gives `count` turns to the thread's ready fibers. Unless none is ready by then, returns how many turns in a row
    /// have ended in a yield. Call it inside [`Self::enter`].
    ///
    /// It takes no `self`, which a switch would spill to the stack: the next pick would then have to wait for the stack
    /// pointer to come back, where the processor can read a thread-local ahead of time. For the same reason it keeps no
    /// count of its own, and goes by the queue's.
    ///
    /// # Panics
    ///
    /// If the caller is a fiber.
    #[inline(always)]
    pub fn run_turns(count: usize) -> Option<usize> {
        assert!(!on_fiber(), "a fiber cannot give turns");
        with(|own| own.pause_at.set(own.queue.picked().wrapping_add(count)));
        while with(
            #[inline(always)]
            // SAFETY: the caller is not a fiber.
            |own| unsafe { own.give_turn() },
        )? {}
        with(|own| (own.queue.count() > 0).then(|| own.queue.picked().wrapping_sub(own.last_stop.get())))?
    }

    /// Says whether there was a turn to give.
    ///
    /// # Safety
    ///
    /// The caller must not be a fiber.
    #[inline(always)]
    unsafe fn give_turn(&self) -> bool {
        if self.queue.picked() == self.pause_at.get() {
            return false;
        }
        let Some(fiber) = self.queue.pick() else { return false };

        if self.queue.count() > CACHED {
            self.prefetch();
        }
        // SAFETY: the fiber has just been picked, and the caller is not a fiber.
        if unsafe { self.run(fiber) } == Turn::Yielded {
            // SAFETY: a fiber that has yielded is ready, and no wake has queued it.
            with(|own| unsafe { own.queue.push(fiber) });
        } else {
            with(|own| own.last_stop.set(own.queue.picked()));
        }
        true
    }

    /// Gives a fiber the turn that it is owed. If it yields, it is owed another.
    ///
    /// # Safety
    ///
    /// The fiber must be one of this scheduler's, be owed a turn, and not be in the queue. The caller must not be a
    /// fiber.
    #[inline(always)]
    pub(super) unsafe fn run(&self, fiber: &Fiber) -> Turn {
        self.tracer.fiber(Kind::Run, fiber);
        // SAFETY: a fiber that is owed a turn is ready and not running, and the record is freed below.
        if unsafe { run_turn(fiber) } {
            self.tracer.fiber(Kind::End, fiber);
            // SAFETY: the fiber has just ended, and `start` took its stack from this pool.
            unsafe { self.stacks.borrow_mut().give_back(fiber.free()) };
            self.free.borrow_mut().push(fiber.id);
        } else if fiber.state() == State::Ready {
            self.tracer.fiber(Kind::Yield, fiber);
            return Turn::Yielded;
        } else {
            self.tracer.fiber(Kind::Park, fiber);
        }
        Turn::Stopped
    }

    /// Starts fetching what the next turns need: first a record, and later the stack that it points to.
    #[inline(always)]
    fn prefetch(&self) {
        prefetch(self.queue.upcoming(CACHED).map_or(0, |fiber| ptr::from_ref(fiber).addr()));
        if let Some(fiber) = self.queue.upcoming(CACHED / 2) {
            fiber.prefetch_stack();
        }
    }
}
