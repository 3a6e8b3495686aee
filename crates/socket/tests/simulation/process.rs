//! One holder's process, as an [`Env`]: its descriptors, its handshake and its connection's lock.

#![allow(unsafe_code)] // It lends the connection a descriptor's number and a channel, and moves doorbells in and out.

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use rustix::fd::BorrowedFd;
use tollfree_socket::doorbell::{Doorbell, Name};
use tollfree_socket::handshake::{Established, Handshake, HandshakeError, InternalFds};
use tollfree_socket::layout::{Channel, flags};
use tollfree_socket::order::{Claim, Receiver, Sender};
use tollfree_socket::settings::Settings;
use tollfree_socket::{Connection, Env, Family, Guard, Holder, Role, Shared};
use tollfree_sys::RawFd;
use tollfree_sys::clock::NEVER;
use tollfree_sys::events::HUP;
use tollfree_sys::fd::{CLOSED, Owned};

use crate::kernel::doorbell_of;
use crate::locks::Owner;
use crate::schedule::Program;
use crate::scheduler::Life;
use crate::thread::Status;
use crate::world::{Doorbells, Listener, World};

/// The socket's number. A doorbell's is lower by its place in the model. None of them is ever open in the real kernel.
pub const SOCKET: RawFd = CLOSED - 1;

/// The positions in the stream of the bytes that a call has taken.
pub type Positions = RefCell<Vec<Range<usize>>>;

/// What relatives by `fork` share.
#[derive(Default)]
pub struct Relatives {
    pub family: Family,
    /// How many have not let go of this.
    pub present: Cell<u32>,
}

pub struct Process {
    pub world: Rc<World>,
    pub life: Rc<Life>,
    /// Its place among the world's processes.
    pub id: usize,
    pub end: usize,
    /// Its program's place in the schedule.
    pub script: usize,
    /// The owner of its POSIX locks, which an `exec` keeps.
    pub pid: Cell<usize>,
    /// Without the library, it makes every call straight to the kernel.
    pub is_launched: Cell<bool>,
    pub is_off: Cell<bool>,
    pub is_forking: Cell<bool>,
    /// It has begun to close the socket, or has been killed.
    pub is_leaving: Cell<bool>,
    /// Those of its threads. The main thread's is the last.
    pub statuses: Vec<Status>,
    pub relatives: Cell<Option<&'static Relatives>>,
    pub state: RefCell<(Holder, Shared)>,
    /// The core has mapped its channel itself, and will unmap it.
    pub owns_mapping: Cell<bool>,
    /// Its table of doorbells, while another holder's is in memory.
    pub doorbells: RefCell<Doorbells>,
    /// What has been taken since the lock was.
    pub taken: Positions,
    /// The promotion that it has offered to the other end.
    offer: Cell<Option<usize>>,
    settings: Settings<'static>,
    waiting_for_lock: Cell<u32>,
}

impl Process {
    /// Makes a process that holds an end's socket. Its threads have yet to be started.
    pub fn new(world: &Rc<World>, end: usize, script: usize) -> Rc<Self> {
        let (id, program, mut settings) =
            (world.processes.borrow().len(), &world.schedule.programs[script], Settings::DEFAULT);
        settings.promote_after = Some(program.promote_after);
        let process = Rc::new(Self {
            world: world.clone(),
            life: Rc::new(Life::new(id, end)),
            id,
            end,
            script,
            pid: Cell::new(id),
            is_launched: Cell::new(true),
            is_off: Cell::default(),
            is_forking: Cell::default(),
            is_leaving: Cell::default(),
            statuses: (0..=program.threads.len()).map(|_| Status::default()).collect(),
            relatives: Cell::default(),
            // SAFETY: the number can never name a real file.
            state: RefCell::new((unsafe { Holder::new(SOCKET) }, Shared::new([Role::Client, Role::Server][end]))),
            owns_mapping: Cell::default(),
            doorbells: RefCell::default(),
            taken: RefCell::default(),
            offer: Cell::default(),
            settings,
            waiting_for_lock: Cell::default(),
        });
        world.processes.borrow_mut().push(process.clone());
        world.open(id, end);
        process
    }

    pub fn program(&self) -> &Program {
        &self.world.schedule.programs[self.script]
    }

    /// The program that chose the socket's modes, which all its holders share.
    pub fn first_program(&self) -> &Program {
        &self.world.schedule.programs[self.end]
    }

    /// The model's socket behind a number, unless the number is a real one: a locker, a channel's file or a record's.
    pub fn socket(&self, fd: RawFd) -> Option<usize> {
        let socket = (fd > SOCKET / 2).then(|| if fd == SOCKET { self.end } else { (SOCKET - fd) as usize })?;
        assert!(self.world.has_open(self.id, socket), "socket {socket} is not open");
        Some(socket)
    }

    /// A switch point. No other process has run since the last, so whatever has moved a head is this one's doing.
    pub fn switch(&self) {
        self.note_ring_reads();
        self.world.scheduler.switch();
    }

    fn note_ring_reads(&self) {
        for promotion in self.world.promotions.borrow_mut().iter_mut().filter(|it| it.is_of(self.end)) {
            let heads = [0, 1].map(|end| promotion.half(end).ring.head());
            let (incoming, before) = (heads[self.end ^ 1], promotion.heads[self.end ^ 1]);
            // The outgoing head moves when bytes are sent again, which reads none.
            promotion.heads = heads.map(|head| head.position());
            if let count @ 1.. = incoming.position().wrapping_sub(before) as usize {
                self.world.scheduler.trace(format_args!("  takes {count} from the ring"));
                self.taken.borrow_mut().push(self.world.oracle.borrow_mut().take(self.end, count));
            }
            if matches!(Claim::of(incoming), Claim::Exported(_)) {
                self.world.oracle.borrow_mut().ends[self.end].has_exported = true;
            }
        }
    }

    /// Puts its doorbells into memory, in place of another holder's. Call it whenever one of its threads is to run.
    pub fn make_resident(&self) {
        let last = self.world.resident[self.end].replace(self.id);
        if last != self.id {
            self.world.processes.borrow()[last].doorbells.replace(self.copy_doorbells());
            let table = ptr::from_ref(&self.world.memory.doorbells[self.end]).cast_mut();
            // SAFETY: a doorbell is all atomics, so it may change under a shared reference, and only this thread uses it.
            unsafe { table.write(self.doorbells.take()) };
        }
    }

    /// The table of doorbells that is in memory.
    pub fn copy_doorbells(&self) -> Doorbells {
        // SAFETY: a doorbell owns nothing, and only this thread uses it.
        unsafe { ptr::read(&self.world.memory.doorbells[self.end]) }
    }

    pub fn is_locked(&self) -> bool {
        self.state.try_borrow().is_err()
    }

    /// Locks the connection for bookkeeping, which takes no turn.
    pub fn lock(&self) -> Locked<'_> {
        self.switch();
        self.waiting_for_lock.update(|count| count + 1);
        self.world.scheduler.wait(NEVER, || !self.is_locked());
        self.waiting_for_lock.update(|count| count - 1);
        Locked { process: self, state: Some(self.state.borrow_mut()), positions: None }
    }

    /// Locks it for one of the program's calls.
    pub fn lock_for_call(&self) -> Locked<'_> {
        let mut locked = self.lock();
        if !locked.parts().0.has_turn() {
            locked.take_turn();
            locked.connection().follow_others();
        }
        locked
    }

    /// Ends its part in a handshake. One that is killed `tells` nobody.
    pub fn abandon_handshake(&self, tells: bool) {
        let world = &self.world;
        world.gateways.abandon(world, self.end, self.id);
        if let Some(listener) = world.listener.get().filter(|listener| listener.process == self.id) {
            world.listener.set(None);
            listener.offer.inspect(|&promotion| world.close(self.id, doorbell_of(promotion, 1)));
        }
        if let Some(promotion) = self.offer.take() {
            if tells {
                let promotion = &world.promotions.borrow()[promotion];
                promotion.half(self.end).declare(flags::AGAIN | flags::DETACHED);
                Sender::default().seal(promotion.half(self.end));
                Receiver::default().seal(promotion.half(self.end ^ 1));
            }
            world.close(self.id, doorbell_of(promotion, 0));
        }
    }

    /// Has the kernel close its copy of the socket, which takes its POSIX locks off.
    pub fn close_socket(&self) {
        self.drop_locks();
        self.world.close(self.id, self.end);
    }

    pub fn drop_locks(&self) {
        self.world.locks[self.end].borrow_mut().unlock(Owner::Process(self.pid.get()), &(0..u64::MAX));
    }

    fn new_doorbell(&self, socket: usize) -> &'static Doorbell {
        let doorbell = self.world.memory.doorbells[self.end].iter().find(|doorbell| !doorbell.is_used()).unwrap();
        doorbell.reset(SOCKET - socket as RawFd, &Name::default());
        doorbell
    }

    fn establish(&self, promotion: usize) -> Established {
        self.establish_with(promotion, doorbell_of(promotion, self.world.side(promotion, self.end)))
    }

    fn establish_with(&self, promotion: usize, doorbell: usize) -> Established {
        let (world, side, doorbell) = (&self.world, self.world.side(promotion, self.end), self.new_doorbell(doorbell));
        world.scheduler.trace(format_args!("  finishes handshake {promotion}"));
        self.owns_mapping.set(false);
        Established {
            // SAFETY: it goes to this process's holder, which is not used once the process lets go of the world.
            channel: unsafe { world.channel(promotion, side) },
            side,
            file: world.file(promotion),
            allowance: None,
            doorbell: Some(doorbell),
            kind: world.schedule.kind,
            peer_pid: 100 + promotion as u32,
            peer_user: 0,
            is_remote: world.schedule.gateways.is_some(),
        }
    }
}

impl InternalFds for Process {
    fn keep_fd(&self, fd: Owned) -> Option<Owned> {
        Some(fd)
    }

    fn close_fd(&self, fd: Owned) {
        drop(fd);
    }

    fn add_doorbell(&self, _: Owned, _: Name) -> Option<&'static Doorbell> {
        unreachable!("only a real handshake adds a doorbell")
    }

    fn drop_doorbell(&self, doorbell: &'static Doorbell) {
        assert!(doorbell.is_used(), "a doorbell is dropped too often");
        if doorbell.release() {
            self.world.scheduler.trace(format_args!("  closes the doorbell"));
            self.world.close(self.id, self.socket(doorbell.fd()).unwrap());
        }
    }
}

impl Env for Process {
    fn settings(&self) -> &Settings<'_> {
        &self.settings
    }

    fn may_promote(&self) -> bool {
        !self.is_forking.get()
    }

    /// As in the real one, the first end listens, the second offers a channel, and it finishes once it is answered.
    fn handshake(&self, _: &mut Handshake, _: BorrowedFd<'_>, _: Role) -> Result<Established, HandshakeError> {
        let world = &self.world;
        self.switch();
        if world.schedule.gateways.is_some() {
            let granted = world.gateways.ask(world, self.end, self.id).ok_or(HandshakeError::Paced)?;
            return Ok(self.establish_with(granted.promotion, granted.doorbell));
        }
        match (self.offer.get(), world.listener.get()) {
            (Some(promotion), _) => {
                if world.promotions.borrow()[promotion].half(self.end ^ 1).has_declared(flags::ATTACHED | flags::AGAIN)
                {
                    self.offer.set(None);
                    return Ok(self.establish(promotion));
                } else if world.sockets.borrow().events(doorbell_of(promotion, 0)) & HUP != 0 {
                    self.abandon_handshake(true);
                }
            }
            (None, None) => world.listener.set(Some(Listener { process: self.id, end: self.end, offer: None })),
            (None, Some(Listener { process, offer: Some(promotion), .. })) if process == self.id => {
                world.listener.set(None);
                return Ok(self.establish(promotion));
            }
            (None, Some(listener @ Listener { offer: None, .. })) if listener.end != self.end => {
                let promotion = world.add_promotion(self.end);
                world.open(self.id, doorbell_of(promotion, 0));
                world.open(listener.process, doorbell_of(promotion, 1));
                world.listener.set(Some(Listener { offer: Some(promotion), ..listener }));
                self.offer.set(Some(promotion));
            }
            (None, Some(_)) => {}
        }
        Err(HandshakeError::Paced)
    }

    fn resume(&self, channel: &Channel, _: RawFd, _: BorrowedFd<'_>, _: bool) -> Option<(&'static Doorbell, u32)> {
        let world = &self.world;
        self.switch();
        let promotion = world.promotions.borrow().iter().position(|it| ptr::eq(it.half(self.end), channel.own()))?;
        let doorbell =
            (!self.is_forking.get()).then(|| world.gateways.resume(world, self.end, self.id, promotion))??;
        Some((self.new_doorbell(doorbell), 1000 + doorbell as u32))
    }

    fn is_off(&self) -> bool {
        self.switch();
        self.is_off.get()
    }

    /// It errs towards yes, which cuts the brief spin short.
    fn is_lock_contended(&self) -> bool {
        self.switch();
        self.waiting_for_lock.get() > 0 || self.world.scheduler.random.one_in(6)
    }

    fn trace(&self, kind: tollfree_observe::trace::Kind, _: u32, detail: u32) {
        self.world.scheduler.trace(format_args!("  {kind:?} {detail}"));
    }
}

pub struct Locked<'a> {
    pub process: &'a Process,
    state: Option<RefMut<'a, (Holder, Shared)>>,
    /// Where to put the positions of the bytes that are taken while it is locked.
    pub positions: Option<&'a Positions>,
}

impl Locked<'_> {
    pub fn parts(&mut self) -> &mut (Holder, Shared) {
        self.state.as_mut().unwrap()
    }
}

impl Guard for Locked<'_> {
    type Env = Process;

    fn connection(&mut self) -> Connection<'_, Process> {
        let (holder, shared) = &mut **self.state.as_mut().unwrap();
        holder.connection(shared, self.process)
    }
}

/// As a front end does, it lets go of a family, a handshake and a channel that are no longer needed.
impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.state.take().filter(|_| !std::thread::panicking()) else { return };
        let (process, (holder, shared)) = (self.process, &mut *state);
        process.note_ring_reads();
        for taken in process.taken.take() {
            self.positions.expect("bytes were taken outside a read").borrow_mut().push(taken);
        }
        let is_alone = process.relatives.get().is_some_and(|relatives| relatives.present.get() == 1);
        let is_settled = !shared.phase().has_rings() || holder.has_turn();
        if is_alone && is_settled && holder.is_user() && !process.is_leaving.get() {
            process.relatives.set(None);
            holder.set_family(None);
            holder.connection(shared, process).stop_sharing();
        }
        if shared.phase().is_final() {
            process.abandon_handshake(true);
        }
        if holder.has_leftovers(shared.phase()) {
            holder.release(shared.phase(), process);
        }
        drop(state);
        process.switch();
    }
}
