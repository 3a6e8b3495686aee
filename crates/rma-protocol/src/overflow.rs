//! Records that had found no room in a ring when their writer closed the link.
//!
//! A socket's buffer outlives its sender, and so must a reply that was queued. The writer puts such records in a sealed
//! file, laid out as in the ring, and passes the file over the link's socket before it closes. The reader takes them
//! after the ring's last.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs;
use rustix::io::{Errno, Result};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::{ReadOnly, Window};
use tollfree_sys::Linux;
use tollfree_sys::unix::{self, Received};

/// The most bytes of records that one holds.
pub const MAX_SIZE: usize = 1 << 30;

/// The writer's side.
#[derive(Debug)]
pub struct Overflow {
    memory: Mapping,
    file: OwnedFd,
}

impl Overflow {
    /// Makes room for `size` bytes, all of whose pages must then be written.
    pub fn create(size: usize) -> Result<Self> {
        Mapping::create_protected(c"tollfree-overflow", size).map(|(memory, file)| Self { memory, file: file.into() })
    }

    /// Where the records go.
    pub fn window(&self) -> Window<'_> {
        self.memory.window()
    }

    /// Passes it to the far end of a link's socket. Close the link only afterwards.
    pub fn send(self, socket: impl AsFd) -> Result<()> {
        unix::send_fds(&Linux, socket.as_fd().as_raw_fd(), &[0], &[self.file.as_raw_fd()]).map(drop)
    }
}

/// Reads some wake-ups from a link's socket, and maps the overflow if it is among them. Returns whether any came.
pub(crate) fn receive(socket: BorrowedFd<'_>, overflow: &mut Option<Mapping<ReadOnly>>) -> bool {
    let Ok(Received { length, fds: [file, ..], .. }) = unix::receive_fds(&Linux, socket.as_raw_fd(), &mut [0; 512])
    else {
        return false;
    };
    if let Some(file) = file {
        *overflow = map(file.as_fd()).ok();
    }
    length > 0
}

fn map(file: BorrowedFd<'_>) -> Result<Mapping<ReadOnly>> {
    // Only a file in memory has seals. Asking a FUSE file for its size could block.
    fs::fcntl_get_seals(file)?;
    let status = fs::fstat(file)?;
    // Reading a hole would fill it at this process's cost.
    let is_sound = status.st_size as u64 <= (MAX_SIZE as u64).min(status.st_blocks as u64 * 512);
    if is_sound { Mapping::open_protected(file, status.st_size as usize) } else { Err(Errno::INVAL) }
}
