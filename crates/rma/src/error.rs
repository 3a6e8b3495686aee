//! The errors that several calls share. The module's page has the table of their kinds.

use std::io::{Error, ErrorKind, Result};

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::offer::Verdict;
use tollfree_shm::window::Window;

/// What a fault means to someone who talks to `whom`.
#[cold]
pub fn fault(fault: Fault, whom: &str) -> Error {
    let (kind, what) = describe(fault);
    Error::new(kind, format!("{whom} {what}"))
}

pub fn describe(fault: Fault) -> (ErrorKind, &'static str) {
    match fault {
        Fault::Closed => (ErrorKind::BrokenPipe, "has closed"),
        Fault::Died => (ErrorKind::ConnectionReset, "died"),
        Fault::Garbage => (ErrorKind::InvalidData, "broke the protocol"),
    }
}

/// What a fault means to someone who uses a region.
#[cold]
pub fn export_fault(cause: Fault) -> Error {
    match cause {
        Fault::Closed => Error::new(ErrorKind::BrokenPipe, "the region was unexported"),
        _ => fault(cause, "the exporter"),
    }
}

/// Adds to the error for a peer's fault which node that peer is.
#[cold]
pub fn of_node(error: Error, node: Option<usize>) -> Error {
    let is_fault = matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::InvalidData);
    match node.filter(|_| is_fault) {
        Some(node) => Error::new(error.kind(), format!("node {node}: {error}")),
        None => error,
    }
}

#[inline(always)]
pub fn aligned(offset: usize) -> Result<usize> {
    #[cold]
    fn unaligned(offset: usize) -> Error {
        invalid(format!("a word cannot lie at offset {offset}, which is no multiple of 8"))
    }
    if offset.is_multiple_of(8) { Ok(offset) } else { Err(unaligned(offset)) }
}

/// The error for a verdict that refuses.
pub fn admitted(verdict: Verdict, whom: &str) -> Result<()> {
    let (kind, what) = match verdict {
        Verdict::Refused => (ErrorKind::PermissionDenied, "does not allow this process in"),
        Verdict::Full => (ErrorKind::QuotaExceeded, "has too many peers, or no descriptors or memory for another"),
        _ => return Ok(()),
    };
    Err(Error::new(kind, format!("{whom} {what}")))
}

pub fn went_away(whom: &str) -> Error {
    Error::new(ErrorKind::ConnectionReset, format!("{whom} went away before answering"))
}

pub fn other_version(whom: &str, theirs: u64, ours: u64) -> Error {
    let message = format!("{whom} speaks version {theirs} of the protocol, and this program version {ours}");
    Error::new(ErrorKind::Unsupported, message)
}

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message.into())
}

#[cold]
pub fn read_only() -> Error {
    Error::new(ErrorKind::ReadOnlyFilesystem, "the region is read-only for importers")
}

#[cold]
pub fn out_of_bounds(offset: usize, length: usize, size: usize) -> Error {
    invalid(format!("{length} bytes at offset {offset} are out of bounds: there are {size} in all"))
}

/// Part of a window, or the error that says why not.
#[inline(always)]
pub fn within(window: Window<'_>, offset: usize, length: usize) -> Result<Window<'_>> {
    window.part(offset, length).ok_or_else(|| out_of_bounds(offset, length, window.size()))
}
