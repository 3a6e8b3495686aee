//! One end's process, as an [`Env`]: its descriptors, its handshake and its connection's lock.

#![allow(unsafe_code)] // It lends the connection a descriptor's number, and a channel.

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;

use rustix::fd::BorrowedFd;
use tollfree_socket::handshake::{Allowance, Established, Handshake, HandshakeError, InternalFds};
use tollfree_socket::settings::Settings;
use tollfree_socket::{Connection, Env, Guard, Holder, Role, Shared};
use tollfree_sys::RawFd;
use tollfree_sys::clock::NEVER;
use tollfree_sys::fd::{CLOSED, Owned};

use crate::kernel::DOORBELLS;
use crate::schedule::Program;
use crate::world::World;

/// The socket's number. Like [`CLOSED`], it is never open in the real kernel.
pub const SOCKET: RawFd = CLOSED - 1;

pub struct Process {
    pub world: Rc<World>,
    pub end: usize,
    pub is_off: Cell<bool>,
    /// The real descriptor whose number stands for the model's doorbell.
    pub doorbell: Cell<Option<RawFd>>,
    /// The positions of the bytes that the last `recvmsg` gave.
    pub received: Cell<Range<usize>>,
    settings: Settings<'static>,
    state: RefCell<(Holder, Shared)>,
    waiting_for_lock: Cell<u32>,
}

impl Process {
    pub fn new(world: Rc<World>, end: usize) -> Self {
        let mut settings = Settings::DEFAULT;
        settings.promote_after = world.schedule.programs[end].promote_after;
        // SAFETY: the number can never name a real file.
        let state = RefCell::new((unsafe { Holder::new(SOCKET) }, Shared::new([Role::Client, Role::Server][end])));
        let (is_off, doorbell, received, waiting_for_lock) = Default::default();
        Self { world, end, is_off, doorbell, received, settings, state, waiting_for_lock }
    }

    pub fn program(&self) -> &Program {
        &self.world.schedule.programs[self.end]
    }

    /// The model's socket behind a number.
    pub fn socket(&self, fd: RawFd) -> usize {
        assert!(fd == SOCKET || Some(fd) == self.doorbell.get(), "descriptor {fd} is not open");
        if fd == SOCKET { self.end } else { DOORBELLS[self.end] }
    }

    pub fn is_locked(&self) -> bool {
        self.state.try_borrow().is_err()
    }

    pub fn lock(&self) -> Locked<'_> {
        self.world.scheduler.switch();
        self.waiting_for_lock.update(|count| count + 1);
        self.world.scheduler.wait(NEVER, || !self.is_locked());
        self.waiting_for_lock.update(|count| count - 1);
        Locked { process: self, state: Some(self.state.borrow_mut()), ring_reads: None }
    }

    /// Closes the socket and then the doorbell, and checks that nothing is left. No call may be in progress.
    pub fn close(&self) {
        let (holder, shared) = &mut *self.state.borrow_mut();
        assert!(!holder.has_calls() && !holder.has_waiters(), "a call or its pin is left");
        let mut connection = holder.connection(shared, self);
        assert!(!connection.has_sleepers(), "a sleeper is left");
        connection.declare_count_final();
        connection.before_close();
        self.world.scheduler.switch();
        self.world.close(self.end);
        self.world.scheduler.switch();
        holder.release(shared, self);
        assert!(!holder.has_channel() && self.doorbell.get().is_none(), "the channel or the doorbell is left");
        // A doorbell that was never accepted goes with the listener.
        self.world.sockets.borrow_mut().close(DOORBELLS[self.end]);
    }
}

impl InternalFds for Process {
    fn keep_fd(&self, _: Owned) -> Option<Owned> {
        unreachable!("only a real handshake or a fork keeps a descriptor")
    }

    fn close_fd(&self, fd: Owned) {
        assert_eq!(self.doorbell.take(), Some(fd.raw()));
        self.world.scheduler.trace(format_args!("closes the doorbell"));
        self.world.sockets.borrow_mut().close(DOORBELLS[self.end]);
    }
}

impl Env for Process {
    fn settings(&self) -> &Settings<'_> {
        &self.settings
    }

    fn may_promote(&self) -> bool {
        true
    }

    /// The end that begins second finishes at once, and the other at its next step.
    fn handshake(&self, _: &mut Handshake, _: BorrowedFd<'_>, _: Role) -> Result<Established, HandshakeError> {
        let world = &self.world;
        let is_listening = world.has_begun[self.end].replace(true);
        if !world.has_begun[self.end ^ 1].get() || (is_listening && !world.is_offered.get()) {
            return Err(HandshakeError::Paced);
        }
        world.is_offered.set(true);
        let [file, doorbell] = [(); 2].map(|()| Owned::from(rustix::io::dup(&world.memory.1).unwrap()));
        self.doorbell.set(Some(doorbell.raw()));
        Ok(Established {
            // SAFETY: it goes to this process's holder, which is not used once the process lets go of the world.
            channel: unsafe { world.channel(self.end) },
            side: self.end,
            file,
            allowance: Allowance::take(u64::MAX).unwrap(),
            doorbell,
            kind: world.schedule.kind,
            peer_pid: 100 + self.end as u32,
        })
    }

    fn may_start_relay(&self) -> bool {
        false
    }

    fn is_off(&self) -> bool {
        self.world.scheduler.switch();
        self.is_off.get()
    }

    /// It errs towards yes, which cuts the brief spin short.
    fn is_lock_contended(&self) -> bool {
        self.world.scheduler.switch();
        self.waiting_for_lock.get() > 0 || self.world.scheduler.random.one_in(6)
    }

    fn trace(&self, kind: tollfree_observe::trace::Kind, _: u32, detail: u32) {
        self.world.scheduler.trace(format_args!("  {kind:?} {detail}"));
    }
}

pub struct Locked<'a> {
    process: &'a Process,
    state: Option<RefMut<'a, (Holder, Shared)>>,
    /// The incoming ring's head when it was locked, and where to put the positions of the bytes read since.
    ring_reads: Option<(u32, &'a Cell<Range<usize>>)>,
}

impl<'a> Locked<'a> {
    /// Has it tell the oracle, as it unlocks, of the bytes that were taken from the ring.
    pub fn note_ring_reads(&mut self, positions: &'a Cell<Range<usize>>) {
        self.ring_reads = Some((self.process.world.head(self.process.end ^ 1), positions));
    }
}

impl Guard for Locked<'_> {
    type Env = Process;

    fn connection(&mut self) -> Connection<'_, Process> {
        let (holder, shared) = &mut **self.state.as_mut().unwrap();
        holder.connection(shared, self.process)
    }
}

/// As a front end does, it lets go of a channel that is no longer needed.
impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        let (Process { world, end, .. }, (holder, shared)) = (self.process, &mut *state);
        if let Some((head, positions)) = self.ring_reads {
            positions.set(world.oracle.borrow_mut().take(*end, world.head(end ^ 1).wrapping_sub(head) as usize, false));
        }
        if std::thread::panicking() {
            return;
        }
        if shared.phase().is_final() && !holder.has_waiters() {
            holder.release(shared, self.process);
        }
        drop(state);
        world.scheduler.switch();
    }
}
