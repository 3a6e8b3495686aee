//! Moving bytes between the programs' own buffers on two hosts. `tollfree_fabric` has the protocol.

#![allow(unsafe_code)] // It lends buffers to the fabric.

use std::sync::Arc;

use tollfree_fabric::{Handover, Waker};

use crate::network::process::with_fabric;
use crate::peer::Peer;

/// Bytes that a peer on another host may pull.
pub struct Loan {
    session: u32,
    id: u64,
    handover: Arc<Handover>,
}

/// A buffer that a peer on another host is filling.
pub struct Pull(Arc<Handover>);

impl Loan {
    /// Lends `bytes` under an id that no other loan to that peer has. `None` if the peer is on this host, or has gone.
    ///
    /// # Safety
    ///
    /// The bytes must stay readable from any thread until there is an outcome, or `recall` has succeeded.
    pub unsafe fn new(peer: Peer, id: u64, bytes: *const [u8], waker: Waker) -> Option<Self> {
        let (handover, mut is_lent) = (Handover::new(waker), false);
        // SAFETY: the caller answers for the bytes.
        with_fabric(|fabric| is_lent = unsafe { fabric.lend(peer.session, id, bytes, handover.clone()) });
        is_lent.then_some(Self { session: peer.session, id, handover })
    }

    /// Whether the bytes have gone, once the loan is over.
    pub fn outcome(&self) -> Option<bool> {
        self.handover.outcome()
    }

    /// Ends the loan, unless the peer has pulled it. Returns whether it did. If not, an outcome is sure to come.
    pub fn recall(&self) -> bool {
        let mut is_recalled = false;
        with_fabric(|fabric| is_recalled = fabric.recall(self.session, self.id));
        is_recalled
    }
}

impl Pull {
    /// Asks a peer for the bytes that it has lent under `id`. `None` if this cannot be done without a copy.
    ///
    /// # Safety
    ///
    /// The buffer must stay writable, and unused, until there is an outcome.
    pub unsafe fn start(peer: Peer, id: u64, buffer: *mut [u8], waker: Waker) -> Option<Self> {
        let (handover, mut has_begun) = (Handover::new(waker), false);
        // SAFETY: the caller answers for the buffer.
        with_fabric(|fabric| has_begun = unsafe { fabric.pull(peer.session, id, buffer, handover.clone()) });
        has_begun.then_some(Self(handover))
    }

    /// Whether the bytes have come, once the pull is over. It ends at the latest when the peer is given up.
    pub fn outcome(&self) -> Option<bool> {
        self.0.outcome()
    }
}
