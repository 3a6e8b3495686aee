//! The handshake: one message from the exporter, with the descriptors that a peer needs.
//!
//! The exporter reads nothing, so no peer can keep it waiting. The message is six little-endian words:
//!
//! ```text
//!  | MAGIC | VERSION | verdict | badge | region's id | region's size |     + link, socket, beacon [, region]
//! ```
//!
//! `VERSION` covers the layouts of the link, the records, the hash of a value's shape, the beacon and the board
//! too. The first two words never move.
//!
//! The socket may be the program's own, which `tollfree run` may have promoted. So the message goes through libc, whose
//! wrappers keep it in order with the bytes in the ring. Even a refusal has a control message, with no descriptor in it.
//! Such a message travels through the kernel, so the receiver can wait for the kernel's socket.

#![allow(unsafe_code)] // rustix would bypass libc.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::slice;

use rustix::io::{Errno, Result};

/// The version of the protocol.
pub const VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"tollfree");
const WORDS: usize = 6;
const FILES: usize = 4;
/// Room for the descriptors, and for the credentials that the socket's owner may have asked for with each message.
const CONTROL_WORDS: usize = rustix::cmsg_space!(ScmCredentials(1), ScmRights(FILES)).div_ceil(8);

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
        if files.len() > FILES {
            return Err(Errno::INVAL);
        }
        let mut words = [MAGIC, VERSION, self.verdict as u64, self.badge, self.id, self.size].map(u64::to_le_bytes);
        let (mut bytes, mut control) = (vector(&mut words), [0; CONTROL_WORDS]);
        let (mut header, size) = (header(&mut bytes, &mut control), size_of_val(files) as u32);
        // SAFETY: `control` is aligned and has room for `FILES` descriptors, each of which is a `c_int`. The header
        // points only at locals that outlive the call.
        let sent = unsafe {
            header.msg_controllen = libc::CMSG_SPACE(size) as _;
            let rights = libc::CMSG_FIRSTHDR(&header);
            ((*rights).cmsg_level, (*rights).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            (*rights).cmsg_len = libc::CMSG_LEN(size) as _;
            libc::CMSG_DATA(rights).copy_from_nonoverlapping(files.as_ptr().cast(), size as usize);
            libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
        };
        checked(sent).map(drop)
    }

    /// Takes one from the socket.
    pub fn receive(socket: BorrowedFd<'_>) -> std::result::Result<(Self, Files), Problem> {
        let mut words = [[0; 8]; WORDS];
        let (mut bytes, mut control) = (vector(&mut words), [0; CONTROL_WORDS]);
        let (mut header, flags) = (header(&mut bytes, &mut control), libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC);
        // SAFETY: the header points only at locals that outlive the call, and gives their sizes.
        let length = match checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, flags) }) {
            Err(Errno::CONNRESET) => return Err(Problem::HungUp),
            length => length.map_err(Problem::Kernel)?,
        };
        // SAFETY: `recvmsg` has just filled the header, and nothing else has seen its descriptors.
        let files = unsafe { take_files(&header) };
        let [magic, version, verdict, badge, id, size] = words.map(u64::from_le_bytes);
        match Verdict::numbered(verdict) {
            _ if length == 0 => Err(Problem::HungUp),
            _ if magic != MAGIC => Err(Problem::Garbage),
            _ if version != VERSION => Err(Problem::Version(version)),
            _ if header.msg_flags & libc::MSG_CTRUNC != 0 && files[FILES - 1].is_none() => {
                Err(Problem::Kernel(Errno::MFILE))
            }
            Some(verdict) if length == 8 * WORDS => Ok((Self { verdict, badge, id, size }, files)),
            _ => Err(Problem::Garbage),
        }
    }
}

fn vector(words: &mut [[u8; 8]; WORDS]) -> libc::iovec {
    libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(words) }
}

fn header(bytes: &mut libc::iovec, control: &mut [u64; CONTROL_WORDS]) -> libc::msghdr {
    // SAFETY: it has only numbers and pointers, for which zeros are valid.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (bytes, 1);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control) as _);
    header
}

fn checked(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Takes the first `FILES` descriptors that came, and closes any others.
///
/// # Safety
///
/// `header` must be as a successful `recvmsg` left it, and its descriptors must have no owner yet.
unsafe fn take_files(header: &libc::msghdr) -> Files {
    let (mut files, mut count) = (Files::default(), 0);
    // SAFETY: the kernel wrote whole, aligned messages within the length that the header now gives.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(message) = next.as_ref() {
            if (message.cmsg_level, message.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let size = message.cmsg_len - libc::CMSG_LEN(0) as usize;
                for &number in slice::from_raw_parts(libc::CMSG_DATA(next).cast::<RawFd>(), size / size_of::<RawFd>()) {
                    let file = OwnedFd::from_raw_fd(number);
                    if let Some(place) = files.get_mut(count) {
                        *place = Some(file);
                    }
                    count += 1;
                }
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
    files
}
