//! Calls between processes, written straight into mapped memory.
//!
//! ```
//! use tollfree::rpc::{Client, Server};
//!
//! # let name = &format!("doc-{}", std::process::id());
//! let server = Server::bind(name)?;
//! std::thread::spawn(move || {
//!     let request = server.receive()?;
//!     let (a, b): (u32, u32) = request.value()?;
//!     request.reply_value(&(a + b))
//! });
//!
//! let client = Client::connect(name)?;
//! assert_eq!(client.call_value::<_, u32>(&(2_u32, 3_u32))?, 5);
//! # std::io::Result::Ok(())
//! ```
//!
//! A message is at most 255 KiB of bytes. The `_value` forms encode a value with serde, in postcard's format. Reading
//! it as another type fails with `InvalidData`. Anything larger stays in a region, and the message carries an [`Extent`].
//!
//! A [`Server`] and a [`Client`] each have a descriptor and calls that never wait, for [another event loop](Client::poll).
//!
//! Names, rules, deadlines and errors are those of [`mem`](crate::mem).

pub use tollfree_rma::rpc::{Call, Client, Event, Extent, Request, Server};
