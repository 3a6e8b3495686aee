//! `tollfree stat --all --prometheus`, and the example alerts.

use crate::host::{Host, LAUNCH};
use crate::support::{eventually, needs, plain, run};

/// The sum of the series that start with this text.
fn value(metrics: &str, series: &str) -> u64 {
    let lines = metrics.lines().filter(|line| line.starts_with(&format!("tollfree_{series}")));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

fn scrape(host: &Host) -> String {
    host.tollfree(&["stat", "--all", "--prometheus"])
}

#[test]
fn a_service_keeps_each_byte_of_children_that_exit_or_are_killed_and_across_a_restart() {
    let Some(host) = Host::with(&[]) else { return };
    let start = || host.talker(LAUNCH, "forking", "127.0.0.1:7000", "rename(b'shop')");
    // Each connection carries 100,000 bytes each way.
    let client = |then: &str| {
        let prelude =
            format!("sock = connect((ip, port))\nfor _ in range(1000): exchange(sock, 100)\nprint(flush=True)\n{then}");
        let mut client = host.talker(LAUNCH, "idle", "127.0.0.1:7000", &prelude);
        client.process.line();
        client
    };
    let total = || value(&scrape(&host), "bytes_total{service=\"shop\"");
    let await_no_child =
        |pid| eventually("the child ends", || host.shell(&format!("pgrep -r RSD -P {pid} || true")).is_empty());

    let server = start();
    client("os._exit(0)");
    await_no_child(server.pid);
    assert_eq!(total(), 200_000);
    assert!(
        host.tollfree(&["stat", &server.pid.to_string(), "--prometheus"])
            .contains("tollfree_closed_connections_total{")
    );

    for (round, signal) in [(2, None), (3, Some("KILL"))] {
        let waiting = client("sys.stdin.read(); os._exit(0)");
        eventually("the last reply is counted", || total() == round * 200_000);
        signal.iter().for_each(|signal| _ = host.shell(&format!("kill -{signal} $(pgrep -r RSD -P {})", server.pid)));
        waiting.process.finish();
        await_no_child(server.pid);
        assert_eq!(total(), round * 200_000);
    }
    server.process.finish();
    assert_eq!(total(), 600_000);
    let server = start();
    client("os._exit(0)");
    await_no_child(server.pid);
    assert_eq!(total(), 800_000);
}

#[test]
fn it_shows_memory_and_lost_promotion_in_a_form_that_promtool_accepts() {
    let Some(host) = Host::with(&["promtool"]) else { return };
    let server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    let client = host.talker(LAUNCH, "ping", "127.0.0.1:7000", r#"rename(b'a"\\\n\x1b\xff')"#);
    host.place(&server, "/system.slice/shop.service");
    host.await_state(server.pid, None);
    assert_eq!(value(&scrape(&host), "ring_memory_bytes{service=\"shop.service\"}"), 32 << 10);
    host.tollfree(&["ctl", &client.pid.to_string(), "off"]);
    eventually("it is lost", || {
        value(&scrape(&host), "lost_connections{service=\"shop.service\",state=\"peer-off\"}") == 1
    });
    let metrics = scrape(&host);
    assert!(!metrics.contains("pid=") && !metrics.contains('\x1b'), "{metrics}");
    host.shell("tollfree stat --all --prometheus | promtool check metrics");

    let (status, _, complaint) =
        host.attempt(&["stat", "--all", "--prometheus", "--state", &format!("/run/group-{}", server.pid)]);
    assert!(status == 125 && complaint.contains("it holds something else"), "{complaint}");
}

#[test]
fn the_example_alerts_fire_when_they_should() {
    if needs(&["promtool"]) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/prometheus");
        run(plain("promtool").args(["check", "rules", "alerts.yml"]).current_dir(folder));
        run(plain("promtool").args(["test", "rules", "alerts-test.yml"]).current_dir(folder));
    }
}
