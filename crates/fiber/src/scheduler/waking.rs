//! What makes a parked fiber ready: a sibling, a result, a timer or another thread.

#![allow(unsafe_code)] // Queueing a fiber, and telling it that its call is over.

use std::time::Instant;

use tollfree_observe::trace::Kind;

use crate::fiber::{Fiber, State};
use crate::id::FiberId;
use crate::interrupt::earlier;
use crate::scheduler::Scheduler;

impl Scheduler {
    /// Makes a fiber ready, if it is parked.
    #[inline(always)]
    pub fn wake(&self, id: FiberId) {
        // SAFETY: the record is this scheduler's.
        unsafe { self.unpark(self.fiber(id)) };
    }

    /// Leaves a fiber a value, which it finds in [`delivered`](crate::delivered), and wakes it.
    ///
    /// # Safety
    ///
    /// As for [`set_delivered`](crate::set_delivered), for that fiber.
    #[inline(always)]
    pub unsafe fn deliver(&self, id: FiberId, value: i32) {
        let fiber = self.fiber(id);
        // SAFETY: the caller's promise, and the record is this scheduler's.
        unsafe {
            fiber.set_delivered(value);
            self.unpark(fiber);
        }
    }

    /// The living fibers whose [`delivered`](crate::delivered) value is this.
    pub fn holding(&self, value: i32) -> Vec<FiberId> {
        let chunks = self.fibers.borrow();
        let living = chunks.iter().flat_map(|chunk| chunk.iter()).filter(|fiber| fiber.state() != State::Free);
        living.filter(|fiber| fiber.delivered() == value).map(|fiber| fiber.id).collect()
    }

    /// # Safety
    ///
    /// The record must be one of this scheduler's.
    #[inline(always)]
    unsafe fn unpark(&self, fiber: &Fiber) {
        if fiber.unpark() {
            self.tracer.fiber(Kind::Ready, fiber);
            // SAFETY: the fiber was parked, so it is neither running nor queued. The queue has room for every record.
            unsafe { self.queue.push(fiber) };
        }
    }

    /// Ends an announced sleep, and wakes the fibers that timers and other threads ask for. Says if any became ready,
    /// or another thread's task has run.
    #[inline]
    pub fn tick(&self, now: Instant) -> bool {
        let before = self.queue.count();
        let was_notified = self.inbox.parker.take_notice();
        let had_tasks = if was_notified { self.handle_messages() } else { false };
        if self.next_tick().is_some_and(|due| due <= now) {
            self.expire(now);
        }
        had_tasks || self.queue.count() > before
    }

    /// Returns whether any of the messages was a task.
    fn handle_messages(&self) -> bool {
        let messages = self.inbox.take_messages();
        messages.woken.into_iter().for_each(|id| self.wake(id));
        let has_tasks = !messages.tasks.is_empty();
        messages.tasks.into_iter().for_each(|task| task());
        has_tasks
    }

    fn expire(&self, now: Instant) {
        let mut timers = self.timers.borrow_mut();
        while let Some(id) = timers.pop_due(now) {
            let fiber = self.fiber(id);
            fiber.timer.set(None);
            if fiber.state() != State::Parked {
                continue;
            }
            match fiber.wake_at() {
                Some(at) if at <= now => self.wake(id),
                Some(at) => timers.arm(fiber, at),
                None => {}
            }
        }
        let alarm_is_due = timers.alarm_is_due(now);
        drop(timers);
        if alarm_is_due {
            self.on_alarm(now);
        }
        let mut stacks = self.stacks.borrow_mut();
        if stacks.trim_at().is_some_and(|due| due <= now) {
            stacks.trim(now);
        }
    }

    /// When [`Self::tick`] must next be called.
    #[inline]
    pub fn next_tick(&self) -> Option<Instant> {
        earlier(self.timers.borrow().first(), self.stacks.borrow().trim_at())
    }

    /// Announces that the thread will sleep until it is woken, unless another thread has left it work.
    #[inline]
    pub fn try_sleep(&self) -> bool {
        self.inbox.parker.try_sleep()
    }
}
