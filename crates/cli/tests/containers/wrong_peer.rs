//! Streams that look alike are never mixed up. `peer.c` exits at the first byte that is not its own stream's.

use tollfree_observe::Reason;

use crate::folder::diagnose;
use crate::network::{Namespace, needs_namespaces, two_containers};
use crate::scene::{MESSAGE, Scene, source};
use crate::support::{Process, TOLLFREE, eventually, plain};

/// Streams are alike for this many messages, which is past their first chance of promotion.
const ALIKE: u64 = 160;

fn alike(tag: usize) -> String {
    format!("anonymous={} tag={tag}", ALIKE * MESSAGE)
}

#[test]
fn two_thousand_connections_that_start_together_with_the_same_bytes() {
    const EACH: usize = 1000;
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    // Two pairs can write at the very same moment. Fewer calls before the search keep the test short.
    let [client, server] = [&a, &b].map(|inside| scene.at(inside).under(&["env", "TOLLFREE_PROMOTE_AFTER=16"]));
    let arguments = |pair| format!("10.0.0.3:700{pair} anonymous={} tag={pair} connections={EACH}", 60 * MESSAGE);
    let mut servers = [0, 1].map(|pair| server.serve(&arguments(pair)));
    let mut clients = [0, 1].map(|pair| client.connect(&arguments(pair)));
    for peer in clients.iter_mut().chain(&mut servers) {
        peer.assert_promoted(EACH);
        peer.advance(60 * MESSAGE);
    }
    assert_eq!(scene.names(), [""; 0]);
}

/// Two hosts' containers have the same addresses, ports and bytes, and one folder.
fn assert_twins_are_told_apart(timestamps: u8) {
    if !needs_namespaces() {
        return;
    }
    let (scene, networks) = (Scene::new(), [two_containers(), two_containers()]);
    for (_, a, b) in &networks {
        b.sh(&format!("echo {timestamps} >/proc/sys/net/ipv4/tcp_timestamps"));
        a.sh(&format!(
            "cd /proc/sys/net/ipv4; echo {timestamps} >tcp_timestamps; echo 40000 40019 >ip_local_port_range"
        ));
    }
    let arguments = |twin| format!("10.0.0.3:7000 connections=20 {}", alike(twin));
    let mut servers = [0, 1].map(|twin| scene.at(&networks[twin].2).serve(&arguments(twin)));
    let mut clients = [0, 1].map(|twin| scene.at(&networks[twin].1).connect(&arguments(twin)));
    for peer in clients.iter_mut().chain(&mut servers) {
        peer.assert_promoted(20);
        peer.advance(ALIKE * MESSAGE);
    }
}

#[test]
fn containers_with_the_same_addresses_on_different_bridges() {
    assert_twins_are_told_apart(1);
}

#[test]
fn the_same_with_timestamps_switched_off() {
    assert_twins_are_told_apart(0);
}

#[test]
fn the_same_with_timestamps_that_have_no_random_offset() {
    assert_twins_are_told_apart(2);
}

/// Joins two namespaces, as 10.0.0.2 and 10.0.0.3, by a process that holds each packet back.
fn delayed_link(a: &Namespace, b: &Namespace, microseconds: u32) -> Process {
    let mut link = Process::start(a.enter().arg("python3").arg(source("link.py")).arg(microseconds.to_string()));
    assert_eq!(link.line(), "ready");
    a.sh(&format!("ip link set far netns {}; ip address add 10.0.0.2/24 dev near; ip link set near up", b.pid()));
    b.sh("ip address add 10.0.0.3/24 dev far; ip link set far up");
    link
}

#[test]
fn a_delayed_link_is_not_cut_short() {
    if !needs_namespaces() {
        return;
    }
    for microseconds in [0, 500] {
        let (scene, a, b) = (Scene::new(), Namespace::new(), Namespace::new());
        let _link = delayed_link(&a, &b, microseconds);
        let mut server = scene.at(&b).serve("10.0.0.3:7000");
        let mut client = scene.at(&a).connect("10.0.0.3:7000");
        client.assert_stays_in_kernel(1200, &[Reason::NotFound, Reason::Unproven]);
        server.assert_stays_in_kernel(0, &[Reason::NotFound, Reason::Unproven]);
    }
}

#[test]
fn a_peer_on_another_host_is_not_taken_for_its_local_twin() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    let (near, far, far_folder) = (Namespace::new(), Namespace::new(), scene.make_folder("far", 0o1777));
    let _link = delayed_link(&near, &far, 100);
    let arguments = |tag| format!("10.0.0.3:7000 connections=4 {}", alike(tag));
    let _far_server = scene.at(&far).with_folder(&far_folder).serve(&arguments(0));
    // The local server's own client is not launched, so it is for ever looking for one with just these bytes.
    let mut server = scene.at(&b).serve(&arguments(1));
    let _plain_client = scene.at(&a).unlaunched().connect(&format!("{} pause_us=100", arguments(1)));
    scene.at(&near).connect(&arguments(0)).assert_stays_in_kernel(1200, &[Reason::NotFound, Reason::Unproven]);
    server.assert_stays_in_kernel(0, &[Reason::NotFound, Reason::Unproven]);
}

/// A proxy passes on the bytes, and nearly their timing. One that spins is the quickest, and one that shares the writer's
/// CPU can run inside the writer's own call.
#[test]
fn a_proxy_that_is_not_launched_is_not_bypassed() {
    if !needs_namespaces() {
        return;
    }
    let one_cpu = ["taskset", "--cpu-list", &rustix::thread::sched_getcpu().to_string()].map(String::from);
    let one_cpu = one_cpu.each_ref().map(String::as_str);
    for (manner, wrapper) in [("spin", &[][..]), ("sleep", &[]), ("sleep", &one_cpu)] {
        let (scene, (host, a, b)) = (Scene::new(), two_containers());
        scene.compile("cc", "proxy.c", "proxy", &[]);
        let mut server = scene.at(&b).under(wrapper).serve("10.0.0.3:7000");
        let _proxy = scene.at(&host.0).under(wrapper).unlaunched().start("proxy", &format!("10.0.0.3 {manner}"));
        let mut client = scene.at(&a).under(wrapper).connect("10.0.0.1:7000");
        eventually("the client starts", || client.carried() > 0);
        client.assert_stays_in_kernel(2500, &[Reason::NotFound, Reason::Unproven]);
        // `routes.rs` follows the fix, which is to launch the proxy.
        eventually("the doctor blames the peer", || {
            diagnose(&mut plain(TOLLFREE), &client.pid.to_string()).starts_with("no-gain; peer-")
        });
        server.assert_stays_in_kernel(0, &[Reason::NotFound, Reason::Unproven]);
    }
}
