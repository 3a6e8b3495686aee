//! Redis, with `redis-cli` and `redis-benchmark` as its clients.

use std::process::Command;

use crate::python;
use crate::support::{
    Address, Counters, Process, Scratch, eventually, kernel_written, launched, needs, needs_that, noise, run,
};

const PROGRAMS: &[&str] = &["redis-server", "redis-cli"];
const KEYS: usize = 1000;

fn value(key: usize) -> String {
    noise(1 + key * 37 % 5000, key)
}

struct Redis {
    server: Process,
    address: Address,
    files: Scratch,
}

impl Redis {
    fn start(address: Address, files: Scratch, options: &[&str]) -> Self {
        let mut command = launched("redis-server");
        match &address {
            Address::Tcp(tcp) => command.args(["--bind", &tcp.ip().to_string(), "--port", &tcp.port().to_string()]),
            Address::Unix(path) => command.args(["--port", "0", "--unixsocket"]).arg(path),
        };
        command.args(["--save", "", "--logfile", "/dev/stderr"]).args(options).current_dir(files.root());
        Self { server: Process::serving(&mut command, &address), address, files }
    }

    fn on_ipv4(options: &[&str]) -> Self {
        Self::start(Address::ipv4(), Scratch::new(), options)
    }

    fn client(&self, program: &str) -> Command {
        let mut command = launched(program);
        match &self.address {
            Address::Tcp(tcp) => command.args(["-h", &tcp.ip().to_string(), "-p", &tcp.port().to_string()]),
            Address::Unix(path) => command.arg("-s").arg(path),
        };
        command
    }

    /// A connection that takes a command on each line.
    fn session(&self) -> Process {
        Process::start(&mut self.client("redis-cli"))
    }

    fn await_info(&self, line: &str) {
        eventually(line, || run(self.client("redis-cli").arg("INFO")).contains(line));
    }
}

fn set_all(session: &mut Process) {
    for key in 0..KEYS {
        assert_eq!(session.ask(&format!("SET key:{key} {}", value(key))), "OK");
    }
}

fn check_all(session: &mut Process) {
    for key in 0..KEYS {
        assert_eq!(session.ask(&format!("GET key:{key}")), value(key), "key {key}");
    }
}

fn assert_values_come_back(address: Address, files: Scratch) {
    if !needs(PROGRAMS) {
        return;
    }
    let redis = Redis::start(address, files, &[]);
    let mut session = redis.session();
    set_all(&mut session);
    let before = kernel_written(redis.server.pid());
    check_all(&mut session);
    let (written, replied) =
        (kernel_written(redis.server.pid()) - before, (0..KEYS).map(|key| value(key).len() as u64));
    assert!(written < replied.sum::<u64>() / 10, "the kernel was given {written} bytes of the replies");
    Counters::of(&redis.server).assert_promoted();
    Counters::of(&session).assert_promoted();
}

#[test]
fn values_come_back_over_ipv4() {
    assert_values_come_back(Address::ipv4(), Scratch::new());
}

#[test]
fn values_come_back_over_ipv6() {
    let address = Address::ipv6();
    if needs_that(address.is_some(), "the address ::1") {
        assert_values_come_back(address.unwrap(), Scratch::new());
    }
}

#[test]
fn values_come_back_over_a_unix_socket() {
    let files = Scratch::new();
    assert_values_come_back(Address::Unix(files.path("socket")), files);
}

#[test]
fn fifty_clients_lose_no_increment() {
    if !needs(&["redis-server", "redis-cli", "redis-benchmark"]) {
        return;
    }
    let redis = Redis::on_ipv4(&[]);
    run(redis.client("redis-benchmark").args(["-q", "-c", "50", "-n", "50000", "INCR", "counter"]));
    assert_eq!(redis.session().ask("GET counter"), "50000");
    Counters::of(&redis.server).assert_promoted();
}

#[test]
fn a_background_save_is_whole_and_leaves_connections_promoted() {
    if !needs(PROGRAMS) {
        return;
    }
    let redis = Redis::on_ipv4(&["--rdb-key-save-delay", "300"]); // The child then lives while the parent works.
    let mut session = redis.session();
    set_all(&mut session);
    assert_eq!(session.ask("BGSAVE"), "Background saving started");
    check_all(&mut session);
    redis.await_info("rdb_bgsave_in_progress:0");
    let saved = Counters::of(&redis.server);
    check_all(&mut session);
    let afterwards = Counters::of(&redis.server);

    drop(redis.server);
    let restored = Redis::start(Address::ipv4(), redis.files, &[]);
    restored.await_info("\nloading:0");
    check_all(&mut restored.session());
    saved.assert_promoted();
    assert!(afterwards.by_ring() > saved.by_ring(), "the save ended the promotion: {afterwards:?}");
}

#[test]
fn a_replica_gets_every_write() {
    if !needs(PROGRAMS) {
        return;
    }
    let primary = Redis::on_ipv4(&["--repl-diskless-sync-delay", "0"]);
    let replica = Redis::on_ipv4(&["--replicaof", "127.0.0.1", &primary.address.port_or_path()]);
    replica.await_info("master_link_status:up");
    let mut session = primary.session();
    // Each WAIT is a round trip between the two, so their connection gets busy both ways.
    for round in 1..=300 {
        assert_eq!(session.ask("INCR round"), round.to_string());
        assert_eq!(session.ask("WAIT 1 0"), "1");
    }
    set_all(&mut session);
    assert_eq!(session.ask("WAIT 1 0"), "1");
    let replicated = Counters::of(&replica.server); // So far its only busy connection is to the primary.
    check_all(&mut replica.session());
    replicated.assert_promoted();
}

#[test]
fn subscribers_get_every_message_in_order() {
    if !needs(PROGRAMS) {
        return;
    }
    let redis = Redis::on_ipv4(&[]);
    let next = |subscriber: &mut Process| [(); 3].map(|()| subscriber.line());
    let mut subscribers = [(); 2].map(|()| Process::start(redis.client("redis-cli").args(["SUBSCRIBE", "news"])));
    for subscriber in &mut subscribers {
        assert_eq!(next(subscriber), ["subscribe", "news", "1"]);
    }
    let mut publisher = redis.session();
    for message in (0..KEYS).map(value) {
        assert_eq!(publisher.ask(&format!("PUBLISH news {message}")), "2");
        for subscriber in &mut subscribers {
            assert_eq!(next(subscriber), ["message", "news", &message]);
        }
    }
    for counters in subscribers.iter().map(Counters::of) {
        assert!(counters.total(|counts| counts.ring_in) > 0, "no message came by ring: {counters:?}");
    }
}

#[test]
fn a_50_mb_pipeline_can_be_written_before_any_read() {
    if !needs(&["redis-server", "python3"]) {
        return;
    }
    let redis = Redis::on_ipv4(&[]);
    let mut client =
        Process::start(python::script(launched("python3"), "redis_pipeline.py").arg(redis.address.port_or_path()));
    assert_eq!(client.line(), "50000 of 50000 replies are right");
    Counters::of(&client).assert_promoted();
    Counters::of(&redis.server).assert_promoted();
}
