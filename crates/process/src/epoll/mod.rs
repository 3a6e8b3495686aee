//! epoll sets that hold connections.
//!
//! A connection's registration is the kernel's, exactly as the program made it, until the connection is promoted. It then
//! becomes **managed**: the program's events and data are kept here, and the kernel watches the real socket and the
//! doorbell by edge, under a **tag** that `epoll_wait` takes out of the results. So `epoll_ctl` needs no system call, and a
//! sleep is one `epoll_wait` on the program's own set.
//!
//! ```text
//!                promoted                        idle for many waits
//!   the kernel's  ---->  managed and hot  ------------------------------>  managed and cold
//!        ^               each wait looks  <------------------------------  the peer sends a wake-up for it
//!        |               at its ring        a tagged event, or epoll_ctl
//!        +------ drained: the program's registration is put back
//! ```
//!
//! A wait therefore costs what is busy, not what is registered. It lists what is ready by the writers'
//! [stamps](tollfree_socket::stamps). If another waiter has a connection's doorbell, a sleep sends that connection's next
//! bytes through the kernel instead.
//!
//! A set whose readiness others can see, because it is polled, nested or used by a second process, is **exposed**: all
//! its connections go back to the kernel. A forked child can do that only for the connections that it has, through their
//! **mirrors**. So while a child holds the set, no other registration becomes managed.

mod control;
mod doorbells;
mod harvest;
mod membership;
pub(crate) mod mirror;
mod registration;
pub(crate) mod set;
mod wait;

pub use self::control::{epoll_ctl, postpone_read};
pub use self::wait::{epoll_wait, is_tracked_wait};
