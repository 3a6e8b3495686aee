//! nats-server, with the NATS project's Python client.

use crate::echo::{BUSY, assert_both_gain, echo_through};
use crate::python;
use crate::support::{Address, Counters, Process, launched, needs};

#[test]
fn requests_and_replies_are_promoted() {
    let Some(python) = python::with_package("nats").filter(|_| needs(&["nats-server"])) else { return };
    let address = Address::ipv4();
    let options = ["--addr", "127.0.0.1", "--port", &address.port_or_path()];
    let server = Process::serving(launched("nats-server").args(options), &address);
    let client = echo_through(&address, python::script(launched(python), "echo_nats.py"), BUSY);
    let ends = [&server, &client].map(Counters::of);
    assert_both_gain([&server, &client]);
    assert_eq!(ends.each_ref().map(|end| end.connections(None)), [2, 2], "{ends:?}");
}
