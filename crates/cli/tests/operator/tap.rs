//! `tollfree tap`, with tshark as the judge.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::Signal;
use tollfree_observe::{Page, Sockets};

use crate::host::{AS_NOBODY, Guest, Host, LAUNCH, PYTHON};
use crate::scene::{Pair, attempt, listening, python, source, talker};
use crate::support::{Counters, Process, Scratch, TOLLFREE, eventually, free_port, needs, noise, plain, run};

fn start_tap(command: &mut Command) -> Process {
    let tap = Process::start(command);
    eventually("it taps", || tap.errors().contains("tapping") || tap.has_ended());
    tap
}

/// Ends a tap as Ctrl-C would, and gives its last line.
fn stop(mut tap: Process) -> String {
    tap.signal(Signal::INT);
    assert!(tap.wait().0.success(), "{}", tap.errors());
    tap.errors().lines().last().unwrap().into()
}

/// Starts a client, and keeps it busy until both directions take the ring.
fn promoted_client(host: &Host, words: &[&str]) -> Guest {
    let mut client = host.start(&[LAUNCH, &[PYTHON, source("tapped.py").to_str().unwrap()], words].concat());
    eventually("it is promoted", || {
        client.process.ask("warm 300");
        let counts = host.json(&["stat", &client.pid.to_string()])["processes"][0]["sockets"]["totals"].take();
        counts["ring_in_bytes"] != 0 && counts["ring_out_bytes"] != 0
    });
    client
}

/// Runs a tap of a guest's into `/run/NAME` for as long as `work` takes, and requires that it missed nothing.
fn capture(host: &Host, subject: &str, name: &str, only: &str, work: impl FnOnce()) {
    let mut tap = host.start(&[TOLLFREE, "tap", subject, "-w", &format!("/run/{name}"), "--only", only]);
    eventually("it taps", || tap.process.errors().contains("tapping"));
    work();
    host.shell(&format!("kill -INT {}", tap.pid));
    assert!(
        tap.process.wait().0.success() && tap.process.errors().ends_with("with no gap\n"),
        "{}",
        tap.process.errors()
    );
}

#[test]
fn tshark_follows_and_decodes_redis_on_tcp_and_on_a_unix_socket() {
    let Some(host) = Host::with(&["redis-server", "tshark"]) else { return };
    let options = ["redis-server", "--unixsocket", "/run/redis", "--save", "", "--logfile", "/dev/null"];
    let _server = host.start(&[LAUNCH, &options].concat());
    host.shell("until redis-cli -s /run/redis ping 2>/dev/null; do sleep 0.05; done");
    let mut clients = [&["redis", "6379"][..], &["/run/redis"]].map(|words| promoted_client(&host, words));
    let pid = clients[1].pid.to_string();
    capture(&host, "redis-server", "tcp", "6379", || {
        capture(&host, &pid, "unix", "/run/redis", || {
            for client in &mut clients {
                client.process.ask("first 1");
                client.process.ask("then 200");
                client.process.ask("last 1");
            }
        });
    });
    assert_eq!(host.shell("stat -c %a /run/tcp"), "600\n");
    let expected = ["ECHO,first\nfirst\n", &"ECHO,then\nthen\n".repeat(200)].concat();
    let read = "tshark -d tcp.port==1,resp -Y '!tcp.analysis.flags' -T fields -e resp.bulk_string.value -r";
    for name in ["tcp", "unix"] {
        let text = |hex: &str| String::from_utf8(Vec::from_iter(hex.as_bytes().chunks(2).map(byte))).unwrap();
        let output = host.shell(&format!("{read} /run/{name}"));
        let lines = output.lines().map(|line| Vec::from_iter(line.split(',').map(text)).join(",") + "\n");
        // A server records a reply after sending it, so those at the edges may or may not be there.
        assert!(lines.collect::<String>().contains(&expected), "{name}: {output}");
    }
}

fn byte(hex: &[u8]) -> u8 {
    u8::from_str_radix(str::from_utf8(hex).unwrap(), 16).unwrap()
}

#[test]
fn tshark_decodes_http_over_ipv6_from_a_pipe_with_each_byte_once_when_both_ends_are_tapped() {
    let Some(host) = Host::with(&["tshark"]) else { return };
    host.shell("mkdir /run/site; seq 50000 >/run/site/page; mkfifo -m 600 /run/pipe");
    let serve = "-m http.server --bind ::1 --protocol HTTP/1.1 --directory /run/site 80";
    let _server = host.start(&["sh", "-c", &format!("exec {TOLLFREE} -- {PYTHON} {serve}")]);
    host.shell("until ss -Hltn | grep -q :80; do sleep 0.05; done; : >/run/site/warm");
    let mut client = promoted_client(&host, &["http", "80"]);
    let tshark = host.start(&["sh", "-c", "exec tshark -r - -Y http -T fields -e http.request.uri -e http.response.code --export-objects http,/run/objects </run/pipe"]);
    capture(&host, "python3", "pipe", "[::1]:80", || {
        ["page 2", "warm 1"].iter().for_each(|it| _ = client.process.ask(it))
    });
    let decoded = tshark.process.finish();
    assert!(decoded.contains(&"/page\t\n\t200\n".repeat(2)) && decoded.matches("/page").count() == 2, "{decoded}");
    host.shell("cmp /run/objects/page /run/site/page");
}

#[test]
fn splice_and_sendfile_are_captured_by_ring_and_by_kernel() {
    let Some(host) = Host::with(&["tshark"]) else { return };
    let server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "answer = answer_without_copying");
    let plain = host.start(&[PYTHON, source("tapped.py").to_str().unwrap(), "echo", "7000"]);
    let mut clients = [promoted_client(&host, &["echo", "7000"]), plain];
    clients.iter_mut().for_each(|client| _ = client.process.ask("go 1"));
    let words = Vec::from_iter((0..12).map(|number| noise(1 + number * 300, number)));
    let mut tap = host.start(&[TOLLFREE, "tap", &server.pid.to_string(), "-w", "/run/capture"]);
    eventually("it taps", || tap.process.errors().contains("tapping"));
    for Guest { process, .. } in &mut clients {
        // The first `splice` has been waiting since before the tap began, and so is not captured.
        for word in ["1"].into_iter().chain(words.iter().map(String::as_str)).chain(["2"]) {
            process.ask(&format!("{word} 1"));
        }
    }
    host.shell(&format!("kill -INT {}", tap.pid));
    assert!(tap.process.wait().0.success());
    let mut streams = BTreeMap::<_, String>::new();
    let packets = host.shell("tshark -r /run/capture -T fields -e tcp.port -e tcp.payload");
    for (ports, payload) in packets.lines().filter_map(|line| line.split_once('\t')) {
        streams.entry(ports).or_default().extend(payload.as_bytes().chunks(2).map(|hex| char::from(byte(hex))));
    }
    assert!(streams.len() == 4 && streams.values().all(|stream| stream.contains(&words.concat())), "{streams:?}");
    assert!(host.tollfree(&["stat", &server.pid.to_string()]).contains("1 of 2 open connections promoted"));
}

#[test]
fn a_stopped_tap_stalls_nothing_and_reports_its_gap_and_a_killed_one_leaves_no_cost() {
    if !needs(&["python3", "tshark"]) {
        return;
    }
    let (mut pair, files) = (Pair::promoted("stream", ""), Scratch::new());
    let pid = pair.server.pid();
    let tap = |name| start_tap(plain(TOLLFREE).args(["tap", &pid.to_string(), "-w"]).arg(files.path(name)));
    let slow = tap("slow");
    let size = || fs::metadata(files.path("slow")).unwrap().len();
    eventually("it captures", || size() > 200_000);
    // The queue is wiped by a fork, and left out of core dumps.
    let maps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    assert!(
        maps.split("\nSize:")
            .any(|it| it.trim_start().starts_with("4100 kB") && it.contains(" wf") && it.contains(" dd"))
    );
    slow.signal(Signal::STOP);
    let by_ring = Counters::of(&pair.server).by_ring();
    pair.advance(6 << 20);
    assert!(Counters::of(&pair.server).by_ring() > by_ring);
    let before = size();
    slow.signal(Signal::CONT);
    eventually("it captures again", || size() > before + (6 << 20));
    assert!(stop(slow).contains("with a gap of up to"));
    let marked = run(plain("tshark")
        .args(["-Y", "tcp.analysis.lost_segment", "-Tfields", "-eframe.comment", "-r"])
        .arg(files.path("slow")));
    assert!(marked.contains("bytes are missing before this"), "{marked}");

    let (mut first, mut second) = (tap("first"), tap("second"));
    assert!(first.wait().0.code() == Some(125) && first.errors().contains("another tap has taken"));
    second.kill();
    eventually("the process stops recording", || !Page::<Sockets>::find(pid).unwrap()[0].page.switches.is_tapped());
    pair.advance(1 << 20);
}

#[test]
fn a_child_that_is_forked_later_is_captured() {
    if !needs(&["python3"]) {
        return;
    }
    let (port, files) = (free_port(), Scratch::new());
    let server = listening(talker(&mut python(), "forking", port, ""));
    let tap = start_tap(plain(TOLLFREE).args(["tap", &server.pid().to_string(), "-w"]).arg(files.path("capture")));
    let _client = talker(&mut python(), "ping", port, "");
    eventually("it captures", || fs::metadata(files.path("capture")).unwrap().size() > 100_000);
    assert!(stop(tap).contains("of 1 connections"));

    let (status, _, complaint) =
        attempt(&["tap", &server.pid().to_string(), "-w", files.path("capture").to_str().unwrap()]);
    assert!(status == 125 && complaint.contains("it exists"), "{complaint}");
}

#[test]
fn someone_who_may_read_the_counters_but_not_the_memory_gets_nothing() {
    let Some(host) = Host::with(&[]) else { return };
    let server = host.talker(LAUNCH, "server", "127.0.0.1:7000", "");
    let (pid, nobody) = (server.pid, AS_NOBODY.join(" "));
    // This stands in for Yama, which refuses that file and leaves the descriptors open to the same user.
    let output = host.shell(&format!(
        "cp {TOLLFREE} /dev/shm; {nobody} /dev/shm/tollfree tap {pid} -w /dev/shm/capture 2>&1 || true
        mount --bind -o nodev /dev/null /proc/{pid}/mem; mount -o remount,bind,nodev /proc/{pid}/mem
        tollfree stat {pid} >/dev/null; tollfree tap {pid} -w /dev/shm/capture 2>&1 || true; test ! -e /dev/shm/capture"
    ));
    assert!(output.contains("you may not inspect") && output.contains("you may not trace"), "{output}");
}
