//! `tollfree ctl` on sockets, and `TOLLFREE_OFF`.

use std::fs;

use crate::scene::{Pair, attempt, json, listening, python, stat, talker, tollfree};
use crate::support::{Counters, Process, eventually, free_port, launched, needs, plain, run};

/// Waits for a stretch of the stream that takes only one route, by the counters and by the kernel's `TCP_INFO`.
#[track_caller]
fn await_route(pair: &mut Pair, ring: bool) {
    let kernel = |port: u16| {
        let sockets = run(plain("ss").args(["-Htin", &format!("sport = :{port}")]));
        let counts = sockets
            .split_whitespace()
            .filter_map(|word| word.strip_prefix("bytes_received:").or(word.strip_prefix("bytes_acked:")));
        counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>()
    };
    eventually("the route changes", || {
        let before = (Counters::of(&pair.server).by_ring(), kernel(pair.port));
        pair.advance(300_000);
        let (by_ring, by_kernel) = (Counters::of(&pair.server).by_ring() - before.0, kernel(pair.port) - before.1);
        if ring { by_kernel == 0 && by_ring > 0 } else { by_ring == 0 && by_kernel > 0 }
    });
}

#[test]
fn either_end_moves_a_loaded_connection_to_the_kernel_and_back_with_every_byte_in_place() {
    if !needs(&["python3", "ss"]) {
        return;
    }
    for role in ["ping", "stream"] {
        let mut pair = Pair::promoted(role, "");
        let ends = [pair.server.pid(), pair.client.pid()];
        let reason = |pid| stat(pid)["sockets"]["connections"][0]["reason"].take();
        for end in [0, 1] {
            tollfree("ctl", ends[end], &["off"]);
            await_route(&mut pair, false);
            assert_eq!([reason(ends[end]), reason(ends[1 - end])], ["off", "peer-off"]);
            tollfree("ctl", ends[end], &["on"]);
            await_route(&mut pair, true);
        }
        for step in 0..24 {
            tollfree("ctl", ends[step % 2], &[if step % 4 < 2 { "off" } else { "on" }]);
        }
        await_route(&mut pair, true);
        pair.client.finish();
    }
}

#[test]
fn redis_keeps_its_count_while_it_is_switched_under_fifty_clients() {
    if !needs(&["redis-server", "redis-cli", "redis-benchmark"]) {
        return;
    }
    let address = crate::support::Address::ipv4();
    let port = address.port_or_path();
    let mut redis = launched("redis-server");
    let server = Process::serving(
        redis.args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--logfile", "/dev/null"]),
        &address,
    );
    let load =
        Process::start(launched("redis-benchmark").args(["-p", &port, "--csv", "-n", "100000", "INCR", "total"]));
    eventually("it is promoted", || Counters::of(&server).by_ring() > 0);
    for switch in ["off", "on"].iter().cycle().take_while(|_| !load.has_ended()) {
        tollfree("ctl", server.pid(), &[switch]);
    }
    load.finish();
    assert_eq!(run(plain("redis-cli").args(["-p", &port, "GET", "total"])), "100000\n");
}

#[test]
fn a_server_that_is_off_passes_that_on_to_the_children_that_it_forks() {
    if !needs(&["python3"]) {
        return;
    }
    let port = free_port();
    let server = listening(talker(&mut python(), "forking", port, ""));
    tollfree("ctl", server.pid(), &["off", "spin=off"]);
    let client = talker(&mut python(), "ping", port, "");
    let child = || json(&tollfree("stat", server.pid(), &["--json"]))["processes"][1]["sockets"].clone();
    eventually("the child is busy", || child()["connections"][0]["reason"] == "off");
    assert_eq!((Counters::of(&client).by_ring(), &child()["spin"]), (0, &"off".into()));

    assert_eq!(json(&tollfree("ctl", server.pid(), &["on", "--json"]))["processes"].as_array().unwrap().len(), 2);
    eventually("it is promoted", || child()["totals"]["ring_in_bytes"].as_u64() > Some(100_000));
    assert_eq!(child()["totals"]["spin_ns"], 0);
    tollfree("ctl", server.pid(), &["spin=auto"]);
    eventually("it spins", || child()["totals"]["spin_ns"] != 0);
}

#[test]
fn one_wrong_change_stops_them_all() {
    if !needs(&["python3"]) {
        return;
    }
    let server = listening(talker(&mut python(), "server", free_port(), ""));
    for (wrong, message) in
        [("spin=fast", "write auto or off"), ("web.wait=any", "no group is running"), ("of", "write off")]
    {
        let (status, _, complaint) = attempt(&["ctl", &server.pid().to_string(), "off", wrong]);
        assert!(status == 125 && complaint.contains(message), "{complaint}");
    }
    assert_eq!(stat(server.pid())["sockets"]["on"], true);
}

#[test]
fn the_variable_disables_it_at_the_start_whatever_else_is_set() {
    if !needs(&["python3"]) {
        return;
    }
    let library = run(launched("printenv").arg("LD_PRELOAD"));
    let (mut by_hand, mut by_run) = (plain("python3"), python());
    by_hand.env("LD_PRELOAD", library.trim_end()).env("TOLLFREE_OFF", "1").env("TOLLFREE_SPIN", "nonsense");
    by_run.env("TOLLFREE_OFF", " Yes");
    for (server, loaded) in [(by_hand, true), (by_run, false)] {
        let mut pair = Pair::new(server, python(), "ping", "");
        pair.advance(500_000);
        Counters::of(&pair.client).assert_in_kernel(tollfree_observe::Reason::NoAnswer);
        assert_eq!(
            fs::read_to_string(format!("/proc/{}/maps", pair.server.pid())).unwrap().contains("libtollfree"),
            loaded
        );
        assert_eq!(crate::scene::diagnose(pair.server.pid(), "off").0, 1);
    }
}
