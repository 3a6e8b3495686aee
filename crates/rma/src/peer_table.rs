//! The peers of one region, listener or server.

use std::collections::VecDeque;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, geteuid, getpid};
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_shm::ring::Consumer;

use crate::fork::Uninherited;
use crate::peer::{MAX_PEERS, Peer};
use crate::wait_set::{Links, WaitSet};

type Rule = Arc<dyn Fn(&Peer) -> bool + Send + Sync>;

/// What differs between regions, listeners and servers.
pub trait Service: Sized + Send + Sync + 'static {
    /// What it keeps about each peer.
    type State: Default + Send + Sync;
    /// What a peer can leave behind for [`PeerTable::scan`] to hand out.
    type Leftover: Send;

    /// Deals with a peer that hung up. A fault removes its entry, and `None` keeps the entry for a later scan.
    fn on_hang_up(
        &self,
        entry: &PeerEntry<Self>,
        consumer: &mut Consumer,
        left: &mut VecDeque<Self::Leftover>,
    ) -> Option<Fault>;

    /// An upper bound on how many times a scan would now find something of this peer's.
    fn backlog(&self, entry: &PeerEntry<Self>, consumer: &Consumer) -> usize;

    /// Hears why a peer was removed, even one that never joined its link.
    fn on_removed(_entry: &PeerEntry<Self>, _fault: Fault, _left: &mut VecDeque<Self::Leftover>) {}

    /// Closes a peer's link, as the service ends.
    fn close(entry: &PeerEntry<Self>) {
        entry.link.close();
    }

    /// Writes what waits for a peer that `wants_room`. Returns whether nothing waits any more.
    fn flush(_entry: &PeerEntry<Self>, _wait_set: &WaitSet) -> bool {
        true
    }
}

pub struct PeerEntry<S: Service> {
    pub link: Uninherited<Link>,
    pub peer: Peer,
    /// What it writes in a post that it holds. No other peer can guess it.
    pub peer_token: u64,
    /// Whether something waits to be written to it. Call [`PeerTable::want_room`] to set it.
    pub wants_room: AtomicBool,
    pub state: S::State,
}

pub struct PeerTable<S: Service> {
    pub service: S,
    pub wait_set: WaitSet,
    /// Wakes the acceptor's thread, which watches it by edge.
    pub wake_fd: OwnedFd,
    creator: Pid,
    rule: Mutex<Rule>,
    entries: Mutex<Entries<S>>,
}

struct Entries<S: Service> {
    /// In the order of their numbers.
    connected: Vec<(Arc<PeerEntry<S>>, Consumer)>,
    /// Where the next scan starts, so that a busy peer starves nobody.
    next: usize,
    left: VecDeque<S::Leftover>,
}

impl<S: Service> Entries<S> {
    fn position(&self, number: u64) -> Option<usize> {
        self.connected.binary_search_by_key(&number, |(entry, _)| entry.peer.number).ok()
    }
}

/// The rule that holds until another is given.
pub fn same_user(peer: &Peer) -> bool {
    peer.user() == Some(geteuid().as_raw())
}

impl<S: Service> PeerTable<S> {
    pub fn new(service: S, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Result<Arc<Self>> {
        let entries = Mutex::new(Entries { connected: Vec::new(), next: 0, left: VecDeque::new() });
        let (wait_set, wake_fd) = (WaitSet::new()?, eventfd(0, EventfdFlags::CLOEXEC)?);
        Ok(Arc::new(Self { service, wait_set, wake_fd, creator: getpid(), rule: Mutex::new(Arc::new(rule)), entries }))
    }

    /// Whether this is the process that made it, and not a forked child.
    pub fn is_creator(&self) -> bool {
        getpid() == self.creator
    }

    pub fn set_rule(&self, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) {
        // The program's code may run when the old one is dropped, so not under the lock.
        let _old = std::mem::replace(&mut *lock(&self.rule), Arc::new(rule));
    }

    /// Asks the rule, which is the program's code. One that panics has refused.
    pub fn allows(&self, peer: &Peer) -> bool {
        let rule = lock(&self.rule).clone();
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rule(peer))).unwrap_or(false)
    }

    pub fn wake_acceptor(&self) {
        // The counter cannot fill in a lifetime.
        let _ = rustix::io::write(&self.wake_fd, &1_u64.to_ne_bytes());
    }

    /// Adds a peer. Returns whether there was room.
    pub fn insert(&self, entry: &Arc<PeerEntry<S>>) -> Result<bool> {
        let mut entries = lock(&self.entries);
        if entries.connected.len() >= MAX_PEERS {
            return Ok(false);
        }
        self.wait_set.add(&entry.link, entry.peer.number)?;
        self.wait_set.poller.enable_if(entry.peer.is_remote());
        let place = entries.connected.partition_point(|(other, _)| other.peer.number < entry.peer.number);
        entries.connected.insert(place, (entry.clone(), Consumer::default()));
        drop(entries);
        self.wait_set.wake_all();
        Ok(true)
    }

    /// Deals with a peer that hung up.
    pub fn on_disconnect(&self, number: u64) {
        let mut entries = lock(&self.entries);
        let Some(index) = entries.position(number) else { return };
        let Entries { connected, left, .. } = &mut *entries;
        let (entry, consumer) = &mut connected[index];
        entry.link.note_hang_up();
        let fault =
            if entry.link.was_joined() { self.service.on_hang_up(entry, consumer, left) } else { Some(Fault::Closed) };
        if let Some(fault) = fault {
            self.remove_at(&mut entries, index, fault);
        }
        drop(entries);
        self.wait_set.wake_all();
    }

    #[cold]
    fn remove_at(&self, entries: &mut Entries<S>, index: usize, fault: Fault) {
        let (entry, _) = entries.connected.remove(index);
        self.wait_set.remove(&entry.link);
        entry.link.close();
        S::on_removed(&entry, fault, &mut entries.left);
    }

    /// Hands out what was left behind, or asks each peer in turn until one has something. A fault removes that peer.
    #[inline]
    pub fn scan<T>(
        &self,
        mut ask: impl FnMut(&Arc<PeerEntry<S>>, &mut Consumer) -> std::result::Result<Option<T>, Fault>,
    ) -> Option<std::result::Result<T, S::Leftover>> {
        let entries = &mut *lock(&self.entries);
        for _ in 0..entries.connected.len() {
            if !entries.left.is_empty() {
                break;
            }
            let index = if entries.next < entries.connected.len() { entries.next } else { 0 };
            let (entry, consumer) = &mut entries.connected[index];
            entries.next = index + 1;
            match ask(entry, consumer) {
                Ok(None) => {}
                Ok(Some(found)) => return Some(Ok(found)),
                Err(fault) => {
                    self.remove_at(entries, index, fault);
                    entries.next = index;
                }
            }
        }
        entries.left.pop_front().map(Err)
    }

    /// Waits until `take`, which scans, finds something. See [`WaitSet::receive`].
    #[inline]
    pub fn receive<T>(&self, mut take: impl FnMut() -> Option<T>) -> Result<T> {
        let backlog = || {
            let entries = lock(&self.entries);
            let pending = entries.connected.iter().map(|(entry, consumer)| self.service.backlog(entry, consumer));
            entries.left.len() + pending.sum::<usize>()
        };
        self.wait_set.receive(self, backlog, |_| take())
    }

    /// Hands over the peer that came first, still connected.
    pub fn take_first(&self) -> Option<Arc<PeerEntry<S>>> {
        let mut entries = lock(&self.entries);
        if entries.connected.is_empty() {
            return None;
        }
        let (entry, _) = entries.connected.remove(0);
        self.wait_set.remove(&entry.link);
        Some(entry)
    }

    /// Whether the peer with this token is still connected.
    pub fn is_present(&self, peer_token: u64) -> bool {
        lock(&self.entries)
            .connected
            .iter()
            .any(|(entry, _)| entry.peer_token == peer_token && !entry.link.has_hung_up())
    }

    /// Has this peer flushed, by the next scan or by the acceptor's thread, until nothing waits for it.
    pub fn want_room(&self, entry: &PeerEntry<S>) {
        // Relaxed, here and below: `wake_all` and the eventfd order it.
        if !entry.wants_room.swap(true, Relaxed) {
            self.wait_set.wake_all();
            self.wake_acceptor();
        }
    }

    /// Flushes every peer. Returns whether nothing waits any more.
    pub fn flush(&self) -> bool {
        let entries = lock(&self.entries);
        let waiting = entries.connected.iter().filter(|(entry, _)| entry.wants_room.load(Relaxed));
        waiting.filter(|(entry, _)| !S::flush(entry, &self.wait_set)).count() == 0
    }

    /// Closes every link. What has come can still be taken. Returns whether there were any.
    pub fn close_all(&self) -> bool {
        let entries: Vec<_> = lock(&self.entries).connected.iter().map(|(entry, _)| entry.clone()).collect();
        for entry in &entries {
            S::close(entry);
            self.on_disconnect(entry.peer.number);
        }
        !entries.is_empty()
    }
}

impl<S: Service> Links for PeerTable<S> {
    fn each(&self, _: Want, mut visit: impl FnMut(&Link, Want)) {
        for (entry, _) in &lock(&self.entries).connected {
            visit(&entry.link, if entry.wants_room.load(Relaxed) { Want::Room } else { Want::Bytes });
        }
    }

    fn find(&self, token: u64, visit: impl FnOnce(&Link)) {
        let entries = lock(&self.entries);
        if let Some(index) = entries.position(token) {
            visit(&entries.connected[index].0.link);
        }
    }
}
