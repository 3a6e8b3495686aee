//! Programs to look at, and running a command on them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::{Counters, Process, Scratch, TOLLFREE, eventually, free_port, launched, plain, run};

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/operator/sources").join(name)
}

pub fn python() -> Command {
    launched("python3")
}

/// Starts one of `talker.py`'s roles.
pub fn talker(python: &mut Command, role: &str, port: u16, prelude: &str) -> Process {
    Process::start(python.arg(source("talker.py")).args([role, "127.0.0.1", &port.to_string(), prelude]))
}

pub fn listening(mut server: Process) -> Process {
    assert_eq!(server.line(), "listening");
    server
}

/// A server, and a client that keeps it busy.
pub struct Pair {
    pub client: Process,
    pub server: Process,
    pub port: u16,
}

impl Pair {
    pub fn new(mut server: Command, mut client: Command, role: &str, prelude: &str) -> Self {
        let port = free_port();
        let server = listening(talker(&mut server, "server", port, prelude));
        Self { client: talker(&mut client, role, port, ""), server, port }
    }

    /// Both are launched, and their connection has been promoted.
    pub fn promoted(role: &str, prelude: &str) -> Self {
        let pair = Self::new(python(), python(), role, prelude);
        let both_ways =
            |counters: Counters| counters.total(|all| all.ring_in) > 0 && counters.total(|all| all.ring_out) > 0;
        eventually("it is promoted", || both_ways(Counters::of(&pair.server)));
        pair
    }

    /// Waits until the client has checked this many more bytes.
    pub fn advance(&mut self, bytes: u64) {
        let mut checked = || self.client.ask("").parse::<u64>().unwrap();
        let goal = checked() + bytes;
        eventually("the stream moves on", || checked() >= goal);
    }
}

/// Runs the command. Gives its status, its output and its complaints.
pub fn attempt<S: AsRef<OsStr>>(arguments: &[S]) -> (i32, String, String) {
    let output = Command::new(TOLLFREE).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// Runs a command on a process. It must succeed.
#[track_caller]
pub fn tollfree(command: &str, pid: u32, rest: &[&str]) -> String {
    let (status, output, complaints) = attempt(&[&[command, &pid.to_string()], rest].concat());
    assert_eq!((status, complaints.as_str()), (0, ""), "{output}");
    output
}

#[track_caller]
pub fn json(text: &str) -> Value {
    let value: Value = serde_json::from_str(text).unwrap();
    assert_eq!(value["version"], 1);
    value
}

/// One process's part of `stat --json`.
#[track_caller]
pub fn stat(pid: u32) -> Value {
    json(&tollfree("stat", pid, &["--json", "--alone"]))["processes"][0].take()
}

/// Asks the doctor until it names a cause. Gives its status and that finding's evidence.
#[track_caller]
pub fn diagnose(subject: impl ToString, cause: &str) -> (i32, String) {
    let mut found = None;
    eventually(cause, || {
        let (status, output, _) = attempt(&["doctor", &subject.to_string(), "--json", "--for", "200ms"]);
        eprintln!("{output}");
        let finding = json(&output)["findings"].as_array().unwrap().iter().find(|it| it["cause"] == cause).cloned();
        found = finding.map(|finding| (status, finding["evidence"].as_str().unwrap().to_owned()));
        found.is_some()
    });
    found.unwrap()
}

/// A command that runs `tollfree` with something refused.
pub fn refusing(what: &str, files: &Scratch) -> Command {
    run(plain("cc").arg("-o").arg(files.path("refuse")).arg(source("refuse.c")));
    let mut command = Command::new(files.path("refuse"));
    command.args([what, TOLLFREE]);
    command
}
