//! A **carrier**: a Unix socket over which a program passes other sockets.
//!
//! Nothing is ever added to the program's message. A passed socket has a [token](crate::marks::Token) that names the
//! carrier's far end, and a launched receiver that finds it knows every holder to be accounted for. Any other receiver
//! leaves the token there, which keeps the socket in the kernel.
//!
//! Unread bytes need more: a receiver that is **known** to be launched. Its end of the carrier says so through the size
//! of its receive buffer, which means nothing to a Unix stream but which `sock_diag` shows to the sender. Such a receiver
//! gets a **parcel** in the socket's place, and unpacks it before its program sees it. A parcel is a listener on which the
//! socket and its record are waiting, so a program that gets one after all can read no byte from it.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use libc::{SO_RCVBUF, SOL_SOCKET};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::net::{self, SocketAddrUnix};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, clock, unix};

use crate::connection::Connection;
use crate::discovery::diag::Diagnostics;
use crate::env::Env;
use crate::handshake::VERSION;
use crate::state::Notice;

/// The size that says that every holder is launched. It is a little under the usual one, and no program's choice.
const LAUNCHED: u32 = 212_802 + 2 * VERSION;
const PARCEL: &str = "tollfree/parcel/";

/// The size that a new socket's receive buffer has, if that is known.
fn usual_size() -> Option<u32> {
    // Relaxed: it orders nothing.
    static USUAL: AtomicU32 = AtomicU32::new(0);
    if USUAL.load(Relaxed) == 0 {
        USUAL.store(Linux.option::<1>(unix::socket().ok()?.raw(), SOL_SOCKET, SO_RCVBUF).ok()?[0], Relaxed);
    }
    Some(USUAL.load(Relaxed))
}

/// What `SO_RCVBUF` would have given in place of this answer.
pub fn true_buffer_size(answer: u32) -> u32 {
    if answer == LAUNCHED { usual_size().unwrap_or(answer) } else { answer }
}

impl<E: Env> Connection<'_, E> {
    /// Says that all the holders of a Unix socket are launched, if they are, unless the program has chosen a size.
    pub fn show_launched(&mut self) {
        if self.phase().is_demoted() || core::mem::replace(&mut self.local.notice, Notice::Tried) == Notice::Tried {
            return;
        }
        let (option, marks) = (|name| self.env.option(self.local.socket, SOL_SOCKET, name).ok(), self.marks());
        let is_unknown = || marks.is_pinned_to_kernel() || marks.has_far_holders(self.local.sharing.token());
        let is_usual = || option(SO_RCVBUF) == usual_size().filter(|&size| size >= LAUNCHED).map(|size| [size]);
        if option(libc::SO_DOMAIN) == Some([libc::AF_UNIX as u32]) && is_usual() {
            // The kernel doubles what it is given.
            let _ = self.env.set_option(self.local.socket, SOL_SOCKET, SO_RCVBUF, &[LAUNCHED / 2]);
            // A holder that lets it escape marks it first, and withdraws this afterwards.
            if self.is_shared() && is_unknown() {
                self.withdraw_launched();
            }
        }
    }

    /// Call this before a holder that may not be launched gets the socket.
    pub fn withdraw_launched(&self) {
        let may_show = self.local.notice != Notice::Untried || self.is_shared();
        if may_show && self.env.option(self.local.socket, SOL_SOCKET, SO_RCVBUF) == Ok([LAUNCHED]) {
            let size = usual_size().unwrap_or(LAUNCHED + 2);
            let _ = self.env.set_option(self.local.socket, SOL_SOCKET, SO_RCVBUF, &[size / 2]);
        }
    }
}

/// The inode of a connected Unix socket's far end. It takes the kernel a scan of all Unix sockets.
pub fn far_end(inode: u32) -> Option<u32> {
    Diagnostics::open().ok()?.peer_of(inode)
}

/// Whether every holder of the Unix socket with this inode is launched.
pub fn is_launched(inode: u32) -> bool {
    Diagnostics::open().is_ok_and(|diagnostics| diagnostics.receive_buffer(inode) == Some(LAUNCHED))
}

/// Makes a parcel.
pub fn pack(socket: RawFd, record: &Owned) -> Result<Owned> {
    let (parcel, number) = (unix::socket()?, Linux.inode(record.raw()));
    net::bind(&parcel, &unix::abstract_name(format_args!("{PARCEL}{number}/{}", clock::now()))?)?;
    // One call fills it, so no stranger's can come before or after ours.
    net::listen(&parcel, 0)?;
    fill(parcel.as_fd(), [socket, record.raw()]).map(|()| parcel)
}

fn fill(parcel: BorrowedFd<'_>, contents: [RawFd; 2]) -> Result<()> {
    let caller = unix::socket()?;
    net::connect(&caller, &net::getsockname(parcel)?)?;
    unix::send_fds(&Linux, caller.raw(), &[0], &contents).map(drop)
}

/// Whether a socket with this address is a parcel.
pub fn is_parcel(address: &SocketAddrUnix) -> bool {
    address.abstract_name().is_some_and(|name| name.starts_with(PARCEL.as_bytes()))
}

/// Takes the socket and its record out of a parcel. If its message was only peeked at, they are put back as well.
pub fn unpack(parcel: BorrowedFd<'_>, is_peek: bool) -> Result<(Owned, Owned)> {
    // Its sender may not be ours, and may have made it block.
    rustix::io::ioctl_fionbio(parcel, true)?;
    let call = Owned::from(net::accept_with(parcel, net::SocketFlags::CLOEXEC)?);
    let [socket, record, ..] = unix::receive_fds(&Linux, call.raw(), &mut [0])?.fds;
    let (socket, record) = socket.zip(record).ok_or(Errno::MFILE)?;
    // Only a file in memory has seals, and reading any other could block.
    rustix::fs::fcntl_get_seals(&record)?;
    if is_peek {
        fill(parcel, [socket.raw(), record.raw()])?;
    }
    Ok((socket, record))
}
