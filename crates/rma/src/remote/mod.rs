//! Other hosts: what joins `tollfree_fabric` to names, acceptors and wait sets. `absent.rs` has the same names, and no
//! network.

mod directory;
mod import;
mod job;
mod names;
mod node;
mod poller;
mod process;
mod settings;

pub use directory::{Published, share_with_servers};
pub use import::{Import, PendingTransfer};
pub use job::join;
pub use names::{reach, reach_back, take};
pub use node::Node;
pub use poller::Poller;
pub use process::registrations;
