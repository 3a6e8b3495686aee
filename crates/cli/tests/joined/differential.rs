//! Fibers observe what threads do. The programs are in `scenarios/`, and `stage.h` says how they work.
//!
//! The oracle is built without tollfree. The fibers run on each back end, with their connections in the kernel and
//! promoted. Which of those a connection is, and that a waiting fiber parks, the programs prove for themselves.

use std::process::Command;
use std::thread;

use crate::support::{Process, Scratch, needs, plain, run};
use crate::{BACK_ENDS, DIALECT, command, on_fibers, source};

/// The programs' argument, and the value of `TOLLFREE_PROMOTE_AFTER` that goes with it.
type Route = (&'static str, &'static str);
const PLAIN: Route = ("plain", "1000000000");
const PROMOTED: Route = ("promoted", "4");

/// A program that dies has still said something worth comparing.
fn observations(command: &mut Command) -> String {
    let folder = Scratch::new();
    let mut process = Process::start(command.current_dir(folder.root()));
    let (status, output) = process.wait();
    format!("{output}the end\n  {status}\n{}", process.errors())
}

/// Each scenario's title and notes.
fn scenarios(output: &str) -> Vec<String> {
    let mut scenarios = Vec::<String>::new();
    for line in output.split_inclusive('\n') {
        match scenarios.last_mut() {
            Some(last) if line.starts_with(' ') || last.starts_with("the end") => last.push_str(line),
            _ => scenarios.push(line.to_owned()),
        }
    }
    scenarios
}

fn assert_fibers_observe_what_threads_do(name: &str, routes: &[Route]) {
    if !needs(&["cc"]) {
        return;
    }
    let (main, folder) = (format!("scenarios/{name}.c"), Scratch::new());
    let shared = [source("scenarios/stage.c"), source("scenarios/fixtures.c")];
    let oracle = folder.path("threads");
    run(plain("cc")
        .args(DIALECT)
        .args(["-D_GNU_SOURCE", "-pthread", &source(&main), &source("actors.c"), "-o"])
        .arg(&oracle)
        .args(&shared));
    let program = on_fibers(&main, &[&shared[0], &shared[1]]);

    let (expected, runs) = thread::scope(|scope| {
        let start = |back_end, (route, after): Route| {
            let mut command = command(&program, back_end);
            command.arg(route).env("TOLLFREE_PROMOTE_AFTER", after);
            scope.spawn(move || (back_end, route, observations(&mut command)))
        };
        let runs: Vec<_> =
            BACK_ENDS.iter().flat_map(|end| routes.iter().map(move |&route| start(*end, route))).collect();
        (observations(plain(&oracle).arg(PLAIN.0)), Vec::from_iter(runs.into_iter().map(|run| run.join().unwrap())))
    });
    assert!(expected.ends_with("the end\n  exit status: 0\n") && !expected.contains("EARLY"), "threads:\n{expected}");
    let expected = scenarios(&expected);
    assert!(expected.len() > 1, "no scenario was played");

    let mut differences = String::new();
    for (back_end, route, output) in runs {
        for (seen, wanted) in scenarios(&output).iter().zip(&expected).filter(|(seen, wanted)| seen != wanted) {
            differences += &format!("--- threads: {wanted}+++ fibers ({back_end}, {route}): {seen}\n");
        }
    }
    assert!(differences.is_empty(), "\n{differences}");
}

#[test]
fn reading() {
    assert_fibers_observe_what_threads_do("reading", &[PLAIN, PROMOTED]);
}

#[test]
fn writing() {
    assert_fibers_observe_what_threads_do("writing", &[PLAIN, PROMOTED]);
}

#[test]
fn waits() {
    assert_fibers_observe_what_threads_do("waits", &[PLAIN, PROMOTED]);
}

#[test]
fn connecting() {
    assert_fibers_observe_what_threads_do("connecting", &[PLAIN]);
}

#[test]
fn datagrams() {
    assert_fibers_observe_what_threads_do("datagrams", &[PLAIN]);
}

#[test]
fn sleeps() {
    assert_fibers_observe_what_threads_do("sleeps", &[PLAIN]);
}

#[test]
fn files() {
    assert_fibers_observe_what_threads_do("files", &[PLAIN]);
}

#[test]
fn names() {
    assert_fibers_observe_what_threads_do("names", &[PLAIN]);
}
