//! What a program calls to open a circuit, and holds afterwards.

use std::io::Result;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};

use tollfree_rma_protocol::link::Fault;

use crate::dial::Dial;
use crate::engine::Engine;
use crate::hooks::Caller;
use crate::loans::Handover;
use crate::progress::Fabric;
use crate::proxy::ProxyEnd;
use crate::requester::{Requester, Transfer};
use crate::status::{Answer, Status, Waker};

/// A circuit that this side asked for. Dropping it ends an import after its transfers, and leaves a proxy running.
pub struct Circuit {
    fabric: &'static Fabric,
    session: u32,
    id: u32,
    status: Arc<Status>,
}

impl Fabric {
    /// Finds or starts a session with the process that listens at `address`. Also returns whether it found one, whose
    /// peer may have died unnoticed.
    pub fn dial(&self, address: SocketAddr, waker: Waker) -> Result<(Arc<Dial>, bool)> {
        let dial = Arc::new(Dial::new(waker));
        self.change(|engine| engine.dial(address, dial.clone())).map(|is_old| (dial, is_old))
    }

    /// Asks a session's peer for what it exports as this service and name. All but a region need a `proxy_end`.
    pub fn open(
        &'static self,
        session: u32,
        what: (u64, &str),
        proxy_end: Option<ProxyEnd>,
        waker: Waker,
    ) -> Result<Circuit> {
        let status =
            Arc::new(Status { answer: OnceLock::new(), done: AtomicU64::new(0), fault: OnceLock::new(), waker });
        let id = self.change(|engine| {
            let session = engine.sessions.get_mut(&session).filter(|session| session.is_ready());
            session.map(|session| session.open(what, status.clone(), proxy_end, &engine.resources)).transpose()
        })?;
        if id.is_none() {
            status.answer(Answer::Lost);
        }
        Ok(Circuit { fabric: self, session: id.map_or(0, |_| session), id: id.unwrap_or(0), status })
    }

    /// Who is at the far end of a session, unless that has ended.
    pub fn caller(&self, session: u32) -> Option<Caller> {
        self.change(|engine| engine.sessions.get(&session)?.caller())
    }

    /// Lets a session's peer [`pull`](Self::pull) `bytes` by `id`. Returns whether the session is still there.
    ///
    /// # Safety
    ///
    /// The bytes must stay readable from any thread until `handover` has an outcome, or [`recall`](Self::recall) has
    /// returned true.
    #[allow(unsafe_code)] // It keeps a pointer.
    pub unsafe fn lend(&self, session: u32, id: u64, bytes: *const [u8], handover: Arc<Handover>) -> bool {
        // SAFETY: the caller answers for the bytes.
        self.change(|engine| engine.sessions.get_mut(&session).map(|it| unsafe { it.loans.lend(id, bytes, handover) }))
            .is_some()
    }

    /// Ends a loan, unless the peer has pulled it or it is over. Returns whether it did.
    pub fn recall(&self, session: u32, id: u64) -> bool {
        self.change(|engine| engine.sessions.get_mut(&session).is_some_and(|session| session.loans.recall(id)))
    }

    /// Has a session's peer write what it lent as `id` into `buffer`, which is as long. Returns whether that has begun.
    ///
    /// # Safety
    ///
    /// If it has, the buffer must stay writable and unused until `handover` has an outcome.
    #[allow(unsafe_code)] // It keeps a pointer.
    pub unsafe fn pull(&self, session: u32, id: u64, buffer: *mut [u8], handover: Arc<Handover>) -> bool {
        self.change(|Engine { sessions, resources, .. }| {
            // SAFETY: the caller answers for the buffer.
            sessions
                .get_mut(&session)
                .is_some_and(|it| unsafe { it.loans.pull((id, buffer, handover), &mut it.transport, resources) })
        })
    }
}

impl Circuit {
    /// The session that carries it.
    pub fn session(&self) -> u32 {
        self.session
    }

    /// The peer's answer, once it has come.
    pub fn answer(&self) -> Option<Answer> {
        self.status.answer.get().copied()
    }

    /// Why no transfer can succeed any more.
    pub fn fault(&self) -> Option<Fault> {
        self.status.fault.get().copied()
    }

    /// Starts a transfer on an import, and returns its number. `None` if there is no room yet. The exporter checks it.
    ///
    /// # Safety
    ///
    /// Until the transfer has an [`outcome`](Self::outcome), or [`recall`](Self::recall) has returned true, the buffer
    /// must stay readable from any thread and unchanged. That of a fetch must be writable, and not used at all. No
    /// `recall` of the transfer may be under way when the buffer is used again.
    #[allow(unsafe_code)] // It keeps a pointer.
    #[inline]
    pub unsafe fn submit(&self, transfer: Transfer) -> Option<std::result::Result<u64, Fault>> {
        // SAFETY: the caller answers for the buffer.
        let submit = |engine: &mut Engine| unsafe { engine.sessions.get_mut(&self.session)?.submit(self.id, transfer) };
        let number = self.fabric.change(submit);
        number.map(Ok).or_else(|| self.fault().map(Err))
    }

    /// How a transfer ended, once it has.
    #[inline]
    pub fn outcome(&self, number: u64) -> Option<std::result::Result<(), Fault>> {
        // In this order, a transfer that succeeded just before the fault is never taken to have failed.
        let fault = self.fault();
        // Acquire: pairs with `Requester::publish_done`.
        if number < self.status.done.load(Acquire) { Some(Ok(())) } else { fault.map(Err) }
    }

    /// Takes a transfer's buffer back: a send goes on from a copy, and a fetch is called off. Returns false while the
    /// provider still has the buffer itself, which ends at the latest with the session.
    pub fn recall(&self, number: u64) -> bool {
        if self.outcome(number).is_some() {
            return true;
        }
        // The engine goes on meanwhile, with this send too. A long copy under its lock would hold up every peer.
        let unsent = self.with_requester(|requester| requester.unsent(number)).flatten();
        // SAFETY: by the terms of `submit`, the buffer is readable until the caller has learnt that the send is over.
        #[allow(unsafe_code)]
        let mut copy = unsent.map(|bytes| unsafe { &*bytes }.to_vec()).unwrap_or_default();
        self.with_requester(|requester| requester.recall(number, &mut copy)).unwrap_or(true)
    }

    fn with_requester<T>(&self, change: impl FnOnce(&mut Requester) -> T) -> Option<T> {
        self.fabric.change(|engine| engine.sessions.get_mut(&self.session)?.with_requester(self.id, change))
    }
}

impl Drop for Circuit {
    fn drop(&mut self) {
        self.fabric.change(|engine| engine.sessions.get_mut(&self.session).map(|session| session.release(self.id)));
    }
}
