//! Faults that last. A connection then ends in a reset: never in a clean end, a gap or a repeat.
//!
//! A busy machine may use up the short time-out before the test has done anything. The same must hold then.

use rustix::process::Signal;

use crate::hosts::{Gateway, Host, Pair, hosts, link};
use crate::scene::Peer;
use crate::support::eventually;

const IMPATIENT: &str = "--always --timeout 2";

fn await_carried(gateway: &Gateway, pair: &Pair) {
    let has_rings = |end: &Peer| !end.process.errors().is_empty() || end.counters().by_ring() > 1000;
    eventually("the gateway carries the connection", || has_rings(&pair.client) && has_rings(&pair.server));
    assert!(gateway.bytes() > 0);
}

/// What a `peer.c` says as it gives up.
fn last_words(end: &Peer) -> String {
    eventually("its stream ends", || end.process.errors().ends_with('\n'));
    end.process.errors()
}

#[track_caller]
fn assert_reset(end: &Peer) {
    let words = last_words(end);
    let is_end = words.starts_with("peer: the stream has ended") || words.starts_with("peer: a write failed");
    assert!(is_end && words.ends_with("(Connection reset by peer)\n"), "{words}");
}

/// Two hosts, whose gateways carry a pair of each kind.
fn carried(a: &Host, b: &Host) -> ([Gateway; 2], [Pair; 3]) {
    let (gateways, pairs) = (link(a, b, IMPATIENT), Pair::of_each_kind(a, b));
    pairs.iter().for_each(|pair| await_carried(&gateways[0], pair));
    (gateways, pairs)
}

fn assert_both_ends_reset(pairs: &[Pair]) {
    pairs.iter().flat_map(|pair| [&pair.client, &pair.server]).for_each(assert_reset);
}

#[test]
fn a_gateway_that_stays_dead_resets_both_ends() {
    let Some([a, b]) = hosts() else { return };
    let ([near, far], pairs) = carried(&a, &b);
    drop(far);
    assert_both_ends_reset(&pairs);
    eventually("the other gateway lets go of them", || near.link().carried == 0);
    assert_eq!(near.link().counts.resets, 3);
}

#[test]
fn both_ends_are_reset_with_no_gateway_left_to_tell_them() {
    let Some([a, b]) = hosts() else { return };
    let (gateways, pairs) = carried(&a, &b);
    drop(gateways);
    assert_both_ends_reset(&pairs);
}

#[test]
fn a_link_that_stays_cut_resets_both_ends() {
    let Some([a, b]) = hosts() else { return };
    let (_gateways, pairs) = carried(&a, &b);
    b.plug(false);
    assert_both_ends_reset(&pairs);
}

#[test]
fn a_host_that_dies_leaves_its_peers_with_a_reset() {
    let Some([a, b]) = hosts() else { return };
    let ([far, _near], pairs) = carried(&a, &b);
    a.plug(false);
    drop(far);
    pairs.map(|pair| pair.server).iter().for_each(assert_reset);
}

#[test]
fn the_end_of_a_writer_whose_last_bytes_died_with_its_gateway_is_a_reset() {
    let Some([a, b]) = hosts() else { return };
    let ([near, _far], mut pair) = (link(&a, &b, "--always --timeout 3"), Pair::paced(&a, &b, 7000, "one_way=1"));
    await_carried(&near, &pair);
    // At rest it makes no call, so it learns nothing before its last write.
    pair.client.process.ask("rest");
    near.process.signal(Signal::STOP);
    let sent = pair.client.process.ask("last");
    drop(near);
    assert!(pair.client.process.wait().0.success());
    // About one write in a second takes the kernel. If the last did, nothing is missing.
    if last_words(&pair.server) != format!("peer: the stream has ended after {sent} bytes (Success)\n") {
        assert_reset(&pair.server);
    }
}
