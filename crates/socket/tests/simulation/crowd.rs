//! Short schedules in which several holders meet at one moment, over bytes that are unread in a ring.
//!
//! Their races are a few system calls wide, so the longer schedules seldom reach them.

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, SHUT_RD, SHUT_WR};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos, SECOND};

use crate::random::Random;
use crate::schedule::Call::{self, *};
use crate::schedule::{Disturbance, Program, Schedule, Way};

/// By this time the greeting has opened the rings.
pub const LATER: Nanos = 20 * MILLI;
/// The socket changes hands at the first of these times, and its holders meet at the second.
pub const SHARING: Nanos = LATER + 5 * MILLI;
pub const MEETING: Nanos = SHARING + 30 * MILLI;
const GREETING: usize = 8;

pub fn write(size: usize) -> Call {
    Write { size, flags: 0 }
}

pub fn read(size: usize) -> Call {
    Read { size, flags: 0 }
}

/// A later holder's program, whose threads make these calls.
pub fn heir(writer: &[Call], readers: &[&[Call]], main: &[Call]) -> Program {
    Program {
        is_nonblocking: false,
        timeout: NEVER,
        promote_after: 0,
        cpu: 0,
        has_small_quota: true,
        has_partial_writes: false,
        is_raw: false,
        threads: [writer].iter().chain(readers).map(|calls| calls.to_vec()).collect(),
        main: main.to_vec(),
    }
}

/// A program that exchanges a greeting. Each thread then makes these calls, starting at about the same time.
pub fn program(writer: &[Call], readers: &[&[Call]], main: &[Call]) -> Program {
    let mut program = heir(writer, readers, main);
    program.threads.iter_mut().chain([&mut program.main]).for_each(|calls| calls.insert(0, PauseUntil(LATER)));
    program.threads[0].splice(..0, [write(1), AwaitReader].repeat(GREETING));
    program.threads[1].splice(..0, [read(1); GREETING]);
    program
}

/// End 0 writes, and the holders of end 1 compete for its bytes. Nothing disturbs them.
pub fn calm(random: &Random) -> Schedule {
    let (count, longest) = (2 + random.below(3), random.pick(&[30, 400]));
    let size = || random.up_to(longest) as usize;
    let meet = || PauseUntil(MEETING + random.pick(&[0, 0, 20, 100]) * MICRO);
    let mut writer = Vec::from_iter((0..=random.below(3)).map(|_| write(1 + random.below(330))));
    writer.extend(random.one_in(3).then(|| KernelWrite { size: size() }));
    writer.push(meet());
    writer.extend((0..random.below(6)).map(|_| random.pick(&[Poll, write(size()), Pause(30 * MICRO)])));
    writer.extend([Pause(random.pick(&[0, 30 * MILLI])), Shutdown(SHUT_WR)]);
    let shrinks = Vec::from_iter(random.one_in(3).then(|| [meet(), SendBuffer(16 + size())]).into_iter().flatten());
    let mut programs = vec![program(&writer, &[&[ReadToEnd]], &shrinks)];

    let finisher = 1 + random.below(count);
    let call = |_| match random.below(12) {
        0 => Poll,
        1 => Unread,
        _ => Read { size: size(), flags: random.pick(&[0, 0, 0, MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL]) },
    };
    for script in 1..=count {
        let mut reader = Vec::from_iter([meet()].into_iter().chain((0..random.pick(&[0, 1, 1, 2, 4, 8])).map(call)));
        let mut writer = Vec::from_iter(random.one_in(3).then(|| write(size())));
        if script == finisher {
            reader.extend([Pause(random.pick(&[0, MILLI])), ReadToEnd]);
            writer.extend([PauseUntil(MEETING + 10 * MILLI), Shutdown(SHUT_WR)]);
        }
        programs.push(if script == 1 { program } else { heir }(&writer, &[&reader], &[]));
    }
    let ways = [Way::Fork, Way::Spawn, Way::Pass, Way::PassToUnknown { is_launched: true }, Way::Escape];
    let ways = &ways[..random.pick(&[1, 3, 3, 5])];
    for script in 2..=count {
        let share = [PauseUntil(random.pick(&[SHARING, SHARING, MEETING])), Share { way: random.pick(ways), script }];
        programs[1 + random.below(script - 1)].main.extend(share);
    }
    let last_call = match random.below(12) {
        0..4 => Some(HandOver { gives_up: false }),
        4 => Some(Shutdown(SHUT_RD)),
        5 => Some(CloseCopy),
        _ => None,
    };
    programs[1 + random.below(count)].main.extend(last_call.into_iter().flat_map(|call| [meet(), call]));
    let kind = random.pick(&[Kind::Unix, Kind::Tcp]);
    let latency = if kind == Kind::Tcp { random.pick(&[0, 0, 20 * MICRO]) } else { 0 };
    Schedule { kind, capacity: 4096, latency, programs, disturbances: Vec::new(), gateways: None }
}

/// What strikes one process, this many switch points after a time.
pub fn blow(script: usize, time: Nanos, step: u32, disturbance: Disturbance) -> Vec<(usize, Disturbance)> {
    vec![(0, Disturbance::WaitUntil(time - MICRO)), (script, Disturbance::WaitForStep(step)), (script, disturbance)]
}

/// The same, and one process may be killed or stopped.
pub fn disturbed(random: &Random) -> Schedule {
    let schedule = calm(random);
    let (script, time) = (random.below(schedule.programs.len()), random.pick(&[SHARING, MEETING, MEETING, MEETING]));
    let disturbance = random.pick(&[0, 0, 100 * MICRO, 5 * MILLI, SECOND]);
    let disturbance = if disturbance == 0 { Disturbance::Kill } else { Disturbance::Stop(disturbance) };
    let mut disturbances = blow(script, time, random.below(160) as u32, disturbance);
    let shrinks = schedule.programs[0].main.iter().any(|call| matches!(call, SendBuffer(_)));
    if shrinks && script > 0 && random.one_in(2) {
        let step = Disturbance::WaitForStep(random.below(30) as u32);
        disturbances.splice(1..2, [(1, Disturbance::WaitForRepeats), (script, step)]);
    }
    Schedule { disturbances, ..schedule }
}
