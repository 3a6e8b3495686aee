//! `tollfree survey`, on hosts where nothing is launched.

use serde_json::Value;

use crate::host::{AS_NOBODY, Host, LAUNCH, PYTHON};
use crate::scene::{json, source};
use crate::support::{TOLLFREE, eventually, run};

const AWAIT_REDIS: &str = "until redis-cli -p 7000 ping 2>/dev/null; do sleep 0.05; done";

/// Surveys until a pair on this address passes a test, and gives that pair.
#[track_caller]
fn pair(host: &Host, address: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut found = None;
    eventually(address, || {
        let survey = host.json(&["survey", "--seconds", "0.4"]);
        eprintln!("{survey}");
        found =
            survey["pairs"].as_array().unwrap().iter().find(|it| it["address"] == address && is_wanted(it)).cloned();
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn a_busy_pair_gets_its_figures_and_the_lines_that_promote_it() {
    let Some(host) = Host::with(&["redis-server", "redis-benchmark"]) else { return };
    let server = host.start(&["redis-server", "--port", "7000", "--save", "", "--logfile", "/dev/null"]);
    host.shell(AWAIT_REDIS);
    let client = host.start(&["redis-benchmark", "-p", "7000", "-c", "4", "-n", "100000000", "--csv", "ping", "a b"]);
    let found = pair(&host, "127.0.0.1:7000", |pair| {
        // A request has 23 bytes, and its reply 9. A look that catches few messages may count them unevenly.
        let size = pair["bytes_per_second"].as_f64().unwrap() / pair["messages_per_second"].as_f64().unwrap();
        let is_steady = pair["connections"] == 4 && pair["closed_per_second"] == 0.0 && (15.0..17.0).contains(&size);
        is_steady && !pair["saving_cpus"].is_null()
    });
    assert_eq!([&found["client"]["pids"][0], &found["server"]["pids"][0]], [client.pid, server.pid]);
    assert_eq!([&found["server"]["name"], &found["lifetime_seconds"]], [&"redis-server".into(), &Value::Null]);
    assert!(found["saving_cpus"]["least"].as_f64() <= found["saving_cpus"]["most"].as_f64(), "{found}");

    drop((client, server));
    host.shell("while redis-cli -p 7000 ping 2>/dev/null; do sleep 0.05; done");
    let follow = |end: &str| {
        let step = found[end]["apply"].as_str().unwrap().replace("...", "--port 7000 --save '' --logfile /dev/null");
        host.start(&["sh", "-c", &step.replacen("tollfree", TOLLFREE, 1)])
    };
    let _server = follow("server");
    host.shell(AWAIT_REDIS);
    let _client = follow("client");
    eventually("it is promoted", || host.tollfree(&["top", "--once"]).contains("4 of 4 open connections promoted"));
    pair(&host, "127.0.0.1:7000", |pair| pair["verdict"] == "launched");
}

#[test]
fn short_connections_are_not_recommended_and_an_idle_pair_is_not_listed() {
    let Some(host) = Host::with(&[]) else { return };
    let _servers = ["127.0.0.1:7000", "127.0.0.1:7001"].map(|address| host.talker(&[], "server", address, ""));
    let _idle = host.talker(&[], "idle", "127.0.0.1:7001", "");
    let _client = host.talker(&[], "short", "127.0.0.1:7000", "");
    let found = pair(&host, "127.0.0.1:7000", |pair| {
        pair["closed_per_second"].as_f64() > Some(5.0) && pair["lifetime_seconds"].as_f64().is_some_and(|it| it < 1.0)
    });
    assert_eq!([&found["verdict"], &found["obstacles"][0]["cause"]], ["no-gain", "short-connections"]);
    assert!(found["saving_cpus"].is_null() && found["server"]["apply"].is_null(), "{found}");
    assert!(!host.tollfree(&["survey", "--seconds", "100ms"]).contains(":7001"));
}

#[test]
fn a_unix_pair_is_found_without_rates_and_its_names_stay_text() {
    let Some(host) = Host::with(&[]) else { return };
    let rename = r"rename(b'a\x1b[2J\n')";
    let server = host.talker(&[], "server", "/run/b\x1b[2J:0", rename);
    let _client = host.talker(&[], "ping", "/run/b\x1b[2J:0", "");
    let found = pair(&host, "/run/b\x1b[2J", |pair| pair["verdict"] != "unknown");
    assert_eq!([&found["transport"], &found["server"]["name"]], ["unix", "a\x1b[2J\n"]);
    assert!(found["server"]["pids"][0] == server.pid && found["messages_per_second"].is_null(), "{found}");
    eventually("the text has it", || {
        let text = host.tollfree(&["survey", "--seconds", "0.4"]);
        assert!(!text.contains('\x1b'), "{text}");
        text.contains(r"a\u{1b}[2J\n (") && text.contains("the kernel does not count")
    });
}

#[test]
fn root_sees_into_a_container_behind_nat_and_says_what_each_end_needs() {
    let Some(host) = Host::with(&["nft"]) else { return };
    host.shell(
        "ip netns add box; ip link add wire type veth peer name wire netns box
        ip address add 192.0.2.1/24 dev wire; ip link set wire up
        ip -n box address add 192.0.2.2/24 dev wire; ip -n box link set wire up
        nft 'add table ip nat; add chain ip nat out { type nat hook output priority -100; }'
        nft add rule ip nat out tcp dport 80 dnat to 192.0.2.2:7000",
    );
    let server = host.talker(&["nsenter", "--net=/run/netns/box"], "server", "192.0.2.2:7000", "");
    let client = host.talker(&[], "ping", "192.0.2.1:80", "");
    host.place(&server, &format!("/kubepods/pod1/{}", "ab".repeat(32)));
    host.place(&client, "/system.slice/shop.service");
    let found = pair(&host, "192.0.2.2:7000", |pair| !pair["saving_cpus"].is_null());
    assert_eq!([&found["client"]["service"], &found["server"]["service"]], ["shop.service", "abababababab"]);
    let step = |end: &str| found[end]["apply"].as_str().unwrap();
    assert!(step("server").contains("--volume /run/tollfree:/run/tollfree"), "{found}");
    assert!(step("client").starts_with("tollfree install --rendezvous; "), "{found}");
    assert!(step("client").contains(">/etc/systemd/system/shop.service.d/tollfree.conf"), "{found}");
}

#[test]
fn a_user_sees_their_own_pairs_and_is_told_what_is_hidden() {
    let Some(host) = Host::with(&[]) else { return };
    host.shell(&format!("cp {TOLLFREE} {} /dev/shm", source("talker.py").display()));
    let own = |role| host.start(&[AS_NOBODY, &[PYTHON, "/dev/shm/talker.py", role, "127.0.0.1", "7000"]].concat());
    let mut server = own("server");
    server.process.line();
    let _others =
        [host.talker(LAUNCH, "server", "127.0.0.1:7001", ""), host.talker(&[], "short", "127.0.0.1:7000", "")];
    let _clients = [own("ping"), host.talker(&[], "ping", "127.0.0.1:7001", "")];
    eventually("it sees all three", || {
        let survey =
            json(&run(host.command(AS_NOBODY).args(["/dev/shm/tollfree", "survey", "--seconds=0.4", "--json"])));
        eprintln!("{survey}");
        assert!(survey["unseen"][0].as_str().unwrap().contains("run as root"));
        let has = |key: &str, value: &str| survey["pairs"].as_array().unwrap().iter().any(|pair| pair[key] == value);
        let is_own = |pair: &Value| pair["server"]["pids"][0] == server.pid && pair["client"]["name"] == "python3";
        has("verdict", "unknown") && has("verdict", "no-gain") && survey["pairs"].as_array().unwrap().iter().any(is_own)
    });
}
