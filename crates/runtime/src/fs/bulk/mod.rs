//! Reading or writing a file from start to end, as fast as its device allows.
//!
//! A *buffered* transfer is an ordinary call, through the page cache. A *direct* one uses `O_DIRECT` to move a whole
//! [`block`] between memory and the device, while the caller carries on: see [`direct`].
//!
//! Direct I/O is only ever an attempt. Whatever it fails to do, for any reason, is done again as buffered I/O, and that
//! result is the one reported. So odd lengths, the end of a file and every error are the kernel's ordinary ones.

mod block;
mod buffered;
mod bulk_file;
mod direct;
mod page_cache;
mod read_ahead;
pub mod reader;
pub mod writer;
