//! The operator's rules hold between containers.

use std::thread::sleep;
use std::time::Duration;

use crate::network::{needs_namespaces, two_containers};
use crate::scene::{MESSAGE, Scene};
use crate::support::Process;

/// What the manual promises.
const LIMIT: Duration = Duration::from_secs(2);

fn filter(hook: &str, rule: &str) -> String {
    format!("table inet filter {{ chain rules {{ type filter hook {hook} priority 0; {rule}; }}; }}")
}

#[test]
fn a_connection_that_the_firewall_refuses_is_never_made() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (host, a, b)) = (Scene::new(), two_containers());
    host.publish("10.0.0.3", "[fd00::3]", "masquerade");
    let server = scene.at(&b).serve("10.0.0.3:7000");
    let mut earlier = scene.at(&a).connect("10.0.0.1:80 pause_us=200");
    earlier.assert_promoted(1);
    b.nft(&filter("input", "ct state new tcp dport 7000 reject with tcp reset"));
    let mut refused = Process::start(scene.at(&a).command("peer").args(["connect", "10.0.0.1:80"]));
    assert!(!refused.wait().0.success() && refused.errors().contains("connect (Connection refused)"));
    earlier.assert_promoted(1);
    assert_eq!(server.counters().connections(None), 1);
}

#[test]
fn a_new_drop_rule_stops_a_promoted_connection_until_it_is_lifted() {
    if !needs_namespaces() {
        return;
    }
    let (scene, (host, a, b)) = (Scene::new(), two_containers());
    host.publish("10.0.0.3", "[fd00::3]", "masquerade random");
    let _server = scene.at(&b).serve("10.0.0.3:7000");
    let mut client = scene.at(&a).connect("10.0.0.1:80 pause_us=200");
    client.assert_promoted(1);
    host.0.nft(&filter("forward", "tcp dport 7000 drop"));
    sleep(LIMIT);
    let carried = client.carried();
    sleep(LIMIT / 4);
    // An end that had no CPU may only now get to the message that was on its way.
    assert!(client.carried() <= carried + 2 * MESSAGE, "bytes still pass");
    host.0.nft("delete table inet filter");
    client.assert_promoted(1);
}

#[test]
fn connection_tracking_does_not_expire_under_a_busy_connection() {
    const TIMEOUT: u32 = 5;
    if !needs_namespaces() {
        return;
    }
    let (scene, (host, a, b)) = (Scene::new(), two_containers());
    // An entry that expired would come back with another source port, and the server would reset the connection.
    host.publish("10.0.0.3", "[fd00::3]", "masquerade fully-random");
    host.0.sh(&format!("echo {TIMEOUT} >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established"));
    let _server = scene.at(&b).serve("10.0.0.3:7000");
    let mut client = scene.at(&a).connect("10.0.0.1:80 pause_us=500");
    client.assert_promoted(1);
    sleep(Duration::from_secs((TIMEOUT + 2).into()));
    client.assert_promoted(1);
    assert!(host.0.sh("cat /proc/net/nf_conntrack").contains("ESTABLISHED"));
}
