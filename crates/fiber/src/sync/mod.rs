//! Locks, channels, flags, counters and barriers that park a fiber and block a thread, and work between any of them.
//!
//! Locks are granted in the order in which they were asked for, and are never poisoned. Waiting for a lock cannot
//! fail. The other waits fail when the fiber is cancelled or its deadline passes, but they first deliver what has
//! already arrived. Any of them may give the caller's siblings a turn, even if it need not wait. The `try_` calls never
//! do.

mod barrier;
pub(crate) mod channel;
mod condvar;
mod counter;
mod flag;
mod locks;
mod semaphore;
mod waiters;

pub use barrier::Barrier;
pub use channel::{Receiver, SendError, Sender, channel};
pub use condvar::Condvar;
pub use counter::Counter;
pub use flag::Flag;
pub use locks::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use semaphore::{Permit, Semaphore};
