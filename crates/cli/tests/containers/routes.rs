//! Each route between two ends is promoted, and shows the kernel's addresses throughout.

use tollfree_observe::Reason;

use crate::network::{Host, Namespace, needs_namespaces, two_containers};
use crate::scene::{Peer, Scene, Start};
use crate::support::{TOLLFREE, assert_doctor_approves, eventually, plain, run};

/// Promotes one connection between two users that share no namespace. Returns the addresses that each end sees then.
fn promote(client: Start<'_>, to: &str, server: Start<'_>, listener: &str) -> [Vec<String>; 2] {
    let mut server = server.isolated(1001).serve(listener);
    let mut client = client.isolated(1002).connect(to);
    client.assert_promoted(1);
    server.assert_promoted(1);
    assert_doctor_approves(&[client.pid]);
    [client.addresses(), server.addresses()]
}

fn host_of(address: &str) -> &str {
    address.rsplit_once(':').unwrap().0
}

#[test]
fn two_containers_on_a_bridge() {
    if needs_namespaces() {
        let (scene, (_host, a, b)) = (Scene::new(), two_containers());
        for to in ["10.0.0.3:7000", "[fd00::3]:7001"] {
            let [client, server] = promote(scene.at(&a), to, scene.at(&b), to);
            assert_eq!([&client[1], &server[0], &server[1]], [to, to, &client[0]]);
        }
        assert_eq!(scene.names(), [""; 0]);
    }
}

#[test]
fn a_container_and_its_host_either_way_round() {
    if needs_namespaces() {
        let (scene, host) = (Scene::new(), Host::new());
        let container = host.container(2);
        for (to_container, to_host) in [("10.0.0.2:7000", "10.0.0.1:7000"), ("[fd00::2]:7001", "[fd00::1]:7001")] {
            promote(scene.at(&host.0), to_container, scene.at(&container), to_container);
            promote(scene.at(&container), to_host, scene.at(&host.0), to_host);
        }
    }
}

fn assert_published_port_is_promoted(masquerade: &str) {
    if needs_namespaces() {
        let (scene, (host, a, b)) = (Scene::new(), two_containers());
        host.publish("10.0.0.3", "[fd00::3]", masquerade);
        for (to, listener) in [("10.0.0.1:80", "10.0.0.3:7000"), ("[fd00::1]:80", "[fd00::3]:7000")] {
            let [client, server] = promote(scene.at(&a), to, scene.at(&b), listener);
            assert_eq!([&client[1], &server[0], host_of(&server[1])], [to, listener, host_of(to)]);
        }
    }
}

#[test]
fn a_published_port_that_keeps_the_source_port() {
    assert_published_port_is_promoted("masquerade");
}

#[test]
fn a_published_port_that_randomises_it() {
    assert_published_port_is_promoted("masquerade fully-random");
}

#[test]
fn a_service_address_in_front_of_two_back_ends() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (host, a, b)) = (Scene::new(), two_containers());
    let back_ends = [b, host.container(4)];
    let in_turn = |first, second| format!("numgen inc mod 2 map {{ 0 : {first}, 1 : {second} }}");
    host.publish(&in_turn("10.0.0.3", "10.0.0.4"), &in_turn("fd00::3", "fd00::4"), "masquerade random");
    for (to, listener) in [("10.96.0.1:80", "0.0.0.0:7000"), ("[fd96::1]:80", "[::]:7000")] {
        let mut servers = [0, 1].map(|at| scene.at(&back_ends[at]).isolated(1001 + at as u32).serve(listener));
        let mut client = scene.at(&a).isolated(1003).connect(&format!("{to} connections=8"));
        client.assert_promoted(8);
        servers.iter_mut().for_each(|server| server.assert_promoted(4));
        assert_eq!(client.addresses()[1], to);
        // The next listener takes the same port, which it can only if the client closes first.
        drop(client);
        servers
            .iter_mut()
            .for_each(|server| eventually("the server closes", || server.counters().connections(None) == 0));
    }
}

#[test]
fn a_unix_socket_on_a_shared_volume() {
    if !needs_namespaces() {
        return;
    }
    let (scene, a, b) = (Scene::new(), Namespace::new(), Namespace::new());
    let volume = scene.make_folder("volume", 0o1777);
    let path = |name| volume.join(name).to_str().unwrap().to_owned();
    // Neither end can name the other's user.
    promote(scene.at(&a), &path("unmapped"), scene.at(&b), &path("unmapped"));
    let other_user = ["setpriv", "--reuid", "1001", "--regid", "1001", "--clear-groups"];
    for (name, server) in [("same-user", scene.at(&b)), ("other-user", scene.at(&b).under(&other_user))] {
        let mut server = server.serve(&path(name));
        scene.at(&a).connect(&format!("{} connections=20", path(name))).assert_promoted(20);
        server.carried();
    }
    assert_eq!(scene.names(), [""; 0]);
}

#[test]
fn a_redirect_to_a_sidecar_needs_no_folder_and_keeps_its_original_destination() {
    if !needs_namespaces() {
        return;
    }
    let (scene, host) = (Scene::new(), Host::new());
    let pod = host.container(2);
    pod.nft("table inet nat { chain out { type nat hook output priority -100; tcp dport 80 redirect to :15001; }; }");
    let start = scene.at(&pod).with_folder("off");
    for (to, listener) in [("10.96.0.1:80", "127.0.0.1:15001"), ("[fd96::1]:80", "[::1]:15001")] {
        let [client, server] = promote(start, to, start, listener);
        assert_eq!([&client[1], &server[0], &server[2]], [to, listener, to]);
    }
}

#[test]
fn blocking_calls_pipelines_large_messages_and_one_way_streams() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    let shapes = ["blocking=1", "depth=8", "size=20000", "one_way=1 pause_us=50", "one_way=1 pause_us=50 blocking=1"];
    for (port, shape) in (7000..).zip(shapes) {
        let arguments = format!("10.0.0.3:{port} {shape}");
        let mut server = scene.at(&b).serve(&arguments);
        let mut client = scene.at(&a).connect(&arguments);
        client.assert_promoted(1);
        server.assert_promoted(1);
    }
}

#[test]
fn an_end_that_is_switched_on_late_is_still_found() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b)) = (Scene::new(), two_containers());
    let server = scene.at(&b).serve("10.0.0.3:7000");
    let switch = |peer: &Peer, state| run(plain(TOLLFREE).args(["ctl", &peer.pid.to_string(), state]));
    switch(&server, "off");
    let mut client = scene.at(&a).connect("10.0.0.3:7000");
    client.assert_stays_in_kernel(2000, &[Reason::NotFound]);
    switch(&server, "on");
    client.assert_promoted(1);
}

#[test]
fn each_leg_of_a_launched_proxy_is_its_own_connection() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (host, a, b)) = (Scene::new(), two_containers());
    scene.compile("cc", "proxy.c", "proxy", &[]);
    let mut server = scene.at(&b).serve("10.0.0.3:7000");
    let proxy = scene.at(&host.0).start("proxy", "10.0.0.3 sleep");
    let mut client = scene.at(&a).connect("10.0.0.1:7000");
    client.assert_promoted(1);
    server.assert_promoted(1);
    eventually("the proxy's two legs are promoted", || proxy.counters().connections(None) == 2);
    // The bytes still pass through it.
    let before = proxy.counters().by_ring();
    client.advance(100_000);
    assert!(proxy.counters().by_ring() > before + 100_000);
    assert_doctor_approves(&[client.pid]);
}

#[test]
fn signals_and_time_outs_end_the_reads_of_a_socket_that_is_searching() {
    if needs_namespaces() {
        let (scene, (_host, a, b)) = (Scene::new(), two_containers());
        scene.compile("cc", "waits.c", "waits", &[]);
        let mut server = scene.at(&b).under(&["env", "TOLLFREE_PROMOTE_AFTER=2"]).start("waits", "");
        let _client = scene.at(&a).unlaunched().connect("10.0.0.3:7000 size=4 anonymous=1000 pause_us=1000");
        assert!(server.process.wait().0.success());
    }
}

/// With every connection on loopback rewritten, the differential tests find their peers by the rendezvous.
#[test]
fn small_stacks_threads_and_hand_overs_behave_as_on_the_kernel_through_nat() {
    const CHECK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../conformance/check");
    const CASES: &str = "smallest_stack,turn_by_exec,alternate_reads_after_late_fork,half_close";
    if needs_namespaces() {
        let inside = Namespace::new();
        inside.nft("table ip nat { chain after { type nat hook postrouting priority 100; meta l4proto tcp snat to 127.0.0.2; }; }");
        run(inside.enter().args([
            CHECK,
            "--limit",
            "60",
            "--only",
            CASES,
            "--",
            TOLLFREE,
            "run",
            "--rendezvous",
            "off",
            "--",
        ]));
    }
}
