//! grpcio, which asks for `TCP_INQ` on every connection, and reads and writes from several threads.

use crate::echo::assert_promoted_at;
use crate::python;
use crate::support::{Address, Scratch, launched};

fn assert_calls_are_promoted(address: &Address) {
    let Some(python) = python::with_package("grpc") else { return };
    let program = || {
        let mut command = python::script(launched(&python), "echo_grpc.py");
        // gRPC would send even a loopback call to the machine's proxy.
        command.env_remove("grpc_proxy").env_remove("https_proxy").env_remove("http_proxy");
        command
    };
    assert_promoted_at(address, program(), program());
}

#[test]
fn calls_are_promoted_over_tcp() {
    assert_calls_are_promoted(&Address::ipv4());
}

#[test]
fn calls_are_promoted_over_a_unix_socket() {
    let files = Scratch::new();
    assert_calls_are_promoted(&Address::Unix(files.path("socket")));
}
