//! `tollfree trace`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;
use tollfree_observe::{Page, Sockets};

use crate::groups::{NAME, group};
use crate::scene::{Pair, attempt, json, tollfree};
use crate::support::{Process, Scratch, TOLLFREE, eventually, needs};

/// The summary, and the events in the file.
fn trace(pid: u32, period: &str) -> (Value, Vec<Value>) {
    let files = Scratch::new();
    let summary = tollfree("trace", pid, &["--for", period, "--json", "-o", files.path("trace").to_str().unwrap()]);
    let file: Value = serde_json::from_slice(&fs::read(files.path("trace")).unwrap()).unwrap();
    (json(&summary), file["traceEvents"].as_array().unwrap().clone())
}

fn names(events: &[Value]) -> BTreeSet<&str> {
    events.iter().map(|event| event["name"].as_str().unwrap()).collect()
}

#[test]
fn it_records_turns_calls_and_batches_and_names_the_fiber_that_takes_the_time() {
    let mut process = group();
    process.ask("chatter");
    process.ask("hog");
    let mut traced = Default::default();
    eventually("the hog has had whole turns", || {
        traced = trace(process.pid(), "300ms");
        // A fiber that loses its CPU has a long turn too.
        let (first, second) = (&traced.0["fibers"][0], &traced.0["fibers"][1]);
        let is_hog =
            first["longest_turn_ns"].as_u64() >= Some(30_000_000) && first["turns"] != 1 && first["parked_ns"] != 0;
        is_hog && second["in_calls_ns"].as_u64() > Some(0)
    });
    let (summary, events) = traced;
    assert!(summary["fibers"][0]["spawned_at"].as_str().unwrap().contains("operator/groups.rs:"), "{summary}");
    for fiber in summary["fibers"].as_array().unwrap() {
        let times = ["running_ns", "queued_ns", "in_calls_ns", "parked_ns"].map(|key| fiber[key].as_u64().unwrap());
        assert!(times.iter().sum::<u64>() <= summary["length_ns"].as_u64().unwrap(), "{fiber}");
    }
    let expected = ["batch", "call receive", "call send", "in the kernel", "wake a fiber"];
    assert!(names(&events).is_superset(&expected.into()), "{:?}", names(&events));
    assert_eq!(summary["counts"]["batches"], events.iter().filter(|event| event["name"] == "batch").count());
    assert!(events.iter().any(|event| event["args"]["name"] == format!("{NAME} client 0")));
}

#[test]
fn it_records_promotions_and_wake_ups() {
    if !needs(&["python3"]) {
        return;
    }
    let mut pair = Pair::promoted("ping", "");
    let (server, client) = (pair.server.pid(), pair.client.pid());
    [server, client].iter().for_each(|&pid| _ = tollfree("ctl", pid, &["spin=off"]));
    eventually("one trace has it all", || {
        let tracer = std::thread::spawn(move || trace(server, "500ms"));
        for switch in ["off", "on"].iter().cycle().take_while(|_| !tracer.is_finished()) {
            tollfree("ctl", server, &[switch]);
            pair.advance(10_000);
        }
        names(&tracer.join().unwrap().1).is_superset(&["promoted", "demoted", "wake the peer", "in the kernel"].into())
    });
}

#[test]
fn there_is_one_tracer_at_a_time_no_file_is_overwritten_and_a_killed_tracer_leaves_it_off() {
    if !needs(&["python3"]) {
        return;
    }
    let (pair, files) = (Pair::promoted("ping", ""), Scratch::new());
    let (pid, kept) = (pair.server.pid().to_string(), files.write("kept", "precious"));
    let (status, _, complaint) = attempt(&["trace", &pid, "-o", kept.to_str().unwrap()]);
    assert!(status == 125 && complaint.contains("exists") && fs::read(&kept).unwrap() == b"precious", "{complaint}");

    let page = Page::<Sockets>::find(pair.server.pid()).unwrap().pop().unwrap().page;
    let first = Process::start(Command::new(TOLLFREE).args(["trace", &pid, "--for", "100"]).current_dir(files.root()));
    eventually("it records", || page.trace.is_on());
    assert!(attempt(&["trace", &pid, "-o", files.path("second").to_str().unwrap()]).2.contains("being traced already"));
    first.signal(rustix::process::Signal::KILL);
    tollfree("ctl", pair.server.pid(), &["spin=off"]);
    eventually("recording stops", || !page.trace.is_on());
}
