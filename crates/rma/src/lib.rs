//! Remote memory access: regions, imports, streams, calls and jobs. `tollfree::mem` and `tollfree::rpc` re-export it,
//! and have the user's view.
//!
//! ```text
//!   exporter                                          peer
//!   Region, Listener, Server                          Import, stream::connect, Client
//!     acceptor: its thread sends each peer an offer --> connection: takes the offer
//!     peer_table: a link for each peer <-------------->   and holds the other side of the link
//!     wait_set                                          wait_set
//! ```
//!
//! The three kinds of exporter differ only in their `peer_table::Service`. `tollfree_rma_protocol` has all that crosses
//! between the two processes. `port` and `paged` are what `tollfree_job` builds on.
//!
//! Other hosts take three modules, each of which has a stub for builds without the feature `fabric`. `network` lies
//! beneath the wait set, whose waiters drive it. `remote` opens imports and connections through it. `job` is built on
//! calls.

mod acceptor;
mod access;
mod address;
mod completion;
mod connection;
mod copy;
mod debug;
mod dial;
mod error;
mod event;
mod fork;
mod handler;
mod import;
mod inbox;
#[cfg_attr(not(feature = "fabric"), path = "stubs/job.rs")]
mod job;
mod line;
mod local_import;
#[cfg_attr(not(feature = "fabric"), path = "stubs/network.rs")]
mod network;
mod nodes;
mod notification;
pub mod paged;
mod peer;
mod peer_table;
pub mod port;
mod random;
mod rank;
mod read_state;
mod redirect;
mod region;
mod registrations;
#[cfg_attr(not(feature = "fabric"), path = "stubs/remote.rs")]
mod remote;
pub mod rpc;
pub mod stream;
mod switches;
mod threads;
mod wait_set;

pub use access::Access;
pub use address::exports;
pub use completion::Completion;
pub use event::{Departure, Event, Notification};
pub use handler::{Handler, Mask};
pub use import::Import;
pub use nodes::Nodes;
pub use peer::Peer;
pub use redirect::Redirect;
pub use region::Region;
pub use registrations::Registrations;
pub use tollfree_rma_protocol::update::Update;
