//! A firewall's rules hold for a promoted TCP connection.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::scene::Pair;
use crate::support::{Counters, Process, TOLLFREE, eventually, needs, needs_root, plain, run};

/// What the manual promises.
const LIMIT: Duration = Duration::from_secs(2);

/// Drops the packets that a rule matches, at one of netfilter's hooks, in a network namespace of the test's own.
fn assert_drop_stops_the_stream(role: &str, hook: &str, direction: &str) {
    if !needs(&["python3", "ip", "nft", "unshare", "nsenter"]) || !needs_root() {
        return;
    }
    let mut network = Process::start(plain("unshare").args(["--net", "cat"]));
    network.ask("started");
    let inside = |words: &[&str]| -> Command {
        let mut command = plain("nsenter");
        command.args(["--net", "--target", &network.pid().to_string()]).args(words);
        command
    };
    let nft = |rules: &str| run(inside(&[]).arg(plain("nft").get_program()).arg(rules));
    let python = || inside(&[TOLLFREE, "run", "--", "python3"]);
    run(&mut inside(&["ip", "link", "set", "lo", "up"]));
    let mut pair = Pair::new(python(), python(), role, "");
    let assert_takes_the_ring = |pair: &Pair| {
        let before = Counters::of(&pair.server).by_ring();
        eventually("the ring carries bytes", || Counters::of(&pair.server).by_ring() > before + 100_000);
    };
    assert_takes_the_ring(&pair);

    let port = pair.port;
    nft(&format!("table inet t {{ chain c {{ type filter hook {hook} priority 0; tcp {direction} {port} drop; }}; }}"));
    sleep(LIMIT);
    let mut checked = || pair.client.ask("").parse::<u64>().unwrap();
    let before = checked();
    sleep(LIMIT / 4);
    // An end that had no CPU may only now get to the bytes that were on their way.
    let in_flight = if role == "stream" { 170_000 } else { 2000 };
    assert!(checked() <= before + in_flight, "bytes still pass");

    nft("delete table inet t");
    pair.advance(1_000_000);
    assert_takes_the_ring(&pair);
}

#[test]
fn requests_stop_while_they_are_dropped_on_arrival() {
    assert_drop_stops_the_stream("ping", "input", "dport");
}

#[test]
fn replies_stop_while_they_are_dropped_on_departure() {
    assert_drop_stops_the_stream("ping", "output", "sport");
}

#[test]
fn a_stream_stops_while_it_is_dropped() {
    assert_drop_stops_the_stream("stream", "output", "dport");
}
