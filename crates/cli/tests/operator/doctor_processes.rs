//! `tollfree doctor` on launched processes, that gain, that are switched off, and that are short of CPU.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::scene::{Pair, attempt, diagnose, listening, python, stat, talker, tollfree};
use crate::support::{Process, TOLLFREE, assert_doctor_approves, eventually, free_port, needs, needs_that, plain};

#[test]
fn a_promoted_server_is_gaining_until_it_is_switched_off() {
    if needs(&["python3"]) {
        let pair = Pair::promoted("ping", "");
        assert_doctor_approves(&[pair.server.pid()]);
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
fn a_crowded_cpu() {
    if needs(&["python3"]) {
        let pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])";
        let pair = Pair::promoted("ping", pin);
        let script = format!("import os; {pin}\nwhile True: pass");
        let _hogs = [(); 2].map(|()| Process::start(plain("python3").args(["-c", &script])));
        let _second = talker(&mut python(), "ping", pair.port, pin);
        let pid = pair.server.pid();
        let advice = format!("try 'tollfree ctl {pid} spin=off'");
        eventually("it is told", || attempt(&["doctor", &pid.to_string(), "--for", "200ms"]).1.contains(&advice));
        tollfree("ctl", pid, &["spin=off"]);
        assert_eq!(stat(pid)["sockets"]["spin"], "off");
        assert_doctor_approves(&[pid]);
    }
}

/// A control group that allows half a CPU.
struct Quota(PathBuf, &'static str);

impl Quota {
    fn new() -> Option<Self> {
        let kinds = [("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us"), ("/sys/fs/cgroup", "cpu.max")];
        let (root, file) =
            kinds.into_iter().find(|(root, _)| fs::exists(format!("{root}/cgroup.procs")).unwrap_or(false))?;
        let quota = Self(format!("{root}/tollfree-test-{}", std::process::id()).into(), file);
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
        let Quota(group, file) = quota.as_ref().unwrap();
        fs::write(group.join(file), "200000").unwrap();
        assert!(!tollfree("doctor", server.pid(), &["--for", "10ms"]).contains("small-quota"));
    }
}
