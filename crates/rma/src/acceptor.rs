//! The thread that accepts peers and notices their hang-ups, so that the program need take no part. It also owns the
//! liveness word.

use std::io::{Error, ErrorKind, Result};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net;
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::Link;
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Verdict};
use tollfree_sys::clock::{self, MILLI, Nanos};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux, unix};

use crate::address::{Address, Name};
use crate::fork::Uninherited;
use crate::network::directory::{self, Published};
use crate::network::names;
use crate::peer::{MAX_PEERS, Peer};
use crate::peer_table::{PeerEntry, PeerTable, Service};
use crate::random::secret;
use crate::switches::follow_switches;
use crate::{rank, threads};

/// The tokens of the eventfd and of every listener. All others are peers' numbers.
const WAKE_FD: u64 = u64::MAX;
const LISTENER: u64 = 0;
/// How long to leave a listener alone when there is no descriptor to accept with.
const ACCEPT_RETRY: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Nanos = 20 * MILLI;

static NEXT_PEER: AtomicU64 = AtomicU64::new(1);

/// A socket, and the text that its callers get in place of an offer, if any.
type ListeningSocket = (Uninherited<Owned>, Option<String>);

/// A link's file, and the peer's socket.
type FarSide = [Uninherited<OwnedFd>; 2];

/// What each peer is given besides a link.
pub struct Export {
    pub offer: Offer,
    pub region: Option<Arc<OwnedFd>>,
}

impl Export {
    pub fn link_only() -> Self {
        Self { offer: Offer::bare(Verdict::Link), region: None }
    }
}

/// Accepts peers until it is dropped. Those that it has accepted stay in the table.
pub struct Acceptor<S: Service> {
    pub state: Arc<AcceptorState<S>>,
    thread: Option<JoinHandle<()>>,
}

pub struct AcceptorState<S: Service> {
    peers: Arc<PeerTable<S>>,
    export: Export,
    liveness: (LivenessWord, OwnedFd),
    listeners: Mutex<Vec<Arc<ListeningSocket>>>,
    published: Mutex<Vec<Published>>,
    /// Peers on other hosts, each with the socket on which its offer is awaited.
    remote_peers: Mutex<Vec<(OwnedFd, Peer)>>,
    epoll: OwnedFd,
    is_stopping: AtomicBool,
}

impl<S: Service> Acceptor<S> {
    pub fn open(peers: &Arc<PeerTable<S>>, export: Export) -> Result<Self> {
        follow_switches();
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &peers.wake_fd, EventData::new_u64(WAKE_FD), EventFlags::IN | EventFlags::ET)?;
        let (peers, liveness, listeners) = (peers.clone(), LivenessWord::create()?, Mutex::default());
        let (published, remote_peers, is_stopping) = Default::default();
        let state =
            Arc::new(AcceptorState { peers, export, liveness, listeners, published, remote_peers, epoll, is_stopping });
        let (far, (started, has_started)) = (state.clone(), mpsc::channel::<()>());
        let thread = threads::spawn("tollfree-accept", move || {
            far.liveness.0.hold_during(|| {
                drop(started);
                far.serve();
            });
        })?;
        // Nothing is ever sent: dropping the sender says that the thread has started.
        let _ = tollfree_runtime::blocking(move || has_started.recv());
        Ok(Self { state, thread: Some(thread) })
    }

    /// Opens one that answers to a name.
    pub fn named(peers: &Arc<PeerTable<S>>, address: Address<'_>) -> Result<Self> {
        let name = names::take(&address)?;
        let acceptor = Self::open(peers, Export::link_only())?;
        acceptor.state.listen(name).map(|()| acceptor)
    }

    /// Makes importers' transfers fail from now on, while their departures are still noticed.
    pub fn close_liveness_word(&self) {
        self.state.liveness.0.close();
    }

    /// Whether this is the process that opened it, and not a forked child.
    pub fn is_creator(&self) -> bool {
        self.state.peers.is_creator()
    }
}

impl<S: Service> Drop for Acceptor<S> {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.is_creator() {
            // The thread does not exist here.
            return std::mem::forget(thread);
        }
        self.close_liveness_word();
        lock(&self.state.published).clear();
        // Relaxed: the eventfd orders it.
        self.state.is_stopping.store(true, Relaxed);
        self.state.peers.wake_acceptor();
        threads::join(thread);
        for listener in lock(&self.state.listeners).drain(..) {
            // A child that is being started may hold a copy, on which importers would be kept waiting.
            let _ = net::shutdown(&listener.0, net::Shutdown::Both);
        }
    }
}

impl<S: Service> AcceptorState<S> {
    /// Serves the peers that ask for `name`.
    pub fn listen(self: &Arc<Self>, name: Name) -> Result<()> {
        let mut listeners = lock(&self.listeners);
        for listener in name.listeners {
            epoll::add(&self.epoll, &listener.0, EventData::new_u64(LISTENER), EventFlags::IN)?;
            listeners.push(Arc::new(listener));
        }
        let state = self.clone();
        let published = directory::publish(name.service, name.name, move |socket, peer| {
            lock(&state.remote_peers).push((socket, peer));
            state.peers.wake_acceptor();
        });
        lock(&self.published).push(published);
        Ok(())
    }

    fn serve(&self) {
        let mut events = [MaybeUninit::uninit(); 16];
        let (mut is_flushing, mut pause) = (false, MILLI);
        loop {
            // The program's waiters may drain a wake-up for room, so this thread retries on a timer.
            is_flushing = is_flushing && !self.peers.flush();
            pause = if is_flushing { (pause + pause / 8).min(LONGEST_PAUSE) } else { MILLI };
            let timeout = is_flushing.then(|| clock::timespec(pause));
            // It can only be interrupted, as by a debugger.
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else { continue };
            for event in events {
                match { event.data }.u64() {
                    WAKE_FD if self.is_stopping.load(Relaxed) => return,
                    WAKE_FD => {
                        (is_flushing, pause) = (true, MILLI);
                        let remote_peers = std::mem::take(&mut *lock(&self.remote_peers));
                        remote_peers
                            .into_iter()
                            .for_each(|(socket, peer)| drop(self.make_offer_to(socket.as_fd(), peer)));
                    }
                    LISTENER => {
                        let listeners = lock(&self.listeners).clone();
                        listeners.iter().for_each(|listener| self.accept(listener));
                    }
                    number => self.peers.on_disconnect(number),
                }
            }
        }
    }

    fn accept(&self, (listener, text): &ListeningSocket) {
        match (unix::accept(listener), text) {
            // The peer has been told of any failure that it can still hear of.
            (Ok(socket), None) => drop(self.make_offer(socket.as_fd())),
            (Ok(socket), Some(text)) => drop(Linux.send(socket.raw(), text.as_bytes())),
            (Err(Errno::AGAIN), _) => {}
            (Err(_), _) => thread::sleep(ACCEPT_RETRY),
        }
    }

    /// Makes an offer to the far end of `socket`, or tells it why not. `WouldBlock` means that nothing was sent.
    pub fn make_offer(&self, socket: BorrowedFd<'_>) -> Result<()> {
        self.make_offer_to(socket, Peer::at(socket)?)
    }

    fn make_offer_to(&self, socket: BorrowedFd<'_>, mut peer: Peer) -> Result<()> {
        // Relaxed: it need only be unique.
        peer.number = NEXT_PEER.fetch_add(1, Relaxed);
        let refuse = |verdict, error| Offer::bare(verdict).send(socket, &[]).map_err(Error::from).and(Err(error));
        if !self.peers.allows(&peer) {
            return refuse(Verdict::Refused, Error::new(ErrorKind::PermissionDenied, "the rule refuses that peer"));
        }
        let (entry, [link, far_socket]) = match self.add_peer(peer) {
            Ok(added) => added,
            Err(error) => return refuse(Verdict::Full, error),
        };
        let mut files = vec![link.as_fd(), far_socket.as_fd(), self.liveness.1.as_fd()];
        files.extend(self.export.region.as_deref().map(OwnedFd::as_fd));
        let sent = Offer { peer_token: entry.peer_token, ..self.export.offer }.send(socket, &files);
        if let Err(error) = sent {
            entry.link.close();
            self.peers.on_disconnect(peer.number);
            return if error == Errno::AGAIN { Err(error.into()) } else { refuse(Verdict::Full, error.into()) };
        }
        Ok(())
    }

    fn add_peer(&self, peer: Peer) -> Result<(Arc<PeerEntry<S>>, FarSide)> {
        let (link, files) = Link::create()?;
        rank::label(&link);
        let (link, files) = (Uninherited::new(link), files.map(Uninherited::new));
        // A post has 63 bits for it, and zero is nobody.
        let peer_token = secret() >> 1 | 1;
        let entry = Arc::new(PeerEntry {
            link,
            peer,
            peer_token,
            wants_room: AtomicBool::new(false),
            state: Default::default(),
        });
        // Only a hang-up: wake-ups are for the program's own waiters.
        epoll::add(&self.epoll, &entry.link, EventData::new_u64(peer.number), EventFlags::RDHUP | EventFlags::ONESHOT)?;
        if self.peers.insert(&entry)? {
            return Ok((entry, files));
        }
        Err(Error::new(ErrorKind::QuotaExceeded, format!("there are {MAX_PEERS} peers already")))
    }
}
