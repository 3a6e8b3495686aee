//! The differential suite in `conformance/`, with the kernel as the oracle.

mod support;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use support::Scratch;

const SUITE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../conformance");

/// The suite is its own watchdog. Its limit is raised for an unoptimised library on a crowded machine.
fn check(suite: &Path, options: &[&str], environment: &[(&str, &str)]) -> Output {
    let launcher = ["--limit", "30", "--", env!("CARGO_BIN_EXE_tollfree"), "run", "--"];
    Command::new(suite.join("check")).args(options).args(launcher).envs(environment.iter().copied()).output().unwrap()
}

#[test]
fn every_case_behaves_as_on_the_kernel() {
    if !support::needs(&["python3", "cc"]) {
        return;
    }
    let output = check(SUITE.as_ref(), &[], &[]);
    let report = String::from_utf8_lossy(&output.stdout);
    let remarks = report.lines().filter(|line| !line.starts_with("same ")).collect::<Vec<_>>().join("\n");
    assert!(output.status.success(), "{remarks}\n{}", String::from_utf8_lossy(&output.stderr));
    support::announce(&remarks);
}

/// Cases with planted faults. Only the kernel can honour `O_ASYNC`, and `demotions.py` lists the names `urgent_*`.
const PLANTED: &str = r#"
import fcntl, os, signal
from socket import SHUT_WR
from harness import case, needs
from last_proof import before_ending

def demote(sock):
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)

def close(sock, peer):
    peer.send(b"unread")
    before_ending(sock, peer)
    sock.close()

@case(each={
    "nothing": lambda sock, peer: None,
    "close": close,
    "demotion": lambda sock, peer: demote(sock),
    "demotion_before_a_close": lambda sock, peer: (demote(sock), close(sock, peer)),
    "demotion_after_a_half_close": lambda sock, peer: (before_ending(sock, peer), sock.shutdown(SHUT_WR), demote(sock)),
    "close_with_no_proof": lambda sock, peer: sock.close(),
    "skip": lambda sock, peer: needs("what no machine has", False),
})
def planted(link, act):
    act(*link.busy())
    yield "done", True

@case()
def urgent_in_name_only(link):
    link.busy()
    yield "done", True
"#;

#[test]
fn the_guards_catch_planted_faults_in_the_suites_own_cases_only() {
    if !support::needs(&["python3", "cc"]) {
        return;
    }
    let scratch = Scratch::new();
    let suite = scratch.path("suite");
    assert!(Command::new("cp").arg("-R").arg(SUITE).arg(&suite).status().unwrap().success());
    let verdicts = |file: &Path, ci| {
        fs::write(file, PLANTED).unwrap();
        let output = check(&suite, &["--cases", file.to_str().unwrap()], &[("CI", ci)]);
        let report = String::from_utf8(output.stdout).unwrap();
        let lines = report.lines().filter(|line| line.ends_with(']'));
        (lines.map(|line| line[..13].trim().to_owned()).collect::<Vec<_>>(), output.status.success())
    };
    let on_both_transports = |verdicts: [&str; 8]| verdicts.map(|it| [it.to_owned(), it.to_owned()]).concat();

    let own = ["same", "same", "DEMOTED", "DEMOTED", "DEMOTED", "BROKEN", "SKIPPED IN CI", "NOT DEMOTED"];
    assert_eq!(verdicts(&suite.join("cases/planted.py"), "true"), (on_both_transports(own), false));
    let outside = ["same", "same", "same", "same", "same", "same", "skipped", "same"];
    assert_eq!(verdicts(&scratch.path("planted.py"), ""), (on_both_transports(outside), true));
}
