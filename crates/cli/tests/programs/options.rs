//! What `tollfree run`'s options, and its absence at one end, do to a connection.

use std::process::Command;

use tollfree_observe::Reason;

use crate::echo::{BUSY, Server, assert_both_promoted, converse, converse_at};
use crate::python;
use crate::support::{Address, Counters, Scratch, free_port, launched_with, needs, plain};

fn with(options: &[&str]) -> Command {
    python::blocking(launched_with(options, "python3"))
}

#[test]
fn a_peer_without_tollfree_gets_an_ordinary_connection() {
    if !needs(&["python3"]) {
        return;
    }
    let without = || python::blocking(plain("python3"));
    let [server, _] = converse(with(&[]), without());
    let [_, client] = converse(without(), with(&[]));
    server.assert_in_kernel(Reason::NoAnswer);
    client.assert_in_kernel(Reason::NoAnswer);
}

/// Converses over TCP and over a Unix socket, with options made from the address given to both ends.
fn converse_with(options: impl Fn(&Address) -> Vec<String>) -> [[Counters; 2]; 2] {
    let files = Scratch::new();
    let over = |address: Address| {
        let options = options(&address);
        let options: Vec<_> = options.iter().map(String::as_str).collect();
        converse_at(&address, with(&options), with(&options), BUSY)
    };
    [Address::ipv4(), Address::Unix(files.path("socket"))].map(over)
}

fn assert_excluded_by(options: impl Fn(&Address) -> Vec<String>) {
    if needs(&["python3"]) {
        converse_with(options).iter().flatten().for_each(|end| end.assert_in_kernel(Reason::Excluded));
    }
}

fn assert_promoted_with(options: impl Fn(&Address) -> Vec<String>) {
    if needs(&["python3"]) {
        converse_with(options).iter().for_each(assert_both_promoted);
    }
}

#[test]
fn only_admits_the_addresses_that_it_names() {
    assert_promoted_with(|address| vec![format!("--only={}", free_port()), format!("--only={address}")]);
}

#[test]
fn only_leaves_out_every_other_address() {
    assert_excluded_by(|_| vec![format!("--only={}", free_port())]);
}

#[test]
fn except_leaves_out_the_address_that_it_names() {
    assert_excluded_by(|address| vec![format!("--except={}", address.port_or_path())]);
}

#[test]
fn except_admits_every_other_address() {
    assert_promoted_with(|_| vec![format!("--except={}", free_port())]);
}

#[test]
fn except_wins_over_only() {
    assert_excluded_by(|address| vec![format!("--only={}", address.port_or_path()), format!("--except={address}")]);
}

#[test]
fn promote_after_sets_how_busy_a_connection_must_be() {
    const TOO_FEW_BY_DEFAULT: usize = 55;
    if !needs(&["python3"]) {
        return;
    }
    let after = |options, round_trips| converse_at(&Address::ipv4(), with(options), with(options), round_trips);
    let by_default = after(&[], TOO_FEW_BY_DEFAULT);
    let sooner = after(&["--promote-after", "2"], TOO_FEW_BY_DEFAULT);
    let later = after(&["--promote-after", "60000"], BUSY);
    by_default.iter().chain(&later).for_each(|end| end.assert_in_kernel(Reason::NotBusy));
    assert_both_promoted(&sooner);
}

#[test]
fn with_spin_off_the_ends_sleep_and_wake_each_other() {
    if !needs(&["python3"]) {
        return;
    }
    let ends = converse(with(&["--spin", "off"]), with(&["--spin", "off"]));
    assert_both_promoted(&ends);
    let doorbells: u64 = ends.iter().map(|end| end.total(|counts| counts.doorbells)).sum();
    assert!(doorbells > BUSY as u64 / 4, "{ends:?}");
}

#[test]
fn past_max_memory_connections_stay_in_the_kernel() {
    if !needs(&["python3"]) {
        return;
    }
    let server = Server::start(with(&["--max-memory", "80K"]), &Address::ipv4());
    let clients = [(); 3].map(|()| server.echo_for(with(&[]), BUSY));
    let (capped, [first, second, third]) = (Counters::of(&server.process), clients.each_ref().map(Counters::of));
    for client in clients {
        client.finish();
    }
    assert_eq!([None, Some(Reason::Memory)].map(|reason| capped.connections(reason)), [2, 1], "{capped:?}");
    first.assert_promoted();
    second.assert_promoted();
    assert_eq!(third.by_ring(), 0);
}

#[test]
fn a_client_past_max_memory_stays_in_the_kernel() {
    if needs(&["python3"]) {
        let [server, client] = converse(with(&[]), with(&["--max-memory", "4096"]));
        assert_eq!(server.by_ring(), 0);
        client.assert_in_kernel(Reason::Memory);
    }
}
