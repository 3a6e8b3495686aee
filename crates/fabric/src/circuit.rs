//! One import, stream or client within a session, and the states of its life.

#![allow(unsafe_code)] // Ending a circuit gives the program its buffers back.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Problem, Verdict};
use tollfree_rma_protocol::region_view::RegionView;

use crate::provider::objects::Place;
use crate::proxy::{Proxy, ProxyEnd};
use crate::requester::{LONG, Requester};
use crate::resources::Resources;
use crate::responder::Responder;
use crate::status::{Answer, Status};
use crate::transport::Transport;
use crate::wire::{Head, Kind, words};

pub enum State {
    /// This side has sent `Open`. Unless it is for a region, it has the link that it will proxy.
    Opening(Arc<Status>, Option<ProxyEnd>),
    /// The peer has sent `Open`, and an offer is awaited on this socket.
    AwaitingOffer(OwnedFd),
    Requester(Requester),
    Responder(Responder),
    Proxy(Proxy),
}

impl State {
    /// The state that `Opened` leads to from `Opening`. `None` if the circuit was refused.
    pub fn opened(
        status: Arc<Status>,
        proxy_end: Option<ProxyEnd>,
        head: Head,
        body: &[u8],
    ) -> Result<Option<Self>, Fault> {
        let ([verdict, size, _], place) = (head.words, words(body).map(|[address, key]| Place { address, key }));
        let (verdict, next) = match (Verdict::numbered(verdict), proxy_end) {
            (Some(verdict @ (Verdict::Refused | Verdict::Full)), _) => (verdict, None),
            (Some(Verdict::Link), Some(ProxyEnd { link, liveness })) => {
                (Verdict::Link, Some(Self::Proxy(Proxy::new(head.circuit, link, Some(liveness)))))
            }
            (Some(verdict @ (Verdict::Read | Verdict::ReadWrite)), None) => {
                (verdict, Some(Self::Requester(Requester::new(head.circuit, status.clone(), place))))
            }
            _ => {
                status.answer(Answer::Lost);
                return Err(Fault::Garbage);
            }
        };
        status.answer(Answer::Given(verdict, size));
        Ok(next)
    }

    /// Takes the offer that was requested on `socket`, if it has come, and answers the peer. `Some(None)` if that was a
    /// refusal.
    pub fn take_offer(
        socket: &OwnedFd,
        (session, id): (u32, u32),
        transport: &mut Transport,
        resources: &mut Resources,
    ) -> Option<Option<Self>> {
        let opened = match Offer::receive(socket.as_fd()) {
            Err(Problem::Kernel(Errno::AGAIN)) => return None,
            Err(Problem::HungUp) => Err(Head::new(Kind::Unknown, id, [])),
            Ok((offer, [None, ..])) => Err(refusal(id, offer.verdict)),
            Ok((offer, [Some(link), Some(socket), Some(liveness), region])) => {
                let join = || {
                    let liveness = LivenessWord::open(liveness.as_fd())?;
                    let view = region.as_ref().map(|file| RegionView::open(file.as_fd(), offer)).transpose()?;
                    let (size, is_writable) = (offer.size as usize, offer.verdict == Verdict::ReadWrite);
                    let registered = match (region, transport.registrar()) {
                        // No transfer of a short region goes direct, and a device may refuse to pin a long one.
                        // SAFETY: `RegionView::open` has checked the file's seals and size.
                        (Some(file), Some(registrar)) if size >= LONG => unsafe {
                            resources.reservations.register_region(
                                (file.as_fd(), size),
                                is_writable,
                                session,
                                registrar,
                            )
                        },
                        _ => None,
                    };
                    resources.watch(&socket, session, id)?;
                    // Joining comes last: a link that was never joined leaves no trace.
                    let link = Link::open(link.as_fd(), socket)?;
                    Ok(match view {
                        Some(view) => {
                            (offer, Self::Responder(Responder::new(id, offer, view, link, liveness, registered)))
                        }
                        None => (offer, Self::Proxy(Proxy::new(id, link, None))),
                    })
                };
                join().map_err(|_: Errno| refusal(id, Verdict::Full))
            }
            _ => Err(refusal(id, Verdict::Full)),
        };
        let (offer, state) = match opened {
            Ok(opened) => opened,
            Err(refusal) => {
                transport.queue_head(refusal);
                return Some(None);
            }
        };
        let place = if let Self::Responder(responder) = &state { responder.place() } else { None };
        let place = place.map(|Place { address, key }| [address, key].map(u64::to_le_bytes));
        let body = place.as_ref().map_or(&[][..], |place| place.as_flattened());
        let head = Head::new(Kind::Opened, id, [offer.verdict as u64, offer.size]);
        transport.queue(head, body.len(), |room| room.copy_from_slice(body));
        Some(Some(state))
    }

    /// The link through which the program wakes the engine.
    pub fn link(&self) -> Option<&Link> {
        match self {
            Self::Opening(_, proxy_end) => proxy_end.as_ref().map(|proxy_end| &proxy_end.link),
            Self::Responder(responder) => Some(&responder.link),
            Self::Proxy(proxy) => Some(&proxy.link),
            Self::AwaitingOffer(_) | Self::Requester(_) => None,
        }
    }

    /// Shows the program that the peer has gone.
    ///
    /// # Safety
    ///
    /// The provider must have let go of the circuit's memory.
    pub unsafe fn on_session_end(self, fault: Fault) {
        match self {
            Self::Opening(status, _) => status.answer(Answer::Lost),
            Self::AwaitingOffer(_) => {}
            // SAFETY: the caller answers for it.
            Self::Requester(mut requester) => unsafe { requester.fail(fault) },
            Self::Responder(responder) => responder.link.abandon(),
            Self::Proxy(proxy) => proxy.abandon(),
        }
    }
}

pub fn refusal(circuit: u32, verdict: Verdict) -> Head {
    Head::new(Kind::Opened, circuit, [verdict as u64])
}
