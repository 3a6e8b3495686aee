//! Programs of fibers, with launched peers, and launched themselves.

#![allow(unsafe_code)] // It runs groups.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs, net, thread};

use rustix::process::{Pid, Signal, kill_process};
use tollfree::net::TcpStream;
use tollfree::{Group, Sets, spawn};
use tollfree_observe::{Connection, Snapshot};

use crate::scene::{listening, python, talker, tollfree};
use crate::support::{Process, Scratch, TOLLFREE, free_port, launched, needs, plain};

/// Runs `fibers` in a copy of this program, started in the given way, against a launched echo server.
///
/// # Safety
///
/// `fibers` must keep the rules of [`Group::run`].
unsafe fn against_a_launched_server(start: fn(std::path::PathBuf) -> Command, fibers: impl Fn(&str, u32) + Sync) {
    if let Ok(server) = env::var("THE_SERVER") {
        let (address, pid) = server.split_once(' ').unwrap();
        // SAFETY: the caller answers for the fibers.
        unsafe { Group::new().run(|_| fibers(address, pid.parse().unwrap())) }.unwrap();
    } else if needs(&["python3"]) {
        let port = free_port();
        let server = listening(talker(&mut python(), "server", port, ""));
        let mut copy = start(env::current_exe().unwrap());
        copy.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        let report = Process::start(copy.env("THE_SERVER", format!("127.0.0.1:{port} {}", server.pid()))).finish();
        assert!(report.contains("1 passed"), "{report}");
    }
}

fn connections() -> Vec<Connection> {
    Snapshot::of(std::process::id()).unwrap().map_or_else(Vec::new, |snapshot| snapshot.connections)
}

fn exchange(mut stream: impl Read + Write, times: u16) {
    for number in 0..times {
        let (message, mut reply) = ((number | 0x8000).to_be_bytes(), [0; 2]);
        stream.write_all(&message).and_then(|()| stream.read_exact(&mut reply)).unwrap();
        assert_eq!(reply, message);
    }
}

/// Talks until a stretch of all connections' bytes takes only the rings, or only the kernel.
fn await_route(ring: bool, mut talk: impl FnMut()) {
    let by = |ring: bool| {
        connections().iter().map(|it| if ring { it.counts.by_ring() } else { it.counts.by_kernel() }).sum::<u64>()
    };
    loop {
        let (wanted, other) = (by(ring), by(!ring));
        talk();
        if by(ring) > wanted && by(!ring) == other {
            return;
        }
    }
}

fn a_stream_is_promoted_switched_and_told_of_its_peers_death(address: &str, server: u32) {
    let stream = Rc::new(TcpStream::connect(address).unwrap());
    await_route(true, || exchange(&*stream, 200));
    assert_eq!(connections().len(), 1, "it has one owner");
    for (switch, ring) in [("off", false), ("on", true)] {
        tollfree::blocking(|| tollfree("ctl", std::process::id(), &[switch, "--alone"]));
        await_route(ring, || exchange(&*stream, 200));
    }
    let reader = spawn(move || (&*stream).read(&mut [0])).unwrap();
    tollfree::sleep(Duration::from_millis(50)).unwrap();
    kill_process(Pid::from_raw(server as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(reader.join().unwrap().unwrap(), 0);
}

#[test]
fn a_plain_program_of_fibers_promotes_its_streams() {
    // SAFETY: no fiber uses a thread-local or a lock.
    unsafe { against_a_launched_server(plain, a_stream_is_promoted_switched_and_told_of_its_peers_death) };
}

#[test]
fn so_does_one_that_is_launched() {
    // SAFETY: no fiber uses a thread-local or a lock.
    unsafe { against_a_launched_server(launched, a_stream_is_promoted_switched_and_told_of_its_peers_death) };
}

#[test]
fn a_tap_captures_a_promoted_stream_and_one_that_is_the_kernels() {
    let fibers = |address: &str, _| {
        let (files, promoted) = (Scratch::new(), TcpStream::connect(address).unwrap());
        let adopted = TcpStream::from(net::TcpStream::connect(address).unwrap());
        await_route(true, || exchange(&promoted, 200));
        // A `Process` would fork, which sends every stream to the kernel.
        let mut tap = plain(TOLLFREE);
        tap.args(["tap", &std::process::id().to_string(), "--alone", "-w"]).arg(files.path("capture"));
        let mut tap = tap.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(tap.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().contains("tapping"));
        for (mut stream, word) in [(&promoted, b"by the ring"), (&adopted, b"by a socket")] {
            stream.write_all(word).and_then(|()| stream.peek(&mut [0])).unwrap();
            stream.read_exact(&mut [0; 11]).unwrap();
        }
        kill_process(Pid::from_child(&tap), Signal::INT).unwrap();
        assert_eq!(lines.next().unwrap(), "tollfree: captured 44 bytes of 2 connections, with no gap");
        assert!(tap.wait().unwrap().success());
        let capture = String::from_utf8_lossy(&fs::read(files.path("capture")).unwrap()).into_owned();
        assert_eq!(["by the ring", "by a socket"].map(|word| capture.matches(word).count()), [2, 2]);
        await_route(true, || exchange(&promoted, 200));
    };
    // SAFETY: no fiber uses a thread-local or a lock.
    unsafe { against_a_launched_server(plain, fibers) };
}

#[test]
fn a_stream_is_taken_over_from_the_library_with_its_unread_bytes() {
    let fibers = |address: &str, _| {
        let mut stream = net::TcpStream::connect(address).unwrap();
        await_route(true, || exchange(&stream, 200));
        stream.write_all(b"unread").unwrap();
        stream.peek(&mut [0]).unwrap();
        let (mut stream, mut reply) = (TcpStream::from(stream), [0; 6]);
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"unread");
        exchange(&stream, 500);
    };
    // SAFETY: no fiber uses a thread-local or a lock.
    unsafe { against_a_launched_server(launched, fibers) };
}

#[test]
fn the_standard_librarys_sockets_park_their_fibers_under_redirection() {
    let fibers = |address: &str, _| {
        let _scope = tollfree::redirect(Sets::SOCKETS).unwrap();
        let stream = Rc::new(net::TcpStream::connect(address).unwrap());
        // Each read starts before the write that it waits for, so one that blocked the thread would never end.
        await_route(true, || {
            for number in 1..=200 {
                let reading = stream.clone();
                let reader = spawn(move || {
                    let (_scope, mut reply) = (tollfree::redirect(Sets::SOCKETS).unwrap(), [0]);
                    (&*reading).read_exact(&mut reply).map(|()| reply)
                });
                tollfree::yield_now();
                (&*stream).write_all(&[number]).unwrap();
                assert_eq!(reader.unwrap().join().unwrap().unwrap(), [number]);
                exchange(&*stream, 1);
            }
        });
    };
    // SAFETY: no fiber uses a thread-local or a lock.
    unsafe { against_a_launched_server(launched, fibers) };
}
