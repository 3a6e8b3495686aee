//! An error as C sees it: an errno, and a text that names the cause.

use std::ffi::c_int;
use std::io::{self, ErrorKind};

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure {
    pub errno: c_int,
    pub text: String,
}

/// Fails with this errno and text.
#[cold]
pub fn refuse<T>(errno: c_int, text: impl Into<String>) -> Result<T> {
    Err(Failure { errno, text: text.into() })
}

impl From<io::Error> for Failure {
    #[cold]
    fn from(error: io::Error) -> Self {
        let (kind, text) = (error.kind(), error.to_string());
        let errno = error.raw_os_error().or_else(|| quoted_errno(&text, kind)).unwrap_or_else(|| errno_for(kind));
        Self { errno, text }
    }
}

/// An error that explains another keeps only its kind and its text, and `EMFILE` and many more have no kind.
fn quoted_errno(text: &str, kind: ErrorKind) -> Option<c_int> {
    let errno = text.strip_suffix(')')?.rsplit_once("(os error ")?.1.parse().ok()?;
    (io::Error::from_raw_os_error(errno).kind() == kind).then_some(errno)
}

fn errno_for(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::BrokenPipe => libc::EPIPE,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionReset => libc::ECONNRESET,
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
