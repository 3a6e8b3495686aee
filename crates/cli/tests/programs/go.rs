//! Go, whose runtime makes its system calls itself, in each way that it can be linked.

use std::path::Path;
use std::process::Command;

use tollfree_observe::Reason;

use crate::built::{self, assert_promoted};
use crate::echo::{BUSY, assert_both_still_promoted, converse};
use crate::python;
use crate::support::{Address, Counters, Process, launched, needs};

#[test]
fn static_1_8_is_promoted() {
    assert_promoted("go-1.8-static-echo");
}

#[test]
fn dynamic_1_8_is_promoted() {
    assert_promoted("go-1.8-dynamic-echo");
}

#[test]
fn static_1_19_is_promoted() {
    assert_promoted("go-1.19-static-echo");
}

#[test]
fn dynamic_1_19_is_promoted() {
    assert_promoted("go-1.19-dynamic-echo");
}

#[test]
fn static_newest_is_promoted() {
    assert_promoted("go-newest-static-echo");
}

#[test]
fn dynamic_newest_is_promoted() {
    assert_promoted("go-newest-dynamic-echo");
}

#[test]
fn static_cgo_is_promoted() {
    assert_promoted("go-newest-staticcgo-echo");
}

#[test]
fn pie_is_promoted() {
    assert_promoted("go-newest-pie-echo");
}

#[test]
fn the_race_detector_finds_nothing_while_promoted() {
    assert_promoted("go-newest-race-echo");
}

#[test]
fn a_static_program_is_promoted_with_a_peer_on_libc() {
    let Some(program) = built::program("go-newest-static-echo").filter(|_| needs(&["python3"])) else { return };
    let peer = || python::blocking(launched("python3"));
    let conversations = [converse(launched(&program), peer()), converse(peer(), launched(&program))];
    conversations.iter().for_each(assert_both_still_promoted);
}

fn workload(program: &Path, arguments: &[&str]) -> Command {
    let mut command = launched(program);
    command.args(arguments);
    command
}

/// `io.Copy` uses `splice`, with which a ring loses.
#[test]
fn io_copy_returns_to_the_kernel_with_every_byte() {
    if let Some(program) = built::program("go-newest-static-workloads") {
        let [server, _] = converse(workload(&program, &["splice"]), workload(&program, &["splice"]));
        assert_eq!(server.connections(Some(Reason::Feature)), 1, "{server:?}");
    }
}

/// Both ends profile themselves, collect garbage, preempt a spinning goroutine and run children throughout.
fn assert_net_http_is_promoted(name: &str) {
    const CONNECTIONS: usize = 32;
    let Some(program) = built::program(name) else { return };
    let address = Address::ipv4();
    let port = address.port_or_path();
    let server = Process::serving(&mut workload(&program, &["http", "server", &port]), &address);
    let mut client = Process::start(&mut workload(&program, &["http", "client", &port, &CONNECTIONS.to_string()]));
    assert_eq!(client.line(), "done");
    let ends = [&server, &client].map(Counters::of);
    client.finish();
    assert_both_still_promoted(&ends);
    for end in ends {
        assert_eq!(end.connections(None), CONNECTIONS, "{end:?}");
    }
}

#[test]
fn static_net_http_is_promoted_beside_signals_and_children() {
    assert_net_http_is_promoted("go-newest-static-workloads");
}

#[test]
fn dynamic_net_http_is_promoted_beside_cgo_signals_and_children() {
    assert_net_http_is_promoted("go-newest-dynamic-workloads");
}

#[test]
fn static_net_http_is_promoted_beside_cgo_signals_and_children() {
    assert_net_http_is_promoted("go-newest-staticcgo-workloads");
}

/// Go switches goroutines when a read finds nothing, and otherwise only after 10 ms: thousands of round trips on rings.
#[test]
fn a_busy_connection_does_not_starve_other_goroutines() {
    const LONGEST_FAIR_RUN: usize = 100;
    let Some(program) = built::program("go-newest-static-workloads") else { return };
    let mut process = Process::start(workload(&program, &["fairness"]).env("GOMAXPROCS", "1"));
    let mut longest_run_in = |round_trips: usize| process.ask(&round_trips.to_string()).parse::<usize>().unwrap();
    // These include the round trips before promotion, which the kernel answers.
    longest_run_in(BUSY);
    let longest = longest_run_in(20_000);
    Counters::of(&process).assert_still_promoted();
    assert!(longest <= LONGEST_FAIR_RUN, "a runnable goroutine waited for {longest} round trips");
}
