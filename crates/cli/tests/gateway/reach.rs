//! Which connections take a gateway, and over what.

use tollfree_observe::Reason;

use crate::hosts::{PACED, PATIENT, Pair, hosts, link};
use crate::operator::assert_diagnosis;
use crate::scene::source;
use crate::support::{TEST_PROGRAMS, TOLLFREE, needs, plain, run};

#[test]
fn one_connection_would_not_gain_and_stays_in_the_kernel() {
    let Some([a, b]) = hosts() else { return };
    let ([near, _far], mut pair) = (link(&a, &b, "--timeout 600"), Pair::paced(&a, &b, 7000, ""));
    for end in [&mut pair.client, &mut pair.server] {
        end.assert_stays_in_kernel(50, &[Reason::NoGain]);
        assert_diagnosis(end.pid, "gateway-no-gain", "busy connections to one host", "the kernel is faster");
    }
    assert_eq!((near.bytes(), near.link().waiting), (0, 1));
}

#[test]
fn a_far_program_that_is_not_launched_is_served_by_the_kernel() {
    let Some([a, b]) = hosts() else { return };
    let _gateways = link(&a, &b, PATIENT);
    let mut pair = Pair::start(a.program(), b.program().unlaunched(), b.at(7000), 1, PACED);
    pair.client.assert_stays_in_kernel(50, &[Reason::NoAnswer]);
    assert_diagnosis(
        pair.client.pid,
        "peer-not-launched",
        "10.0.0.3:7000 has not asked",
        "on 10.0.0.3, start the program",
    );
}

#[test]
fn ipv6_is_carried() {
    let Some([mut a, mut b]) = hosts() else { return };
    [a.ip, b.ip] = ["fd00::2", "fd00::3"].map(|ip| ip.parse().unwrap());
    let [near, _far] = link(&a, &b, PATIENT);
    near.assert_carries(&mut Pair::paced(&a, &b, 7000, ""));
}

#[test]
fn an_ipv4_client_of_an_ipv6_listener_is_carried() {
    let Some([a, b]) = hosts() else { return };
    let [near, _far] = link(&a, &b, PATIENT);
    let server = b.program().serve("[::]:7000 strict=1");
    near.assert_carries(&mut Pair {
        client: a.program().connect(&format!("{} {PACED}", b.at(7000))),
        server,
        connections: 1,
    });
}

#[test]
fn a_provider_with_only_datagrams_carries_short_and_long_writes() {
    // Each endpoint would otherwise fill far larger pools as it opens.
    const DATAGRAMS: &[&str] =
        &["FI_PROVIDER=tcp;ofi_rxm,tcp", "FI_OFI_RXM_BUFFER_SIZE=2048", "FI_OFI_RXM_MSG_RX_SIZE=64"];
    let Some([a, b]) = hosts() else { return };
    let [_far, near] = [(&b, &a), (&a, &b)]
        .map(|(host, peer)| host.gateway_under(DATAGRAMS, &format!("{PATIENT} --peer {}", peer.address())));
    assert!(near.greeting.ends_with("provider tcp;ofi_rxm"), "{}", near.greeting);
    for (port, size) in [(7000, "size=64"), (7001, "size=50000")] {
        near.assert_carries(&mut Pair::paced(&a, &b, port, size));
    }
}

#[test]
fn a_static_client_and_a_go_server_are_carried() {
    let go = format!("{TEST_PROGRAMS}/go/newest/bin/go");
    let Some([a, b]) = hosts().filter(|_| needs(&[&go])) else { return };
    a.scene.compile("cc", "peer.c", "static", &["-static"]);
    let mut build = plain(go);
    build.env("CGO_ENABLED", "0").env("GOCACHE", format!("{TEST_PROGRAMS}/go/cache"));
    run(build.args(["build", "-o"]).args([a.scene.scratch.path("go"), source("echo.go")]));
    let gateways = link(&a, &b, PATIENT);
    let [at_a, at_b] = [&a, &b].map(|host| [TOLLFREE, "run", "--rendezvous", host.folder.to_str().unwrap(), "--"]);
    let server = b.program().unlaunched().under(&at_b).start("go", "");
    let client =
        a.program().unlaunched().under(&at_a).start("static", &format!("connect {} connections=4 {PACED}", b.at(7000)));
    let mut pair = Pair { client, server, connections: 4 };
    gateways[1].assert_carries(&mut pair);
    drop(gateways);
    link(&a, &b, PATIENT)[1].assert_carries(&mut pair);
}
