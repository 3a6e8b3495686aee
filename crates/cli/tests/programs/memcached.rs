//! memcached, which accepts on one thread and serves on others.

use crate::python;
use crate::support::{Address, Counters, Process, launched, needs};

#[test]
fn worker_threads_serve_concurrent_clients() {
    if !needs(&["memcached", "python3"]) {
        return;
    }
    let address = Address::ipv4();
    let port = address.port_or_path();
    // memcached refuses to run as root unless told to, and ignores `-u` for anyone else.
    let options = ["-l", "127.0.0.1", "-p", &port, "-U", "0", "-t", "4", "-u", "root"];
    let server = Process::serving(launched("memcached").args(options), &address);
    let mut client = Process::start(python::script(launched("python3"), "memcached_client.py").arg(&port));
    assert_eq!(client.line(), "4000 of 4000 values are right, and the counter is at 4000");
    for end in [&server, &client].map(Counters::of) {
        end.assert_promoted();
        assert_eq!(end.connections(None), 8, "{end:?}");
    }
}
