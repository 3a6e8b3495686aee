//! The fibers of one client that wait for mapped sockets.
//!
//! A wait starts **hot**: its ring is looked at in every round. One that lasts goes **cold**: it asks for its own bell,
//! and costs nothing until that rings. So a round costs what is busy, not what is connected.

use std::mem::MaybeUninit;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};
use slab::Slab;
use tollfree_fiber::{self as fiber, FiberId};
use tollfree_mem::clock::{self, MILLI, Nanos};
use tollfree_mem::sleep::{self, Nap};
use tollfree_mem::wait::Peer;
use tollfree_socket::host::Vigil;
use tollfree_socket::{Watch, sys};

/// A wait goes cold after this long, or after this many naps, which cost about as much as a bell.
const HOT_TIME: Nanos = 30 * MILLI;
const HOT_NAPS: u8 = 64;
/// How many peers to consider when choosing whether to spin.
const SAMPLE: usize = 8;

pub struct Roll {
    set: Rc<OwnedFd>,
    waiters: Slab<Waiter>,
    hot: Vec<usize>,
    /// By the number of the bell.
    posts: Vec<Post>,
    /// When the rings were last looked at, and how many fibers the last look that found any woke.
    looked: Nanos,
    company: usize,
}

struct Waiter {
    watch: Watch,
    fiber: FiberId,
    bell: RawFd,
    /// When it was first looked at, or zero.
    since: Nanos,
    naps: u8,
    /// The nap that it has announced and not retracted.
    nap: Option<Nap>,
    /// Its place in `hot`.
    hot: Option<usize>,
    events: [u32; 2],
}

/// A connection that is in the epoll set. The set watches by edge, and forgets it when its descriptors are closed.
#[derive(Default)]
struct Post {
    /// The connection's key, and the number under which its socket was last added.
    holder: Option<(u32, RawFd)>,
    /// What the kernel has reported of the socket and the bell while nobody waited.
    pending: [u32; 2],
    waiters: Vec<usize>,
}

impl Roll {
    pub fn new() -> Result<Self> {
        let set = Rc::new(epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self { set, waiters: Slab::new(), hot: Vec::new(), posts: Vec::new(), looked: 0, company: 1 })
    }

    pub fn set(&self) -> Rc<OwnedFd> {
        self.set.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Returns the place to [`leave`](Self::leave).
    pub fn join(&mut self, vigil: &Vigil, fiber: FiberId) -> Result<usize> {
        let (bell, key) = (vigil.bell as usize, vigil.key as u32);
        if self.posts.len() <= bell {
            self.posts.resize_with(bell + 1, Post::default);
        }
        let post = &mut self.posts[bell];
        if post.holder != Some((key, vigil.socket)) {
            let wanted = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
            for (side, fd) in (0..).zip([vigil.socket, vigil.bell]) {
                let data = EventData::new_u64(u64::from(key) << 32 | (bell as u64) << 1 | side);
                match epoll::add(&self.set, sys::borrow(fd), data, wanted) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(error) => return Err(error),
                }
            }
            if post.holder.replace((key, vigil.socket)).is_some_and(|(earlier, _)| earlier != key) {
                post.pending = [0; 2];
            }
        }
        let (watch, hot, events) = (vigil.watch, Some(self.hot.len()), std::mem::take(&mut post.pending));
        let place =
            self.waiters.insert(Waiter { watch, fiber, bell: vigil.bell, since: 0, naps: 0, nap: None, hot, events });
        self.hot.push(place);
        post.waiters.push(place);
        Ok(place)
    }

    /// Ends a wait, whether or not it was called, and gives it its answer. Its ring is not touched again.
    pub fn leave(&mut self, place: usize, vigil: &mut Vigil) {
        self.cool(place);
        let waiter = self.waiters.remove(place);
        waiter.nap.map(|nap| waiter.watch.retract(nap));
        let others = &mut self.posts[waiter.bell as usize].waiters;
        others.retain(|&other| other != place);
        // Those who joined after an edge missed it, and the bell stays rung until each of its sleepers has woken.
        for &other in others.iter().filter(|_| waiter.events[1] != 0) {
            self.waiters[other].events[1] |= waiter.events[1];
            fiber::wake(self.waiters[other].fiber);
        }
        (vigil.events, vigil.ended, vigil.company) = (waiter.events, self.looked, self.company);
    }

    fn cool(&mut self, place: usize) {
        if let Some(position) = self.waiters[place].hot.take() {
            self.hot.swap_remove(position);
            if let Some(&moved) = self.hot.get(position) {
                self.waiters[moved].hot = Some(position);
            }
        }
    }

    /// Wakes each fiber that has news, after fetching the kernel's if told to `ask`. Returns whether it woke any.
    pub fn call(&mut self, ask: bool) -> bool {
        let mut woken = if ask { self.fetch() } else { 0 };
        self.looked = clock::now();
        // From the end, because cooling moves the last one.
        for position in (0..self.hot.len()).rev() {
            let waiter = &mut self.waiters[self.hot[position]];
            if waiter.since == 0 {
                waiter.since = self.looked;
            }
            let stale = waiter.naps >= HOT_NAPS || self.looked - waiter.since > HOT_TIME;
            if stale && !waiter.has_news() {
                waiter.watch.announce(Nap::ALWAYS);
                sleep::settle();
            }
            let news = waiter.has_news();
            if news {
                fiber::wake(waiter.fiber);
                woken += 1;
            }
            if news || stale {
                self.cool(self.hot[position]);
            }
        }
        if woken > 0 {
            self.company = woken;
        }
        woken > 0
    }

    /// Hands out the kernel's events. Returns how many cold waits they ended.
    fn fetch(&mut self) -> usize {
        const ROOM: usize = 128;
        let (mut room, mut woken) = ([MaybeUninit::uninit(); ROOM], 0);
        while let Ok((events, _)) = epoll::wait(&self.set, &mut room, Some(&Timespec::default())) {
            for event in &*events {
                let (data, flags) = ({ event.data }.u64(), { event.flags }.bits());
                let (key, side, post) =
                    ((data >> 32) as u32, data as usize & 1, &mut self.posts[data as u32 as usize >> 1]);
                if post.holder.is_none_or(|(own, _)| own != key) {
                    continue;
                }
                if post.waiters.is_empty() {
                    post.pending[side] |= flags;
                }
                for &place in &post.waiters {
                    let waiter = &mut self.waiters[place];
                    waiter.events[side] |= flags;
                    if waiter.hot.is_none() {
                        fiber::wake(waiter.fiber);
                        woken += 1;
                    }
                }
            }
            if events.len() < ROOM {
                break;
            }
        }
        woken
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.hot.iter().any(|&place| self.waiters[place].has_news())
    }

    /// The best that can be hoped of the peers that were waited for last.
    pub fn peer(&self, rung: bool) -> Peer {
        let recent = self.hot.iter().rev().map(|&place| &self.waiters[place]).filter(|waiter| waiter.naps < 4);
        recent.take(SAMPLE).map(|waiter| waiter.watch.peer(rung)).max().unwrap_or(Peer::Absent)
    }

    /// Asks every hot peer for a bell. The caller must then look for news once more.
    pub fn announce(&mut self, nap: Nap) {
        for &place in &self.hot {
            let waiter = &mut self.waiters[place];
            waiter.watch.announce(nap);
            waiter.nap = Some(nap);
        }
        sleep::settle();
    }

    pub fn retract(&mut self, nap: Nap) {
        for &place in &self.hot {
            let waiter = &mut self.waiters[place];
            if waiter.nap.take().is_some() {
                waiter.watch.retract(nap);
                waiter.naps = waiter.naps.saturating_add(1);
            }
        }
    }
}

impl Waiter {
    #[inline]
    fn has_news(&self) -> bool {
        self.events != [0; 2] || self.watch.poll()
    }
}
