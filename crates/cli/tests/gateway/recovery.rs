//! Faults that cost no connection a byte.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use tollfree_shm::ring::CAPACITY;

use crate::hosts::{Gateway, Host, PATIENT, Pair, hosts, link};
use crate::scene::MESSAGE;
use crate::support::eventually;

/// A pair of each kind, and one that keeps many bytes on their way.
fn with_load(a: &Host, b: &Host) -> Vec<Pair> {
    let load = Pair::start(a.program(), b.program(), b.at(7000), 4, "size=3000 depth=8 pause_us=100");
    Pair::of_each_kind(a, b).into_iter().chain([load]).collect()
}

#[track_caller]
fn assert_carries_all(gateway: &Gateway, pairs: &mut [Pair]) {
    for pair in pairs {
        gateway.assert_carries(pair);
    }
    assert_eq!(gateway.link().counts.resets, 0);
}

#[test]
fn a_gateway_that_is_told_to_stop_drains_and_the_connections_return_to_the_next() {
    let Some([a, b]) = hosts() else { return };
    let (mut gateways, mut pairs) = (link(&a, &b, PATIENT), with_load(&a, &b));
    for (which, (host, peer, signal)) in [(&a, &b, Signal::TERM), (&b, &a, Signal::INT)].into_iter().enumerate() {
        assert_carries_all(&gateways[which], &mut pairs);
        gateways[which].process.signal(signal);
        let (status, log) = gateways[which].process.wait();
        assert!(status.success() && log.ends_with("stopped: every connection is back in the kernel\n"), "{log}");
        for pair in &mut pairs {
            eventually("the connections are in the kernel", || pair.client.counters().connections(None) == 0);
            pair.client.advance(10 * MESSAGE);
        }
        gateways[which] = host.gateway(peer, PATIENT);
    }
    gateways.iter().for_each(|gateway| assert_carries_all(gateway, &mut pairs));
}

#[test]
fn connections_resume_after_either_gateway_or_both_are_killed() {
    let Some([a, b]) = hosts() else { return };
    let (mut gateways, mut pairs) = (link(&a, &b, PATIENT), with_load(&a, &b));
    assert_carries_all(&gateways[0], &mut pairs);
    for victims in [&[0][..], &[1], &[1, 0]] {
        victims.iter().for_each(|&which| gateways[which].process.kill());
        for &which in victims {
            gateways[which] = [&a, &b][which].gateway([&b, &a][which], PATIENT);
        }
        assert_carries_all(&gateways[victims[0]], &mut pairs);
        assert!(gateways[victims[0]].link().counts.resumed >= 3);
    }
    assert_eq!(gateways[0].link().counts.resets, 0);
}

#[test]
fn a_program_that_makes_no_call_for_longer_than_the_time_out_still_resumes() {
    const TIMEOUT: u64 = 4;
    let Some([a, b]) = hosts() else { return };
    let (gateways, mut pairs) = (link(&a, &b, PATIENT), Pair::of_each_kind(&b, &a));
    assert_carries_all(&gateways[0], &mut pairs);
    pairs.iter_mut().for_each(|pair| _ = pair.client.process.ask("rest"));
    drop(gateways);
    // The servers' gateway comes last, and dials at once. So the short time-out does not have to cover a start.
    let gateways = link(&a, &b, &format!("--always --timeout {TIMEOUT}"));
    sleep(Duration::from_secs(TIMEOUT + 1));
    pairs.iter_mut().for_each(|pair| pair.client.process.tell(""));
    assert_carries_all(&gateways[0], &mut pairs);
    assert!(gateways[1].link().counts.resumed >= 3);
}

#[test]
fn connections_go_on_after_the_link_was_cut_or_torn_down_for_a_moment() {
    let Some([a, b]) = hosts() else { return };
    let ([near, _far], mut pairs) = (link(&a, &b, PATIENT), with_load(&a, &b));
    assert_carries_all(&near, &mut pairs);
    b.plug(false);
    sleep(Duration::from_millis(300));
    b.plug(true);
    assert_carries_all(&near, &mut pairs);
    b.filter("tcp dport 7400 reject with tcp reset");
    eventually("the link is down", || near.link().problem.is_some());
    b.lift_filter();
    assert_carries_all(&near, &mut pairs);
    assert!(near.link().counts.resumed >= 3);
}

#[test]
fn a_reader_that_has_stopped_holds_up_only_its_own_connection_and_costs_no_memory() {
    let Some([a, b]) = hosts() else { return };
    let gateways = link(&a, &b, PATIENT);
    let (mut stream, mut other) = (Pair::paced(&a, &b, 7000, "one_way=1 size=8000"), Pair::paced(&a, &b, 7001, ""));
    gateways[0].assert_carries(&mut stream);
    let memory = || gateways.iter().map(|gateway| gateway.memory("VmRSS")).sum::<u64>();
    stream.server.process.signal(Signal::STOP);
    let state = || std::fs::read_to_string(format!("/proc/{}/stat", stream.server.pid)).unwrap();
    eventually("the reader has stopped", || state().contains(") T "));
    let (memory_before, by_ring) = (memory(), stream.client.counters().by_ring());
    let written = || stream.client.counters().total(|counts| counts.ring_out + counts.kernel_out);
    eventually("the writer is held up, and the other connection is not", || {
        let before = written();
        gateways[1].assert_carries(&mut other);
        other.client.advance(50 * MESSAGE);
        written() == before
    });
    // One ring's worth may have been read, and not yet reported.
    assert!(stream.client.counters().by_ring() - by_ring <= 2 * CAPACITY as u64);
    assert!(memory() < memory_before + 8192, "from {memory_before} KiB to {}", memory());
    // The writer is in the middle of a write, and hears nothing of this.
    drop(gateways);
    let gateways = link(&a, &b, PATIENT);
    stream.server.process.signal(Signal::CONT);
    gateways[0].assert_carries(&mut stream);
    let sent = stream.client.carried();
    eventually("the reader has checked it all", || stream.server.carried() >= sent);
}

#[test]
fn a_firewall_rule_on_the_connection_stops_it_until_the_rule_is_lifted() {
    /// What the manual promises.
    const LIMIT: Duration = Duration::from_secs(2);
    let Some([a, b]) = hosts() else { return };
    let ([near, _far], mut pair) = (link(&a, &b, PATIENT), Pair::paced(&a, &b, 7000, ""));
    near.assert_carries(&mut pair);
    b.filter("tcp dport 7000 drop");
    sleep(LIMIT);
    let checked = pair.client.carried();
    sleep(LIMIT / 4);
    // A message may have been on its way to a process that had no CPU.
    assert!(pair.client.carried() <= checked + 2 * MESSAGE, "the gateways take bytes past the firewall");
    b.lift_filter();
    near.assert_carries(&mut pair);
}
