//! The names under which ends listen for each other. None is a secret. Every version must keep them.

use core::fmt;

use tollfree_sys::clock::Nanos;

use crate::state::Role;

/// What every name starts with.
pub(super) const PREFIX: &str = "tollfree-";

/// The unit of time in a name.
pub(super) const TICK: Nanos = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Name {
    /// The end of a TCP connection that began, in this tick of the wall clock, the write that held this byte.
    Tcp { writer: Role, checkpoint: u64, tick: u64 },
    /// The Unix socket with this inode.
    Unix { inode: u32 },
    /// This host's gateway.
    Gateway,
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Tcp { writer, checkpoint, tick } => {
                let writer = if writer == Role::Client { "client" } else { "server" };
                write!(out, "{PREFIX}{writer}-{checkpoint}-{tick}")
            }
            Self::Unix { inode } => write!(out, "{PREFIX}unix-{inode}"),
            Self::Gateway => write!(out, "{PREFIX}gateway"),
        }
    }
}
