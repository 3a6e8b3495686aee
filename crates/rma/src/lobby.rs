//! The peers of one region, listener or server.

use std::collections::VecDeque;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, geteuid, getpid};
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_shm::ring::Consumer;

use super::bell::{Bell, Links};
use super::fork::Uninherited;
use super::{Peer, lock};

/// How many peers one lobby holds.
pub const MOST: usize = 1024;

type Rule = Arc<dyn Fn(&Peer) -> bool + Send + Sync>;

/// What differs between regions, listeners and servers.
pub trait Desk: Sized + Send + Sync + 'static {
    /// What it keeps about each guest.
    type State: Default + Send + Sync;
    /// What a guest can leave behind for [`Lobby::scan`] to hand out.
    type Left: Send;

    /// Deals with a guest that hung up. A fault frees its seat, and `None` keeps that for a later scan.
    fn depart(&self, guest: &Guest<Self>, consumer: &mut Consumer, left: &mut VecDeque<Self::Left>) -> Option<Fault>;

    /// An upper bound on how many times a scan would now find something of this guest's.
    fn backlog(&self, guest: &Guest<Self>, consumer: &Consumer) -> usize;

    /// Hears why a guest lost its seat, even one that never joined its link.
    fn mourn(_guest: &Guest<Self>, _fault: Fault, _left: &mut VecDeque<Self::Left>) {}

    /// Closes a guest's link, as the lobby shuts.
    fn close(guest: &Guest<Self>) {
        guest.link.close();
    }

    /// Writes what waits for a guest that `wants_room`. Returns whether nothing waits any more.
    fn flush(_guest: &Guest<Self>, _bell: &Bell) -> bool {
        true
    }
}

pub struct Guest<D: Desk> {
    pub link: Uninherited<Link>,
    pub peer: Peer,
    /// What it writes in a post that it holds. No other guest can guess it.
    pub badge: u64,
    /// Whether something waits to be written to it. Call [`Lobby::want_room`] to set it.
    pub wants_room: AtomicBool,
    pub state: D::State,
}

pub struct Lobby<D: Desk> {
    pub desk: D,
    pub bell: Bell,
    /// Wakes the door's thread, which watches it by edge.
    pub buzzer: OwnedFd,
    home: Pid,
    rule: Mutex<Rule>,
    seats: Mutex<Seats<D>>,
}

struct Seats<D: Desk> {
    /// In the order of their numbers.
    taken: Vec<(Arc<Guest<D>>, Consumer)>,
    /// Where the next scan starts, so that a busy guest starves nobody.
    next: usize,
    left: VecDeque<D::Left>,
}

impl<D: Desk> Seats<D> {
    fn position(&self, number: u64) -> Option<usize> {
        self.taken.binary_search_by_key(&number, |(guest, _)| guest.peer.number).ok()
    }
}

/// The rule that holds until another is given.
pub fn same_user(peer: &Peer) -> bool {
    peer.user() == Some(geteuid().as_raw())
}

impl<D: Desk> Lobby<D> {
    pub fn new(desk: D, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Result<Arc<Self>> {
        let seats = Mutex::new(Seats { taken: Vec::new(), next: 0, left: VecDeque::new() });
        let (bell, buzzer) = (Bell::new()?, eventfd(0, EventfdFlags::CLOEXEC)?);
        Ok(Arc::new(Self { desk, bell, buzzer, home: getpid(), rule: Mutex::new(Arc::new(rule)), seats }))
    }

    /// Whether this is the process that made it, and not a forked child.
    pub fn is_home(&self) -> bool {
        getpid() == self.home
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

    pub fn buzz(&self) {
        // The counter cannot fill in a lifetime.
        let _ = rustix::io::write(&self.buzzer, &1_u64.to_ne_bytes());
    }

    /// Seats a guest. Returns whether there was room.
    pub fn admit(&self, guest: &Arc<Guest<D>>) -> Result<bool> {
        let mut seats = lock(&self.seats);
        if seats.taken.len() >= MOST {
            return Ok(false);
        }
        self.bell.add(&guest.link, guest.peer.number)?;
        self.bell.remote.switch_on_if(guest.peer.is_remote());
        let place = seats.taken.partition_point(|(other, _)| other.peer.number < guest.peer.number);
        seats.taken.insert(place, (guest.clone(), Consumer::default()));
        drop(seats);
        self.bell.stir();
        Ok(true)
    }

    /// Deals with a guest that hung up.
    pub fn see_off(&self, number: u64) {
        let mut seats = lock(&self.seats);
        let Some(index) = seats.position(number) else { return };
        let Seats { taken, left, .. } = &mut *seats;
        let (guest, consumer) = &mut taken[index];
        guest.link.note_hang_up();
        let fault = if guest.link.was_joined() { self.desk.depart(guest, consumer, left) } else { Some(Fault::Closed) };
        if let Some(fault) = fault {
            self.evict(&mut seats, index, fault);
        }
        drop(seats);
        self.bell.stir();
    }

    #[cold]
    fn evict(&self, seats: &mut Seats<D>, index: usize, fault: Fault) {
        let (guest, _) = seats.taken.remove(index);
        self.bell.remove(&guest.link);
        guest.link.close();
        D::mourn(&guest, fault, &mut seats.left);
    }

    /// Hands out what was left behind, or asks each guest in turn until one has something. A fault costs it its seat.
    #[inline]
    pub fn scan<T>(
        &self,
        mut ask: impl FnMut(&Arc<Guest<D>>, &mut Consumer) -> std::result::Result<Option<T>, Fault>,
    ) -> Option<std::result::Result<T, D::Left>> {
        let seats = &mut *lock(&self.seats);
        for _ in 0..seats.taken.len() {
            if !seats.left.is_empty() {
                break;
            }
            let index = if seats.next < seats.taken.len() { seats.next } else { 0 };
            let (guest, consumer) = &mut seats.taken[index];
            seats.next = index + 1;
            match ask(guest, consumer) {
                Ok(None) => {}
                Ok(Some(found)) => return Some(Ok(found)),
                Err(fault) => {
                    self.evict(seats, index, fault);
                    seats.next = index;
                }
            }
        }
        seats.left.pop_front().map(Err)
    }

    /// Waits until `take`, which scans, finds something. See [`Bell::receive`].
    #[inline]
    pub fn receive<T>(&self, mut take: impl FnMut() -> Option<T>) -> Result<T> {
        let backlog = || {
            let seats = lock(&self.seats);
            let pending = seats.taken.iter().map(|(guest, consumer)| self.desk.backlog(guest, consumer));
            seats.left.len() + pending.sum::<usize>()
        };
        self.bell.receive(self, backlog, |_| take())
    }

    /// Hands over the guest that came first, still connected.
    pub fn take_first(&self) -> Option<Arc<Guest<D>>> {
        let mut seats = lock(&self.seats);
        (!seats.taken.is_empty()).then(|| seats.taken.remove(0).0).inspect(|guest| self.bell.remove(&guest.link))
    }

    /// Whether the guest with this badge is still connected.
    pub fn is_present(&self, badge: u64) -> bool {
        lock(&self.seats).taken.iter().any(|(guest, _)| guest.badge == badge && !guest.link.has_hung_up())
    }

    /// Has this guest flushed, by the next scan or by the door's thread, until nothing waits for it.
    pub fn want_room(&self, guest: &Guest<D>) {
        // Relaxed, here and below: `stir` and the buzzer order it.
        if !guest.wants_room.swap(true, Relaxed) {
            self.bell.stir();
            self.buzz();
        }
    }

    /// Flushes every guest. Returns whether nothing waits any more.
    pub fn flush(&self) -> bool {
        let seats = lock(&self.seats);
        let waiting = seats.taken.iter().filter(|(guest, _)| guest.wants_room.load(Relaxed));
        waiting.filter(|(guest, _)| !D::flush(guest, &self.bell)).count() == 0
    }

    /// Closes every link. What has come can still be taken. Returns whether there were any.
    pub fn dismiss_all(&self) -> bool {
        let guests: Vec<_> = lock(&self.seats).taken.iter().map(|(guest, _)| guest.clone()).collect();
        for guest in &guests {
            D::close(guest);
            self.see_off(guest.peer.number);
        }
        !guests.is_empty()
    }
}

impl<D: Desk> Links for Lobby<D> {
    fn each(&self, _: Want, mut visit: impl FnMut(&Link, Want)) {
        for (guest, _) in &lock(&self.seats).taken {
            visit(&guest.link, if guest.wants_room.load(Relaxed) { Want::Room } else { Want::Bytes });
        }
    }

    fn find(&self, token: u64, visit: impl FnOnce(&Link)) {
        let seats = lock(&self.seats);
        seats.position(token).inspect(|&index| visit(&seats.taken[index].0.link));
    }
}
