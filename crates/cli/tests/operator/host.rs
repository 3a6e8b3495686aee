//! A host of a test's own: mount, pid and network namespaces in which a host-wide command reaches nothing else.

use std::process::Command;

use serde_json::Value;

use crate::scene::{json, source};
use crate::support::{Process, TOLLFREE, eventually, needs, needs_root, plain};

const BOOT: &str =
    "mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs -o mode=755 tmpfs /run; ip link set lo up; echo; exec cat";

pub struct Host(Process);

/// A program on such a host.
pub struct Guest {
    pub process: Process,
    /// Its number there.
    pub pid: u32,
}

impl Host {
    /// `None` if the test is to be skipped, for want of these programs or of the right.
    pub fn with(programs: &[&str]) -> Option<Self> {
        if !(needs(programs) && needs(&["python3", "ip", "unshare", "nsenter", "setpriv"]) && needs_root()) {
            return None;
        }
        let mut init =
            Process::start(plain("unshare").args(["-np", "--mount-proc", "--kill-child", "sh", "-ec", BOOT]));
        init.line();
        Some(Self(init))
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let (mut command, init) = (plain("nsenter"), self.0.pid());
        command.arg(format!("--pid=/proc/{init}/ns/pid_for_children")).args(["-m", "-n", "-t", &init.to_string()]);
        command.args(words).env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        command
    }

    /// Runs a script that must succeed, in which `tollfree` is the command under test.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let path = r#"PATH=$(dirname "$0"):$PATH"#;
        crate::support::run(&mut self.command(&["sh", "-ec", &format!("{path}\n{script}"), TOLLFREE]))
    }

    pub fn start(&self, words: &[&str]) -> Guest {
        let mut process = Process::start(self.command(&["sh", "-c", r#"echo $$; exec "$@""#, "sh"]).args(words));
        Guest { pid: process.line().parse().unwrap(), process }
    }

    /// Starts one of `talker.py`'s roles behind some words, such as [`LAUNCH`]. A server is listening by the return.
    pub fn talker(&self, before: &[&str], role: &str, address: &str, prelude: &str) -> Guest {
        let ((ip, port), script) = (address.rsplit_once(':').unwrap(), source("talker.py"));
        let mut guest = self.start(&[before, &[PYTHON, script.to_str().unwrap(), role, ip, port, prelude]].concat());
        if matches!(role, "server" | "forking") {
            assert_eq!(guest.process.line(), "listening");
        }
        guest
    }

    /// Runs the command. Gives its status, its output and its complaints.
    pub fn attempt(&self, arguments: &[&str]) -> (i32, String, String) {
        let mut process = Process::start(self.command(&[TOLLFREE]).args(arguments));
        let (status, output) = process.wait();
        (status.code().unwrap(), output, process.errors())
    }

    /// Runs the command, which must succeed in silence.
    #[track_caller]
    pub fn tollfree(&self, arguments: &[&str]) -> String {
        let (status, output, complaints) = self.attempt(arguments);
        assert_eq!((status, complaints.as_str()), (0, ""), "{output}");
        output
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        json(&self.tollfree(&[arguments, &["--json"]].concat()))
    }

    /// Waits until a subject's busy connections are all promoted, or all in the kernel for this reason.
    #[track_caller]
    pub fn await_state(&self, subject: impl ToString, reason: Option<&str>) {
        eventually(reason.unwrap_or("it is promoted"), || {
            let (_, output, _) = self.attempt(&["stat", &subject.to_string(), "--json"]);
            let report: Value = serde_json::from_str(&output).unwrap_or_default();
            let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
            let open =
                list(&report["processes"]).into_iter().flat_map(|process| list(&process["sockets"]["connections"]));
            let busy: Vec<_> = open.filter(|open| open["reason"] != "not-busy").collect();
            !busy.is_empty() && busy.iter().all(|open| open["reason"].as_str() == reason)
        });
    }

    /// Has a process show this path as its control group.
    pub fn place(&self, guest: &Guest, group: &str) {
        let pid = guest.pid;
        self.shell(&format!("echo '0::{group}' >/run/group-{pid}; mount --bind /run/group-{pid} /proc/{pid}/cgroup"));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.0.kill();
    }
}

pub const LAUNCH: &[&str] = &[TOLLFREE, "run", "--"];
/// The one that every user can run.
pub const PYTHON: &str = "/usr/bin/python3";
pub const AS_NOBODY: &[&str] = &["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
