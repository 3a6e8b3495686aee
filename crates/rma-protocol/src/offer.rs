//! The handshake: one message from the exporter, with the descriptors that a peer needs.
//!
//! The exporter reads nothing, so no peer can keep it waiting. The message is six little-endian words:
//!
//! ```text
//!  bytes:        | MAGIC | VERSION | verdict | peer token | region's id | region's size |
//!  descriptors:  link, doorbell, liveness word [, region]
//! ```
//!
//! `VERSION` covers the layouts of the link, the records, the hash of a value's shape, the liveness word and the posted
//! receives too. The first two words never move.
//!
//! The socket may be the program's own, which `tollfree run` may have promoted. So the message goes through libc, whose
//! wrappers keep it in order with the bytes in the ring. Even a refusal has a control message, with no descriptor in
//! it. Such a message travels through the kernel, so the receiver can wait for the kernel's socket.

#![allow(unsafe_code)] // It calls libc's `sendmsg` and `recvmsg`.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use tollfree_sys::unix::{self, MOST_FDS, Received};
use tollfree_sys::{Kernel, Linux};

/// The version of the protocol.
pub const VERSION: u64 = 3;
const MAGIC: u64 = u64::from_le_bytes(*b"tollfree");
const WORDS: usize = 6;

/// The descriptors that came with an offer, in order.
pub type Files = [Option<OwnedFd>; MOST_FDS];

/// The exporter's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Here is a link, with no region.
    Link,
    /// Here is a region to read.
    Read,
    /// Here is a region to read and write.
    ReadWrite,
    /// The rule does not admit this peer.
    Refused,
    /// The exporter has too many peers, or lacks the descriptors or the memory for another.
    Full,
}

/// The message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The answer.
    pub verdict: Verdict,
    /// What this peer is to write in a post that it holds.
    pub peer_token: u64,
    /// Names the region in redirections.
    pub id: u64,
    /// The region's length, without its posted receives.
    pub size: u64,
}

/// Why what came is no offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The kernel's error. `AGAIN` means that nothing has come yet.
    Kernel(Errno),
    /// The peer hung up first.
    HungUp,
    /// The peer speaks this other version.
    Version(u64),
    /// It is something else.
    Garbage,
}

impl Verdict {
    /// The one that travels as `number`.
    pub fn numbered(number: u64) -> Option<Self> {
        [Self::Link, Self::Read, Self::ReadWrite, Self::Refused, Self::Full].into_iter().find(|&it| it as u64 == number)
    }
}

impl Offer {
    /// An answer that gives nothing away.
    pub fn bare(verdict: Verdict) -> Self {
        Self { verdict, peer_token: 0, id: 0, size: 0 }
    }

    /// Sends it whole, or fails with `AGAIN`: a Unix socket does not split so short a message.
    pub fn send(self, socket: BorrowedFd<'_>, files: &[BorrowedFd<'_>]) -> Result<()> {
        let words = [MAGIC, VERSION, self.verdict as u64, self.peer_token, self.id, self.size].map(u64::to_le_bytes);
        let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
        unix::send_fds(&ThroughLibc, socket.as_raw_fd(), words.as_flattened(), &files).map(drop)
    }

    /// Takes one from the socket.
    pub fn receive(socket: BorrowedFd<'_>) -> std::result::Result<(Self, Files), Problem> {
        let mut words = [[0; 8]; WORDS];
        let Received { length, fds, truncated } =
            match unix::receive_fds(&ThroughLibc, socket.as_raw_fd(), words.as_flattened_mut()) {
                Err(Errno::CONNRESET) => return Err(Problem::HungUp),
                received => received.map_err(Problem::Kernel)?,
            };
        let files = fds.map(|file| file.map(OwnedFd::from));
        let [magic, version, verdict, peer_token, id, size] = words.map(u64::from_le_bytes);
        match Verdict::numbered(verdict) {
            _ if length == 0 => Err(Problem::HungUp),
            _ if magic != MAGIC => Err(Problem::Garbage),
            _ if version != VERSION => Err(Problem::Version(version)),
            _ if truncated && files[MOST_FDS - 1].is_none() => Err(Problem::Kernel(Errno::MFILE)),
            Some(verdict) if length == 8 * WORDS => Ok((Self { verdict, peer_token, id, size }, files)),
            _ => Err(Problem::Garbage),
        }
    }
}

/// The kernel, with `sendmsg` and `recvmsg` going through libc's wrappers.
struct ThroughLibc;

// SAFETY: libc's wrappers read, write and return what the system calls do.
unsafe impl Kernel for ThroughLibc {
    unsafe fn syscall<const N: usize>(&self, number: i64, arguments: [usize; N]) -> Result<usize> {
        // SAFETY: the caller answers for the arguments, which the wrappers take in the kernel's order.
        let result = unsafe {
            match (number, arguments.as_slice()) {
                (libc::SYS_sendmsg, &[socket, message, flags]) => libc::sendmsg(socket as _, message as _, flags as _),
                (libc::SYS_recvmsg, &[socket, message, flags]) => libc::recvmsg(socket as _, message as _, flags as _),
                _ => return Linux.syscall(number, arguments),
            }
        };
        usize::try_from(result).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}
