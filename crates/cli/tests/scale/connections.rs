//! Many connections, and long messages, between launched programs.

use tollfree_observe::Reason;

use crate::child::tenfold;
use crate::needs_descriptors;
use crate::support::{Address, Counters, Process, Scratch, eventually, launched_with, needs};

/// Has `echo.py` check its rounds again and again, until the server's counters are as wanted.
#[track_caller]
fn echo(address: &Address, options: &[&str], load: [usize; 3], is_wanted: impl Fn(&Counters) -> bool) {
    if !needs(&["redis-server", "python3"]) || !needs_descriptors(load[0] as u64 + 1000) {
        return;
    }
    let (place, options) = (address.port_or_path(), [options, &["--promote-after", "2"]].concat());
    let (mut redis, mut python) = (launched_with(&options, "redis-server"), launched_with(&options, "python3"));
    match address {
        Address::Tcp(_) => redis.args(["--bind", "127.0.0.1", "--port", &place]),
        Address::Unix(_) => redis.args(["--port", "0", "--unixsocket", &place]),
    };
    redis.args(["--save", "", "--logfile", "/dev/null", "--maxclients", "10100", "--tcp-backlog", "4096"]);
    let server = Process::serving(&mut redis, address);
    python.args(["-c", include_str!("echo.py"), &place]).args(load.map(|number| number.to_string()));
    let mut client = Process::start(&mut python);
    eventually("the counters are as wanted", || {
        assert_eq!(client.ask("go"), "right");
        is_wanted(&Counters::of(&server))
    });
}

#[test]
#[ignore = "takes 10,000 connections"]
fn connections_beyond_the_memory_limit_stay_in_the_kernel_and_say_why() {
    echo(&Address::ipv4(), &["--max-memory", "64M"], [10_000, 10, 100], |counters| {
        let promoted = counters.connections(None);
        assert!(promoted <= 2048, "{promoted}");
        // For most of the rest it is the client that has met its limit, and this end only sees no answer.
        promoted >= 1000 && counters.connections(Some(Reason::Memory)) > 0
    });
}

#[test]
#[ignore = "takes 10,000 connections"]
fn ten_thousand_connections_are_promoted_by_default() {
    tenfold(1000, |count| {
        echo(&Address::ipv4(), &[], [count, 10, 100], |counters| counters.connections(None) > count * 99 / 100);
    });
}

#[test]
#[ignore = "takes a gigabyte"]
fn messages_of_four_hundred_rings_come_back_whole() {
    tenfold(10 << 20, |length| {
        // On TCP, writes that are a second apart all take the kernel.
        let scratch = Scratch::new();
        echo(&Address::Unix(scratch.path("redis")), &[], [1, 4, length], |counters| {
            counters.total(|counts| counts.ring_in).min(counters.total(|counts| counts.ring_out)) > 64 << 10
        });
    });
}
