//! Opening a FIFO without an io_uring. `open` waits for the other end, which nothing could cancel and no event reports,
//! so this opens without waiting and looks again after ever longer pauses.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};

const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Whether opening `path` would wait for a FIFO's other end.
pub fn would_wait(path: &CStr, flags: OFlags) -> bool {
    !flags.intersects(OFlags::NONBLOCK | OFlags::PATH | OFlags::RDWR)
        && fs::stat(path).is_ok_and(|about| FileType::from_raw_mode(about.st_mode) == FileType::Fifo)
}

pub fn open(path: &CStr, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    // Only a writer is refused while it is alone.
    let end = retry(|| match fs::open(path, flags | OFlags::NONBLOCK, mode) {
        Err(Errno::NXIO) => Err(Errno::AGAIN),
        outcome => outcome,
    })?;
    if !flags.contains(OFlags::WRONLY) {
        let (_unread, scratch) = pipe_with(PipeFlags::CLOEXEC)?;
        retry(|| {
            // An event means data, or a writer that has come and gone. `tee` takes nothing, and finds a silent one.
            let has_event = poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&Timespec::default()))? > 0;
            if has_event || tee(&end, &scratch, 1, SpliceFlags::NONBLOCK) != Ok(0) { Ok(()) } else { Err(Errno::AGAIN) }
        })?;
    }
    rustix::io::ioctl_fionbio(&end, false)?;
    Ok(end)
}

/// Repeats `attempt` while it fails with `EAGAIN`, for what no event announces.
pub fn retry<T>(mut attempt: impl FnMut() -> rustix::io::Result<T>) -> io::Result<T> {
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) => tollfree_fiber::sleep(pause)?,
            outcome => return Ok(outcome?),
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
