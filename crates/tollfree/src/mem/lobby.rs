//! The peers of one region, listener or server.

use std::collections::VecDeque;
use std::io::Result;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::process::geteuid;
use tollfree_mem::link::{Fault, Link, Want};
use tollfree_mem::ring::Consumer;

use super::bell::{Bell, Links};
use super::peer::Lost;
use super::{Peer, Service, lock};

/// How many peers one lobby holds, and how many unreported losses.
pub const MOST: usize = 1024;

type Rule = Arc<dyn Fn(&Peer) -> bool + Send + Sync>;

/// A peer, and what its service keeps about it.
pub struct Guest<S> {
    pub link: Link,
    pub peer: Peer,
    /// Whether something waits to be written to it. Stir the bell after setting this.
    pub wants_room: AtomicBool,
    pub state: S,
}

pub struct Lobby<S> {
    pub bell: Bell,
    service: Service,
    rule: Mutex<Option<Rule>>,
    seats: Mutex<Seats<S>>,
}

struct Seats<S> {
    /// In the order of their numbers.
    taken: Vec<(Arc<Guest<S>>, Consumer)>,
    /// Where the next scan starts, so that a busy guest starves nobody.
    next: usize,
    lost: VecDeque<Lost>,
}

impl<S> Seats<S> {
    fn position(&self, number: u64) -> Option<usize> {
        self.taken.binary_search_by_key(&number, |(guest, _)| guest.peer.number).ok()
    }
}

impl<S> Lobby<S> {
    pub fn new(service: Service) -> Result<Arc<Self>> {
        let seats = Mutex::new(Seats { taken: Vec::new(), next: 0, lost: VecDeque::new() });
        Ok(Arc::new(Self { bell: Bell::new()?, service, rule: Mutex::default(), seats }))
    }

    pub fn set_rule(&self, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) {
        let _old = lock(&self.rule).replace(Arc::new(rule));
    }

    /// Asks the rule, which is the program's code. One that panics has refused.
    pub fn allows(&self, peer: &Peer) -> bool {
        let Some(rule) = lock(&self.rule).clone() else { return peer.user() == Some(geteuid().as_raw()) };
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rule(peer))).unwrap_or(false)
    }

    /// Seats a guest. Returns whether there was room.
    pub fn admit(&self, guest: &Arc<Guest<S>>) -> Result<bool> {
        let mut seats = lock(&self.seats);
        if seats.taken.len() >= MOST {
            return Ok(false);
        }
        self.bell.add(&guest.link, guest.peer.number)?;
        let place = seats.taken.partition_point(|(other, _)| other.peer.number < guest.peer.number);
        seats.taken.insert(place, (guest.clone(), Consumer::default()));
        drop(seats);
        self.bell.stir();
        Ok(true)
    }

    /// Deals with a guest that hung up. It keeps its seat while something that it sent is still to be taken.
    pub fn see_off(&self, number: u64) {
        let mut seats = lock(&self.seats);
        let Some(index) = seats.position(number) else { return };
        let (guest, consumer) = &seats.taken[index];
        guest.link.note_hang_up();
        let fault = match guest.link.unread(consumer) {
            _ if self.service == Service::Stream && guest.link.was_joined() => None,
            Ok((unread, fault)) => fault.filter(|_| unread.size() == 0),
            Err(fault) => Some(fault),
        };
        if let Some(fault) = fault {
            self.evict(&mut seats, index, fault);
        }
        drop(seats);
        self.bell.stir();
    }

    #[cold]
    fn evict(&self, seats: &mut Seats<S>, index: usize, fault: Fault) {
        let (guest, _) = seats.taken.remove(index);
        self.bell.remove(&guest.link);
        guest.link.close();
        if self.service == Service::Region && fault != Fault::Closed && guest.link.was_joined() {
            if seats.lost.len() == MOST {
                seats.lost.pop_front();
            }
            seats.lost.push_back(Lost(guest.peer, fault));
        }
    }

    /// Asks each guest in turn until one has something. A guest that gives a fault loses its seat.
    #[inline]
    pub fn scan<T>(
        &self,
        mut ask: impl FnMut(&Arc<Guest<S>>, &mut Consumer) -> std::result::Result<Option<T>, Fault>,
    ) -> Option<std::result::Result<T, Lost>> {
        let seats = &mut *lock(&self.seats);
        for _ in 0..seats.taken.len() {
            if !seats.lost.is_empty() {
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
        seats.lost.pop_front().map(Err)
    }

    /// Hands over the guest that came first, still connected.
    pub fn take_first(&self) -> Option<Arc<Guest<S>>> {
        let mut seats = lock(&self.seats);
        (!seats.taken.is_empty()).then(|| seats.taken.remove(0).0).inspect(|guest| self.bell.remove(&guest.link))
    }

    /// Whether this guest is still connected.
    pub fn is_present(&self, number: u64) -> bool {
        let seats = lock(&self.seats);
        seats.position(number).is_some_and(|index| !seats.taken[index].0.link.has_hung_up())
    }

    /// Closes every link. What has come can still be taken. Returns whether there were any.
    pub fn dismiss_all(&self) -> bool {
        let guests: Vec<_> = lock(&self.seats).taken.iter().map(|(guest, _)| guest.clone()).collect();
        for guest in &guests {
            guest.link.close();
            self.see_off(guest.peer.number);
        }
        !guests.is_empty()
    }
}

impl<S> Links for Lobby<S> {
    fn each(&self, _: Want, mut visit: impl FnMut(&Link, Want)) {
        for (guest, _) in &lock(&self.seats).taken {
            // Relaxed: `Bell::stir` orders it.
            visit(&guest.link, if guest.wants_room.load(Relaxed) { Want::Room } else { Want::Bytes });
        }
    }

    fn find(&self, token: u64, visit: impl FnOnce(&Link)) {
        let seats = lock(&self.seats);
        seats.position(token).inspect(|&index| visit(&seats.taken[index].0.link));
    }
}
