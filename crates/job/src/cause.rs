//! An error that names a node, and can be passed to other nodes.

use std::io::{Error, ErrorKind, Result};
use std::{error, fmt};

use tollfree_rma_protocol::link::Fault;

use crate::words;

/// The kinds that keep their meaning at another node. Any other becomes the first.
const KINDS: [ErrorKind; 5] = {
    use ErrorKind::*;
    [Other, InvalidInput, InvalidData, BrokenPipe, ConnectionReset]
};
const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Debug)]
pub struct Cause {
    kind: ErrorKind,
    node: usize,
    text: String,
}

/// The node that an error is about: one that has died or left, or that spoilt a collective.
pub fn failed_node(error: &Error) -> Option<usize> {
    Cause::inside(error).map(|cause| cause.node)
}

#[cold]
pub fn invalid(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, text.into())
}

#[cold]
pub fn unknown(node: usize) -> Error {
    invalid(format!("no node {node} has joined the job"))
}

impl Cause {
    /// `what` follows the words "node N".
    pub fn new(kind: ErrorKind, node: usize, what: impl fmt::Display) -> Self {
        Self { kind, node, text: format!("node {node} {what}") }
    }

    pub fn gone(node: usize, fault: Fault) -> Self {
        match fault {
            Fault::Closed => Self::new(ErrorKind::BrokenPipe, node, "has left the job"),
            Fault::Died => Self::new(ErrorKind::ConnectionReset, node, "died"),
            Fault::Garbage => Self::new(ErrorKind::InvalidData, node, "broke the protocol"),
        }
    }

    pub fn inside(error: &Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// What the other nodes are to hear of an error of `node`'s.
    pub fn to_pass_on(error: &Error, node: usize) -> Self {
        Self::inside(error).cloned().unwrap_or_else(|| Self::new(error.kind(), node, format_args!("gave up: {error}")))
    }

    pub fn encode(&self) -> Vec<u8> {
        let kind = KINDS.iter().position(|&kind| kind == self.kind).unwrap_or(0);
        let mut bytes = words::pack(&[kind as u64, self.node as u64]);
        bytes.extend(self.text.bytes().take(LONGEST_TEXT));
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let [kind, node] = words::take(&mut bytes)?;
        let kind = *KINDS.get(kind as usize).ok_or_else(words::garbage)?;
        Ok(Self { kind, node: node as usize, text: String::from_utf8_lossy(bytes).into_owned() })
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

impl error::Error for Cause {}

impl From<Cause> for Error {
    #[cold]
    fn from(cause: Cause) -> Self {
        Self::new(cause.kind, cause)
    }
}
