//! Two hosts' gateways, the link between them, and their failures. Each runs the real [`Mirror`].
//!
//! The link delays each frame, keeps their order, and loses those that are on their way when it or a gateway fails. One step
//! of a gateway's is never preempted.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

use tollfree_shm::sleep::SleepToken;
use tollfree_socket::gateway::mirror::{Mirror, Update, signs};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::{Errno, Kernel};

use crate::coverage::Seen;
use crate::random::Random;
use crate::schedule::Schedule;
use crate::world::World;

/// It is longer than any process is stopped.
pub const TIMEOUT: Nanos = 10 * SECOND;
const UPKEEP: Nanos = 100 * MILLI;
/// A schedule that lasts for this long never ends.
const LONGEST_RUN: Nanos = 2000 * SECOND;

/// What is done to the gateways from outside.
#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Cut(Nanos),
    /// An end's gateway is killed, and another starts after this time.
    Kill(usize, Nanos),
    Drain(usize),
    GiveBack(usize),
}

/// The part of a schedule that puts its two ends on two hosts.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The longest that a frame is on its way.
    pub latency: Nanos,
    /// Each after a pause.
    pub outages: Vec<(Nanos, Outage)>,
}

/// A random schedule between two hosts.
pub fn schedule(random: &Random) -> Schedule {
    let outage = |_| {
        let (end, length) = (random.below(2), random.pick(&[100 * MICRO, 5 * MILLI, 200 * MILLI, 2 * TIMEOUT]));
        let outages = [Outage::Cut(length), Outage::Kill(end, length), Outage::Drain(end), Outage::GiveBack(end)];
        (random.up_to(20_000) * MICRO + random.below(3000) as Nanos * MICRO, random.pick(&outages))
    };
    let (latency, outages) =
        (random.pick(&[0, 20 * MICRO, 300 * MICRO, MILLI]), (0..random.pick(&[0, 0, 1, 3])).map(outage));
    Schedule { kind: Kind::Tcp, gateways: Some(Plan { latency, outages: outages.collect() }), ..Schedule::new(random) }
}

enum Frame {
    Update(Update, Vec<u8>),
    /// How far the bytes have arrived, and whether this is an answer.
    Resume(u32, bool),
    /// The sender has no such circuit any more, and this is whether it was broken.
    Ended(bool),
}

struct Circuit {
    id: u64,
    mirror: Mirror,
    /// The model's socket that leads to the program.
    doorbell: Option<usize>,
    /// Since when the far gateway has not had it.
    unpaired: Option<Nanos>,
}

/// A channel that waits for a process's next step.
#[derive(Clone, Copy)]
pub struct Granted {
    pub process: usize,
    pub promotion: usize,
    pub doorbell: usize,
}

#[derive(Default)]
struct Host {
    is_down: Cell<bool>,
    asking: Cell<Option<usize>>,
    granted: RefCell<Vec<Granted>>,
    circuits: RefCell<Vec<Circuit>>,
    ended: RefCell<HashMap<u64, bool>>,
    /// What is on its way here, with its time of arrival and its circuit's id.
    inbox: RefCell<VecDeque<(Nanos, u64, Frame)>>,
}

#[derive(Default)]
pub struct Gateways {
    hosts: [Host; 2],
    is_cut: Cell<bool>,
    /// How many frames have been sent or applied.
    moves: Cell<usize>,
}

/// The real kernel, but for the CPU, which a seed must fix.
struct Processor;

#[allow(unsafe_code)]
// SAFETY: these are the real calls.
unsafe impl Kernel for Processor {
    fn cpu(&self) -> u32 {
        0
    }
}

/// An end's gateway, as the owner of sockets.
fn owner(end: usize) -> usize {
    usize::MAX - end
}

impl Gateways {
    pub fn is_linked(&self) -> bool {
        !self.is_cut.get() && self.hosts.iter().all(|host| !host.is_down.get())
    }

    /// A number that changes whenever a frame moves, unless one is on its way or due, or a gateway lacks a circuit.
    pub fn settled(&self, world: &World) -> Option<usize> {
        let is_quiet = |host: &Host| {
            let is_told = |it: &Circuit| it.unpaired.is_none() && !it.mirror.has_news(true) && !it.mirror.has_timer();
            host.inbox.borrow().is_empty() && host.circuits.borrow().iter().all(is_told)
        };
        let is_served = !world.oracle.borrow().may_abort() || world.schedule.gateways.is_none();
        (is_served && self.hosts.iter().all(is_quiet)).then_some(self.moves.get())
    }

    /// Takes a process's step of the handshake.
    pub fn ask(&self, world: &World, end: usize, process: usize) -> Option<Granted> {
        let (own, far) = (&self.hosts[end], &self.hosts[end ^ 1]);
        if let Some(granted) = own.granted.borrow_mut().extract_if(.., |granted| granted.process == process).next() {
            return Some(granted);
        }
        own.asking.set(self.is_linked().then_some(process));
        if let Some(pair) = own.asking.get().zip(far.asking.get()) {
            let id = 1 + world.promotions.borrow().len() as u64;
            [(end, pair.0), (end ^ 1, pair.1)]
                .into_iter()
                .for_each(|(end, process)| self.start(world, end, process, id));
        }
        None
    }

    fn start(&self, world: &World, end: usize, process: usize, id: u64) {
        let (host, promotion) = (&self.hosts[end], world.add_remote_promotion(end));
        let doorbell = self.connect(world, end, process);
        let mut mirror = Mirror::new(world.gateway_channel(promotion), id, TIMEOUT);
        mirror.restart(0);
        host.asking.set(None);
        host.granted.borrow_mut().push(Granted { process, promotion, doorbell });
        host.circuits.borrow_mut().push(Circuit { id, mirror, doorbell: Some(doorbell ^ 1), unpaired: None });
    }

    /// Makes a doorbell, and returns the process's end.
    fn connect(&self, world: &World, end: usize, process: usize) -> usize {
        world.sockets.borrow_mut().add_doorbell();
        let doorbell = world.sockets.borrow().all.len() - 1;
        world.open(process, doorbell);
        world.open(owner(end), doorbell ^ 1);
        doorbell
    }

    /// Ends a process's part in a handshake.
    pub fn abandon(&self, world: &World, end: usize, process: usize) {
        let host = &self.hosts[end];
        host.asking.update(|asking| asking.filter(|&asking| asking != process));
        let granted = Vec::from_iter(host.granted.borrow_mut().extract_if(.., |granted| granted.process == process));
        granted.into_iter().for_each(|granted| world.close(process, granted.doorbell));
    }

    /// Takes a channel that an earlier gateway has served. Returns the process's new doorbell.
    pub fn resume(&self, world: &World, end: usize, process: usize, promotion: usize) -> Option<usize> {
        let (host, channel) =
            (Some(&self.hosts[end]).filter(|host| !host.is_down.get())?, world.gateway_channel(promotion));
        let (id, doorbell, mut circuits) =
            (Mirror::id_of(&channel), self.connect(world, end, process), host.circuits.borrow_mut());
        if let Some(circuit) = circuits.iter_mut().find(|circuit| circuit.id == id) {
            circuit.doorbell = Some(doorbell ^ 1);
            circuit.mirror.welcome();
        } else {
            let (mirror, unpaired) = (Mirror::resume(channel, TIMEOUT), Some(world.scheduler.now()));
            self.send(world, end, id, Frame::Resume(mirror.arrived(), false));
            circuits.push(Circuit { id, mirror, doorbell: Some(doorbell ^ 1), unpaired });
        }
        Some(doorbell)
    }

    fn send(&self, world: &World, end: usize, id: u64, frame: Frame) {
        let (scheduler, mut inbox) = (&world.scheduler, self.hosts[end ^ 1].inbox.borrow_mut());
        let latency = world.schedule.gateways.as_ref().map_or(0, |plan| plan.latency);
        let arrival = scheduler.now() + if latency > 0 { scheduler.random.up_to(latency) } else { 0 };
        if self.is_linked() {
            let last = inbox.back().map_or(0, |&(last, ..)| last);
            inbox.push_back((arrival.max(last), id, frame));
        }
        self.moves.update(|count| count + 1);
    }

    /// Runs an end's gateway, and those that follow it, until nothing is left of the connection.
    pub fn run(&self, world: &World, end: usize) {
        let (host, scheduler, start) = (&self.hosts[end], &world.scheduler, world.scheduler.now());
        let is_over = || world.is_closed() && host.circuits.borrow().is_empty();
        let is_called = |circuit: &Circuit| circuit.doorbell.is_some_and(|it| world.sockets.borrow().is_readable(it));
        let arrival = || host.inbox.borrow().front().map_or(NEVER, |&(arrival, ..)| arrival);
        while !is_over() {
            assert!(
                scheduler.now() < start + LONGEST_RUN,
                "the schedule never ends, or a circuit outlasts its connection"
            );
            self.step(world, end);
            scheduler.switch();
            let (count, next) = (host.circuits.borrow().len(), arrival());
            host.circuits.borrow().iter().for_each(|it| it.mirror.watch().sleeper().announce(SleepToken::ALWAYS));
            if host.circuits.borrow().iter().any(|it| it.unpaired.is_none() && it.mirror.has_news(false)) {
                continue;
            }
            let has_timer = host.circuits.borrow().iter().any(|it| it.mirror.has_timer());
            let upkeep = if count == 0 { NEVER } else { scheduler.now() + if has_timer { MILLI } else { UPKEEP } };
            let has_changed = || host.circuits.borrow().len() != count || arrival() != next || is_over();
            scheduler.wait(upkeep.min(next), || has_changed() || host.circuits.borrow().iter().any(is_called));
        }
        world.sockets_of(owner(end)).into_iter().for_each(|socket| world.close(owner(end), socket));
    }

    fn step(&self, world: &World, end: usize) {
        let (host, now, random) = (&self.hosts[end], world.scheduler.now(), &world.scheduler.random);
        let mut circuits = host.circuits.borrow_mut();
        let is_here = || host.inbox.borrow().front().is_some_and(|&(arrival, ..)| arrival <= now);
        for _ in 0..random.pick(&[1, 1, 8]) {
            let Some((_, id, frame)) = is_here().then(|| host.inbox.borrow_mut().pop_front()).flatten() else { break };
            self.moves.update(|count| count + 1);
            if let (Frame::Resume(_, false), Some(&was_broken)) = (&frame, host.ended.borrow().get(&id)) {
                self.send(world, end, id, Frame::Ended(was_broken));
            }
            let Some(circuit) = circuits.iter_mut().find(|circuit| circuit.id == id) else { continue };
            match (frame, circuit.unpaired) {
                (Frame::Update(update, bytes), None) => {
                    world.scheduler.trace(format_args!("{end} applies {update:x?} and {} bytes", bytes.len()));
                    world.coverage.add(Seen::GatewayBytes, bytes.len() as u64);
                    world.coverage.note(Seen::GatewayResends, update.signs & signs::ANSWERS != 0 && update.resent > 0);
                    circuit.mirror.apply(update, &bytes, now);
                }
                (Frame::Resume(arrived, is_answer), Some(_)) => {
                    circuit.mirror.restart(arrived);
                    circuit.unpaired = None;
                    world.coverage.note(Seen::Resumptions, !is_answer);
                    (!is_answer).then(|| self.send(world, end, id, Frame::Resume(circuit.mirror.arrived(), true)));
                }
                (Frame::Ended(was_broken), _) => {
                    circuit.mirror.follow_end(was_broken);
                    circuit.unpaired = Some(now);
                }
                _ => {}
            }
        }
        circuits.retain_mut(|circuit| self.serve(world, end, circuit));
        world.forget_head_moves();
    }

    /// Returns whether the circuit goes on.
    fn serve(&self, world: &World, end: usize, circuit: &mut Circuit) -> bool {
        let (now, mirror) = (world.scheduler.now(), &mut circuit.mirror);
        let heard =
            circuit.doorbell.map_or(Err(Errno::AGAIN), |it| world.sockets.borrow_mut().recv(it, &mut [0; 2048], false));
        if matches!(heard, Ok(0) | Err(Errno::CONNRESET)) {
            circuit.doorbell = None;
            mirror.note_hung_up();
        }
        match circuit.unpaired {
            Some(_) if self.is_linked() && mirror.may_await_peer() => circuit.unpaired = Some(now),
            Some(since) if now > since + TIMEOUT => mirror.give_up(),
            Some(_) => {}
            None => {
                mirror.advance(now);
                if mirror.has_news(world.scheduler.random.one_in(4)) {
                    let (update, pieces) =
                        mirror.collect(now, world.scheduler.random.pick(&[1000, 32 << 10, 32 << 10]));
                    let mut bytes = vec![0; pieces[0].size() + pieces[1].size()];
                    let (first, rest) = bytes.split_at_mut(pieces[0].size());
                    pieces[0].read(first);
                    pieces[1].read(rest);
                    self.send(world, end, circuit.id, Frame::Update(update, bytes));
                }
                if world.scheduler.random.one_in(50) {
                    mirror.trim(&Processor);
                }
            }
        }
        if let Some(doorbell) = mirror.take_wakeup(&Processor).and(circuit.doorbell) {
            let _ = world.sockets.borrow_mut().send(doorbell, &[0xff; 4]);
        }
        let is_over = mirror.has_ended() && (circuit.unpaired.is_some() || !mirror.has_news(true));
        world.coverage.note(Seen::BrokenCircuits, is_over && mirror.is_broken());
        self.hosts[end].ended.borrow_mut().extend(is_over.then_some((circuit.id, mirror.is_broken())));
        if is_over {
            self.send(world, end, circuit.id, Frame::Ended(mirror.is_broken()));
        }
        !is_over
    }

    /// Brings the plan's outages about.
    pub fn disturb(&self, world: &World, plan: &Plan) {
        let scheduler = &world.scheduler;
        for &(pause, outage) in &plan.outages {
            scheduler.wait(scheduler.now() + 20 * MILLI, || world.ring_bytes(0) + world.ring_bytes(1) > 0);
            scheduler.pause(pause);
            scheduler.trace(format_args!("{outage:?}"));
            let each = |end: usize, change: fn(&mut Mirror)| {
                self.hosts[end].circuits.borrow_mut().iter_mut().for_each(|circuit| change(&mut circuit.mirror));
            };
            match outage {
                Outage::Drain(end) => each(end, Mirror::drain),
                Outage::GiveBack(end) => each(end, Mirror::give_back),
                Outage::Cut(length) => self.fail(world, &self.is_cut, length, length > TIMEOUT),
                Outage::Kill(end, length) => {
                    self.hosts[end].circuits.take();
                    self.hosts[end].ended.take();
                    world.sockets_of(owner(end)).into_iter().for_each(|socket| world.close(owner(end), socket));
                    // A program may leave before it has found the next gateway.
                    self.fail(world, &self.hosts[end].is_down, length, true);
                }
            }
        }
    }

    /// Has the link fail for a while, by setting a flag.
    fn fail(&self, world: &World, flag: &Cell<bool>, length: Nanos, may_reset: bool) {
        let now = world.scheduler.now();
        flag.set(true);
        world.oracle.borrow_mut().ends[0].may_abort |= may_reset;
        for host in &self.hosts {
            world.coverage.add(Seen::LostFrames, host.inbox.take().len() as u64);
            host.asking.set(None);
            host.circuits.borrow_mut().iter_mut().for_each(|circuit| circuit.unpaired = Some(now));
        }
        world.scheduler.pause(length);
        flag.set(false);
        for (end, host) in self.hosts.iter().enumerate() {
            for circuit in host.circuits.borrow().iter() {
                self.send(world, end, circuit.id, Frame::Resume(circuit.mirror.arrived(), false));
            }
        }
    }
}
