//! Bytes that go straight from one program's buffer into another's, with no region at either end.
//!
//! ```text
//!   lender                                   borrower
//!   lend(id, bytes)    -- the program says so, on a link -->    pull(id, buffer)
//!                      <-- Pull: id, length, the buffer's key --
//!                      -- writes, and then Pushed: id -->
//! ```
//!
//! The engine answers a `Pull`, so the lending program need take no part. The borrower's buffer is registered only
//! until `Pushed`. A provider may go on writing to a buffer whose registration has closed, so a pull cannot be called
//! off: it ends with `Pushed`, or with the session.

#![allow(unsafe_code)] // Loans point at the programs' buffers.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use tollfree_rma_protocol::link::Fault;
use tollfree_sys::clock;

use crate::cache::Pinned;
use crate::provider::objects::{Operation, Place, Posting, Registration, rights};
use crate::requester::{STRIDE, STRIDES};
use crate::resources::Resources;
use crate::slots::Token;
use crate::status::Waker;
use crate::transport::Transport;
use crate::wire::{Head, Kind};

/// What a program reads of a loan or a pull, without the engine's lock.
pub struct Handover {
    has_moved: OnceLock<bool>,
    waker: Waker,
}

impl Handover {
    /// `waker` is called when there is an outcome.
    pub fn new(waker: Waker) -> Arc<Self> {
        Arc::new(Self { has_moved: OnceLock::new(), waker })
    }

    /// Whether the bytes have moved, once the engine has let go of the buffer.
    #[inline]
    pub fn outcome(&self) -> Option<bool> {
        self.has_moved.get().copied()
    }

    pub(crate) fn conclude(&self, has_moved: bool) {
        self.has_moved.get_or_init(|| has_moved);
        (self.waker)();
    }
}

struct Lent {
    bytes: *const [u8],
    handover: Arc<Handover>,
}

/// A loan that the peer has pulled.
struct Push {
    id: u64,
    lent: Lent,
    source: Rc<Pinned<Registration>>,
    target: Place,
    issued: usize,
    /// How many writes are under way.
    strides: usize,
}

/// One session's loans, both ways.
#[derive(Default)]
pub struct Loans {
    lent: BTreeMap<u64, Lent>,
    /// Only the first has writes under way.
    pushes: VecDeque<Push>,
    pulls: BTreeMap<u64, (Registration, Arc<Handover>)>,
}

impl Loans {
    pub fn is_pushing(&self) -> bool {
        !self.pushes.is_empty()
    }

    /// # Safety
    ///
    /// As for [`Fabric::lend`](crate::Fabric::lend).
    pub unsafe fn lend(&mut self, id: u64, bytes: *const [u8], handover: Arc<Handover>) {
        self.lent.insert(id, Lent { bytes, handover });
    }

    /// Ends a loan, unless the peer has pulled it. Returns whether it did.
    pub fn recall(&mut self, id: u64) -> bool {
        self.lent.remove(&id).is_some()
    }

    /// Returns whether the pull has begun. On a datagram path, `Pushed` could overtake the writes.
    ///
    /// # Safety
    ///
    /// As for [`Fabric::pull`](crate::Fabric::pull).
    pub unsafe fn pull(
        &mut self,
        (id, buffer, handover): (u64, *mut [u8], Arc<Handover>),
        transport: &mut Transport,
        resources: &mut Resources,
    ) -> bool {
        let registrar = transport.registrar().filter(|_| transport.is_on_connection() && !self.pulls.contains_key(&id));
        // SAFETY: the caller leaves the buffer alone until `Pushed`, or until the endpoint has closed.
        let register = registrar.map(|it| unsafe { it.register(buffer.cast(), buffer.len(), rights::PEER_WRITES) });
        let Some(Ok(registration)) = register else { return false };
        let Place { address, key } = registration.place;
        let length = (buffer.len() as u64).to_le_bytes();
        transport.queue(Head::new(Kind::Pull, 0, [id, address, key]), 8, |body| body.copy_from_slice(&length));
        self.pulls.insert(id, (registration, handover));
        resources.last_direct = clock::now();
        true
    }

    pub fn receive(
        &mut self,
        head: Head,
        body: &[u8],
        transport: &mut Transport,
        resources: &mut Resources,
    ) -> Result<(), Fault> {
        let [id, second, key] = head.words;
        if head.kind == Kind::Pushed {
            let (registration, handover) = self.pulls.remove(&id).ok_or(Fault::Garbage)?;
            drop(registration);
            handover.conclude(second == 1);
            return Ok(());
        }
        let lent = self.lent.get(&id).filter(|lent| (lent.bytes.len() as u64).to_le_bytes() == body);
        let registrar = transport.registrar().filter(|_| transport.is_on_connection());
        let source = lent.filter(|lent| !lent.bytes.is_empty()).zip(registrar).and_then(|(lent, registrar)| {
            let start = lent.bytes.cast::<u8>().expose_provenance();
            resources.cache.acquire(start..start + lent.bytes.len(), false, |pages| {
                let first = std::ptr::with_exposed_provenance_mut(pages.start);
                // SAFETY: it asks for no right for a peer.
                unsafe { registrar.register(first, pages.len(), rights::SOURCE) }.ok()
            })
        });
        match source.and_then(|source| Some((source, self.lent.remove(&id)?))) {
            Some((source, lent)) => {
                let target = Place { address: second, key };
                self.pushes.push_back(Push { id, lent, source, target, issued: 0, strides: 0 });
            }
            None => transport.queue_head(Head::new(Kind::Pushed, 0, [id, 0])),
        }
        Ok(())
    }

    /// Issues as much of the first push as the provider takes.
    #[inline]
    pub fn produce(&mut self, transport: &mut Transport) {
        let Some(push) = self.pushes.front_mut() else { return };
        let length = push.lent.bytes.len();
        while push.issued < length && push.strides < STRIDES {
            let size = STRIDE.min(length - push.issued);
            let place = Place { address: push.target.address.wrapping_add(push.issued as u64), ..push.target };
            let start = push.lent.bytes.cast::<u8>().cast_mut().wrapping_add(push.issued);
            let posting = Posting { start, size, registration: &push.source.registration, token: 0 };
            // SAFETY: the push holds the registration, and the lender its bytes, until every write has completed or the
            // endpoint has gone.
            if !unsafe { transport.transfer(Operation::Write(place), posting, Token::LOANS) } {
                return;
            }
            (push.strides, push.issued) = (push.strides + 1, push.issued + size);
            if push.issued == length {
                transport.queue_head(Head::new(Kind::Pushed, 0, [push.id, 1]));
            }
        }
    }

    /// Takes the completion of a write.
    ///
    /// # Safety
    ///
    /// The provider must have reported it. The lender may get its bytes back.
    pub unsafe fn moved(&mut self) {
        let Some(push) = self.pushes.front_mut() else { return };
        push.strides -= 1;
        if push.strides == 0 && push.issued == push.lent.bytes.len() {
            push.lent.handover.conclude(true);
            self.pushes.pop_front();
        }
    }

    /// Gives every buffer back.
    ///
    /// # Safety
    ///
    /// The session's endpoint must have closed.
    pub unsafe fn fail(self) {
        let lent = self.lent.into_values().chain(self.pushes.into_iter().map(|push| push.lent));
        let pulled = self.pulls.into_values().map(|(_, handover)| handover);
        lent.map(|lent| lent.handover).chain(pulled).for_each(|handover| handover.conclude(false));
    }
}
