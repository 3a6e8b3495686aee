//! Programs whose connection changes hands with bytes unread, and is promoted afterwards.
//!
//! A client takes one command on each line, checks every answer that it reads, and prints `ok`:
//!
//! - `talk N` makes N round trips.
//! - `send N` sends N requests, and reads nothing.
//! - `trickle N` prints `trickling`, and sends up to N requests until its next line of input. It reads nothing.
//! - `collect` reads the answers that are outstanding.
//!
//! A server's arguments are `PORT SIZE`. It prints `listening`, accepts one connection and echoes SIZE bytes. At its
//! next line of input it hands the connection over, and prints the pid of the process that echoes the rest.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use crate::python::script;
use crate::source;
use crate::support::{
    Address, Counters, Postgresql, Process, Scratch, assert_doctor_approves, eventually, free_port, launched,
    launched_by, needs, plain, run,
};

/// Round trips that leave plenty of time for promotion.
const WARM_UP: u64 = 2000;
/// Bytes in a request and in its answer, at least.
const MESSAGE: u64 = 64;
/// Requests that are unread at a hand-over.
const UNREAD: u64 = 50;

struct Client(Process);

impl Client {
    fn connect(protocol: &str, port: u16) -> Self {
        Self(Process::start(script(launched("python3"), "handover_client.py").args([protocol, &port.to_string()])))
    }

    #[track_caller]
    fn must(&mut self, command: &str) {
        assert_eq!(self.0.ask(command), "ok");
    }

    fn warm_up(&mut self) {
        self.must(&format!("talk {WARM_UP}"));
    }

    /// Sends requests, and checks that a ring took some.
    #[track_caller]
    fn send_by_ring(&mut self) {
        let sent_by_ring = |client: &Self| Counters::of(&client.0).total(|counts| counts.ring_out);
        let before = sent_by_ring(self);
        self.must(&format!("send {UNREAD}"));
        assert!(sent_by_ring(self) > before, "not promoted before the hand-over: {:?}", Counters::of(&self.0));
    }

    /// Every outstanding answer arrives. After a new warm-up, rings carry most bytes each way at both ends.
    #[track_caller]
    fn assert_promoted_with(&mut self, holder: u32) {
        const ROUND_TRIPS: u64 = 500;
        self.must("collect");
        self.warm_up();
        let ends = [self.0.pid(), holder];
        let look = || ends.map(|pid| Counters::of_all(&[pid]));
        let before = look();
        self.must(&format!("talk {ROUND_TRIPS}"));
        for (before, after) in before.iter().zip(&look()) {
            let received = after.total(|counts| counts.ring_in) - before.total(|counts| counts.ring_in);
            let sent = after.total(|counts| counts.ring_out) - before.total(|counts| counts.ring_out);
            assert!(received.min(sent) > ROUND_TRIPS * MESSAGE / 2, "not promoted after the hand-over: {after:?}");
        }
        assert_doctor_approves(&ends);
    }
}

fn assert_promoted_after_its_handover(server: &mut Command) {
    let port = free_port();
    let mut server = Process::start(server.args([port.to_string(), (WARM_UP * MESSAGE).to_string()]));
    assert_eq!(server.line(), "listening");
    let mut client = Client::connect("echo", port);
    client.warm_up();
    client.send_by_ring();
    client.assert_promoted_with(server.ask("hand over").parse().unwrap());
    client.0.finish();
    server.finish();
}

#[test]
fn a_jvm_is_promoted_after_it_starts_a_child() {
    if needs(&["python3", "java", "javac"]) {
        let classes = Scratch::new();
        run(plain("javac").arg("-d").arg(classes.root()).arg(source("ParentEcho.java")));
        assert_promoted_after_its_handover(
            launched("java").args(["-XX:-UsePerfData", "-cp"]).arg(classes.root()).arg("ParentEcho"),
        );
    }
}

#[test]
fn an_inetd_handler_is_promoted_on_descriptors_0_and_1() {
    if needs(&["python3", "cat"]) {
        assert_promoted_after_its_handover(script(launched("python3"), "handover_server.py").arg("inetd"));
    }
}

#[test]
fn a_worker_is_promoted_after_its_acceptor_read_part_of_a_request() {
    if needs(&["python3"]) {
        assert_promoted_after_its_handover(script(launched("python3"), "handover_server.py").arg("acceptor"));
    }
}

/// The primary never reads, so the bytes that are unread when it passes a socket are in the kernel.
#[test]
fn each_worker_of_a_node_cluster_is_promoted() {
    if !needs(&["python3", "node"]) {
        return;
    }
    let port = free_port();
    let mut node = launched("node");
    node.arg(source("cluster.js")).arg(port.to_string()).env_remove("NODE_CLUSTER_SCHED_POLICY");
    let mut primary = Process::start(&mut node);
    assert_eq!(primary.line(), "listening");
    let workers = [(); 2].map(|()| {
        primary.signal(Signal::STOP);
        let mut client = Client::connect("echo", port);
        client.must(&format!("send {UNREAD}"));
        primary.signal(Signal::CONT);
        let worker = primary.line().parse().unwrap();
        client.assert_promoted_with(worker);
        client.0.finish();
        worker
    });
    assert_ne!(workers[0], workers[1]);
}

fn assert_a_pipe_is_promoted_across_a_restart(start_method: &str) {
    if needs(&["python3"]) {
        let mut python = script(launched("python3"), "handover_pipe.py");
        let mut client = Client(Process::start(python.args([start_method, &WARM_UP.to_string()])));
        client.warm_up();
        client.send_by_ring();
        let worker = client.0.ask("restart").parse().unwrap();
        client.assert_promoted_with(worker);
        client.0.finish();
    }
}

#[test]
fn multiprocessing_by_fork_is_promoted_across_a_restart() {
    assert_a_pipe_is_promoted_across_a_restart("fork");
}

#[test]
fn multiprocessing_by_spawn_is_promoted_across_a_restart() {
    assert_a_pipe_is_promoted_across_a_restart("spawn");
}

/// PgBouncer refuses to run as root, so it runs as the database's user, from the database's copy of the command.
fn pgbouncer(database: &Postgresql) -> Command {
    let folder = database.files.root();
    let owner = fs::metadata(folder).unwrap();
    let mut command = launched_by(&database.files.path("tollfree"), &[], "pgbouncer");
    command.uid(owner.uid()).gid(owner.gid()).env_clear().env("HOME", folder).current_dir(folder).arg("pgbouncer.ini");
    command
}

/// PgBouncer reads until the moment that it is suspended, so requests keep coming throughout the takeover. Their
/// answers stay unread at the client.
#[test]
fn pgbouncer_is_promoted_across_an_online_restart() {
    let Some(database) = needs(&["python3", "pgbouncer"]).then(Postgresql::launched).flatten() else { return };
    let (port, folder) = (free_port(), database.files.root().display());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir = {folder}\nauth_type = trust\nauth_file = users\n",
        database.port
    );
    database.files.write("pgbouncer.ini", settings);
    database.files.write("users", "\"tester\" \"\"\n");
    let console = Address::Unix(database.files.path(&format!(".s.PGSQL.{port}")));
    let old = Process::serving(&mut pgbouncer(&database), &console);
    let mut client = Client::connect("postgresql", port);
    client.warm_up();
    client.send_by_ring();

    assert_eq!(client.0.ask("trickle 1000"), "trickling");
    let new = Process::start(pgbouncer(&database).arg("-R"));
    eventually("a PgBouncer ends", || old.has_ended() || new.has_ended());
    assert!(!new.has_ended(), "the takeover failed");
    client.must("stop");
    client.assert_promoted_with(new.pid());
    let counters = Counters::of(&new);
    assert_eq!(counters.connections(None), 2, "the connection to the database is not promoted: {counters:?}");
}
