//! All that the two processes of one schedule share.

#![allow(unsafe_code)] // Both ends view one mapping as a channel.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tollfree_shm::channel::FILE_SIZE;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::ring::{CAPACITY, State};
use tollfree_socket::layout::Channel;
use tollfree_sys::fd::Owned;

use crate::coverage::Coverage;
use crate::kernel::Sockets;
use crate::oracle::{Moment, Oracle};
use crate::random::Random;
use crate::schedule::Schedule;
use crate::scheduler::Scheduler;

/// A channel's file and its mapping. One serves many schedules, since faulting pages in would take most of their time.
pub struct Memory(Mapping, pub Owned);

impl Memory {
    pub fn new() -> Self {
        let (mapping, file) = Mapping::create(c"simulation", FILE_SIZE).unwrap();
        Self(mapping, file)
    }
}

pub struct World {
    pub schedule: Schedule,
    pub scheduler: Rc<Scheduler>,
    pub sockets: RefCell<Sockets>,
    pub oracle: RefCell<Oracle>,
    pub coverage: Coverage,
    pub memory: Rc<Memory>,
    /// Whether each end has begun the handshake.
    pub has_begun: [Cell<bool>; 2],
    /// Whether one of them has finished it.
    pub is_offered: Cell<bool>,
}

impl World {
    pub fn new(seed: u64, schedule: impl FnOnce(&Random) -> Schedule, memory: Rc<Memory>, is_traced: bool) -> Self {
        memory.0.window().write(&[0; FILE_SIZE - 2 * CAPACITY]);
        let random = Random::new(seed);
        let schedule = schedule(&random);
        Self {
            scheduler: Rc::new(Scheduler::new(random, is_traced)),
            sockets: RefCell::new(Sockets::new(schedule.kind, schedule.capacity, schedule.latency > 0)),
            oracle: RefCell::new(Oracle { kind: schedule.kind, ends: Default::default() }),
            coverage: Coverage::default(),
            memory,
            has_begun: Default::default(),
            is_offered: Cell::new(false),
            schedule,
        }
    }

    /// # Safety
    ///
    /// The channel must not be used once the world is dropped.
    pub unsafe fn channel(&self, end: usize) -> Channel {
        // SAFETY: the mapping has a channel's size, serves as nothing else, and lasts as long as the world.
        unsafe { Channel::at(self.memory.0.as_ptr(), end) }
    }

    /// The tail and the tag of an end's outgoing ring.
    pub fn ring(&self, end: usize) -> State {
        // SAFETY: the channel ends with this statement.
        unsafe { self.channel(end) }.own().ring.state()
    }

    /// The head of that ring.
    pub fn head(&self, end: usize) -> u32 {
        // SAFETY: the channel ends with this statement.
        unsafe { self.channel(end) }.own().ring.head_hint()
    }

    /// An end's incoming stream as it is now.
    pub fn moment(&self, end: usize) -> Moment {
        let (sockets, oracle) = (self.sockets.borrow(), self.oracle.borrow());
        Moment {
            time: self.scheduler.now(),
            written: oracle.ends[end ^ 1].written,
            read: oracle.ends[end].read,
            settled: sockets.is_settled(end ^ 1).then_some(sockets.late_sends[end ^ 1]),
            has_shut_writing: oracle.ends[end].has_shut_writing,
        }
    }

    /// Has the kernel close an end's socket.
    pub fn close(&self, end: usize) {
        let mut sockets = self.sockets.borrow_mut();
        if !sockets.all[end].is_closed {
            self.oracle.borrow_mut().close(end, self.scheduler.now(), sockets.is_settled(end ^ 1));
            sockets.close(end);
        }
    }
}
