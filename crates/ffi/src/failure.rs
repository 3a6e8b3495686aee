//! An error as C sees it: an errno, and a text that names the cause.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::{error, fmt};

use tollfree_fiber::Abandoned;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub errno: c_int,
    pub text: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl error::Error for Failure {}

impl Failure {
    /// The form in which it passes through a scope or a loop, which must know it if it is only the effect of another.
    pub fn into_error(self) -> io::Error {
        match self.errno {
            libc::ECANCELED => io::Error::from_raw_os_error(self.errno),
            libc::EOWNERDEAD => Abandoned(self.text).into(),
            _ => io::Error::other(self),
        }
    }
}

/// Fails with this errno and text.
#[cold]
pub fn refuse<T>(errno: c_int, text: impl Into<String>) -> Result<T> {
    Err(Failure { errno, text: text.into() })
}

impl From<io::Error> for Failure {
    #[cold]
    fn from(error: io::Error) -> Self {
        let error = match error.downcast::<Self>() {
            Ok(failure) => return failure,
            Err(error) => error,
        };
        let (kind, text) = (error.kind(), error.to_string());
        if error.get_ref().is_some_and(|inner| inner.is::<Abandoned>()) {
            return Self { errno: libc::EOWNERDEAD, text };
        }
        if let Some((what, _)) = text.split_once(" needs tollfree's cargo feature `fabric`") {
            let advice = "install libfabric's headers (on Debian: apt install libfabric-dev), and build tollfree again \
                          with TOLLFREE_LIBRARY_FABRIC=on";
            let text = format!("{what} needs a libtollfree.so that was built with libfabric: {advice}");
            return Self { errno: libc::ENOTSUP, text };
        }
        let errno = error.raw_os_error().or_else(|| quoted_errno(&text, kind)).unwrap_or_else(|| errno_for(kind));
        Self { errno, text: C_NAMES.iter().fold(text, |text, (rust, c)| text.replace(rust, c)) }
    }
}

/// What the library's errors advise in Rust's terms, and the same in C's.
const C_NAMES: [(&str, &str); 4] = [
    ("Group::run", "tollfree_group_run"),
    ("use Group::cpus", "set \"cpus\" with tollfree_group_set"),
    ("Calls::BLOCKING", "blocking calls"),
    ("watch its importers", "call tollfree_region_watch_importers"),
];

/// An error that explains another keeps only its kind and its text, and `EMFILE` and many more have no kind.
fn quoted_errno(text: &str, kind: ErrorKind) -> Option<c_int> {
    let errno = text.strip_suffix(')')?.rsplit_once("(os error ")?.1.parse().ok()?;
    (io::Error::from_raw_os_error(errno).kind() == kind).then_some(errno)
}

fn errno_for(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::AlreadyExists => libc::EEXIST,
        ErrorKind::BrokenPipe => libc::EPIPE,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionReset => libc::ECONNRESET,
        ErrorKind::Deadlock => libc::EDEADLK,
        ErrorKind::HostUnreachable => libc::EHOSTUNREACH,
        ErrorKind::Interrupted => libc::EINTR,
        ErrorKind::InvalidData => libc::EPROTO,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::OutOfMemory => libc::ENOMEM,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::QuotaExceeded => libc::EDQUOT,
        ErrorKind::ReadOnlyFilesystem => libc::EROFS,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::Unsupported => libc::ENOTSUP,
        ErrorKind::WouldBlock => libc::EAGAIN,
        _ => libc::EIO,
    }
}
