//! Which node is the home of which page, and calls to the nodes' managers. Nodes go by their places in the team here.

use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::Arc;

use tollfree_fiber::interrupted;
use tollfree_rma::Import;
use tollfree_rma::rpc::{Call, Client};
use tollfree_rma_protocol::link::Fault;

use super::manager::{DIFFS, Manager, TELL, UNLOCK};
use crate::cause::Cause;
use crate::words;

pub struct Homes {
    /// What the space's managers are registered under.
    pub id: u64,
    pub place: usize,
    pub manager: Arc<Manager>,
    /// The pages of each part. They follow each other.
    pub parts: Vec<Range<usize>>,
    pub peers: Vec<Peer>,
}

/// One node's memory, and its manager.
pub struct Peer {
    pub memory: Import,
    /// For the calls that are made under the lock on the pages.
    pub for_pages: Client,
    /// For the program's own waits. One waiter on a client watches it for all, and a fiber cannot do that while a
    /// sibling's fault blocks their thread.
    pub for_waits: Client,
}

impl Homes {
    /// A page's home, and the block of pages around it that share that.
    pub fn of(&self, page: usize) -> (usize, Range<usize>) {
        let part = &self.parts[self.parts.partition_point(|part| part.end <= page)];
        let (count, len) = (self.manager.nodes.len(), part.len());
        let home = (page - part.start) * count / len;
        let [start, end] = [home, home + 1].map(|place| part.start + (place * len).div_ceil(count));
        (home, start..end)
    }

    /// Breaks the space for an error in reaching a node, and returns the first cause that there has been.
    pub fn blame(&self, place: usize, error: Error) -> Error {
        if interrupted().is_err() || error.kind() == ErrorKind::Unsupported {
            return error;
        }
        let node = self.manager.nodes[place];
        let cause = Cause::inside(&error).cloned().unwrap_or_else(|| match error.kind() {
            ErrorKind::ConnectionReset => Cause::gone(node, Fault::Died),
            kind => Cause::new(kind, node, format_args!("no longer serves the space: {error}")),
        });
        self.manager.break_with(cause).into()
    }

    /// `head` has the call, the lock or the barrier, the ticket and the cursor.
    pub fn start(&self, place: usize, [call, number, ticket, cursor]: [u64; 4], body: &[u8]) -> Result<Call<'_>> {
        let request = [&words::pack(&[self.id, call, self.place as u64, number, ticket, cursor]), body].concat();
        let Peer { for_pages, for_waits, .. } = &self.peers[place];
        let client = if matches!(call, DIFFS | TELL | UNLOCK) { for_pages } else { for_waits };
        client.start(&request).map_err(|error| self.blame(place, error))
    }

    /// Waits for the body of a reply.
    pub fn finish(&self, place: usize, mut call: Call<'_>) -> Result<Vec<u8>> {
        let outcome = call.wait().and_then(|reply| {
            let mut body = &reply[..];
            if words::take(&mut body)? == [0] { Ok(body.to_vec()) } else { Err(Cause::decode(body)?.into()) }
        });
        outcome.map_err(|error| self.blame(place, error))
    }

    pub fn call(&self, place: usize, head: [u64; 4], body: &[u8]) -> Result<Vec<u8>> {
        self.finish(place, self.start(place, head, body)?)
    }
}
