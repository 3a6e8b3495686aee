//! Schedules for faults that the core once had, and that random ones seldom reach. Each runs under many seeds.

use libc::{MSG_WAITALL, SHUT_WR};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos};

use crate::Simulator;
use crate::schedule::Call::{self, *};
use crate::schedule::{Disturbance, Handler, Program, Schedule};

/// By this time the greeting has opened the rings.
const LATER: Nanos = 20 * MILLI;
const GREETING: usize = 8;

fn write(size: usize) -> Call {
    Write { size, flags: 0 }
}

fn read(size: usize) -> Call {
    Read { size, flags: 0 }
}

/// A program that exchanges a greeting. Each thread then makes these calls, starting at about the same time.
fn program(writer: &[Call], readers: &[&[Call]], main: &[Call]) -> Program {
    let greeting = [write(1), AwaitReader].repeat(GREETING);
    let later = |first: &[Call], calls: &[Call]| [first, &[PauseUntil(LATER)], calls].concat();
    let mut threads = vec![later(&greeting, writer), later(&[read(1); GREETING], readers[0])];
    threads.extend(readers[1..].iter().map(|calls| later(&[], calls)));
    Program {
        is_nonblocking: false,
        timeout: NEVER,
        promote_after: 0,
        cpu: 0,
        has_small_quota: true,
        has_partial_writes: false,
        threads,
        main: later(&[], main),
    }
}

fn check(kinds: &[Kind], latency: Nanos, programs: [Program; 2], disturbances: &[(usize, Disturbance)]) {
    let mut simulator = Simulator::new();
    for &kind in kinds {
        let (programs, disturbances) = (programs.clone(), disturbances.to_vec());
        let schedule = Schedule { kind, capacity: 2048, latency, programs, disturbances };
        crate::seeds(300).for_each(|seed| _ = simulator.run(seed, |_| schedule.clone()));
    }
}

const BOTH: &[Kind] = &[Kind::Unix, Kind::Tcp];

#[test]
fn hanging_up_the_doorbell_does_not_make_a_half_closed_peer_dead() {
    let writer =
        program(&[write(10), Pause(10 * MILLI), write(10), Shutdown(SHUT_WR)], &[&[]], &[Pause(5 * MILLI), HangUp]);
    let reader = program(&[Shutdown(SHUT_WR)], &[&[Pause(30 * MILLI), ReadToEnd]], &[]);
    check(BOTH, 0, [writer, reader], &[]);
}

#[test]
fn a_second_reader_gets_ring_bytes_that_waited_for_the_kernels() {
    let writer = program(&[Pause(MILLI), KernelWrite { size: 1 }, write(2), Pause(100 * MILLI)], &[&[]], &[]);
    let readers = program(&[], &[&[read(1)], &[Read { size: 2, flags: MSG_WAITALL }]], &[]);
    check(&[Kind::Tcp], MILLI, [writer, readers], &[]);
}

#[test]
fn bytes_are_not_sent_again_behind_those_of_a_write_that_was_jumped_out_of() {
    let writer = program(&[write(10), PauseUntil(LATER + 5 * MILLI), KernelWrite { size: 5 }], &[&[read(1)]], &[]);
    let reader = program(
        &[Pause(60 * MILLI), write(1)],
        &[&[Pause(50 * MILLI), ReadToEnd]],
        &[Pause(20 * MILLI), HandOver { gives_up: false }],
    );
    let jump = Disturbance::Signal { thread: 0, handler: Handler::Jumps, when_asleep: false };
    check(BOTH, 0, [writer, reader], &[(0, Disturbance::WaitUntil(LATER + 5 * MILLI + 3 * MICRO)), (0, jump)]);
}

#[test]
fn a_writer_that_hangs_up_while_it_sends_again_causes_no_reset() {
    let writer = program(&[write(10)], &[&[ReadToEnd]], &[Pause(5 * MILLI), HangUp]);
    let hand_over = [Pause(5 * MILLI - 2 * MICRO), HandOver { gives_up: false }];
    let reader = program(&[Pause(60 * MILLI), Shutdown(SHUT_WR)], &[&[Pause(50 * MILLI), read(10)]], &hand_over);
    check(BOTH, 0, [writer, reader], &[]);
}

#[test]
fn a_write_after_shutdown_does_not_hide_a_later_reset() {
    let writer = program(&[write(10), Shutdown(SHUT_WR), write(1)], &[&[ReadToEnd]], &[]);
    let reader = program(&[Pause(50 * MILLI)], &[&[]], &[]);
    check(BOTH, 0, [writer, reader], &[(1, Disturbance::WaitUntil(LATER + 15 * MILLI)), (1, Disturbance::Kill)]);
}

#[test]
fn an_abort_after_a_fin_and_a_reset_still_reaches_the_reader() {
    let closer = program(&[write(10)], &[&[]], &[]);
    let calls = [Pause(10 * MILLI), write(1), Pause(50 * MILLI), write(1)];
    let survivor =
        program(&calls, &[&[Pause(80 * MILLI), ReadToEnd]], &[Pause(20 * MILLI), HandOver { gives_up: true }]);
    check(&[Kind::Tcp], 0, [closer, survivor], &[]);
}

#[test]
fn bytes_that_are_being_sent_again_count_as_unread() {
    let writer = program(&[write(10)], &[&[ReadToEnd]], &[]);
    let counts = [&[PauseUntil(LATER + 5 * MILLI)][..], &[Unread; 8], &[read(10)]].concat();
    let hand_over = [PauseUntil(LATER + 5 * MILLI), HandOver { gives_up: false }];
    let reader = program(&[Pause(60 * MILLI), Shutdown(SHUT_WR)], &[&counts], &hand_over);
    check(BOTH, 0, [writer, reader], &[]);
}

#[test]
fn a_read_that_began_before_promotion_gets_the_reset_for_unread_bytes() {
    let (mut writer, mut reader) = (program(&[write(10)], &[&[]], &[]), program(&[], &[&[]], &[Pause(10 * MILLI)]));
    writer.threads[1] = vec![read(1)];
    reader.threads[0].clear();
    check(&[Kind::Unix], 0, [writer, reader], &[]);
}
