//! A Unix socket whose ends are held in two network namespaces, as when its file is on a shared volume.
//!
//! Both sockets belong to the client's namespace. So the client can ask `sock_diag` for the inode of the server's, and the
//! server, which can ask nothing, listens in the folder under that inode.
//!
//! The same user id means little between containers, so each end needs more than that.
//!
//! - **The server** checks that the caller is in the client's network namespace, and has the client's user. Where the server
//!   cannot name that user, the caller must be the very process that connected, which needs Linux 6.9.
//! - **The client** gets a **token**: an `O_PATH` descriptor of the server's socket. Only a holder can open one, and it gives
//!   no access to the bytes. The server sends it only to a caller that has passed, so no stranger has one to replay.

#![allow(unsafe_code)] // `SO_PEERPIDFD` gives a descriptor as an integer.

use libc::{MSG_PEEK, SOL_SOCKET};
use rustix::fs;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use super::folder::Folder;
use super::name::Name;
use super::place::{Place, keep_stranger};
use super::token;
use crate::internal_fds::InternalFds;
use crate::settings::Settings;
use crate::stranger::{self, allow_descriptors};

/// The bytes that carry a token: `tollfree`, and the version of this exchange as a native 32-bit word.
const GREETING: [[u8; 4]; 3] = [*b"toll", *b"free", 1u32.to_ne_bytes()];

/// The cookie of a socket's network namespace. It needs Linux 5.14.
fn namespace_of(socket: RawFd) -> Option<[u32; 2]> {
    const SO_NETNS_COOKIE: i32 = 71;
    Linux.option(socket, SOL_SOCKET, SO_NETNS_COOKIE).ok()
}

/// Whether a socket belongs to another network namespace than this thread.
pub(crate) fn is_foreign(socket: RawFd) -> bool {
    let own = unix::socket().ok().and_then(|probe| namespace_of(probe.raw()));
    own.zip(namespace_of(socket)).is_some_and(|(own, other)| own != other)
}

/// The server's name in the folder.
#[derive(Debug)]
pub(crate) struct Listener {
    listener: Owned,
    name: Name,
}

impl Listener {
    pub fn open(folder: Folder, socket: RawFd, fds: &impl InternalFds) -> Result<Self> {
        let (place, name) = (Place::Folder(folder), Name::Unix { inode: Linux.inode(socket) as u32 });
        // An earlier holder may have been killed.
        place.remove(name);
        place.listen(name, fds).map(|listener| Self { listener, name })
    }

    /// Takes the next caller, and sends it the token. It fails with `AGAIN` if there is none, and `PERM` for a stranger.
    pub fn accept(&self, socket: RawFd, fds: &impl InternalFds) -> Result<Owned> {
        let caller = unix::accept(&self.listener)?;
        if !is_client(caller.raw(), socket) {
            stranger::discard(caller);
            return Err(Errno::PERM);
        }
        allow_descriptors(&caller, true);
        let token = token::of(socket)?;
        unix::send_fds(&Linux, caller.raw(), GREETING.as_flattened(), &[token.raw()])?;
        keep_stranger(caller, fds).ok_or(Errno::MFILE)
    }

    /// Whether its name is still in the folder. Its own user or root may have removed it.
    pub fn has_name(&self, settings: &Settings<'_>) -> bool {
        Folder::chosen_by(settings).is_ok_and(|folder| folder.find(self.name).is_ok())
    }

    /// Removes the name, and hangs up on any callers.
    pub fn stop(&self, settings: &Settings<'_>) {
        let _ = Folder::chosen_by(settings).inspect(|folder| folder.remove(self.name));
        stranger::turn_away(&self.listener);
    }

    pub fn into_fd(self) -> Owned {
        self.listener
    }
}

/// Whether whoever made the call is as good as the process that connected `socket`.
fn is_client(caller: RawFd, socket: RawFd) -> bool {
    let user = |socket| unix::credentials(socket).ok().map(|credentials| credentials.uid);
    let Some(client) = user(socket).filter(|&client| user(caller) == Some(client)) else { return false };
    namespace_of(socket).is_some_and(|namespace| namespace_of(caller) == Some(namespace))
        && (!unix::is_unmapped(client) || peer_process(socket).is_some_and(|it| peer_process(caller) == Some(it)))
}

/// A number for the process at the other end of a Unix socket, which no other process has had since the machine started.
fn peer_process(socket: RawFd) -> Option<u64> {
    const SO_PEERPIDFD: i32 = 77;
    const PIDFS_MAGIC: i64 = 0x5049_4446;
    let [fd] = Linux.option(socket, SOL_SOCKET, SO_PEERPIDFD).ok()?;
    // SAFETY: the kernel has just made this descriptor for the call above.
    let process = unsafe { Owned::from_raw(fd as RawFd) };
    // Before Linux 6.9, all such descriptors share one inode.
    (fs::fstatfs(&process).ok()?.f_type == PIDFS_MAGIC).then(|| Linux.stat(process.raw()).ok().map(|it| it.st_ino))?
}

/// Calls whoever listens in the folder for the socket with this inode.
pub(crate) fn call(inode: u32, settings: &Settings<'_>, fds: &impl InternalFds) -> Option<Owned> {
    let (folder, name) = (Folder::chosen_by(settings).ok()?, Name::Unix { inode });
    folder.find(name).ok()?;
    Place::Folder(folder).call([name].into_iter(), true, fds)
}

/// Whether the listener has shown that it holds the socket with this inode. `None` until it has answered.
pub(crate) fn has_token(meeting: &Owned, inode: u32) -> Option<bool> {
    let mut greeting = [[0; 4]; GREETING.len()];
    // The queue keeps a peeked descriptor open, so closing the copy cannot linger.
    let token = match unix::receive_fds_with(&Linux, meeting.raw(), greeting.as_flattened_mut(), MSG_PEEK) {
        Err(Errno::AGAIN) => return None,
        received => received.ok().and_then(|unix::Received { fds: [token, ..], .. }| token),
    };
    let is_sound = greeting == GREETING && token.is_some_and(|token| token::names_socket(&token, inode));
    if is_sound {
        allow_descriptors(meeting, false);
    }
    Some(is_sound && Linux.recv(meeting.raw(), greeting.as_flattened_mut(), 0) == Ok(size_of_val(&GREETING)))
}
