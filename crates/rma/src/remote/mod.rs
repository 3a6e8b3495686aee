//! Other hosts: what joins `tollfree_fabric` to names, doors and bells. `absent.rs` has the same names, and no network.

mod helper;
mod import;
mod job;
mod listing;
mod names;
mod node;
mod process;
mod settings;

pub use helper::Helper;
pub use import::{Flight, Import};
pub use job::join;
pub use listing::{Listing, lend};
pub use names::{reach, reach_back, take};
pub use node::Node;
pub use process::registrations;
