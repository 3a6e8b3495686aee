//! The fibers of one thread that wait for promoted sockets.

use std::mem::{self, MaybeUninit};
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use slab::Slab;
use tollfree_fiber::{self as fiber, FiberId};
use tollfree_shm::channel::Watch;
use tollfree_shm::hot_set::{HotSet, Member, Scan};
use tollfree_shm::sleep::SleepToken;
use tollfree_socket::{Report, WaitRequest};
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::{Errno, Result};

use crate::epoll::control;

pub struct Parked {
    epoll: Rc<OwnedFd>,
    /// The doorbell of each wait, under its key in `rings`.
    keys: Slab<RawFd>,
    rings: HotSet<Entry>,
    /// By the number of the doorbell.
    connections: Vec<Connection>,
    /// When the rings were last looked at, and how many fibers the last look that found any woke.
    looked: Nanos,
    batch_size: usize,
    /// The sleep that the hot rings have been told of.
    announced: Option<SleepToken>,
}

/// One fiber's wait.
#[derive(Default)]
pub struct Entry {
    /// `None` once the fiber has been woken.
    waiting: Option<(FiberId, Watch<'static>)>,
    events: [u32; 2],
}

impl Member for Entry {
    #[inline]
    fn watch(&self) -> Option<Watch<'_>> {
        self.waiting.map(|(_, watch)| watch)
    }

    fn is_waiting(&self) -> bool {
        true
    }

    #[inline]
    fn is_pending(&self) -> bool {
        self.waiting.is_some() && self.events != [0; 2]
    }
}

/// A connection that is in the epoll set. The set watches by edge, and forgets it when its descriptors are closed.
#[derive(Default)]
struct Connection {
    /// Its key, and the number under which its socket was last added.
    added: Option<(u32, RawFd)>,
    /// What the kernel has reported of the socket and the doorbell while nobody waited.
    pending: [u32; 2],
    waits: Vec<usize>,
}

impl Parked {
    pub fn new() -> Result<Self> {
        let epoll = Rc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let (keys, rings, connections) = Default::default();
        Ok(Self { epoll, keys, rings, connections, looked: 0, batch_size: 1, announced: None })
    }

    pub fn epoll(&self) -> Rc<OwnedFd> {
        self.epoll.clone()
    }

    pub fn rings(&self) -> &HotSet<Entry> {
        &self.rings
    }

    pub fn announce(&mut self, token: SleepToken) {
        self.rings.announce(*self.announced.insert(token));
    }

    pub fn retract(&mut self) {
        self.announced.take().inspect(|&token| self.rings.retract(token));
    }

    /// Stops watching a wait's ring, and returns its fiber if that had not been woken.
    fn unwatch(&mut self, key: usize) -> Option<FiberId> {
        let (fiber, watch) = self.rings[key].waiting.take()?;
        self.announced.map(|token| watch.sleeper().retract(token));
        Some(fiber)
    }

    pub fn looked(&self) -> Nanos {
        self.looked
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Returns the wait's key.
    ///
    /// # Safety
    ///
    /// The wait must [leave](Self::leave) while the request's watch is still borrowed.
    pub unsafe fn join(&mut self, request: &WaitRequest<'_>, fiber: FiberId) -> Result<usize> {
        let (doorbell, id) = (request.doorbell as usize, request.key as u32);
        self.rings.reserve(self.keys.vacant_key())?;
        if self.connections.len() <= doorbell {
            self.connections.resize_with(doorbell + 1, Connection::default);
        }
        let connection = &mut self.connections[doorbell];
        if connection.added != Some((id, request.socket)) {
            for (side, number) in (0..).zip([request.socket, request.doorbell]) {
                let data = u64::from(id) << 32 | (doorbell as u64) << 1 | side;
                let interest = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
                match control(&self.epoll, libc::EPOLL_CTL_ADD, number, data, interest) {
                    // A socket that is promoted afresh is still there, under its earlier doorbell.
                    Err(Errno::EXIST) => control(&self.epoll, libc::EPOLL_CTL_MOD, number, data, interest)?,
                    added => added?,
                }
            }
            if connection.added.replace((id, request.socket)).is_some_and(|(earlier, _)| earlier != id) {
                connection.pending = [0; 2];
            }
        }
        // SAFETY: the caller answers for the lifetime.
        let watch = unsafe { mem::transmute::<Watch<'_>, Watch<'static>>(request.watch) };
        let key = self.keys.insert(request.doorbell);
        self.rings.replace(key, Entry { waiting: Some((fiber, watch)), events: mem::take(&mut connection.pending) });
        self.rings.heat(key);
        connection.waits.push(key);
        Ok(key)
    }

    /// Ends a wait, whether or not it was woken. Its ring is not touched again.
    pub fn leave(&mut self, key: usize) -> Report {
        self.unwatch(key);
        let events = self.rings.replace(key, Entry::default()).events;
        let others = &mut self.connections[self.keys.remove(key) as usize].waits;
        others.retain(|&other| other != key);
        // Those who joined after an edge missed it, and the doorbell stays readable until each of its sleepers has woken.
        for &other in others.iter().filter(|_| events[1] != 0) {
            self.rings[other].events[1] |= events[1];
            self.rings.heat(other);
        }
        Report { events, time: self.looked, batch_size: self.batch_size }
    }

    /// Wakes each fiber that has something new, after fetching the kernel's events if told to. Returns whether it woke any.
    pub fn wake_ready(&mut self, asks_kernel: bool) -> bool {
        if asks_kernel {
            self.fetch();
        }
        self.looked = clock::now();
        let (mut scan, mut woken) = (Scan::new(self.looked, true), 0);
        while let Some(key) = self.rings.next_ready(&mut scan) {
            self.unwatch(key).inspect(|&id| fiber::wake(id));
            woken += 1;
        }
        if woken > 0 {
            self.batch_size = woken;
        }
        woken > 0
    }

    fn fetch(&mut self) {
        const ROOM: usize = 128;
        let mut room = [MaybeUninit::uninit(); ROOM];
        while let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            for event in &*events {
                let (data, flags) = ({ event.data }.u64(), { event.flags }.bits());
                let (connection, side) = (&mut self.connections[data as u32 as usize >> 1], data as usize & 1);
                if connection.added.is_none_or(|(id, _)| id != (data >> 32) as u32) {
                    continue;
                }
                if connection.waits.is_empty() {
                    connection.pending[side] |= flags;
                }
                for &key in &connection.waits {
                    self.rings[key].events[side] |= flags;
                    self.rings.heat(key);
                }
            }
            if events.len() < ROOM {
                break;
            }
        }
    }
}
