//! The rendezvous folder: whether it can be used, and the sockets in it.
//!
//! Other users write to it, so no path through it is followed twice. A name is opened once, with `O_PATH` and `O_NOFOLLOW`,
//! and then reached through `/proc`. That also frees the folder's path from the 108 bytes of a socket's address.

use core::fmt;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, RawDir};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tollfree_observe::Reason;
use tollfree_sys::clock::{self, Nanos, SECOND};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, Result, text};

use super::name::{Name, PREFIX};
use crate::discovery::diag::shortage;
use crate::settings::Settings;

/// A process sweeps at most this often, and looks at no more entries than this.
const SWEEP_INTERVAL: Nanos = 2 * SECOND;
const LONGEST_SWEEP: usize = 2048;

/// Room for a name, or a path through `/proc` that ends in one.
type Path = [u8; 107];

/// Why a folder cannot be used. It displays as the cause and the fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// Nothing has its path.
    Missing,
    /// A file has.
    NotFolder,
    /// Its mount is read-only.
    ReadOnly,
    /// Its mode keeps this user out.
    Forbidden,
    /// Everyone may write to it, and it lacks the sticky bit.
    Unsafe,
    /// The kernel gave another error.
    Other(Errno),
}

impl Unusable {
    /// Why it leaves a connection in the kernel.
    pub(crate) fn reason(self) -> Reason {
        match self {
            Self::Missing | Self::NotFolder => Reason::FolderMissing,
            Self::ReadOnly | Self::Forbidden => Reason::FolderReadOnly,
            Self::Unsafe => Reason::FolderUnsafe,
            Self::Other(error) => shortage(error).unwrap_or(Reason::FolderMissing),
        }
    }
}

impl From<Errno> for Unusable {
    fn from(error: Errno) -> Self {
        match error {
            Errno::NOENT => Self::Missing,
            Errno::NOTDIR => Self::NotFolder,
            Errno::ROFS => Self::ReadOnly,
            Errno::ACCESS | Errno::PERM => Self::Forbidden,
            _ => Self::Other(error),
        }
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Missing => "it does not exist; make it with 'mkdir -m 1777', or mount it into the container",
            Self::NotFolder => "it is not a folder",
            Self::ReadOnly => "it is on a read-only mount; mount it for writing",
            Self::Forbidden => "this user may not write to it; run 'chmod 1777' on it",
            Self::Unsafe => "it is unsafe, since any user can replace another's files in it; run 'chmod 1777' on it",
            Self::Other(error) => return error.fmt(out),
        })
    }
}

impl core::error::Error for Unusable {}

/// A folder that this process can use.
#[derive(Debug)]
pub struct Folder(Owned);

impl Folder {
    /// Opens and checks a folder.
    pub fn open(path: impl rustix::path::Arg) -> core::result::Result<Self, Unusable> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = Owned::from(fs::openat(CWD, path, flags, Mode::empty())?);
        fs::accessat(&folder, c".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty())?;
        let mode = Mode::from_raw_mode(Linux.stat(folder.raw())?.st_mode);
        if mode.contains(Mode::WOTH) && !mode.contains(Mode::SVTX) { Err(Unusable::Unsafe) } else { Ok(Self(folder)) }
    }

    /// The folder that the settings choose. Where they choose none, it is missing.
    pub(crate) fn chosen_by(settings: &Settings<'_>) -> core::result::Result<Self, Unusable> {
        Self::open(settings.rendezvous.path().ok_or(Unusable::Missing)?)
    }

    /// The user who owns it.
    pub(crate) fn owner(&self) -> Result<u32> {
        Linux.stat(self.0.raw()).map(|status| status.st_uid)
    }

    /// Binds a socket to a name that every user may call.
    pub(crate) fn bind(&self, socket: &Owned, name: Name) -> Result<()> {
        self.sweep_if_due();
        net::bind(socket, &address(format_args!("/proc/thread-self/fd/{}/{name}", self.0.raw()))?)?;
        // `bind` applies the umask, and `fchmod` on the socket does not reach its file.
        let open_to_all = |file: Owned| {
            let mut path: Path = [0; 107];
            let path = text::format(&mut path, format_args!("/proc/thread-self/fd/{}", file.raw()));
            fs::chmodat(CWD, path, Mode::from_raw_mode(0o666), AtFlags::empty())
        };
        self.find(name).and_then(open_to_all).inspect_err(|_| self.remove(name))
    }

    /// Connects a socket to a name.
    pub(crate) fn connect(&self, socket: &Owned, name: Name) -> Result<()> {
        self.sweep_if_due();
        connect(socket, &self.find(name)?)
    }

    /// The socket's file with this name.
    pub(crate) fn find(&self, name: Name) -> Result<Owned> {
        let mut path: Path = [0; 107];
        self.open_socket(text::format(&mut path, format_args!("{name}")))
    }

    /// A link of either kind is refused, since it may lead to a socket outside the folder.
    fn open_socket(&self, name: &[u8]) -> Result<Owned> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = Owned::from(fs::openat(&self.0, name, flags, Mode::empty())?);
        let status = Linux.stat(file.raw())?;
        let is_socket = FileType::from_raw_mode(status.st_mode) == FileType::Socket;
        if is_socket && status.st_nlink == 1 { Ok(file) } else { Err(Errno::NOTSOCK) }
    }

    pub(crate) fn remove(&self, name: Name) {
        let mut path: Path = [0; 107];
        let _ = fs::unlinkat(&self.0, text::format(&mut path, format_args!("{name}")), AtFlags::empty());
    }

    fn sweep_if_due(&self) {
        // Relaxed: it orders nothing.
        static DUE: AtomicU64 = AtomicU64::new(0);
        let now = clock::coarse_now();
        if DUE.fetch_update(Relaxed, Relaxed, |due| (now >= due).then_some(now + SWEEP_INTERVAL)).is_ok() {
            self.sweep();
        }
    }

    /// Removes the names that no socket has any more, as after a kill, if this user may.
    #[inline(never)] // Its buffer is not to be on the stack during every call.
    pub fn sweep(&self) {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(listing) = fs::openat(&self.0, c".", flags, Mode::empty()).map(Owned::from) else { return };
        let probe = net::socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        );
        let (Ok(probe), mut buffer) = (probe.map(Owned::from), [MaybeUninit::uninit(); 1024]) else { return };
        let mut entries = RawDir::new(&listing, &mut buffer);
        // A stream socket refuses a datagram socket with another error, and does not notice the attempt.
        let is_dead =
            |name: &[u8]| self.open_socket(name).and_then(|file| connect(&probe, &file)) == Err(Errno::CONNREFUSED);
        for _ in 0..LONGEST_SWEEP {
            let Some(Ok(entry)) = entries.next() else { return };
            let name = entry.file_name().to_bytes();
            if name.starts_with(PREFIX.as_bytes()) && is_dead(name) {
                let _ = fs::unlinkat(&self.0, name, AtFlags::empty());
            }
        }
    }
}

fn connect(socket: &Owned, file: &Owned) -> Result<()> {
    net::connect(socket, &address(format_args!("/proc/thread-self/fd/{}", file.raw()))?)
}

fn address(path: fmt::Arguments<'_>) -> Result<SocketAddrUnix> {
    let mut buffer: Path = [0; 107];
    SocketAddrUnix::new(text::format(&mut buffer, path))
}
