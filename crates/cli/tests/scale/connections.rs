//! Many connections, and long messages, between launched programs.

use tollfree_observe::Reason;

use crate::needs_descriptors;
use crate::support::{Address, Counters, Process, launched_with, needs};

/// The server's counters, once `echo.py` has found every byte right.
fn echo(options: &[&str], [connections, rounds, length]: [usize; 3]) -> Option<Counters> {
    if !needs(&["redis-server", "python3"]) || !needs_descriptors(connections as u64 + 1000) {
        return None;
    }
    let (address, options) = (Address::ipv4(), [options, &["--promote-after", "2"]].concat());
    let (mut redis, mut python) = (launched_with(&options, "redis-server"), launched_with(&options, "python3"));
    redis.args(["--bind", "127.0.0.1", "--port", &address.port_or_path(), "--save", "", "--logfile", "/dev/null"]);
    let server = Process::serving(redis.args(["--maxclients", "10100", "--tcp-backlog", "4096"]), &address);
    python.args(["-c", include_str!("echo.py"), &address.port_or_path()]);
    let mut client = Process::start(python.args([connections, rounds, length].map(|number| number.to_string())));
    assert_eq!(client.line(), "right");
    Some(Counters::of(&server))
}

#[test]
#[ignore = "takes 10,000 connections"]
fn connections_beyond_the_memory_limit_stay_in_the_kernel_and_say_why() {
    let Some(counters) = echo(&["--max-memory", "64M"], [10_000, 40, 100]) else { return };
    let (promoted, refused) = (counters.connections(None), counters.connections(Some(Reason::Memory)));
    // For most of the rest it is the client that has met its limit, and this end only sees no answer.
    assert!((1000..=2048).contains(&promoted) && refused > 0, "{promoted}, {refused}");
}

#[test]
#[ignore = "takes 10,000 connections"]
fn ten_thousand_connections_are_promoted_by_default() {
    let Some(counters) = echo(&[], [10_000, 40, 100]) else { return };
    let promoted = counters.connections(None);
    assert!(promoted > 9900, "{promoted}");
}

#[test]
#[ignore = "takes a gigabyte"]
fn messages_of_four_hundred_rings_come_back_whole() {
    let Some(counters) = echo(&[], [1, 4, 100 << 20]) else { return };
    counters.assert_promoted();
}
