//! One program on many nodes: messages, collectives, fan-out and shared virtual memory.
//!
//! All of it is the same on one host and between hosts, which take the cargo feature `fabric`. A call that waits parks
//! a fiber and blocks a thread, and [`with_deadline`](crate::with_deadline) bounds it.
//!
//! | to | use |
//! |---|---|
//! | join, start nodes, watch them, and send messages | [`Job`] |
//! | call a barrier, broadcast, reduce, gather or all-to-all | [`Team`] |
//! | change a word of another node's region atomically | [`Import::update`](crate::mem::Import::update), [`Update`] |
//! | show frames to many readers with no copy | [`Publisher`], [`Subscriber`] |
//! | share one range of addresses | [`Space`] |
//!
//! ```
//! use tollfree::job::{Job, Reduction};
//!
//! let job = Job::join()?;
//! let mut sum = [job.node() as u64 + 1];
//! job.all().all_reduce(&mut sum, Reduction::Sum)?;
//! assert_eq!(sum, [(1..=job.count() as u64).sum()]);
//! job.leave();
//! # std::io::Result::Ok(())
//! ```

pub use tollfree_job::{
    Envelope, Event, Frame, Job, Loan, LockGuard, Number, Paging, Pending, Publisher, Reduction, SlowReader, Space,
    Spawned, Subscriber, Team, Traffic, failed_node,
};
pub use tollfree_rma::Update;
