//! The switches that last, and naming what to switch.

use crate::host::{AS_NOBODY, Host, LAUNCH, PYTHON};
use crate::scene::source;
use crate::support::{TOLLFREE, eventually};

/// Runs `ctl --all` as if the test's pid namespace were the first. Any other counts as a container's.
fn as_the_host(host: &Host, switch: &str) -> String {
    host.shell(&format!(
        "mkdir -p /run/first; ln -sf 'pid:[4026531836]' /run/first/pid
        mount --bind /run/first /proc/$$/ns; exec tollfree ctl --all {switch}"
    ))
}

#[test]
fn a_containers_switch_stays_out_of_the_folder_that_it_shares() {
    let Some(host) = Host::with(&[]) else { return };
    host.shell("mkdir -m 1777 /run/tollfree");
    assert!(host.tollfree(&["ctl", "--all", "off"]).contains("new processes in this container: off"));
    assert_eq!(host.shell("find /dev/shm /run/tollfree -type f"), "/dev/shm/tollfree-off-0\n");
}

#[test]
fn the_hosts_switch_reaches_running_and_new_programs_until_on_and_leaves_nothing() {
    let Some(host) = Host::with(&[]) else { return };
    host.shell("mkdir -m 1777 /run/tollfree");
    let server = host.talker(LAUNCH, "forking", "127.0.0.1:7000", "");
    let client = host.talker(LAUNCH, "ping", "127.0.0.1:7000", "");
    host.await_state(server.pid, None);
    assert!(as_the_host(&host, "off").contains("new processes: off"));
    // This one has a /dev/shm of its own, as a container does.
    let apart = ["unshare", "-m", "sh", "-c", r#"mount -t tmpfs tmpfs /dev/shm && exec "$@""#, "sh"];
    let late = [LAUNCH, &[&apart, LAUNCH].concat()].map(|words| host.talker(words, "ping", "127.0.0.1:7000", ""));
    let mut all = [server, client].into_iter().chain(late).collect::<Vec<_>>();
    all.iter().for_each(|guest| host.await_state(guest.pid, Some("off")));

    let (status, _, complaint) = host.attempt(&["ctl", &all[1].pid.to_string(), "on"]);
    assert!(status == 0 && complaint.contains("until 'tollfree ctl --all on'"), "{complaint}");
    let (_, _, complaint) = host.attempt(&["ctl", "--all", "on"]);
    assert!(complaint.contains("outside this container"), "{complaint}");
    as_the_host(&host, "on");
    all.push(host.talker(LAUNCH, "ping", "127.0.0.1:7000", ""));
    all.iter().for_each(|guest| host.await_state(guest.pid, None));
    assert_eq!(host.shell("find /dev/shm /run/tollfree -type f"), "");
    assert_eq!(host.shell("cat /proc/[0-9]*/limits 2>/dev/null | grep -c 'locks.*[0-9]' || true"), "0\n");
}

#[test]
fn a_link_to_a_file_that_anyone_may_write_is_no_switch() {
    let Some(host) = Host::with(&[]) else { return };
    host.shell("cd /dev/shm; touch open; chmod 666 open; ln open tollfree-off-0; ln open tollfree-sums-0");
    let _server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    let client = host.talker(LAUNCH, "ping", "127.0.0.1:7000", "");
    host.await_state(client.pid, None);
    assert!(host.tollfree(&["stat", "--all", "--prometheus"]).contains("tollfree_host_off 0"));
    let (_, _, complaint) = host.attempt(&["stat", "--all", "--prometheus", "--state", "/dev/shm/tollfree-sums-0"]);
    assert!(complaint.contains("only you can write"), "{complaint}");
    host.tollfree(&["ctl", "--all", "off"]);
    assert_eq!(host.shell("stat -c %a /dev/shm/tollfree-off-0"), "1644\n");
}

#[test]
fn a_users_switch_reaches_only_that_user_and_cannot_pass_for_roots() {
    let Some(host) = Host::with(&[]) else { return };
    let nobody = AS_NOBODY.join(" ");
    host.shell(&format!(
        "cp {TOLLFREE} {} /dev/shm; {nobody} /dev/shm/tollfree ctl --all off; {nobody} touch /dev/shm/tollfree-off-0",
        source("talker.py").display()
    ));
    let server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    let words = [
        "env",
        "TMPDIR=/dev/shm",
        "/dev/shm/tollfree",
        "--",
        PYTHON,
        "/dev/shm/talker.py",
        "ping",
        "127.0.0.1",
        "7000",
    ];
    let (own, roots) = (host.start(&[AS_NOBODY, &words].concat()), host.talker(LAUNCH, "ping", "127.0.0.1:7000", ""));
    host.await_state(own.pid, Some("off"));
    host.await_state(roots.pid, None);
    host.shell(&format!("{nobody} /dev/shm/tollfree ctl --all on"));
    host.await_state(own.pid, None);

    host.tollfree(&["ctl", "--all", "off"]);
    host.await_state(server.pid, Some("off"));
    assert_eq!(host.shell("stat -c %u /dev/shm/tollfree-off-0"), "0\n");
    assert!(host.shell(&format!("grep locks /proc/{}/limits", own.pid)).contains("18446744073709551614"));
}

#[test]
fn haproxy_stays_off_across_a_reload() {
    let Some(host) = Host::with(&["haproxy"]) else { return };
    host.shell(
        "printf 'defaults\n timeout connect 9m\n timeout client 9m\n timeout server 9m\n' >/run/proxy.cfg
        printf 'listen echo\n bind 127.0.0.1:7001\n server one 127.0.0.1:7000\n' >>/run/proxy.cfg",
    );
    let _server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    let master = host.start(&[LAUNCH, &["haproxy", "-W", "-q", "-f", "/run/proxy.cfg"]].concat());
    let workers = || host.shell(&format!("pgrep -P {} || true", master.pid));
    let reload = || {
        eventually("it has one worker", || workers().lines().count() == 1);
        let old = workers();
        eventually("the master is ready", || host.shell(&format!("cat /proc/{}/wchan", master.pid)).contains("ep"));
        host.shell(&format!("kill -USR2 {}", master.pid));
        eventually("the worker is replaced", || workers().lines().count() == 1 && workers() != old);
    };
    reload();
    host.tollfree(&["ctl", "haproxy", "off"]);
    reload();
    let client = host.talker(LAUNCH, "ping", "127.0.0.1:7001", "");
    host.await_state("haproxy", Some("off"));
    drop(client);
    host.tollfree(&["ctl", "haproxy", "on"]);
    reload();
    let _client = host.talker(LAUNCH, "ping", "127.0.0.1:7001", "");
    host.await_state("haproxy", None);
}

#[test]
fn a_unit_a_container_and_a_program_can_stand_for_their_pids() {
    let Some(host) = Host::with(&[]) else { return };
    let guests = [("7000", "shop"), ("7001", "a-long-name-of-a-program"), ("7002", "box")]
        .map(|(port, name)| host.talker(LAUNCH, "server", &format!("127.0.0.1:{port}"), &format!("rename(b'{name}')")));
    let id = "ab".repeat(32);
    host.place(&guests[0], "/system.slice/web.service");
    host.place(&guests[2], &format!("/machine.slice/libpod-{id}.scope"));
    let with_engine = |container: &str, command: &str| {
        let engine = format!("printf '#!/bin/sh\\necho {id} {container}' >/run/podman; chmod +x /run/podman");
        host.shell(&format!("{engine}; PATH=/run:$PATH tollfree {command} 2>&1 || true"))
    };
    for (name, guest) in [("web", 0), ("web.service", 0), ("a-long-name-of-a-program", 1), ("cache", 2), (&id[..12], 2)]
    {
        let output = with_engine("cache", &format!("ctl {name} spin=off"));
        assert!(output.lines().count() == 1 && output.contains(&format!("(pid {}): ", guests[guest].pid)), "{output}");
    }
    for command in ["stat web", "doctor web --for 10ms", "doctor --running shop --for 10ms"] {
        assert!(with_engine("cache", command).starts_with("shop (pid"), "{command}");
    }
    assert!(with_engine("web", "stat web").contains("ambiguous: write web.service or abababababab"));
    assert!(with_engine("web", "stat nobody").contains("no unit, container or program named 'nobody'"));
}
