//! What redirection leaves alone, and the one hazard that it reports. The program is `scope.c`.

use crate::support::{CProgram, Process, eventually, needs};
use crate::{BACK_ENDS, command, on_fibers, source};

fn build() -> CProgram {
    on_fibers("scope.c", &[&source("scenarios/fixtures.c")])
}

fn assert_prints(part: &str, lines: &[&str]) {
    assert_prints_with(&[], part, lines);
}

fn assert_prints_with(variables: &[(&str, &str)], part: &str, lines: &[&str]) {
    if !needs(&["cc"]) {
        return;
    }
    let program = build();
    for back_end in BACK_ENDS {
        let mut process = Process::start(command(&program, back_end).arg(part).envs(variables.iter().copied()));
        let (status, output) = process.wait();
        assert_eq!(output.lines().collect::<Vec<_>>(), lines, "on {back_end}");
        assert_eq!((status.success(), process.errors().as_str()), (true, ""), "on {back_end}");
    }
}

#[test]
fn each_set_alone_leaves_the_others_direct() {
    assert_prints(
        "sets",
        &[
            "all: sockets promoted-sockets waits promoted-waits sleeps files names",
            "sockets: sockets promoted-sockets",
            "waits: waits promoted-waits",
            "sleeps: sleeps",
            "files: files",
            "names: names",
            "none:",
        ],
    );
}

#[test]
fn other_threads_make_their_own_calls() {
    assert_prints(
        "threads",
        &[
            "a thread's calls park its maker: 0",
            "a worker's job parks its maker: 1",
            "afterwards: sockets promoted-sockets waits promoted-waits sleeps files names",
        ],
    );
}

#[test]
fn descriptors_0_to_2_never_park() {
    assert_prints("standard", &["-1: socket pipe", "0:", "1:", "2:"]);
}

#[test]
fn a_signal_handler_never_parks_even_with_promotion_off() {
    let lines = ["an earlier handler parks: 0", "a later handler parks: 0"];
    assert_prints("handlers", &lines);
    assert_prints_with(&[("TOLLFREE_OFF", "1")], "handlers", &lines);
}

#[test]
fn a_write_that_may_not_wait_never_parks() {
    assert_prints("nonblocking", &["filling a ring parks: 0"]);
}

#[test]
fn acceptors_that_lost_a_caller_can_be_cancelled() {
    assert_prints("acceptors", &["all have ended"]);
}

#[test]
fn a_forked_child_does_not_take_the_wake_up_of_its_parents_fiber() {
    assert_prints("forking", &["the reader woke"]);
}

#[test]
fn a_client_that_is_stalled_on_a_barrier_is_reported() {
    if !needs(&["cc"]) {
        return;
    }
    let program = build();
    for process in BACK_ENDS.map(|back_end| Process::start(command(&program, back_end).arg("stall"))) {
        eventually("the stall is reported", || process.errors().ends_with('\n') || process.has_ended());
        let report = process.errors();
        assert!(
            report.starts_with("tollfree: ") && report.contains("client 0 of group") && report.contains("has stalled"),
            "{report}"
        );
        assert!(!process.has_ended(), "a report is all that should happen");
    }
}
