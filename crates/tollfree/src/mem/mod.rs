//! Memory that processes write and read directly, with no system call.
//!
//! One process makes a [`Region`] and exports it. Others [`Import`] it, and then send into it and fetch from it while
//! the exporter does something else. A send may carry a [`Notification`], and the exporter can
//! [watch](Region::watch_importers) its importers come and go.
//!
//! ```
//! use tollfree::mem::{Access, Import, Region};
//!
//! # let name = &format!("doc-{}", std::process::id());
//! let region = Region::new(4096, Access::ReadWrite)?;
//! region.export(name)?;
//!
//! // Usually in another process:
//! let import = Import::open(name)?;
//! import.notify(100, b"hello", 7)?;
//!
//! let notification = region.wait()?;
//! assert_eq!((notification.range(), notification.word()), (100..105, 7));
//! let mut text = [0; 5];
//! region.read(100, &mut text)?;
//! assert_eq!(&text, b"hello");
//! # std::io::Result::Ok(())
//! ```
//!
//! With the cargo feature `fabric`, the address `HOST:PORT/NAME` reaches a process on another host, and [`Nodes`] tells
//! the processes of a job where the others are.
//!
//! A call that waits parks a fiber and blocks a thread. To bound it, use [`with_deadline`](crate::with_deadline). A
//! deadline of now still delivers what has arrived.
//!
//! Handles belong to the process that made them. A forked child may drop them, and any other use fails with
//! `Unsupported`, except reading and writing a `Region`'s own bytes.
//!
//! A peer may write to shared memory at any moment, so nothing here returns a slice of it.
//!
//! # Errors
//!
//! | cause | [`ErrorKind`](std::io::ErrorKind) |
//! |---|---|
//! | a range out of bounds, a malformed name | `InvalidInput` |
//! | a send to a read-only region | `ReadOnlyFilesystem` |
//! | the exporter's rule refuses, or it has another secret or job | `PermissionDenied` |
//! | an unknown name | `NotFound` |
//! | a name in use | `AddrInUse` |
//! | a host that does not answer | `HostUnreachable` |
//! | the peer died, or its host has been silent for too long | `ConnectionReset` |
//! | the region was unexported, or the peer closed | `BrokenPipe` |
//! | the peer broke the protocol | `InvalidData` |
//! | the peer has another version, the feature `fabric` is needed, or the handle is inherited | `Unsupported` |
//! | the exporter has no room for another peer | `QuotaExceeded` |

mod address;
pub(crate) mod bell;
mod completion;
pub(crate) mod connection;
pub(crate) mod door;
pub(crate) mod error;
mod event;
mod fork;
mod handler;
mod import;
mod intake;
pub(crate) mod lobby;
mod mapping;
mod nodes;
mod notification;
mod peer;
mod redirect;
mod region;
mod registrations;
#[cfg_attr(not(feature = "fabric"), path = "remote/absent.rs")]
pub(crate) mod remote;
pub mod stream;

use std::cell::RefCell;

pub(crate) use tollfree_fiber::lock;
use tollfree_mem::bulk::{Chooser, LONG};
use tollfree_mem::window::Window;

pub use address::exports;
pub(crate) use address::{Address, Reach, Service};
pub use completion::Completion;
pub use event::{Departure, Event};
pub use handler::{Handler, Mask};
pub use import::Import;
pub use nodes::Nodes;
pub use notification::Notification;
pub use peer::Peer;
pub use redirect::Redirect;
pub use region::{Access, Region};
pub use registrations::Registrations;

/// Copies `bytes` to where another CPU is about to read them.
#[inline]
pub(crate) fn fill(room: Window<'_>, bytes: &[u8]) {
    thread_local! {
        static CHOOSER: RefCell<Chooser> = RefCell::default();
    }
    if bytes.len() < LONG {
        room.write(bytes)
    } else {
        CHOOSER.with_borrow_mut(|chooser| room.write_by(chooser, bytes))
    }
}

/// A number that no peer can guess from those that it has seen.
pub(crate) fn secret() -> u64 {
    // Each state has new keys for its hash.
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// Implements `Debug` for handles that have nothing to show.
macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
pub(crate) use opaque_debug;
