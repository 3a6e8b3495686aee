//! Drives the echo programs, which have one command line in every language.
//!
//! - `server ADDRESS` sends back whatever each connection brings.
//! - `client ADDRESS INPUT OUTPUT` sends the file INPUT a piece at a time, waits for each to come back, and writes
//!   what came back to OUTPUT. Then it prints `done` and keeps the connection open until its standard input ends.
//!
//! The piece at an offset is `1 + offset % 4099` bytes long. ADDRESS is a port on 127.0.0.1; Python also takes a path.

use std::process::Command;

use crate::support::{Address, Counters, Process, Scratch, assert_doctor_approves, assert_same_bytes, noise};

/// Round trips that leave plenty of time for promotion.
pub const BUSY: usize = 1500;

/// How many bytes go each way in so many round trips.
pub fn bytes_in(round_trips: usize) -> usize {
    (0..round_trips).fold(0, |offset, _| offset + 1 + offset % 4099)
}

pub struct Server {
    pub process: Process,
    address: Address,
}

impl Server {
    pub fn start(mut command: Command, address: &Address) -> Self {
        let process = Process::serving(command.arg("server").arg(address.port_or_path()), address);
        Self { process, address: address.clone() }
    }

    /// Runs a client, as [`echo_through`] does.
    pub fn echo_for(&self, command: Command, round_trips: usize) -> Process {
        echo_through(&self.address, command, round_trips)
    }
}

/// Runs a client and checks what it got back. It is returned still connected.
pub fn echo_through(address: &Address, mut command: Command, round_trips: usize) -> Process {
    let files = Scratch::new();
    let (input, output) = (files.write("input", noise(bytes_in(round_trips), 0)), files.path("output"));
    let mut client = Process::start(command.arg("client").arg(address.port_or_path()).args([&input, &output]));
    assert_eq!(client.line(), "done");
    assert_same_bytes(&output, &input);
    client
}

/// Runs one checked conversation, and gives the server's counters and the client's.
pub fn converse_at(address: &Address, server: Command, client: Command, round_trips: usize) -> [Counters; 2] {
    let server = Server::start(server, address);
    let client = server.echo_for(client, round_trips);
    let counters = [&server.process, &client].map(Counters::of);
    client.finish();
    counters
}

/// A busy conversation over TCP.
pub fn converse(server: Command, client: Command) -> [Counters; 2] {
    converse_at(&Address::ipv4(), server, client, BUSY)
}

/// A program gets the right answers from a copy of itself, and both ends are promoted to the last, as the doctor sees too.
pub fn assert_promoted_with_itself(program: impl Fn() -> Command) {
    assert_promoted_at(&Address::ipv4(), program(), program());
}

/// The same for any two programs.
pub fn assert_promoted_at(address: &Address, server: Command, client: Command) {
    let server = Server::start(server, address);
    let client = server.echo_for(client, BUSY);
    assert_both_gain([&server.process, &client]);
    client.finish();
}

/// Both are still promoted, and the doctor says that they gain.
pub fn assert_both_gain(ends: [&Process; 2]) {
    assert_both_still_promoted(&ends.map(Counters::of));
    assert_doctor_approves(&ends.map(Process::pid));
}

pub fn assert_both_promoted([server, client]: &[Counters; 2]) {
    server.assert_promoted();
    client.assert_promoted();
}

pub fn assert_both_still_promoted(ends: &[Counters; 2]) {
    ends.iter().for_each(Counters::assert_still_promoted);
}
