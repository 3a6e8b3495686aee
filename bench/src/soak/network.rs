//! Where a scene's server and clients are, the firewall between them, and the kernel's count of their bytes.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::harness::network::CONTAINER_DEVICE;
use crate::harness::{self, Process, Program};
use crate::sockets::route::{Route, Way};

pub const PORT: u16 = 7000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
pub enum Topology {
    /// One network namespace
    Loopback,
    /// Two that share a rendezvous folder, through a published port
    Containers,
    /// Two that share no folder, and have a gateway each
    Hosts,
}

impl Topology {
    pub fn name(self) -> &'static str {
        match self {
            Self::Loopback => "on loopback",
            Self::Containers => "between containers",
            Self::Hosts => "between hosts",
        }
    }
}

/// While it lasts, this thread is in the server's namespace.
pub struct Network(Option<Route>);

impl Network {
    pub fn new(topology: Topology) -> Result<Self> {
        ensure!(harness::network::isolate()?, "the soak needs a network namespace, and may not make one");
        let route = match topology {
            Topology::Loopback => None,
            Topology::Containers => Some(Route::new(Way::Published)?),
            Topology::Hosts => Some(Route::new(Way::Unshared)?),
        };
        nft(&format!(
            "table ip soak {{
                counter carried {{ }};
                chain incoming {{ type filter hook input priority 0; jump faults; tcp dport {PORT} counter name carried; }};
                chain outgoing {{ type filter hook output priority 0; tcp sport {PORT} counter name carried; }};
                chain faults {{ }};
            }}"
        ))?;
        Ok(Self(route))
    }

    /// Where the clients find the server.
    pub fn address(&self) -> &'static str {
        self.0.as_ref().map_or("127.0.0.1", Route::address)
    }

    /// The rendezvous folders.
    pub fn folders(&self) -> Vec<&Path> {
        self.0.iter().flat_map(Route::folders).collect()
    }

    pub fn at_server(&self, mut command: Command) -> Command {
        // The host's own folder is not the soak's to use.
        command.env("TOLLFREE_RENDEZVOUS", "off");
        match &self.0 {
            Some(route) => route.at_server(command),
            None => command,
        }
    }

    /// Of `command`, only the program and its arguments count.
    pub fn at_client(&self, command: Command) -> Result<Command> {
        match &self.0 {
            Some(route) => route.at_client(&command),
            None => Ok(self.at_server(command)),
        }
    }

    /// The bytes of the packets to and from the server's port so far, headers included.
    pub fn kernel_bytes(&self) -> Result<u64> {
        let listing = nft("list counter ip soak carried")?;
        let count = listing.split_whitespace().skip_while(|&word| word != "bytes").nth(1);
        count.and_then(|count| count.parse().ok()).with_context(|| format!("no count in:\n{listing}"))
    }

    /// Drops what the clients send to the server's port, while `work` runs.
    pub fn while_port_is_closed(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        while_dropping(&format!("tcp dport {PORT}"), work)
    }

    /// Drops all that comes to the server's host from the clients', while `work` runs.
    pub fn while_link_is_cut(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        while_dropping(&format!("iifname {CONTAINER_DEVICE}"), work)
    }
}

fn while_dropping(packets: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    nft(&format!("add rule ip soak faults {packets} drop"))?;
    work()?;
    nft("flush chain ip soak faults").map(drop)
}

fn nft(commands: &str) -> Result<String> {
    let mut nft = Command::new(Program { name: "nft", package: "nftables" }.find()?);
    Process::start(nft.arg(commands), &[])?.finish(Duration::ZERO)
}
