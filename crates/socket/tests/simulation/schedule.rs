//! What each thread of one schedule is to do.
//!
//! A schedule cannot deadlock of itself: every writer ends its stream, and at least one end reads to the end.

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};
use tollfree_shm::ring::CAPACITY;
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos, SECOND};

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
    Shutdown(i32),
    Demote,
    HangUp,
    /// If it fails for want of a relay, the program carries on, or else `gives_up`, which is a reset.
    HandOver {
        gives_up: bool,
    },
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
    pub programs: [Program; 2],
    /// Each with the end that it is done to.
    pub disturbances: Vec<(usize, Disturbance)>,
}

impl Schedule {
    pub fn new(random: &Random) -> Self {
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
        Self {
            kind,
            capacity: if is_bulk {
                random.pick(&[32 << 10, 200 << 10, 1 << 20])
            } else {
                random.pick(&[2048, 200 << 10])
            },
            latency: if kind == Kind::Tcp { random.pick(&[0, 0, 20 * MICRO, MILLI]) } else { 0 },
            programs: [0, 1].map(|end| generator.program(end == quitter)),
            disturbances: (0..random.pick(&[0, 3, 10])).map(disturbance).map(|it| (random.below(2), it)).collect(),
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
        let (random, timeout) = (self.random, self.random.pick(&[NEVER, NEVER, NEVER, 300 * MICRO, 50 * MILLI]));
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
            main: main.collect(),
            threads: [writer].into_iter().chain((0..random.pick(&[1, 1, 2])).map(reader)).collect(),
        }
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
        match self.random.below(12) {
            0 | 1 => Call::Demote,
            2 => Call::HangUp,
            3 => Call::Shutdown(libc::SHUT_WR),
            4 | 5 if quits => Call::Shutdown(self.random.pick(&[libc::SHUT_RD, libc::SHUT_RDWR])),
            _ => Call::HandOver { gives_up: self.random.one_in(4) },
        }
    }
}
