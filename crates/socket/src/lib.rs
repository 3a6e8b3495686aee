//! One connection's life: rendezvous, promotion, readiness and demotion.
//!
//! The program keeps its real socket throughout. Beside it, a busy connection gains a ring for each direction and a
//! bell. Start with [`phase`] for the life of an end, and [`lane`] for the order of its bytes.
//!
//! A [`Host`] keeps an [`End`] and a [`Holder`] for each socket, locks them, and calls them through a [`Stream`].
//! Nothing here allocates, calls libc's I/O or touches `errno`, so it can run inside any program, in a signal handler,
//! or in a `vfork` child.

mod ancillary;
mod bell;
mod budget;
pub mod buffers;
mod bypass;
mod demote;
mod end;
mod features;
mod header;
mod heirs;
pub mod host;
mod identity;
pub mod lane;
mod link;
mod modes;
mod netlink;
mod pause;
pub mod phase;
mod promote;
mod quick;
mod read;
mod readiness;
mod recall;
mod relay;
mod rendezvous;
pub mod settings;
pub mod sys;
mod write;

pub use bell::{Ringer, Wake};
pub use end::{Direction, End, Holder, Host, Stream};
pub use features::OptionEffect;
pub use header::REGION_SIZE;
pub use link::Watch;
pub use modes::Modes;
pub use quick::Quick;
pub use readiness::BUDGET;
pub use recall::MOMENT;
pub use tollfree_sys::events;
pub use write::{Shortfall, Written};

/// A result whose error is, unless said otherwise, one that the kernel could have given.
pub type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
