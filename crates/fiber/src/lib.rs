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
//! [`park()`] may return for no reason, so every wait is a loop around its own condition. That makes a late wake
//! harmless, even one that reaches the next fiber with the same [`FiberId`].
//!
//! | layer, from the bottom | files |
//! |---|---|
//! | a fiber's record and stack, and which fiber is running | `fiber`, `stack`, `running`, `host`, `deadline`, `local` |
//! | the scheduler and its parts | `scheduler/`, `round_robin`, `schedule/`, `timers`, `inbox`, `group` |
//! | what a fiber can do | `park`, `waker`, `join`, `cancel`, `budget`, `unwinding` |
//! | what is built from those | `sync/`, `scope`, `parallel/`, `remote`, `hosting` |

mod allowances;
mod budget;
mod cancel;
mod cancel_scope;
pub mod clock;
mod deadline;
mod failures;
mod fiber;
mod group;
pub mod host;
mod hosting;
mod id;
mod inbox;
mod interrupt;
mod join;
mod local;
mod locals;
mod overflow;
mod parallel;
mod park;
mod parker;
mod redirected;
mod remote;
mod round_robin;
mod running;
mod schedule;
mod scheduler;
mod scope;
mod sequential;
mod signals;
mod stack;
pub mod sync;
mod timers;
mod tracer;
mod unwinding;
mod waker;

pub use budget::{admit, admit_late_write, cooperate};
pub use cancel::{cancel_roots, shielded};
pub use deadline::{deadline, ending_on_signal, expirable, interrupted, with_deadline, with_timeout};
pub use failures::{Abandoned, is_effect};
pub use group::{Hold, Member, SchedulerGroup};
pub use hosting::own_host;
pub use id::FiberId;
pub use inbox::Inbox;
pub use interrupt::{Interrupt, earlier, is_cancellation};
pub use join::{JoinHandle, await_end, id_of, spawn, spawn_helper, spawn_internal, spawn_unchecked, watch_end};
pub use local::{LocalKey, existing_local, name, set_name};
pub use overflow::name_stack_setting;
pub use parallel::chunks::Chunks;
pub use parallel::parallel_for;
pub use park::{expire, may_switch, park, sleep, wake, yield_now};
pub use redirected::{redirected, replace_redirected};
pub use remote::{RemoteHandle, spawn_remotely, stop, stop_here, watch_remote_end};
pub use running::{current_id, delivered, on_fiber, set_delivered, show_running, stack_limit};
pub use schedule::policy::{Policy, Setting};
pub use schedule::shares::MOST_SHARES;
pub use schedule::{Schedule, policy_for};
pub use scheduler::turns::Turn;
pub use scheduler::{Scheduler, has_scheduler};
pub use scope::{Scope, scope, supervise};
pub use sequential::{concurrently, sequentially};
pub use signals::{note_signal, signalled_at, watches_signals};
pub use sync::channel::{await_room, await_value, has_room, has_value, send_within_turn};
pub use unwinding::blocks_until;
pub use waker::Waker;

/// Takes one of the runtime's short locks. None is held across a switch, and every change under one is whole before
/// anything can panic.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
