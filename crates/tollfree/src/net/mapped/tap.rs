//! Showing `tollfree tap` what a stream reads and writes.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};

use tollfree_observe::own;
use tollfree_observe::recorder::{self, Call};

use super::transfer::Target;

/// Call this with the result of a read or write. A socket with no `target` has no row that counts its bytes.
#[inline]
pub fn show(
    socket: &impl AsFd,
    target: Option<Target<'_>>,
    is_write: bool,
    buffers: &[impl Deref<Target = [u8]>],
    result: io::Result<usize>,
) -> io::Result<usize> {
    if let (true, &Ok(moved @ 1..)) = (own::switches().is_tapped(), &result) {
        let (fd, end) = (socket.as_fd().as_raw_fd(), target.and_then(|(stream, _)| stream.position(is_write)));
        let fill = |at, buffer: &mut [u8]| recorder::copy(buffers.iter().map(Deref::deref), at, buffer);
        recorder::record(Call { fd, is_write, moved, end }, &fill);
    }
    result
}
