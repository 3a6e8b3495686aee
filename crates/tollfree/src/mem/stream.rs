//! Byte streams that are written and read in place, on the ring that the mapped sockets use.
//!
//! ```
//! use tollfree::mem::stream::{self, Listener};
//!
//! # let name = &format!("doc-{}", std::process::id());
//! let listener = Listener::bind(name)?;
//! let (_, mut writer) = stream::connect(name)?;
//! let (mut reader, _, _) = listener.accept()?;
//!
//! let room = writer.reserve(5)?;
//! room.write(0, b"hello")?; // Or produce the bytes at `room.as_ptr()`.
//! room.commit(5)?;
//!
//! let bytes = reader.peek(5)?;
//! let mut text = [0; 5];
//! bytes.read(0, &mut text)?; // Or use them at `bytes.as_ptr()`.
//! bytes.consume(5)?;
//! assert_eq!(&text, b"hello");
//! # std::io::Result::Ok(())
//! ```

pub use tollfree_rma::stream::{Listener, Peeked, Reader, Reserved, Writer, connect};
