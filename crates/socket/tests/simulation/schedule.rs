//! What each thread of one schedule is to do.
//!
//! A schedule cannot deadlock of itself: one holder of each end ends its stream, and at least one end reads to the end.

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};
use tollfree_shm::ring::CAPACITY;
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos, SECOND};

use crate::gateways::Plan;
use crate::random::Random;

/// The longest read or write.
pub const LONGEST: usize = 2 * CAPACITY + 1000;

/// A step of one of the program's threads.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Write {
        size: usize,
        flags: i32,
    },
    /// A write that only the kernel can make, like one with control data.
    KernelWrite {
        size: usize,
    },
    Read {
        size: usize,
        flags: i32,
    },
    /// Reads until the stream ends.
    ReadToEnd,
    Poll,
    Unread,
    Pause(Nanos),
    /// Waits until this long after the start.
    PauseUntil(Nanos),
    /// Waits a while for the peer to read all that has been written.
    AwaitReader,
    /// Waits a while for the process's other threads to end.
    AwaitThreads,
    Shutdown(i32),
    /// Sets `SO_SNDBUF`.
    SendBuffer(usize),
    /// Gives the socket to a new holder, which runs the program at this place in the schedule.
    Share {
        way: Way,
        script: usize,
    },
    /// Closes one of several numbers for the socket.
    CloseCopy,
    Demote,
    HangUp,
    /// If it fails for want of a relay, the program carries on, or else `gives_up`, which is a reset.
    HandOver {
        gives_up: bool,
    },
}

/// How a socket reaches a new holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Fork,
    /// A launched program starts in a new process, or in this one.
    Spawn,
    Exec,
    /// It is sent to a receiver that is known to be launched, or to any other.
    Pass,
    PassToUnknown {
        is_launched: bool,
    },
    /// A program starts that is not launched.
    Escape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    Restarts,
    Interrupts,
    /// It leaves by `siglongjmp`.
    Jumps,
}

/// What is done to a process from outside.
#[derive(Clone, Copy, Debug)]
pub enum Disturbance {
    Signal {
        thread: usize,
        handler: Handler,
        when_asleep: bool,
    },
    Stop(Nanos),
    Kill,
    FlipOffSwitch,
    /// Holds the next disturbance back until this long after the start.
    WaitUntil(Nanos),
    /// Holds it back until the process has passed this many more switch points, and has it strike at the next.
    WaitForStep(u32),
    /// Holds it back until the kernel has bytes for the process that repeat the ring's.
    WaitForRepeats,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub is_nonblocking: bool,
    /// For both directions.
    pub timeout: Nanos,
    pub promote_after: u32,
    pub cpu: u32,
    pub has_small_quota: bool,
    /// Whether writes end after a part, as those of Rust's streams do.
    pub has_partial_writes: bool,
    /// Its calls come by `syscall` instructions, whose front end puts each signal off until the call is over.
    pub is_raw: bool,
    /// The writer's calls, and each reader's.
    pub threads: Vec<Vec<Call>>,
    /// The main thread's calls. It then waits for the others, and closes the socket.
    pub main: Vec<Call>,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub kind: Kind,
    /// The size of the kernel's buffers.
    pub capacity: usize,
    /// The longest that TCP's bytes are in flight.
    pub latency: Nanos,
    /// Those of each end's first holder, and then those of later holders.
    pub programs: Vec<Program>,
    /// Each with the place of the program that it is done to.
    pub disturbances: Vec<(usize, Disturbance)>,
    /// If its ends are on two hosts.
    pub gateways: Option<Plan>,
}

impl Schedule {
    pub fn new(random: &Random) -> Self {
        if random.one_in(3) {
            return crate::crowd::disturbed(random);
        }
        let (kind, is_bulk) = (random.pick(&[Kind::Unix, Kind::Tcp]), random.one_in(4));
        let (quitter, generator) = (random.below(4), Generator { random, is_bulk });
        let handlers = &[Handler::Restarts, Handler::Interrupts, Handler::Jumps][..1 + random.below(3)];
        let disturbance = |_| match random.below(24) {
            0 | 1 => Disturbance::Kill,
            2..5 => Disturbance::Stop(random.pick(&[100 * MICRO, 5 * MILLI, 30 * MILLI, 3 * SECOND])),
            5..8 => Disturbance::FlipOffSwitch,
            _ => Disturbance::Signal {
                thread: random.pick(&[0, 0, 1, 2]),
                handler: random.pick(handlers),
                when_asleep: random.one_in(2),
            },
        };
        let mut programs = Vec::from([0, 1].map(|end| generator.program(end == quitter)));
        let mut disturbances = Vec::from_iter((0..random.pick(&[0, 3, 10])).map(disturbance).map(|it| (0, it)));
        if random.one_in(2) {
            let ends = random.pick(&[&[0][..], &[1], &[0, 1]]);
            (0..2).for_each(|end| generator.prolong(&mut programs[end]));
            ends.iter().for_each(|&end| generator.add_holders(&mut programs, end, end == quitter));
        }
        disturbances.iter_mut().for_each(|(script, _)| *script = random.below(programs.len()));
        if programs.len() > 2 && random.one_in(2) {
            let (script, step) = (random.below(programs.len()), random.up_to(1500) as u32);
            let blow = random.pick(&[Disturbance::Kill, Disturbance::Stop(20 * MILLI), Disturbance::Stop(3 * SECOND)]);
            let at = random.below(disturbances.len().min(1) + 1);
            disturbances.splice(at..at, [(script, Disturbance::WaitForStep(step)), (script, blow)]);
        }
        Self {
            kind,
            capacity: if is_bulk {
                random.pick(&[32 << 10, 200 << 10, 1 << 20])
            } else {
                random.pick(&[2048, 200 << 10])
            },
            latency: if kind == Kind::Tcp { random.pick(&[0, 0, 20 * MICRO, MILLI]) } else { 0 },
            programs,
            disturbances,
            gateways: None,
        }
    }
}

struct Generator<'a> {
    random: &'a Random,
    /// Whether some calls are about as long as the ring.
    is_bulk: bool,
}

impl Generator<'_> {
    /// A program that `quits` may close its socket, or shut its reading side down, before the stream ends.
    fn program(&self, quits: bool) -> Program {
        self.program_with(quits, self.random.pick(&[NEVER, NEVER, NEVER, 300 * MICRO, 50 * MILLI]))
    }

    fn program_with(&self, quits: bool, timeout: Nanos) -> Program {
        let random = self.random;
        let greeting = (0..4).flat_map(|_| [Call::Write { size: 1, flags: 0 }, Call::AwaitReader]);
        let mut writer: Vec<_> = greeting.chain((0..random.below(40)).map(|_| self.writer_call())).collect();
        if !quits || random.one_in(3) {
            writer.push(Call::Shutdown(libc::SHUT_WR));
        }
        let reader = |_| {
            let calls = (0..random.below(50)).map(|_| self.reader_call(timeout));
            calls.chain((!quits).then_some(Call::ReadToEnd)).collect()
        };
        let main = (0..random.pick(&[0, 0, 1, 2])).flat_map(|_| {
            [Call::Pause(random.below(3000) as Nanos * MICRO + random.up_to(20_000) * MICRO), self.main_call(quits)]
        });
        Program {
            is_nonblocking: random.one_in(8),
            timeout,
            promote_after: random.pick(&[0, 1, 3]),
            cpu: random.below(3) as u32,
            has_small_quota: random.one_in(3),
            has_partial_writes: random.one_in(5),
            is_raw: random.one_in(3),
            main: main.collect(),
            threads: [writer].into_iter().chain((0..random.pick(&[1, 1, 2])).map(reader)).collect(),
        }
    }

    /// Has a program write for long enough that the connection can be promoted again.
    fn prolong(&self, program: &mut Program) {
        let exchange = |_| [Call::Write { size: self.random.up_to(300) as usize, flags: 0 }, Call::AwaitReader];
        let at = program.threads[0].len() - 1;
        program.threads[0].splice(at..at, (0..self.random.below(20)).flat_map(exchange));
    }

    /// Gives an end up to three more holders. Only one of all its holders goes on to the end of the stream.
    fn add_holders(&self, programs: &mut Vec<Program>, end: usize, quits: bool) {
        let (random, mut scripts, mut has_left) = (self.random, vec![end], vec![]);
        let (timeout, is_launched) = (programs[end].timeout, true);
        for _ in 0..random.pick(&[1, 1, 2, 3]) {
            let parent = random.pick(&scripts);
            let ways = [Way::Fork, Way::Fork, Way::Fork, Way::Spawn, Way::Exec, Way::Pass];
            let rare_ways =
                [Way::Escape, Way::PassToUnknown { is_launched }, Way::PassToUnknown { is_launched: false }];
            let way = random.pick(if random.one_in(5) { &rare_ways } else { &ways });
            let wait = match random.below(6) {
                0 => Call::Pause(0),
                1..4 => Call::Pause(random.up_to(8000) * MICRO + random.below(4000) as Nanos * MICRO),
                _ => Call::AwaitThreads,
            };
            let script = programs.len();
            programs[parent].main.extend([wait, Call::Share { way, script }]);
            if way == Way::Exec {
                scripts.retain(|&script| script != parent);
                has_left.push(parent);
            }
            scripts.push(script);
            if random.one_in(4) {
                programs[parent].main.extend([Call::Pause(random.up_to(3000) * MICRO), Call::CloseCopy]);
            }
            programs.push(self.program_with(quits, timeout));
            self.prolong(programs.last_mut().unwrap());
        }
        scripts.remove(if random.one_in(2) { scripts.len() - 1 } else { random.below(scripts.len()) });
        scripts.into_iter().chain(has_left).for_each(|script| self.cut_short(&mut programs[script]));
    }

    /// Has a program make a few calls, perhaps after a long rest, and leave the stream's end to another holder.
    fn cut_short(&self, program: &mut Program) {
        let (random, most) = (self.random, self.random.pick(&[0, 4, 12, 24]));
        let rest = (random.one_in(3)).then(|| Call::Pause(random.up_to(50) * MILLI));
        let at = random.pick(&[0, most / 2]);
        for (index, calls) in program.threads.iter_mut().enumerate() {
            calls.retain(|call| !matches!(call, Call::Shutdown(_) | Call::ReadToEnd));
            calls.truncate(if index == 0 { 2 * most } else { most });
            let at = at.min(calls.len());
            calls.splice(at..at, rest);
        }
        program.main.retain(|call| !matches!(call, Call::Shutdown(_)));
        program.main.push(Call::Pause(random.pick(&[0, 0, 5 * MILLI, 200 * MILLI])));
    }

    fn size(&self) -> usize {
        match self.random.below(8) {
            0 if self.is_bulk => 1 + self.random.below(LONGEST),
            1..4 if self.is_bulk => 1 + self.random.below(CAPACITY / 4),
            _ => self.random.up_to(6000) as usize,
        }
    }

    /// Some pauses outlast the second for which TCP's writes may take the ring.
    fn pause(&self) -> Call {
        Call::Pause(if self.random.one_in(20) { 1100 * MILLI } else { self.random.up_to(5000) * MICRO })
    }

    fn writer_call(&self) -> Call {
        match self.random.below(24) {
            0..3 => self.pause(),
            3..8 => Call::AwaitReader,
            8 => Call::Poll,
            9 => Call::KernelWrite { size: self.size() },
            _ => Call::Write { size: self.size(), flags: self.random.pick(&[0, 0, 0, MSG_DONTWAIT]) },
        }
    }

    fn reader_call(&self, timeout: Nanos) -> Call {
        match self.random.below(24) {
            0..3 => self.pause(),
            3 | 4 => Call::Poll,
            5 => Call::Unread,
            // Without a time-out, this could wait for more than the buffers hold.
            6 if timeout != NEVER => Call::Read { size: self.size(), flags: MSG_PEEK | MSG_WAITALL },
            _ => {
                let flags = [0, 0, 0, 0, 0, MSG_DONTWAIT, MSG_DONTWAIT, MSG_PEEK, MSG_PEEK | MSG_DONTWAIT, MSG_WAITALL];
                Call::Read { size: self.size(), flags: self.random.pick(&flags) }
            }
        }
    }

    fn main_call(&self, quits: bool) -> Call {
        match self.random.below(16) {
            0 | 1 => Call::Demote,
            2 => Call::HangUp,
            3 => Call::Shutdown(libc::SHUT_WR),
            4 | 5 if quits => Call::Shutdown(self.random.pick(&[libc::SHUT_RD, libc::SHUT_RDWR])),
            6..10 => Call::SendBuffer(
                self.random.pick(&[2048, 2048, 32 << 10, 1 << 20]).max(usize::from(self.is_bulk) << 15),
            ),
            _ => Call::HandOver { gives_up: self.random.one_in(4) },
        }
    }
}
