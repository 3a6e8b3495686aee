//! Records that had found no room in a ring when their writer closed the link.
//!
//! A socket's buffer outlives its sender, and so must a reply that was queued. The writer puts such records in a sealed
//! file, laid out as in the ring, and passes the file over the link's socket before it closes. The reader takes them
//! after the ring's last.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;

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
        let (files, mut space) = ([self.file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)
    }
}

/// Reads some wake-ups from a link's socket, and maps the overflow if it is among them. Returns whether any came.
pub(crate) fn receive(socket: BorrowedFd<'_>, overflow: &mut Option<Mapping>) -> bool {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0; 512])], &mut control, flags);
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(mut files) = message {
            *overflow = files.next().and_then(|file| map(file.as_fd()).ok());
        }
    }
    received.is_ok_and(|received| received.bytes > 0)
}

fn map(file: BorrowedFd<'_>) -> Result<Mapping> {
    // Only a file in memory has seals. Asking a FUSE file for its size could block.
    fs::fcntl_get_seals(file)?;
    let status = fs::fstat(file)?;
    // Reading a hole would fill it at this process's cost.
    let is_sound = status.st_size as u64 <= (MAX_SIZE as u64).min(status.st_blocks as u64 * 512);
    if is_sound { Mapping::open_protected(file, status.st_size as usize) } else { Err(Errno::INVAL) }
}
