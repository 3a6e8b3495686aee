//! The state of one end of a connection.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use tollfree_mem::bulk::Chooser;
use tollfree_mem::clock::Nanos;
use tollfree_mem::wait::Backoff;
use tollfree_observe::trace::Kind;
use tollfree_observe::{Counter, Reason, Record};

use crate::ancillary::Ancillary;
use crate::lane::{Receiver, Sender};
use crate::link::{Link, View};
use crate::modes::Modes;
use crate::phase::{Event, Phase};
use crate::relay::Ticket;
use crate::rendezvous::Meeting;
use crate::settings::Settings;
use crate::sys;

/// What a connection needs from the process around it.
pub trait Host {
    /// The process's settings.
    fn settings(&self) -> &Settings<'_>;
    /// Moves a descriptor to a number that the program will not meet, or closes it if there is none.
    fn hide(&self, fd: OwnedFd) -> Option<RawFd>;
    /// Closes a hidden descriptor.
    fn close(&self, hidden: RawFd);
    /// Whether a step of the handshake may be taken now.
    fn may_promote(&self) -> bool {
        true
    }
    /// Whether an operator wants all bytes to go through the kernel for now.
    fn is_off(&self) -> bool {
        false
    }
    /// Records an event, if a tracer is listening.
    fn trace(&self, _kind: Kind, _subject: u32, _detail: u32) {}
}

/// One of a connection's two directions, as this end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    In,
    /// To the peer.
    Out,
}

/// What all the processes that hold one end must agree on. It has no pointers, so it can move to shared memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct End {
    pub(crate) phase: Phase,
    /// `None` once a ring has carried bytes, until the end leaves.
    pub(crate) reason: Option<Reason>,
    pub(crate) rx: Receiver,
    pub(crate) tx: Sender,
    /// When the kernel was last asked whether the peer is there, and for how long a write may rely on that.
    pub(crate) checked: Nanos,
    pub(crate) grace: Nanos,
    /// The size of a write whose peer is being checked on.
    pub(crate) unconfirmed: usize,
    /// After this time, a write must take the kernel.
    pub(crate) ring_until: Nanos,
    /// The kernel's figure for this end's writes when the ring last opened: see `bypass`.
    pub(crate) baseline: i64,
    /// An error that the kernel would have had for the next call.
    pub(crate) error: Option<Errno>,
    modes: Modes,
    knows_modes: bool,
    /// By direction: the time-out is negative, so a call does not wait. The kernel shows that as no time-out.
    timeout_passed: [bool; 2],
    pub(crate) ancillary: Ancillary,
    /// Whether the count of kernel bytes read is known to be right.
    pub(crate) counted: bool,
    /// The last kernel write promised more, and only another one releases it.
    pub(crate) corked: bool,
    pub(crate) patience: Backoff,
    pub(crate) stores: Chooser,
    /// The calls in progress on the real socket, by direction.
    pub(crate) in_kernel: [u32; 2],

    pub(crate) accepted: bool,
    pub(crate) tcp: bool,
    pub(crate) calls: u32,
    pub(crate) next_step: u32,
    pub(crate) setbacks: u32,
    /// The program has waited for this socket in a way that a ring can serve.
    pub(crate) waited: bool,
    /// The epoll registrations that only the kernel serves.
    pub(crate) kernel_watchers: u32,

    pub(crate) side: usize,
    pub(crate) peer: u32,
    pub(crate) inode: u64,
    pub(crate) bell_inode: u64,
    /// Where holders that missed the handshake can find the memory: a process, its descriptor and the file's inode.
    pub(crate) origin: Option<(u32, RawFd, u64)>,
    pub(crate) bequeathed: bool,
    pub(crate) ticket: Option<Ticket>,

    /// Whose off switch this end last saw set.
    pub(crate) pause: Option<Reason>,
    pub(crate) leaving: bool,
    pub(crate) recalling: bool,
    pub(crate) shut_for_reading: bool,
    pub(crate) stream_ended: bool,
    pub(crate) bell_hung_up: bool,
    pub(crate) kernel_reset: bool,
    pub(crate) broken: bool,
}

impl End {
    /// A socket that has carried nothing yet.
    pub fn new(accepted: bool) -> Self {
        Self { accepted, reason: Some(Reason::NotBusy), ..Self::default() }
    }

    /// Where it is in its life.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }
}

/// What each process that holds an end has for itself.
#[derive(Debug)]
pub struct Holder {
    /// One of this process's numbers for the socket. The host keeps it open.
    pub socket: RawFd,
    /// Where this process counts the connection's traffic.
    pub record: Option<&'static Record>,
    /// Set when the connection's epoll registrations must be looked at again. The host clears it.
    pub news: bool,
    /// Whether this process may sleep on the bell. Only one holder may, or it could swallow another's wake-up.
    pub hears_bell: bool,
    /// Since a `fork`: how many processes hold the real socket. It orders nothing, and is too high after a kill.
    pub holders: Option<&'static AtomicU32>,
    pub(crate) link: Option<Link>,
    pub(crate) meeting: Meeting,
    pub(crate) sleepers: u32,
    /// The bell has rung, and is left readable until each of the `sleepers` has woken.
    pub(crate) ringing: bool,
}

impl Holder {
    /// The holder of a new socket.
    pub const fn new(socket: RawFd) -> Self {
        Self {
            socket,
            record: None,
            news: false,
            hears_bell: true,
            holders: None,
            link: None,
            meeting: Meeting::None,
            sleepers: 0,
            ringing: false,
        }
    }

    /// Whether this process has the connection's memory mapped.
    #[inline]
    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    /// Call this in a forked child. Its parent's threads, counters and handshake are not its own.
    pub fn forked(&mut self, host: &dyn Host) {
        self.meeting.forget(host);
        (self.sleepers, self.ringing, self.hears_bell, self.record) = (0, false, false, None);
    }

    /// Lets go of the link without looking at it, so that it can be adopted afresh.
    pub fn forget_link(&mut self) {
        std::mem::forget(self.link.take());
    }

    pub(crate) fn holder_count(&self) -> u32 {
        self.holders.map_or(1, |holders| holders.load(Relaxed))
    }

    /// Whether a handshake is in progress.
    #[inline]
    pub fn is_meeting(&self) -> bool {
        !matches!(self.meeting, Meeting::None)
    }

    /// The bell, if this process has it.
    pub fn bell(&self) -> Option<RawFd> {
        self.link.as_ref()?.bell
    }
}

/// A connection, for as long as its host has it locked.
///
/// No method waits for the peer's data: a call that cannot go on says so, and the host waits. A [`Watch`](crate::Watch)
/// stays valid until [`release`](Self::release).
pub struct Stream<'a> {
    pub(crate) end: &'a mut End,
    pub(crate) holder: &'a mut Holder,
    pub(crate) host: &'a dyn Host,
}

impl<'a> Stream<'a> {
    /// Joins the parts. If the end is linked, the holder must have a link: see [`adopt`](Self::adopt).
    #[inline]
    pub fn new(end: &'a mut End, holder: &'a mut Holder, host: &'a dyn Host) -> Self {
        Self { end, holder, host }
    }

    /// Where it is in its life.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.end.phase
    }

    /// Whether calls must go through [`read`](Self::read) and [`write`](Self::write).
    #[inline]
    pub fn is_linked(&self) -> bool {
        self.view().is_some()
    }

    /// Whether it is TCP. This is known only once it has been busy.
    pub fn is_tcp(&self) -> bool {
        self.end.tcp
    }

    /// Whether a descriptor is the socket that was promoted, and not its substitute or some other file.
    pub fn is_socket(&self, fd: RawFd) -> bool {
        sys::inode(fd) == self.end.inode
    }

    /// How long a call in this direction may wait, or `None` if the socket does not block.
    #[inline]
    pub fn timeout(&self, direction: Direction) -> Option<Nanos> {
        (!self.end.modes.nonblocking).then_some(self.end.modes.timeouts[direction as usize])
    }

    /// Call this whenever the program may have changed the socket's [`Modes`].
    pub fn refresh_modes(&mut self) {
        self.end.knows_modes = false;
        if self.end.phase == Phase::Linked {
            self.modes();
            self.refresh_ancillary();
        }
    }

    /// Notes that the program has just set a time-out.
    pub fn set_timeout(&mut self, direction: Direction, negative: bool) {
        self.end.timeout_passed[direction as usize] = negative;
        self.refresh_modes();
    }

    /// How its calls wait. The kernel is asked only the first time, and after a change.
    #[inline]
    pub fn modes(&mut self) -> Modes {
        if !std::mem::replace(&mut self.end.knows_modes, true) {
            self.end.modes = Modes::of(self.socket()).unwrap_or(self.end.modes);
            for (timeout, passed) in self.end.modes.timeouts.iter_mut().zip(self.end.timeout_passed) {
                if passed {
                    *timeout = 0;
                }
            }
        }
        self.end.modes
    }

    /// Notes that the program has just set or cleared `O_NONBLOCK`.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.end.modes.nonblocking = nonblocking;
    }

    /// Writes the connection's state to its counters.
    pub fn describe(&self) {
        if let Some(record) = self.holder.record {
            record.describe(self.holder.socket, self.end.reason);
        }
    }

    #[inline]
    pub(crate) fn view(&self) -> Option<View> {
        self.holder.link.as_ref().filter(|_| self.end.phase == Phase::Linked).map(|link| link.view)
    }

    #[inline]
    pub(crate) fn socket(&self) -> BorrowedFd<'static> {
        sys::borrow(self.holder.socket)
    }

    /// Adds to one of the connection's counters.
    #[inline]
    pub fn count(&self, counter: Counter, amount: usize) {
        if let Some(record) = self.holder.record {
            record.add(counter, amount);
        }
    }

    pub(crate) fn explain(&mut self, reason: Option<Reason>) {
        match (std::mem::replace(&mut self.end.reason, reason), reason) {
            (Some(_), None) => self.host.trace(Kind::Promoted, self.holder.socket as u32, 0),
            (None, Some(reason)) => self.host.trace(Kind::Demoted, self.holder.socket as u32, reason as u32),
            _ => {}
        }
        self.describe();
    }

    pub(crate) fn advance(&mut self, event: Event) {
        if matches!(event, Event::Drained | Event::Relay) {
            self.withdraw_final_count();
        }
        self.end.phase = self.end.phase.after(event);
        self.holder.news = true;
    }
}
