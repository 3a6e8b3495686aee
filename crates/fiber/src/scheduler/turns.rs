//! Giving ready fibers their turns.

#![allow(unsafe_code)] // Stack switching.

use corosensei::CoroutineResult;
use tollfree_observe::trace::Kind;
use tollfree_sys::arch::prefetch;

use crate::fiber::{Fiber, State};
use crate::running::run_as;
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
    /// have ended in a yield. Call it inside [`Self::enter`], and not from a fiber.
    ///
    /// It takes no `self`, which a switch would spill to the stack: the next pick would then have to wait for the stack
    /// pointer to come back, where the processor can read a thread-local ahead of time. For the same reason it keeps no
    /// count of its own, and goes by the queue's.
    #[inline(always)]
    pub fn run_turns(count: usize) -> Option<usize> {
        with(|own| own.pause_at.set(own.queue.picked().wrapping_add(count)));
        while with(
            #[inline(always)]
            |own| own.give_turn(),
        )? {}
        with(|own| (own.queue.count() > 0).then(|| own.queue.picked().wrapping_sub(own.last_stop.get())))?
    }

    /// Says whether there was a turn to give.
    #[inline(always)]
    fn give_turn(&self) -> bool {
        if self.queue.picked() == self.pause_at.get() {
            return false;
        }
        let Some(fiber) = self.queue.pick() else { return false };
        // SAFETY: the queue gives back the records that it was given.
        let fiber = unsafe { &*fiber };
        if self.queue.count() > CACHED {
            self.prefetch();
        }
        if self.run(fiber) == Turn::Yielded {
            with(|own| own.queue.ready(fiber));
        } else {
            with(|own| own.last_stop.set(own.queue.picked()));
        }
        true
    }

    /// Runs a ready fiber, while none is running.
    #[inline(always)]
    pub(super) fn run(&self, fiber: &Fiber) -> Turn {
        // SAFETY: the fiber is not running, so nothing else refers to its coroutine.
        let coroutine = unsafe { &mut *fiber.coroutine.get() };
        self.tracer.fiber(Kind::Run, fiber);
        // SAFETY: the record is not free: only a ready fiber is given a turn, and it is queued once.
        let running = unsafe { coroutine.assume_init_mut() };
        if run_as(fiber, || running.resume(())) == CoroutineResult::Return(()) {
            self.tracer.fiber(Kind::End, fiber);
            // SAFETY: the same, and it is marked as free below.
            self.stacks.borrow_mut().give_back(unsafe { coroutine.assume_init_read() }.into_stack());
            self.free.borrow_mut().push(fiber.id);
            fiber.state.set(State::Free);
        } else if fiber.state.get() == State::Ready {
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
        prefetch(self.queue.upcoming(CACHED) as usize);
        // SAFETY: as in `give_turn`.
        if let Some(fiber) = unsafe { self.queue.upcoming(CACHED / 2).as_ref() } {
            // A switch writes beside the yielder, and has saved three registers below the depth.
            let (top, depth) = (fiber.yielder.get() as usize, usize::from(fiber.depth.get()));
            [top, top.wrapping_sub(depth + 24), top.wrapping_sub(depth).wrapping_add(40)]
                .into_iter()
                .for_each(prefetch);
        }
    }
}
