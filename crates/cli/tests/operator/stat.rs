//! `tollfree stat`, and the messages that every command gives for a process that it cannot read.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::scene::{Pair, attempt, python, stat, tollfree};
use crate::support::{Process, Scratch, TOLLFREE, eventually, launched, needs, needs_root, plain};

#[test]
fn it_shows_each_connection_with_its_addresses_bytes_and_state() {
    if !needs(&["python3"]) {
        return;
    }
    let mut pair = Pair::promoted("ping", "");
    let plain_client = crate::scene::talker(&mut plain("python3"), "ping", pair.port, "");
    let connections = || stat(pair.server.pid())["sockets"]["connections"].clone();
    eventually("the plain client is busy", || connections()[1]["reason"] == "no-answer");
    let text = tollfree("stat", pair.server.pid(), &[]);
    assert!(
        text.contains("1 of 2 open connections promoted") && text.contains("kernel: the peer has not answered"),
        "{text}"
    );
    drop(plain_client);

    pair.client.signal(rustix::process::Signal::STOP);
    let (server, client) = (pair.server.pid(), pair.client.pid());
    let first = |pid| stat(pid)["sockets"]["connections"][0].clone();
    eventually("the server has read all that was sent", || {
        let (near, far) = (first(server), first(client));
        // The client may have stopped between a write and its count.
        let count = |end: &serde_json::Value, key: String| end["counts"][key].as_u64().unwrap();
        let is_close =
            |by| count(&near, format!("{by}_in_bytes")).abs_diff(count(&far, format!("{by}_out_bytes"))) < 1000;
        ["ring", "kernel"].into_iter().all(is_close)
    });
    let (near, far) = (first(server), first(client));
    assert_eq!((&near["state"], &near["local"]), (&"promoted".into(), &format!("127.0.0.1:{}", pair.port).into()));
    assert_eq!(near["remote"], far["local"]);
    pair.client.signal(rustix::process::Signal::CONT);
    pair.advance(1);
    eventually("the plain client's end is counted", || stat(server)["sockets"]["closed"]["no-answer"] == 1);
    eventually("some spinning is timed", || stat(server)["sockets"]["totals"]["spin_ns"] != 0);
}

#[test]
fn a_name_stays_text_in_every_format() {
    if !needs(&["python3"]) {
        return;
    }
    let pair = Pair::promoted("ping", r#"rename(b'a"\\\n\x1b[2J\xc3\xa9\xff')"#);
    assert_eq!(stat(pair.server.pid())["name"], "a\"\\\n\x1b[2Jé\u{fffd}");
    assert!(tollfree("stat", pair.server.pid(), &[]).starts_with("a\"\\\\\\n\\u{1b}[2Jé\u{fffd} (pid"));
    let metrics = tollfree("stat", pair.server.pid(), &["--prometheus"]);
    let labels = format!(r#"pid="{}",process="a\"\\\\\\n\\u{{1b}}[2Jé{}""#, pair.server.pid(), '\u{fffd}');
    assert!(metrics.contains(&format!("\ntollfree_connections{{{labels},state=\"promoted\"}} 1\n")), "{metrics}");
    assert!(metrics.lines().all(|line| line.starts_with("# ") || line.starts_with("tollfree_")), "{metrics}");
}

#[track_caller]
fn assert_each_command_says(pid: u32, message: &str, commands: &[&[&str]]) {
    for command in commands {
        let (status, output, complaint) = attempt(&[&[command[0], &pid.to_string()], &command[1..]].concat());
        assert!(status == 125 && output.is_empty() && complaint.contains(message), "{command:?}: {status} {complaint}");
    }
}

const READERS: [&[&str]; 4] = [&["stat"], &["ctl", "off"], &["trace"], &["doctor"]];

#[test]
fn a_process_that_is_gone_or_not_launched_is_named_as_such() {
    let mut process = Process::start(&mut plain("cat"));
    assert_each_command_says(process.pid(), "does not use tollfree", &READERS[..3]);
    process.signal(rustix::process::Signal::KILL);
    eventually("it ends", || process.has_ended());
    assert_each_command_says(process.pid(), "has ended", &READERS);
    process.wait();
    assert_each_command_says(u32::MAX, "there is no process 4294967295", &READERS);

    let mut idle = Process::start(&mut launched("cat"));
    idle.ask("started");
    assert_each_command_says(idle.pid(), "keeps no counters", &[READERS[0], READERS[2]]);
}

#[test]
fn another_version_is_refused() {
    if !needs(&["python3"]) {
        return;
    }
    let script = "import os, fcntl; fd = os.memfd_create('tollfree-counters', os.MFD_ALLOW_SEALING); \
        os.write(fd, b'tollcnt\\x01'); fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK); print(flush=True); input()";
    let mut process = Process::start(plain("python3").args(["-c", script]));
    process.line();
    assert_each_command_says(process.pid(), "another tollfree version (layout 1; this reads 2)", &READERS);
}

#[test]
fn another_user_can_neither_read_nor_switch() {
    if !needs(&["python3"]) || !needs_root() {
        return;
    }
    let (pair, files) = (Pair::new(python(), python(), "ping", ""), Scratch::new());
    crate::support::run(plain("cp").arg(TOLLFREE).arg(files.root()));
    for command in READERS {
        let mut other_user = Command::new(files.path("tollfree"));
        let output = other_user
            .uid(65534)
            .arg(command[0])
            .arg(pair.server.pid().to_string())
            .args(&command[1..])
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("you may not inspect"), "{output:?}");
    }
    assert_eq!(stat(pair.server.pid())["sockets"]["on"], true);
}
