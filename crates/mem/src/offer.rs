//! The handshake: one message from the exporter, with the descriptors that a peer needs.
//!
//! The exporter reads nothing, so no peer can keep it waiting. The message is six little-endian words:
//!
//! ```text
//!  | MAGIC | VERSION | verdict | badge | region's id | region's size |     + link, socket, beacon [, region]
//! ```
//!
//! `VERSION` covers the layouts of the link, the records, the beacon and the board too. The first two words never move.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

/// The version of the protocol.
pub const VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"tollfree");
const WORDS: usize = 6;
const FILES: usize = 4;

/// The descriptors that came with an offer, in order.
pub type Files = [Option<OwnedFd>; FILES];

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
    pub badge: u64,
    /// Names the region in redirections.
    pub id: u64,
    /// The region's length, without its board.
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
        Self { verdict, badge: 0, id: 0, size: 0 }
    }

    /// Sends it whole, or fails with `AGAIN`: a Unix socket does not split so short a message.
    pub fn send(self, socket: BorrowedFd<'_>, files: &[BorrowedFd<'_>]) -> Result<()> {
        let words = [MAGIC, VERSION, self.verdict as u64, self.badge, self.id, self.size].map(u64::to_le_bytes);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(Errno::INVAL);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendmsg(socket, &[IoSlice::new(words.as_flattened())], &mut control, flags).map(drop)
    }

    /// Takes one from the socket.
    pub fn receive(socket: BorrowedFd<'_>) -> std::result::Result<(Self, Files), Problem> {
        let mut words = [[0; 8]; WORDS];
        // The socket's owner may have asked for credentials with each message.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1), ScmRights(FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let got = match net::recvmsg(socket, &mut [IoSliceMut::new(words.as_flattened_mut())], &mut control, flags) {
            Err(Errno::CONNRESET) => return Err(Problem::HungUp),
            got => got.map_err(Problem::Kernel)?,
        };
        let mut files = Files::default();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                files.iter_mut().zip(rights).for_each(|(place, file)| *place = Some(file));
            }
        }
        let [magic, version, verdict, badge, id, size] = words.map(u64::from_le_bytes);
        match Verdict::numbered(verdict) {
            _ if got.bytes == 0 => Err(Problem::HungUp),
            _ if magic != MAGIC => Err(Problem::Garbage),
            _ if version != VERSION => Err(Problem::Version(version)),
            _ if got.flags.contains(ReturnFlags::CTRUNC) && files[FILES - 1].is_none() => {
                Err(Problem::Kernel(Errno::MFILE))
            }
            Some(verdict) if got.bytes == 8 * WORDS => Ok((Self { verdict, badge, id, size }, files)),
            _ => Err(Problem::Garbage),
        }
    }
}
