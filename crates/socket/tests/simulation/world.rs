//! All that the processes of one schedule share.

#![allow(unsafe_code)] // Several processes view one mapping as a channel.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tollfree_shm::channel::FILE_SIZE;
use tollfree_shm::mapping::Mapping;
use tollfree_socket::doorbell::Doorbell;
use tollfree_socket::layout::{Channel, Half, flags};
use tollfree_socket::order::Claim;
use tollfree_sys::fd::Owned;

use crate::coverage::Coverage;
use crate::gateways::Gateways;
use crate::kernel::Sockets;
use crate::locks::Locks;
use crate::oracle::{Moment, Oracle};
use crate::process::Process;
use crate::random::Random;
use crate::schedule::Schedule;
use crate::scheduler::Scheduler;

/// A process's table of doorbells.
pub type Doorbells = [Doorbell; 4];

/// Memory that serves many schedules, since faulting pages in would take most of their time.
pub struct Memory {
    /// Channels' files and their mappings.
    files: RefCell<Vec<(Mapping, Owned)>>,
    /// For each end, the table of whichever holder ran last. Relatives by `fork` must find theirs at one address.
    pub doorbells: &'static [Doorbells; 2],
}

impl Memory {
    pub fn new() -> Self {
        Self { files: RefCell::default(), doorbells: Box::leak(Box::default()) }
    }
}

/// The channel of one handshake.
pub struct Promotion {
    /// As end 0 sees it.
    channel: Channel,
    /// The end that has side 0.
    caller: usize,
    /// The head of each end's outgoing ring, as the oracle knows it.
    pub heads: [u32; 2],
    /// Whether the socket had changed hands at either end by then.
    pub follows_hand_over: bool,
    /// Between hosts, the one end that has it. Its gateway plays the other.
    only_for: Option<usize>,
}

impl Promotion {
    /// Whether an end's programs have it.
    pub fn is_of(&self, end: usize) -> bool {
        self.only_for.is_none_or(|only| only == end)
    }

    /// An end's outgoing direction.
    pub fn half(&self, end: usize) -> &Half {
        if end == 0 { self.channel.own() } else { self.channel.peer() }
    }
}

/// A process that listens for the other end, and the promotion that it has been offered.
#[derive(Clone, Copy)]
pub struct Listener {
    pub process: usize,
    pub end: usize,
    pub offer: Option<usize>,
}

pub struct World {
    pub schedule: Schedule,
    pub scheduler: Rc<Scheduler>,
    pub sockets: RefCell<Sockets>,
    pub locks: [RefCell<Locks>; 2],
    pub oracle: RefCell<Oracle>,
    pub coverage: Coverage,
    pub memory: Rc<Memory>,
    pub promotions: RefCell<Vec<Promotion>>,
    pub gateways: Gateways,
    pub listener: Cell<Option<Listener>>,
    /// Every process that has started. Each refers to the world, so this is emptied when the schedule ends.
    pub processes: RefCell<Vec<Rc<Process>>>,
    /// For each end, the process whose doorbells are in memory.
    pub resident: [Cell<usize>; 2],
    /// An end's holders write one at a time, so that the stream has one order.
    pub is_writing: [Cell<bool>; 2],
    /// The end has lost a holder that the schedule may need in order to finish.
    pub is_orphaned: [Cell<bool>; 2],
    /// How many system calls have discarded repeats at each end, while the other holders had to wait.
    pub discardings: [Cell<usize>; 2],
    /// Which process has which of the model's sockets open.
    open: RefCell<Vec<(usize, usize)>>,
}

impl World {
    pub fn new(seed: u64, schedule: impl FnOnce(&Random) -> Schedule, memory: Rc<Memory>, is_traced: bool) -> Self {
        memory.doorbells.as_flattened().iter().for_each(|doorbell| while doorbell.is_used() && !doorbell.release() {});
        let random = Random::new(seed);
        let schedule = schedule(&random);
        Self {
            scheduler: Rc::new(Scheduler::new(random, is_traced)),
            sockets: RefCell::new(Sockets::new(schedule.kind, schedule.capacity, schedule.latency > 0)),
            locks: Default::default(),
            oracle: RefCell::new(Oracle::new(schedule.kind)),
            coverage: Coverage::default(),
            memory,
            promotions: RefCell::default(),
            gateways: Gateways::default(),
            listener: Cell::new(None),
            processes: RefCell::default(),
            resident: [0, 1].map(Cell::new),
            is_writing: Default::default(),
            is_orphaned: Default::default(),
            discardings: Default::default(),
            open: RefCell::default(),
            schedule,
        }
    }

    /// Makes a channel and its doorbell. Returns the promotion's number.
    pub fn add_promotion(&self, caller: usize) -> usize {
        let number = self.promotions.borrow().len();
        if self.memory.files.borrow().len() == number {
            self.memory.files.borrow_mut().push(Mapping::create(c"simulation", FILE_SIZE).unwrap());
        }
        self.memory.files.borrow()[number].0.window().write(&[0; 2 * size_of::<Half>()]);
        self.sockets.borrow_mut().add_doorbell();
        // SAFETY: the world keeps the channel.
        let (channel, follows_hand_over) = (unsafe { self.channel(number, caller) }, self.processes.borrow().len() > 2);
        self.promotions.borrow_mut().push(Promotion {
            channel,
            caller,
            heads: [0; 2],
            follows_hand_over,
            only_for: None,
        });
        number
    }

    /// The same, for a channel between an end and its gateway.
    pub fn add_remote_promotion(&self, end: usize) -> usize {
        let number = self.add_promotion(end ^ 1);
        self.promotions.borrow_mut()[number].only_for = Some(end);
        number
    }

    pub fn gateway_channel(&self, promotion: usize) -> Channel {
        // SAFETY: it goes to the gateways, which are part of the world.
        unsafe { self.channel(promotion, 0) }
    }

    /// Call this after a gateway's step, which reads no byte of a program's.
    pub fn forget_head_moves(&self) {
        for promotion in self.promotions.borrow_mut().iter_mut() {
            promotion.heads = [0, 1].map(|end| promotion.half(end).ring.head().position());
        }
    }

    /// Whether both ends are.
    pub fn is_closed(&self) -> bool {
        self.sockets.borrow().all[..2].iter().all(|socket| socket.is_closed)
    }

    /// # Safety
    ///
    /// The channel must not be used once the world is dropped.
    pub unsafe fn channel(&self, promotion: usize, side: usize) -> Channel {
        // SAFETY: the mapping has a channel's size, serves as nothing else, and lasts as long as the world.
        unsafe { Channel::at(self.memory.files.borrow()[promotion].0.as_ptr(), side) }
    }

    pub fn side(&self, promotion: usize, end: usize) -> usize {
        self.promotions.borrow()[promotion].caller ^ end
    }

    pub fn file(&self, promotion: usize) -> Owned {
        rustix::io::dup(&self.memory.files.borrow()[promotion].1).unwrap().into()
    }

    /// How many bytes an end has put into rings.
    pub fn ring_bytes(&self, end: usize) -> usize {
        self.promotions
            .borrow()
            .iter()
            .filter(|it| it.is_of(end))
            .map(|it| it.half(end).ring.state().tail() as usize)
            .sum()
    }

    /// Whether all that an end has put into rings is in the other's, and the gateways still follow the reading.
    fn has_mirrored(&self, end: usize) -> bool {
        let promotions = self.promotions.borrow();
        let far = || promotions.iter().filter(|it| it.only_for == Some(end ^ 1));
        let arrived: usize = far().map(|it| it.half(end).ring.state().tail() as usize).sum();
        // A known gap: a writer that has sent its bytes again does not learn that the reader keeps to the ring's.
        let is_followed = far().next_back().is_none_or(|it| !it.half(end ^ 1).has_declared(flags::DONE))
            && !self.oracle.borrow().ends[end ^ 1].has_asked;
        self.schedule.gateways.is_none() || (arrived == self.ring_bytes(end) && is_followed)
    }

    /// Whether an end's latest outgoing ring is open.
    pub fn is_ring_open(&self, end: usize) -> bool {
        self.promotions
            .borrow()
            .iter()
            .rfind(|it| it.is_of(end))
            .is_some_and(|it| it.half(end).ring.state().tag() & 1 == 1)
    }

    /// The claim on each of an end's incoming rings.
    pub fn claims(&self, end: usize) -> Vec<Claim> {
        self.promotions
            .borrow()
            .iter()
            .filter(|it| it.is_of(end))
            .map(|it| Claim::of(it.half(end ^ 1).ring.head()))
            .collect()
    }

    /// Whether one of several holders of an end is discarding repeats.
    pub fn is_discarding(&self, end: usize) -> bool {
        self.claims(end).iter().any(|claim| matches!(claim, Claim::Discarding(_)))
    }

    /// The processes that hold an end's socket.
    pub fn holders(&self, end: usize) -> Vec<Rc<Process>> {
        self.processes.borrow().iter().filter(|it| self.has_open(it.id, end)).cloned().collect()
    }

    /// An end's incoming stream as it is now.
    pub fn moment(&self, end: usize) -> Moment {
        let (sockets, oracle) = (self.sockets.borrow(), self.oracle.borrow());
        Moment {
            time: self.scheduler.now(),
            written: oracle.ends[end ^ 1].written,
            read: oracle.ends[end].read,
            surely_read: oracle.surely_read(end),
            // A known gap: while one holder discards repeats, the others cannot read what follows them.
            settled: (self.gateways.settled(self).filter(|_| sockets.is_settled(end ^ 1) && !self.is_discarding(end)))
                .map(|moves| moves + sockets.late_sends[end ^ 1] + self.discardings[end].get()),
            has_shut_writing: oracle.ends[end].has_shut_writing,
        }
    }

    pub fn open(&self, process: usize, socket: usize) {
        self.open.borrow_mut().push((process, socket));
    }

    pub fn has_open(&self, process: usize, socket: usize) -> bool {
        self.open.borrow().contains(&(process, socket))
    }

    /// The sockets that a process has open.
    pub fn sockets_of(&self, process: usize) -> Vec<usize> {
        self.open.borrow().iter().filter(|it| it.0 == process).map(|it| it.1).collect()
    }

    /// Closes a process's copy of a socket, and the socket itself if that was the last.
    pub fn close(&self, process: usize, socket: usize) {
        let (mut sockets, mut open) = (self.sockets.borrow_mut(), self.open.borrow_mut());
        open.retain(|&it| it != (process, socket));
        if open.iter().all(|it| it.1 != socket) && !sockets.all[socket].is_closed {
            if socket < 2 {
                let has_repeats = self.claims(socket).into_iter().any(Claim::may_repeat);
                self.oracle.borrow_mut().ends[socket].has_left_repeats = has_repeats;
                let is_settled = sockets.is_settled(socket ^ 1) && self.has_mirrored(socket ^ 1);
                self.oracle.borrow_mut().close(socket, self.scheduler.now(), is_settled);
            }
            sockets.close(socket);
        }
    }
}
