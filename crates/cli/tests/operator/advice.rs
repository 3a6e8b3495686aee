//! The doctor approves only on evidence, and its advice works when it is followed.

use serde_json::Value;

use crate::host::{Guest, Host, LAUNCH};
use crate::scene::json;
use crate::support::{TOLLFREE, eventually};

const ADDRESS: &str = "127.0.0.1:7000";

fn report(host: &Host, guest: &Guest) -> Value {
    assert!(!guest.process.has_ended());
    let (_, output, _) = host.attempt(&["doctor", &guest.pid.to_string(), "--for", "100ms", "--json"]);
    eprintln!("{output}");
    json(&output)
}

/// Waits for the verdict `no-gain` with this cause, and gives its fix.
#[track_caller]
pub fn fix(host: &Host, guest: &Guest, cause: &str) -> String {
    let mut fix = None;
    eventually(cause, || {
        let report = report(host, guest);
        let finding = report["findings"].as_array().unwrap().iter().find(|finding| finding["cause"] == cause);
        fix = finding
            .filter(|_| report["verdict"] == "no-gain")
            .map(|finding| finding["fix"].as_str().unwrap().to_owned());
        fix.is_some()
    });
    fix.unwrap()
}

#[track_caller]
pub fn await_gain(host: &Host, guest: &Guest) {
    eventually("it gains", || report(host, guest)["verdict"] == "gaining");
}

#[test]
fn an_idle_server_is_not_approved_and_a_plain_peer_gets_the_line_that_launches_it() {
    let Some(host) = Host::with(&[]) else { return };
    for address in [ADDRESS, "/run/echo:0"] {
        let server = host.talker(LAUNCH, "server", address, "pass");
        assert!(host.tollfree(&["doctor", &server.pid.to_string(), "--for", "10ms"]).contains("): unknown: "));
        let plain = host.talker(&[], "ping", address, "pass");
        let line = fix(&host, &server, "peer-not-launched");
        assert_eq!(fix(&host, &plain, "not-launched"), line);
        drop(plain);
        let _client = host.start(&["sh", "-c", &line.replacen("tollfree", TOLLFREE, 1)]);
        await_gain(&host, &server);
    }
}

#[test]
fn each_switch_is_undone_by_the_command_that_it_names() {
    let Some(host) = Host::with(&[]) else { return };
    let (server, client) = (host.talker(LAUNCH, "forking", ADDRESS, ""), host.talker(LAUNCH, "ping", ADDRESS, ""));
    for subject in [server.pid.to_string(), "--all".into()] {
        host.tollfree(&["ctl", &subject, "off"]);
        eventually("it names the command", || fix(&host, &client, "off") == format!("tollfree ctl {subject} on"));
        host.tollfree(&["ctl", &subject, "on"]);
        await_gain(&host, &client);
    }
}

#[test]
fn a_server_that_forks_for_each_short_connection_is_told_to_keep_them() {
    let Some(host) = Host::with(&[]) else { return };
    let server = host.talker(LAUNCH, "forking", ADDRESS, "rename(b'postgres')");
    let short = host.talker(LAUNCH, "short", ADDRESS, "");
    let advice = fix(&host, &server, "short-connections");
    assert!(advice.contains("PgBouncer") && !advice.contains("--promote-after"), "{advice}");
    drop(short);
    let _lasting = host.talker(LAUNCH, "ping", ADDRESS, "");
    await_gain(&host, &server);
}

#[test]
fn a_unix_socket_across_namespaces_needs_the_folder_at_both_ends() {
    let Some(host) = Host::with(&[]) else { return };
    let start = |path| {
        [host.talker(LAUNCH, "server", path, ""), host.talker(&[&["unshare", "-n"], LAUNCH].concat(), "ping", path, "")]
    };
    for end in &start("/run/before:0") {
        assert!(fix(&host, end, "other-namespace").contains("rendezvous folder"));
    }
    host.shell("mkdir -m 1777 /run/tollfree");
    start("/run/after:0").iter().for_each(|end| await_gain(&host, end));
}
