//! One import, stream or client within a session: the stages of its life, and what its program can see of it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use tollfree_rma_protocol::beacon::Beacon;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::offer::{Offer, Problem, Verdict};
use tollfree_rma_protocol::region_view::RegionView;
use tollfree_sys::clock::Nanos;

use crate::Host;
use crate::cache::Cache;
use crate::gateway::Gateway;
use crate::importer::{Importer, LONG};
use crate::lot::Lots;
use crate::pipe::Pipe;
use crate::provider::{Datagrams, Domain, Place, Registration};
use crate::relay::{Relay, StandIn};
use crate::wire::{Head, Kind, words};

/// Makes the program look again. It runs under the engine's lock, and must not wait.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What came of asking for a channel.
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

/// What all channels share.
pub struct Tools {
    pub domain: Domain,
    pub datagrams: Option<Datagrams>,
    /// Its registrations are the datagram provider's, if there is one.
    pub cache: Cache<Registration>,
    pub lots: Lots,
    pub host: Host,
    /// The epoll set of the local sockets that the engine's thread watches.
    pub set: Arc<OwnedFd>,
    /// When a peer last gave a sign of a direct transfer, which gives no completion here.
    pub last_direct: Nanos,
}

impl Tools {
    /// Closing the socket takes it out of the set. A child's copy may leave it in, which costs a needless look.
    pub fn watch(&self, socket: impl AsFd, session: u32, channel: u32) -> rustix::io::Result<()> {
        let token = EventData::new_u64(u64::from(session) << 32 | u64::from(channel));
        epoll::add(&self.set, socket, token, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)
    }
}

pub enum State {
    /// This side has sent `Open`. Unless it is for a region, it has the link that it will relay.
    Opening(Arc<Status>, Option<StandIn>),
    /// The peer has sent `Open`, and an offer is awaited on this socket.
    Knocking(OwnedFd),
    Importer(Importer),
    Gateway(Gateway),
    Relay(Relay),
}

/// What a channel needs after its turn.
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
    /// Deals with `Opened`. `None` if the channel was refused.
    pub fn opened(self, head: Head, body: &[u8]) -> Result<Option<Self>, Fault> {
        let Self::Opening(status, stand_in) = self else {
            self.lose(Fault::Garbage);
            return Err(Fault::Garbage);
        };
        let ([verdict, size, _], place) = (head.words, words(body).map(|[address, key]| Place { address, key }));
        let (verdict, next) = match (Verdict::numbered(verdict), stand_in) {
            (Some(verdict @ (Verdict::Refused | Verdict::Full)), _) => (verdict, None),
            (Some(Verdict::Link), Some(StandIn { link, beacon })) => {
                (Verdict::Link, Some(Self::Relay(Relay::new(head.channel, link, Some(beacon)))))
            }
            (Some(verdict @ (Verdict::Read | Verdict::ReadWrite)), None) => {
                (verdict, Some(Self::Importer(Importer::new(head.channel, status.clone(), place))))
            }
            _ => {
                status.answer(Answer::Lost);
                return Err(Fault::Garbage);
            }
        };
        status.answer(Answer::Given(verdict, size));
        Ok(next)
    }

    /// Takes the offer on a knock's socket, if it has come, and answers the peer. `Some(None)` if that was a refusal.
    pub fn seat(
        socket: &OwnedFd,
        (session, id): (u32, u32),
        pipe: &mut Pipe,
        tools: &mut Tools,
    ) -> Option<Option<Self>> {
        let seated = match Offer::receive(socket.as_fd()) {
            Err(Problem::Kernel(Errno::AGAIN)) => return None,
            Err(Problem::HungUp) => Err(Head::new(Kind::Unknown, id, [])),
            Ok((offer, [None, ..])) => Err(refusal(id, offer.verdict)),
            Ok((offer, [Some(link), Some(socket), Some(beacon), region])) => (|| {
                let beacon = Beacon::open(beacon.as_fd())?;
                let memory = region.as_ref().map(|file| RegionView::open(file.as_fd(), offer)).transpose()?;
                let (size, is_writable) = (offer.size as usize, offer.verdict == Verdict::ReadWrite);
                // No transfer of a short region goes direct, and a device may refuse to pin a long one.
                let tenancy = region
                    .filter(|_| size >= LONG)
                    .and_then(|file| tools.lots.lease((file.as_fd(), size), is_writable, session, pipe.registrar()?));
                tools.watch(&socket, session, id)?;
                // Joining comes last: a link that was never joined leaves no trace.
                let link = Link::open(link.as_fd(), socket)?;
                Ok(match memory {
                    Some(memory) => (offer, Self::Gateway(Gateway::new(id, offer, memory, link, beacon, tenancy))),
                    None => (offer, Self::Relay(Relay::new(id, link, None))),
                })
            })()
            .map_err(|_: Errno| refusal(id, Verdict::Full)),
            _ => Err(refusal(id, Verdict::Full)),
        };
        let Ok((offer, state)) = seated.inspect_err(|&refusal| pipe.say(refusal)).map_err(drop) else {
            return Some(None);
        };
        let place = if let Self::Gateway(gateway) = &state { gateway.place() } else { None };
        let place = place.map(|Place { address, key }| [address, key].map(u64::to_le_bytes));
        let body = place.as_ref().map_or(&[][..], |place| place.as_flattened());
        let head = Head::new(Kind::Opened, id, [offer.verdict as u64, offer.size]);
        pipe.insist(head, body.len(), |room| room.copy_from_slice(body));
        Some(Some(state))
    }

    /// The link that the program rings the engine on.
    pub fn link(&self) -> Option<&Link> {
        match self {
            Self::Opening(_, stand_in) => stand_in.as_ref().map(|stand_in| &stand_in.link),
            Self::Gateway(gateway) => Some(&gateway.link),
            Self::Relay(relay) => Some(&relay.link),
            Self::Knocking(_) | Self::Importer(_) => None,
        }
    }

    /// Shows the program that the peer has gone. The provider must have let go of the channel's memory.
    pub fn lose(self, fault: Fault) {
        match self {
            Self::Opening(status, _) => status.answer(Answer::Lost),
            Self::Knocking(_) => {}
            Self::Importer(mut importer) => importer.fail(fault),
            Self::Gateway(gateway) => gateway.link.abandon(),
            Self::Relay(relay) => relay.abandon(),
        }
    }
}

pub fn refusal(channel: u32, verdict: Verdict) -> Head {
    Head::new(Kind::Opened, channel, [verdict as u64])
}
