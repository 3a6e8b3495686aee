//! One run of a server and its client: which of them is launched, and where.

use std::process::Command;

use anyhow::Result;

use super::Placement;
use super::route::Route;
use crate::harness::{Process, Program, Sample, Setup, Side};
use crate::probe::{Client, Endpoint, Metric, Probe, Protocol};

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Server,
    Client,
}

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub setup: &'a Setup,
    pub side: Side,
    pub placement: Placement,
    /// For `tollfree run`.
    options: &'a [&'a str],
    plain_end: Option<End>,
    /// How many idle connections the client probe opens.
    idle: usize,
    route: Option<&'a Route>,
}

impl<'a> Run<'a> {
    pub fn new(setup: &'a Setup, side: Side, placement: Placement) -> Self {
        Self { setup, side, placement, options: &[], plain_end: None, idle: 0, route: None }
    }

    pub fn with_options(self, options: &'a [&'a str]) -> Self {
        Self { options, ..self }
    }

    pub fn without_tollfree_at(self, end: End) -> Self {
        Self { plain_end: Some(end), ..self }
    }

    pub fn beside_idle(self, idle: usize) -> Self {
        Self { idle, ..self }
    }

    pub fn over(self, route: &'a Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// The IP address that the server binds, and the one that the client dials.
    pub fn addresses(&self) -> (&'static str, &'static str) {
        self.route.map_or(("127.0.0.1", "127.0.0.1"), |route| ("0.0.0.0", route.address()))
    }

    /// The launcher's options, if `end` is launched.
    pub fn launch(&self, end: End) -> Option<&'a [&'a str]> {
        (matches!(self.side, Side::Tollfree | Side::Reference) && self.plain_end != Some(end)).then_some(self.options)
    }

    pub fn is_launched(&self) -> bool {
        self.launch(End::Server).and(self.launch(End::Client)).is_some()
    }

    pub fn cpus(&self, end: End) -> &'a [usize] {
        self.placement.cpus(self.setup, end)
    }

    pub fn command(&self, end: End, program: &Program) -> Result<Command> {
        let command = self.setup.command(self.launch(end), program.find()?);
        match (self.route, end) {
            (None, _) => Ok(command),
            (Some(route), End::Server) => Ok(route.at_server(command)),
            (Some(route), End::Client) => route.at_client(&command),
        }
    }

    pub fn start(&self, end: End, command: &mut Command) -> Result<Process> {
        Process::start(command, self.cpus(end))
    }

    /// Measures `server` with the client probe, which uses `busy` of its `connections`.
    pub fn probe(&self, server: &Server, connections: usize, busy: usize, metric: Metric) -> Result<Sample> {
        let (endpoint, protocol, server) = (server.endpoint.clone(), server.protocol, server.process.id());
        let (launched, time, idle) = (self.is_launched(), self.setup.time, self.idle);
        let client = Client { endpoint, server, protocol, connections, busy, idle, launched, metric, time };
        Probe::Client(client).sample(self.setup, self.launch(End::Client), self.cpus(End::Client))
    }
}

/// A server that the client probe can talk to.
pub struct Server {
    pub process: Process,
    pub endpoint: Endpoint,
    pub protocol: Protocol,
}
