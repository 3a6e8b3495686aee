//! The thread that lets peers in and sees them off, so that the program need take no part. It also owns the beacon.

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
use tollfree_rma_protocol::beacon::Beacon;
use tollfree_rma_protocol::link::Link;
use tollfree_rma_protocol::offer::{Offer, Verdict};
use tollfree_sys::clock::{self, MILLI, Nanos};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux, unix};

use super::address::Name;
use super::fork::Uninherited;
use super::lobby::{Desk, Guest, Lobby, MOST};
use super::{Address, Peer, lock, remote, secret};
use crate::switches::follow_switches;

/// The tokens of the buzzer and of every listener. All others are guests' numbers.
const BUZZ: u64 = u64::MAX;
const KNOCK: u64 = 0;
/// How long to leave a listener alone when there is no descriptor to accept with.
const RESPITE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Nanos = 20 * MILLI;

static NEXT_GUEST: AtomicU64 = AtomicU64::new(1);

/// A socket, and the text that its callers get in place of an offer, if any.
type Listener = (Uninherited<Owned>, Option<String>);

/// A link's file, and the peer's socket.
type FarSide = [Uninherited<OwnedFd>; 2];

/// What each guest is given besides a link.
pub struct Wares {
    pub offer: Offer,
    pub region: Option<Arc<OwnedFd>>,
}

impl Wares {
    pub fn link_only() -> Self {
        Self { offer: Offer::bare(Verdict::Link), region: None }
    }
}

/// Open until it is dropped. The lobby's guests stay.
pub struct Door<D: Desk> {
    pub porter: Arc<Porter<D>>,
    thread: Option<JoinHandle<()>>,
}

pub struct Porter<D: Desk> {
    lobby: Arc<Lobby<D>>,
    wares: Wares,
    beacon: (Beacon, OwnedFd),
    listeners: Mutex<Vec<Arc<Listener>>>,
    listings: Mutex<Vec<remote::Listing>>,
    /// Peers on other hosts, each with the socket on which its offer is awaited.
    visitors: Mutex<Vec<(OwnedFd, Peer)>>,
    set: OwnedFd,
    is_stopping: AtomicBool,
}

impl<D: Desk> Door<D> {
    pub fn open(lobby: &Arc<Lobby<D>>, wares: Wares) -> Result<Self> {
        follow_switches();
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&set, &lobby.buzzer, EventData::new_u64(BUZZ), EventFlags::IN | EventFlags::ET)?;
        let (lobby, beacon, listeners) = (lobby.clone(), Beacon::create()?, Mutex::default());
        let (listings, visitors, is_stopping) = Default::default();
        let porter = Arc::new(Porter { lobby, wares, beacon, listeners, listings, visitors, set, is_stopping });
        let (far, (lit, is_lit)) = (porter.clone(), mpsc::channel::<()>());
        let thread = spawn("tollfree-door", move || {
            far.beacon.0.keep_lit(|| {
                drop(lit);
                far.serve();
            });
        })?;
        // Nothing is ever sent: the channel's end is the news.
        let _ = tollfree_runtime::blocking(move || is_lit.recv());
        Ok(Self { porter, thread: Some(thread) })
    }

    /// Opens one that answers to a name.
    pub fn named(lobby: &Arc<Lobby<D>>, address: Address<'_>) -> Result<Self> {
        let name = address.take()?;
        let door = Self::open(lobby, Wares::link_only())?;
        door.porter.answer(name).map(|()| door)
    }

    /// Makes importers' transfers fail from now on, while their departures are still noticed.
    pub fn put_out_beacon(&self) {
        self.porter.beacon.0.put_out();
    }

    /// Whether this is the process that opened it, and not a forked child.
    pub fn is_home(&self) -> bool {
        self.porter.lobby.is_home()
    }
}

impl<D: Desk> Drop for Door<D> {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.is_home() {
            // The thread does not exist here.
            return std::mem::forget(thread);
        }
        self.put_out_beacon();
        lock(&self.porter.listings).clear();
        // Relaxed: the buzzer orders it.
        self.porter.is_stopping.store(true, Relaxed);
        self.porter.lobby.buzz();
        join(thread);
        for listener in lock(&self.porter.listeners).drain(..) {
            // A child that is being started may hold a copy, on which importers would be kept waiting.
            let _ = net::shutdown(&listener.0, net::Shutdown::Both);
        }
    }
}

impl<D: Desk> Porter<D> {
    /// Serves the peers that ask for `name`.
    pub fn answer(self: &Arc<Self>, name: Name) -> Result<()> {
        let mut listeners = lock(&self.listeners);
        for listener in name.listeners {
            epoll::add(&self.set, &listener.0, EventData::new_u64(KNOCK), EventFlags::IN)?;
            listeners.push(Arc::new(listener));
        }
        let porter = self.clone();
        name.listing.publish(move |socket, peer| {
            lock(&porter.visitors).push((socket, peer));
            porter.lobby.buzz();
        });
        lock(&self.listings).push(name.listing);
        Ok(())
    }

    fn serve(&self) {
        let mut events = [MaybeUninit::uninit(); 16];
        let (mut is_flushing, mut pause) = (false, MILLI);
        loop {
            // A ring for room may be emptied by one of the program's waiters, so this thread goes by a timer.
            is_flushing = is_flushing && !self.lobby.flush();
            pause = if is_flushing { (pause + pause / 8).min(LONGEST_PAUSE) } else { MILLI };
            let timeout = is_flushing.then(|| clock::timespec(pause));
            // It can only be interrupted, as by a debugger.
            let Ok((events, _)) = epoll::wait(&self.set, &mut events, timeout.as_ref()) else { continue };
            for event in events {
                match { event.data }.u64() {
                    BUZZ if self.is_stopping.load(Relaxed) => return,
                    BUZZ => {
                        (is_flushing, pause) = (true, MILLI);
                        let visitors = std::mem::take(&mut *lock(&self.visitors));
                        visitors.into_iter().for_each(|(socket, peer)| drop(self.greet_as(socket.as_fd(), peer)));
                    }
                    KNOCK => {
                        let listeners = lock(&self.listeners).clone();
                        listeners.iter().for_each(|listener| self.accept(listener));
                    }
                    guest => self.lobby.see_off(guest),
                }
            }
        }
    }

    fn accept(&self, (listener, text): &Listener) {
        match (unix::accept(listener), text) {
            // The peer has been told of any failure that it can still hear of.
            (Ok(socket), None) => drop(self.greet(socket.as_fd())),
            (Ok(socket), Some(text)) => drop(Linux.send(socket.raw(), text.as_bytes())),
            (Err(Errno::AGAIN), _) => {}
            (Err(_), _) => thread::sleep(RESPITE),
        }
    }

    /// Makes an offer to the far end of `socket`, or tells it why not. `WouldBlock` means that nothing was sent.
    pub fn greet(&self, socket: BorrowedFd<'_>) -> Result<()> {
        self.greet_as(socket, Peer::at(socket)?)
    }

    fn greet_as(&self, socket: BorrowedFd<'_>, mut peer: Peer) -> Result<()> {
        // Relaxed: it need only be unique.
        peer.number = NEXT_GUEST.fetch_add(1, Relaxed);
        let refuse = |verdict, error| Offer::bare(verdict).send(socket, &[]).map_err(Error::from).and(Err(error));
        if !self.lobby.allows(&peer) {
            return refuse(Verdict::Refused, Error::new(ErrorKind::PermissionDenied, "the rule refuses that peer"));
        }
        let (guest, [link, far_socket]) = match self.seat(peer) {
            Ok(seated) => seated,
            Err(error) => return refuse(Verdict::Full, error),
        };
        let mut files = vec![link.as_fd(), far_socket.as_fd(), self.beacon.1.as_fd()];
        files.extend(self.wares.region.as_deref().map(OwnedFd::as_fd));
        let sent = Offer { badge: guest.badge, ..self.wares.offer }.send(socket, &files);
        if let Err(error) = sent {
            guest.link.close();
            self.lobby.see_off(peer.number);
            return if error == Errno::AGAIN { Err(error.into()) } else { refuse(Verdict::Full, error.into()) };
        }
        Ok(())
    }

    fn seat(&self, peer: Peer) -> Result<(Arc<Guest<D>>, FarSide)> {
        let (link, files) = Link::create()?;
        let (link, files) = (Uninherited::new(link), files.map(Uninherited::new));
        // A post has 63 bits for it, and zero is nobody.
        let badge = secret() >> 1 | 1;
        let guest =
            Arc::new(Guest { link, peer, badge, wants_room: AtomicBool::new(false), state: Default::default() });
        // Only a hang-up: the rings of the bell are for the program's own waiters.
        epoll::add(&self.set, &guest.link, EventData::new_u64(peer.number), EventFlags::RDHUP | EventFlags::ONESHOT)?;
        if self.lobby.admit(&guest)? {
            return Ok((guest, files));
        }
        Err(Error::new(ErrorKind::QuotaExceeded, format!("there are {MOST} peers already")))
    }
}

/// Starts a thread that takes none of the program's signals but those that it causes itself.
#[allow(unsafe_code)] // std cannot mask signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The new thread inherits the mask, and this one gets its own back.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS, libc::SIGTRAP] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

/// Waits for a thread that has been told to end, unless it is the caller.
pub fn join(thread: Option<JoinHandle<()>>) {
    if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
        // Panics in the program's code were caught where it was called.
        let _ = tollfree_runtime::blocking(|| thread.join());
    }
}
