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

pub mod stream;

pub use tollfree_rma::{
    Access, Completion, Departure, Event, Handler, Import, Mask, Nodes, Notification, Peer, Redirect, Region,
    Registrations, exports,
};
