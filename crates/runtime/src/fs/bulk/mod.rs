//! Reading or writing a file from start to end, as fast as its device allows.
//!
//! Bytes travel one of two ways. A *plain* transfer is an ordinary call, through the page cache. A *direct* one moves a
//! whole [`block`] between our memory and the device, while the caller carries on: see [`queue`].
//!
//! The direct way is only ever an attempt. Whatever it fails to do, for any reason, is done again plainly, and that
//! result is the one reported. So odd lengths, the end of a file and every error are the kernel's ordinary ones.

mod block;
mod bulk_file;
mod direct;
mod page_cache;
mod read_ahead;
mod reader;
mod writer;

use std::io::{self, Seek};

pub use reader::Reader;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
pub use writer::Writer;

use super::file::File;

/// The size of a plain transfer. It hides the cost of a call, and stays in a core's own cache.
const BUFFERED: usize = 256 << 10;
/// Fewer bytes than this do not repay the set-up of the direct way.
const LEAST_DIRECT: u64 = 4 << 20;

/// Readies a file for plain transfers, and returns its position if they can name their offsets.
fn prepare(mut file: &File, writes: bool) -> io::Result<Option<u64>> {
    if !file.metadata()?.is_file() {
        return Ok(None);
    }
    let flags = fcntl_getfl(file.fd())?;
    if flags.contains(OFlags::DIRECT) {
        fcntl_setfl(file.fd(), flags - OFlags::DIRECT)?;
    }
    // Linux appends even where a write names its offset. And a few files of the kernel's have no position.
    Ok(if writes && flags.contains(OFlags::APPEND) { None } else { file.stream_position().ok() })
}
