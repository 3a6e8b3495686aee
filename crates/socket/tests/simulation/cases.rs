//! Schedules for faults that the core once had, and that random ones seldom reach. Each runs under many seeds.

use libc::{MSG_PEEK, MSG_WAITALL, SHUT_RD, SHUT_WR};
use tollfree_socket::kind::Kind;
use tollfree_sys::clock::{MICRO, MILLI, Nanos, SECOND};

use crate::Simulator;
use crate::coverage::{Coverage, Seen};
use crate::crowd::{LATER, MEETING, SHARING, blow, heir, program, read, write};
use crate::schedule::Call::{self, *};
use crate::schedule::{Disturbance, Handler, Program, Schedule, Way};

fn check(kinds: &[Kind], latency: Nanos, programs: impl Into<Vec<Program>>, disturbances: &[(usize, Disturbance)]) {
    let (mut simulator, programs) = (Simulator::new(), programs.into());
    for &kind in kinds {
        let (programs, disturbances) = (programs.clone(), disturbances.to_vec());
        let schedule = Schedule { kind, capacity: 2048, latency, programs, disturbances, gateways: None };
        let ring_bytes = crate::seeds(300).map(|seed| simulator.run(seed, |_| schedule.clone()).get(Seen::RingBytes));
        assert!(ring_bytes.sum::<u64>() > 0, "no byte took a ring");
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

/// The programs of end 1's holders, which make these reads together once the first has shared the socket with the rest.
fn readers(way: Way, reads: &[&[Call]]) -> Vec<Program> {
    let at_meeting = |reads: &[Call]| [&[PauseUntil(MEETING)], reads].concat();
    let shares = (2..=reads.len()).flat_map(|script| [PauseUntil(SHARING), Share { way, script }]);
    let first = program(&[], &[&at_meeting(reads[0])], &Vec::from_iter(shares));
    [first].into_iter().chain(reads[1..].iter().map(|reads| heir(&[], &[&at_meeting(reads)], &[]))).collect()
}

/// Stops a holder at each of its first steps after a wait. If it `kills`, that is before the holder goes on.
fn stop_at_each_step(programs: &[Program], script: usize, wait: Disturbance, kills: bool) -> Coverage {
    let (mut simulator, total) = (Simulator::new(), Coverage::default());
    for step in 0..60 {
        let mut disturbances = blow(script, MEETING, step, Disturbance::Stop(100 * MILLI));
        disturbances.insert(1, (script, wait));
        let kill = [(script, Disturbance::WaitUntil(MEETING + 30 * MILLI)), (script, Disturbance::Kill)];
        disturbances.extend(kill.into_iter().filter(|_| kills));
        let schedule = Schedule {
            kind: Kind::Unix,
            capacity: 2048,
            latency: 0,
            programs: programs.to_vec(),
            disturbances,
            gateways: None,
        };
        for seed in crate::seeds(16) {
            total.include(&simulator.run(seed, |_| Schedule { kind: BOTH[seed as usize % 2], ..schedule.clone() }));
        }
    }
    total
}

#[test]
fn a_relatives_shutdown_for_reading_is_not_the_peers_death() {
    let slow = program(&[Pause(80 * MILLI), Shutdown(SHUT_WR)], &[&[Pause(60 * MILLI), ReadToEnd]], &[]);
    let share = [PauseUntil(SHARING), Share { way: Way::Fork, script: 2 }];
    let parent = program(&[write(10)], &[&[PauseUntil(MEETING), read(1)]], &share);
    check(BOTH, 0, [slow, parent, heir(&[], &[&[]], &[Shutdown(SHUT_RD)])], &[]);
}

#[test]
fn a_peek_does_not_join_bytes_around_those_that_a_relative_has_read() {
    let writer = program(&[write(10), KernelWrite { size: 100 }, Shutdown(SHUT_WR)], &[&[]], &[]);
    let readers = readers(Way::Fork, &[&[Read { size: 50, flags: MSG_PEEK }; 4], &[read(20), ReadToEnd]]);
    check(BOTH, 0, [vec![writer], readers].concat(), &[]);
}

#[test]
fn a_relative_does_not_read_the_repeats_that_another_is_discarding() {
    let shrink = [PauseUntil(MEETING + 40 * MICRO), SendBuffer(100), Pause(20 * MILLI), Shutdown(SHUT_WR)];
    let readers = readers(Way::Fork, &[&[Pause(10 * MILLI), ReadToEnd], &[read(1); 16]]);
    let programs = [vec![program(&[write(500)], &[&[]], &shrink)], readers].concat();
    for kills in [false, true] {
        assert!(stop_at_each_step(&programs, 2, Disturbance::WaitForRepeats, kills).get(Seen::Discards) > 0);
    }
}

#[test]
fn a_late_claim_of_exported_bytes_hides_none_from_a_third_holder() {
    let writer = program(&[write(500), Shutdown(SHUT_WR)], &[&[]], &[]);
    let readers = readers(Way::Spawn, &[&[read(100)], &[read(1)], &[read(1); 2], &[read(1), read(200), ReadToEnd]]);
    check(BOTH, 0, [vec![writer], readers].concat(), &[]);
}

#[test]
fn a_killed_holders_exported_bytes_do_not_come_back_after_later_ones() {
    let writer = program(&[write(10), KernelWrite { size: 100 }, Shutdown(SHUT_WR)], &[&[]], &[]);
    let (sooner, later) = ([Pause(10 * MILLI), read(5)], [Pause(50 * MILLI), ReadToEnd]);
    let programs = [vec![writer], readers(Way::Spawn, &[&later, &[read(10)], &sooner])].concat();
    assert!(
        stop_at_each_step(&programs, 2, Disturbance::WaitUntil(MEETING - MICRO), true).get(Seen::ExportedReads) > 0
    );
}

#[test]
fn a_relatives_shutdown_for_reading_does_not_end_a_resend() {
    let shrink = [PauseUntil(MEETING), SendBuffer(100), Pause(20 * MILLI), Shutdown(SHUT_WR)];
    let mut readers = readers(Way::Fork, &[&[&[read(1); 4][..], &[Pause(5 * MILLI), ReadToEnd]].concat(), &[]]);
    readers[1].main = vec![PauseUntil(MEETING - MILLI), Shutdown(SHUT_RD)];
    check(&[Kind::Tcp], 20 * MICRO, [vec![program(&[write(500)], &[&[]], &shrink)], readers].concat(), &[]);
}

#[test]
fn a_late_answer_to_a_resend_does_not_undo_an_export() {
    let writer = program(
        &[write(500), PauseUntil(MEETING - 5 * MICRO), Shutdown(SHUT_WR)],
        &[&[]],
        &[PauseUntil(MEETING), SendBuffer(100)],
    );
    let pass = [PauseUntil(MEETING + 20 * MICRO), Share { way: Way::Pass, script: 2 }];
    let sender = program(&[], &[&[PauseUntil(MEETING + 5 * MILLI), read(6)]], &pass);
    check(BOTH, 0, [writer, sender, heir(&[], &[&[Pause(20 * MILLI), ReadToEnd]], &[])], &[]);
}

#[test]
fn closing_a_spare_number_does_not_free_the_bytes_that_another_thread_is_reading() {
    let writer = program(&[write(500), Shutdown(SHUT_WR)], &[&[]], &[]);
    let mut readers = readers(Way::Spawn, &[&[read(1); 8], &[&[read(2); 8][..], &[ReadToEnd]].concat()]);
    readers[0].main.extend([&[PauseUntil(MEETING)][..], &[CloseCopy; 16]].concat());
    check(BOTH, 0, [vec![writer], readers].concat(), &[]);
}

#[test]
fn a_write_is_whole_although_the_reader_frees_the_ring_at_any_step_of_it() {
    let (mut simulator, second) = (Simulator::new(), LATER + 20 * MILLI);
    let bursts = [write(30_000), PauseUntil(second), write(12_000), write(30_000), Shutdown(SHUT_WR)];
    let writer =
        program(&[&[write(1), AwaitReader].repeat(3)[..], &bursts].concat(), &[&[Pause(3 * SECOND), read(1)]], &[]);
    // With a byte of its own unread, the reader goes on inviting the writer.
    let programs = vec![writer, program(&[write(1), Pause(5 * SECOND)], &[&[ReadToEnd]], &[])];
    let trims = crate::seeds(600).map(|seed| {
        let blows = [
            Disturbance::WaitUntil(second - MICRO),
            Disturbance::WaitForStep(seed as u32 / 2 % 30),
            Disturbance::Stop(SECOND),
        ];
        let (kind, disturbances) = (BOTH[seed as usize % 2], blows.map(|blow| (0, blow)).to_vec());
        let schedule = |_: &_| Schedule {
            kind,
            capacity: 1 << 18,
            latency: 0,
            programs: programs.clone(),
            disturbances,
            gateways: None,
        };
        simulator.run(seed, schedule).get(Seen::Trims)
    });
    assert!(trims.sum::<u64>() > 0, "no ring was freed");
}
