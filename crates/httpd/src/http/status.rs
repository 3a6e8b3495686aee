//! The ways in which a request is refused.

use std::io::{self, ErrorKind};

use rustix::io::Errno;

/// A status line, and the cause in words for the response's body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refusal {
    pub status: &'static str,
    pub cause: &'static str,
}

impl Refusal {
    pub const FORBIDDEN: Self = Self::new("403 Forbidden", "the server may not read this");
    pub const NOT_FOUND: Self = Self::new("404 Not Found", "there is no such file");
    pub const METHOD: Self = Self::new("405 Method Not Allowed", "only GET and HEAD are served");
    pub const TIMEOUT: Self = Self::new("408 Request Timeout", "the request took too long to arrive");
    pub const PRECONDITION: Self = Self::new("412 Precondition Failed", "the file has changed");
    pub const LONG_BODY: Self = Self::new("413 Content Too Large", "the request's body is over 64 KiB");
    pub const LONG_LINE: Self = Self::new("414 URI Too Long", "the request line is over 8 KiB");
    pub const RANGE: Self = Self::new("416 Range Not Satisfiable", "no range lies within the file");
    pub const EXPECTATION: Self = Self::new("417 Expectation Failed", "only 100-continue is known");
    pub const LONG_HEAD: Self = Self::new("431 Request Header Fields Too Large", "the request's head is over 16 KiB");
    pub const MANY_FIELDS: Self = Self::new(Self::LONG_HEAD.status, "there are over 100 header fields");
    pub const UNREADABLE: Self = Self::new("500 Internal Server Error", "the file could not be read");
    pub const UNKNOWN_METHOD: Self = Self::new("501 Not Implemented", Self::METHOD.cause);
    pub const SHORTAGE: Self = Self::new("503 Service Unavailable", "the server is out of descriptors or memory");
    pub const CHANGING: Self = Self::new(Self::SHORTAGE.status, "the file is being written");
    pub const VERSION: Self = Self::new("505 HTTP Version Not Supported", "only HTTP/1 is served");

    const fn new(status: &'static str, cause: &'static str) -> Self {
        Self { status, cause }
    }

    pub const fn malformed(cause: &'static str) -> Self {
        Self::new("400 Bad Request", cause)
    }
}

impl From<io::Error> for Refusal {
    /// For a failure to open or read a file.
    fn from(error: io::Error) -> Self {
        match (error.kind(), Errno::from_io_error(&error)) {
            (ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename, _) => Self::NOT_FOUND,
            // A loop of links, a socket, or a device with no driver.
            (_, Some(Errno::LOOP | Errno::NXIO | Errno::NODEV)) => Self::NOT_FOUND,
            (ErrorKind::PermissionDenied, _) => Self::FORBIDDEN,
            (ErrorKind::ResourceBusy, _) => Self::CHANGING,
            (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN)) => Self::SHORTAGE,
            _ => Self::UNREADABLE,
        }
    }
}
