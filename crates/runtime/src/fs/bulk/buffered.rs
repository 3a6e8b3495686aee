//! What readers and writers share about transfers through the page cache.

use std::io::{self, Seek};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::fs::file::File;

/// The size of a buffered transfer. It hides the cost of a call, and stays in a core's own cache.
pub const BUFFERED: usize = 256 << 10;

/// Readies a file for buffered transfers, and returns its position if they can name their offsets.
pub fn prepare(mut file: &File, writes: bool) -> io::Result<Option<u64>> {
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
