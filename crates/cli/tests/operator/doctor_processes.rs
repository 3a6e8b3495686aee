//! `tollfree doctor` on launched processes, with each cause produced for real.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::scene::{Pair, attempt, diagnose, json, listening, python, refusing, source, talker, tollfree};
use crate::support::{
    Process, Scratch, TOLLFREE, eventually, free_port, launched_with, needs, needs_root, needs_that, plain,
};

#[test]
fn a_promoted_server_is_gaining_until_it_is_switched_off() {
    if needs(&["python3"]) {
        let pair = Pair::promoted("ping", "");
        let (status, output, _) = attempt(&["doctor", &pair.server.pid().to_string(), "--json"]);
        assert_eq!((status, &json(&output)["verdict"]), (0, &"gaining".into()));
        tollfree("ctl", pair.server.pid(), &["off"]);
        assert_eq!(diagnose(pair.server.pid(), "off").0, 1);
        assert!(diagnose(pair.client.pid(), "off").1.contains("in the peer"));
    }
}

#[test]
fn a_peer_that_is_not_launched_is_named() {
    if needs(&["python3"]) {
        let pair = Pair::new(python(), plain("python3"), "ping", "");
        let (status, evidence) = diagnose(pair.server.pid(), "peer-not-launched");
        assert!(status == 1 && evidence.contains(&format!("(pid {}) has not loaded", pair.client.pid())), "{evidence}");
        assert_eq!(diagnose(pair.client.pid(), "not-launched").0, 1);
    }
}

#[test]
fn a_peer_in_another_network_namespace() {
    if !needs(&["python3", "ip", "unshare", "nsenter"]) || !needs_root() {
        return;
    }
    let mut rooms = [(); 2].map(|()| Process::start(plain("unshare").args(["--net", "cat"])));
    rooms.iter_mut().for_each(|room| _ = room.ask("started"));
    let inside = |room: usize, words: &str| {
        let mut command = plain("nsenter");
        command.args(["--net", "--target", &rooms[room].pid().to_string()]).args(words.split_whitespace());
        command
    };
    crate::support::run(&mut inside(0, &format!("ip link add wire type veth peer name wire netns {}", rooms[1].pid())));
    for room in [0, 1] {
        crate::support::run(&mut inside(room, &format!("ip address add 192.0.2.{}/24 dev wire", room + 1)));
        crate::support::run(&mut inside(room, "ip link set wire up"));
    }
    let start = |room, role| {
        let mut command = inside(room, "");
        command.args([TOLLFREE, "run", "--", "python3"]).arg(source("talker.py"));
        Process::start(command.args([role, "192.0.2.1", "7000"]))
    };
    let server = listening(start(0, "server"));
    let _client = start(1, "ping");
    let (status, evidence) = diagnose(server.pid(), "other-namespace");
    assert!(status == 1 && evidence.contains("192.0.2.1:7000 > 192.0.2.2:"), "{evidence}");
}

#[test]
fn netlink_refused_at_this_end_or_the_other() {
    if needs(&["python3", "cc"]) {
        let files = Scratch::new();
        let mut server = refusing("netlink", &files);
        server.args(["run", "--", "python3"]);
        let pair = Pair::new(server, python(), "ping", "");
        assert_eq!(diagnose(pair.server.pid(), "netlink-refused").0, 1);
        assert!(diagnose(pair.client.pid(), "netlink-refused").1.contains("in the peer"));
    }
}

#[test]
fn connections_that_are_too_short() {
    if needs(&["python3"]) {
        let pair = Pair::new(python(), python(), "short", "");
        assert_eq!(diagnose(pair.server.pid(), "short-connections").0, 1);
    }
}

#[test]
fn a_slow_reader() {
    if needs(&["python3"]) {
        let pair = Pair::promoted("flood", "");
        eventually("nearly all takes the kernel", || diagnose(pair.client.pid(), "slow-reader").0 == 1);
    }
}

#[test]
fn a_memory_cap() {
    if needs(&["python3"]) {
        let pair = Pair::new(launched_with(&["--max-memory", "20K"], "python3"), python(), "ping", "");
        assert_eq!(diagnose(pair.server.pid(), "memory-cap").0, 1);
    }
}

#[test]
fn a_descriptor_cap() {
    if needs(&["python3"]) {
        // The standard three, the listener and the connection, then the counters or not.
        for limit in [5, 6] {
            let pair =
                Pair::new(python(), python(), "ping", &format!("import encodings.idna; limit_files({})", limit + 1));
            assert_eq!(diagnose(pair.server.pid(), "descriptor-cap").0, 1);
        }
    }
}

#[test]
fn a_crowded_cpu() {
    if needs(&["python3"]) {
        let pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])";
        let pair = Pair::promoted("ping", pin);
        let script = format!("import os; {pin}\nwhile True: pass");
        let _hogs = [(); 2].map(|()| Process::start(plain("python3").args(["-c", &script])));
        let _second = talker(&mut python(), "ping", pair.port, pin);
        assert!(diagnose(pair.server.pid(), "crowded-cpu").1.contains("waited for a CPU"));
    }
}

/// A control group that allows half a CPU.
struct Quota(PathBuf);

impl Quota {
    fn new() -> Option<Self> {
        let kinds = [("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us"), ("/sys/fs/cgroup", "cpu.max")];
        let (root, file) =
            kinds.into_iter().find(|(root, _)| fs::exists(format!("{root}/cgroup.procs")).unwrap_or(false))?;
        let quota = Self(format!("{root}/tollfree-test-{}", std::process::id()).into());
        fs::create_dir(&quota.0).and_then(|()| fs::write(quota.0.join(file), "50000")).ok().map(|()| quota)
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn a_small_quota() {
    let quota = Quota::new();
    if needs(&["python3"]) && needs_that(quota.is_some(), "the right to make a control group") {
        let mut python = Command::new("sh");
        python.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#]).arg(&quota.as_ref().unwrap().0);
        let server = listening(talker(python.args([TOLLFREE, "run", "--", "python3"]), "server", free_port(), ""));
        assert_eq!(diagnose(server.pid(), "small-quota").0, 0);
    }
}
