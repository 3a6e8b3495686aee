//! Where the ends listen for each other: in the folder, or under abstract names if only NAT parts them.

use rustix::net::{self, SocketAddrUnix};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Result, unix};

use super::folder::Folder;
use super::name::Name;
use crate::internal_fds::InternalFds;
use crate::stranger::{allow_descriptors, discard};

pub(super) enum Place {
    Folder(Folder),
    /// This network namespace.
    Namespace,
}

impl Place {
    /// Listens under a name, on an internal descriptor. Callers cannot pass descriptors until that is allowed.
    pub fn listen(&self, name: Name, fds: &impl InternalFds) -> Result<Owned> {
        let socket = fds.keep_fd(unix::socket()?).ok_or(Errno::MFILE)?;
        allow_descriptors(&socket, false);
        let bound = match self {
            Self::Folder(folder) => folder.bind(&socket, name),
            Self::Namespace => abstract_name(name).and_then(|name| net::bind(&socket, &name)),
        };
        match bound.and_then(|()| net::listen(&socket, 4).inspect_err(|_| self.remove(name))) {
            Ok(()) => Ok(socket),
            Err(error) => {
                fds.close_fd(socket);
                Err(error)
            }
        }
    }

    /// Calls the first of these names that has a listener, and gives an internal descriptor.
    pub fn call(
        &self,
        mut names: impl Iterator<Item = Name>,
        takes_descriptors: bool,
        fds: &impl InternalFds,
    ) -> Option<Owned> {
        let socket = unix::socket().ok()?;
        allow_descriptors(&socket, takes_descriptors);
        let connect = |name| match self {
            Self::Folder(folder) => folder.connect(&socket, name),
            Self::Namespace => net::connect(&socket, &abstract_name(name)?),
        };
        names.find_map(|name| connect(name).ok())?;
        keep_stranger(socket, fds)
    }

    pub fn remove(&self, name: Name) {
        if let Self::Folder(folder) = self {
            folder.remove(name);
        }
    }
}

/// Makes an internal descriptor of a connection to a stranger, or else discards the connection.
pub(super) fn keep_stranger(socket: Owned, fds: &impl InternalFds) -> Option<Owned> {
    let copy = rustix::io::fcntl_dupfd_cloexec(&socket, 0).ok().and_then(|copy| fds.keep_fd(copy.into()));
    if copy.is_none() {
        discard(socket);
    }
    copy
}

fn abstract_name(name: Name) -> Result<SocketAddrUnix> {
    unix::abstract_name(format_args!("{name}"))
}
