//! A holder that is stopped or killed at any instruction of a call harms no other holder.
//!
//! `peers/stepper.c` makes the trials and checks the bytes, since it has to be both a holder and the victim's tracer.

use crate::peer::source;
use crate::scene::{Transport, for_each};
use crate::support::{Scratch, launched_with, needs, plain, run};

/// How many evenly spread instructions of a call are tried, beside the return from each of its system calls.
const SPREAD: usize = 24;

fn assert_harmless_within(call: &str) {
    if !needs(&["cc"]) {
        return;
    }
    let files = Scratch::new();
    let stepper = files.path("stepper");
    run(plain("cc").args(["-O1", "-Wall", "-Wl,-z,now", "-o"]).arg(&stepper).arg(source("stepper.c")));
    for_each(["stop", "kill"], |transport, fate| {
        let transport = match transport {
            Transport::Tcp => "tcp",
            Transport::Unix => "unix",
        };
        let mut command = launched_with(&["--promote-after", "3"], &stepper);
        let report = run(command.args([transport, call, fate, &SPREAD.to_string()]));
        let counts: Vec<usize> = report.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [trials, promoted] = counts[..] else { panic!("{report}") };
        assert!(trials > SPREAD && promoted == trials, "{report}");
    });
}

#[test]
fn a_holder_may_stop_or_die_anywhere_in_its_first_read() {
    assert_harmless_within("read");
}

#[test]
fn a_holder_may_stop_or_die_anywhere_in_its_write() {
    assert_harmless_within("write");
}

#[test]
fn a_holder_may_stop_or_die_anywhere_in_its_close() {
    assert_harmless_within("close");
}

#[test]
fn a_holder_may_stop_or_die_anywhere_in_its_exec() {
    assert_harmless_within("exec");
}

#[test]
fn a_child_may_die_anywhere_in_its_parents_memory() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let spawner = files.path("spawner");
        run(plain("cc").args(["-O1", "-Wall", "-Wl,-z,now", "-o"]).arg(&spawner).arg(source("spawner.c")));
        for way in ["vfork", "clone", "spawn"] {
            let trials = run(launched_with(&["--promote-after", "3"], &spawner).args([way, "60"]));
            assert!(trials.trim().parse::<usize>().unwrap() > SPREAD, "{way}: {trials}");
        }
    }
}
