//! One import, stream or client within a session: the stages of its life, and what its program can see of it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Problem, Verdict};
use tollfree_rma_protocol::region_view::RegionView;
use tollfree_sys::clock::Nanos;

use crate::Hooks;
use crate::cache::Cache;
use crate::provider::{Datagrams, Domain, Place, Registration};
use crate::proxy::{Proxy, ProxyEnd};
use crate::requester::{LONG, Requester};
use crate::reservation::Reservations;
use crate::responder::Responder;
use crate::transport::Transport;
use crate::wire::{Head, Kind, words};

/// Makes the program look again. It runs under the engine's lock, and must not wait.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What came of asking for a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The exporter's verdict, and its region's size.
    Given(Verdict, u64),
    /// The peer exports no such name.
    Unknown,
    /// The session ended first.
    Lost,
}

/// What the program reads without the engine's lock.
pub struct Status {
    pub answer: OnceLock<Answer>,
    /// How many transfers have succeeded. They end in the order in which they began.
    pub done: AtomicU64,
    /// Why all the others failed. Once it is set, `done` stands still, and no buffer is in use.
    pub fault: OnceLock<Fault>,
    pub waker: Waker,
}

impl Status {
    pub fn answer(&self, answer: Answer) {
        self.answer.get_or_init(|| answer);
        (self.waker)();
    }
}

/// What all circuits share.
pub struct Resources {
    pub domain: Domain,
    pub datagrams: Option<Datagrams>,
    /// Its registrations are the datagram provider's, if there is one.
    pub cache: Cache<Registration>,
    pub reservations: Reservations,
    pub hooks: Hooks,
    /// The epoll set of the local sockets that the engine's thread watches.
    pub set: Arc<OwnedFd>,
    /// When a peer last gave a sign of a direct transfer, which gives no completion here.
    pub last_direct: Nanos,
}

impl Resources {
    /// Closing the socket takes it out of the set. A child's copy may leave it in, which costs a needless look.
    pub fn watch(&self, socket: impl AsFd, session: u32, circuit: u32) -> rustix::io::Result<()> {
        let token = EventData::new_u64(u64::from(session) << 32 | u64::from(circuit));
        epoll::add(&self.set, socket, token, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)
    }
}

pub enum State {
    /// This side has sent `Open`. Unless it is for a region, it has the link that it will proxy.
    Opening(Arc<Status>, Option<ProxyEnd>),
    /// The peer has sent `Open`, and an offer is awaited on this socket.
    AwaitingOffer(OwnedFd),
    Requester(Requester),
    Responder(Responder),
    Proxy(Proxy),
}

/// What a circuit needs after its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Another turn at once.
    More,
    /// A turn in each round.
    Watching,
    /// None until a frame or a ring comes for it.
    Nothing,
    /// To be removed.
    End,
}

impl State {
    /// Deals with `Opened`. `None` if the circuit was refused.
    pub fn opened(self, head: Head, body: &[u8]) -> Result<Option<Self>, Fault> {
        let Self::Opening(status, proxy_end) = self else {
            self.on_session_end(Fault::Garbage);
            return Err(Fault::Garbage);
        };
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
            Ok((offer, [Some(link), Some(socket), Some(liveness), region])) => (|| {
                let liveness = LivenessWord::open(liveness.as_fd())?;
                let memory = region.as_ref().map(|file| RegionView::open(file.as_fd(), offer)).transpose()?;
                let (size, is_writable) = (offer.size as usize, offer.verdict == Verdict::ReadWrite);
                // No transfer of a short region goes direct, and a device may refuse to pin a long one.
                let registered = region.filter(|_| size >= LONG).and_then(|file| {
                    resources.reservations.register_region(
                        (file.as_fd(), size),
                        is_writable,
                        session,
                        transport.registrar()?,
                    )
                });
                resources.watch(&socket, session, id)?;
                // Joining comes last: a link that was never joined leaves no trace.
                let link = Link::open(link.as_fd(), socket)?;
                Ok(match memory {
                    Some(memory) => {
                        (offer, Self::Responder(Responder::new(id, offer, memory, link, liveness, registered)))
                    }
                    None => (offer, Self::Proxy(Proxy::new(id, link, None))),
                })
            })()
            .map_err(|_: Errno| refusal(id, Verdict::Full)),
            _ => Err(refusal(id, Verdict::Full)),
        };
        let Ok((offer, state)) = opened.inspect_err(|&refusal| transport.queue_head(refusal)).map_err(drop) else {
            return Some(None);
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

    /// Shows the program that the peer has gone. The provider must have let go of the circuit's memory.
    pub fn on_session_end(self, fault: Fault) {
        match self {
            Self::Opening(status, _) => status.answer(Answer::Lost),
            Self::AwaitingOffer(_) => {}
            Self::Requester(mut requester) => requester.fail(fault),
            Self::Responder(responder) => responder.link.abandon(),
            Self::Proxy(proxy) => proxy.abandon(),
        }
    }
}

pub fn refusal(circuit: u32, verdict: Verdict) -> Head {
    Head::new(Kind::Opened, circuit, [verdict as u64])
}
