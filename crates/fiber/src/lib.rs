//! Fibers: stacks, switching, scheduling, timers and synchronisation. Nothing here does I/O.
//!
//! A thread that owns a [`Scheduler`] runs its fibers one turn at a time, and decides for itself how to wait when none
//! is ready. A fiber never leaves its thread.
//!
//! ```text
//!          spawn                     returns
//!   Free ---------> Ready or running ---------> Free
//!                      ^        |
//!          wake, timer |        | park
//!            or cancel |        v
//!                        Parked
//! ```
//!
//! [`park`] may return for no reason, so every wait is a loop around its own condition. That makes a late wake
//! harmless, even one that reaches the next fiber with the same [`FiberId`].

mod budget;
mod cancel;
mod current;
mod failures;
mod fiber;
mod group;
mod inbox;
mod join;
mod overflow;
mod parallel;
mod parker;
mod round_robin;
mod schedule;
mod scheduler;
mod scope;
mod sequential;
mod stack;
pub mod sync;
mod timers;
mod tracer;
mod unwinding;

pub use budget::{admit, admit_late_write, cooperate};
pub use current::{
    Interrupt, current_id, deadline, delivered, earlier, expirable, expire, interrupted, may_switch, on_fiber, park,
    redirected, replace_redirected, set_delivered, shielded, sleep, stack_limit, wake, with_deadline, yield_now,
};
pub use failures::Abandoned;
pub use fiber::FiberId;
pub use group::{Member, SchedulerGroup};
pub use inbox::{Inbox, Waker};
pub use join::{JoinHandle, await_end, id_of, spawn, spawn_helper, spawn_unchecked};
pub use overflow::name_stack_setting;
pub use parallel::{Chunks, parallel_for};
pub use schedule::{MOST_SHARES, Policy, Schedule, Setting, policy_for};
pub use scheduler::{Scheduler, Turn, has_scheduler};
pub use scope::{Scope, scope};
pub use sequential::sequentially;
pub use sync::channel::send_within_turn;
pub use unwinding::blocks_until;

/// Takes one of the runtime's short locks. None is held across a switch, and every change under one is whole before
/// anything can panic.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
