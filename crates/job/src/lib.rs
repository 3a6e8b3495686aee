//! The layers on regions: jobs, messages, collectives, fan-out and shared virtual memory. `tollfree::job` re-exports
//! it, and has the user's view.
//!
//! ```text
//!   space ----> team ----> node ----> engine ----> a link to each node, all in one port
//!     |          job --------^
//!     |           |
//!     '------> service ----> calls                 fan_out ----> a region, and a link to each reader
//! ```
//!
//! Every pair of nodes has a link, so each node sees each death for itself. Messages move on those links while a
//! caller drives the `engine`. What must be answered while the program computes goes to the node's `service` thread.

mod cause;
mod deadline;
mod engine;
mod fan_out;
mod job;
mod join;
mod messages;
mod node;
mod registry;
mod service;
pub mod shell;
mod space;
mod spawn;
mod team;
mod words;

pub use cause::failed_node;
pub use engine::state::{Envelope, Event, Traffic};
pub use fan_out::layout::SlowReader;
pub use fan_out::publisher::{Loan, Publisher};
pub use fan_out::subscriber::{Frame, Subscriber};
pub use job::Job;
pub use messages::Pending;
pub use space::pages::Paging;
pub use space::{LockGuard, Space};
pub use spawn::Spawned;
pub use team::reduction::{Number, Reduction};
pub use team::{Team, refuse_collective};

/// Implements `Debug` for handles, with these fields or methods' results.
macro_rules! debug_handle {
    ($name:ident $(<$($lifetime:lifetime)? $($parameter:ident)?>)? $(, $method:ident)*) => {
        impl$(<$($parameter)?>)? std::fmt::Debug for $name$(<$($lifetime)? $($parameter)?>)? {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.debug_struct(stringify!($name))$(.field(stringify!($method), &self.$method()))*.finish_non_exhaustive()
            }
        }
    };
}

debug_handle!(Job, node, count);
debug_handle!(Team, nodes);
debug_handle!(Pending<B>);
debug_handle!(Spawned, node);
debug_handle!(Publisher, readers);
debug_handle!(Subscriber);
debug_handle!(Loan<'_>);
debug_handle!(Frame<'_>, sequence, missed);
debug_handle!(Space);
debug_handle!(LockGuard<'_>);
