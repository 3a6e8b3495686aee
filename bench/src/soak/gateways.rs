//! The gateways of a scene's two hosts.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Scene;
use super::family::{Footprint, Stopped};
use super::network::Network;
use super::server::Service;
use crate::harness::{Process, wait_until};

/// The server's host and the clients'. The second dials, and so leads.
const ADDRESSES: [&str; 2] = ["10.0.0.3:7400", "10.0.0.2:7400"];
/// A gateway that is away for longer has its connections reset.
pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Gateways<'a> {
    scene: &'a Scene,
    network: &'a Network,
    /// The one that is never ended, so that its leaks add up, and the one that is.
    survivor: Process,
    victim: Option<Process>,
}

impl<'a> Gateways<'a> {
    pub fn start(scene: &'a Scene, network: &'a Network) -> Result<Self> {
        let mut gateways = Self { scene, network, survivor: start(scene, network, false)?, victim: None };
        gateways.restart()?;
        Ok(gateways)
    }

    pub fn restart(&mut self) -> Result<()> {
        self.victim = Some(start(self.scene, self.network, true)?.ready("linked to")?);
        Ok(())
    }

    pub fn drain(&mut self) -> Result<()> {
        self.victim.take().map_or(Ok(()), drain)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.victim.take().map_or(Ok(()), |victim| Stopped::new(&victim)?.kill())
    }

    pub fn freeze(&self) -> Result<Option<Stopped>> {
        self.victim.as_ref().map(Stopped::new).transpose()
    }

    /// Fails if either has ended.
    pub fn footprint(&self) -> Result<Footprint> {
        ensure!(!self.all().any(Process::has_ended), "a gateway has ended");
        Footprint::of(&self.survivor)
    }

    pub fn log(&self) -> String {
        self.all().map(|one| format!("\na gateway's log ends:\n{}", one.last_lines().unwrap_or_default())).collect()
    }

    /// Call this once the connections have ended.
    pub fn finish(mut self) -> Result<()> {
        for gateway in self.all() {
            wait_until("a gateway to unmap its rings", || Ok(Footprint::of(gateway)?.rings == 0))?;
        }
        self.drain().and_then(|()| drain(self.survivor))
    }

    fn all(&self) -> impl Iterator<Item = &Process> {
        self.victim.iter().chain([&self.survivor])
    }
}

fn start(scene: &Scene, network: &Network, is_victim: bool) -> Result<Process> {
    // One scene's victim leads, and the other's follows.
    let is_at_client = is_victim == (scene.service == Service::Redis);
    let [own, other] = [is_at_client, !is_at_client].map(|at| ADDRESSES[usize::from(at)]);
    let mut command = Command::new(&scene.launcher);
    // So few connections would not gain.
    command.args([
        "gateway",
        "--always",
        "--listen",
        own,
        "--peer",
        other,
        "--timeout",
        &TIMEOUT.as_secs().to_string(),
    ]);
    let mut command = if is_at_client { network.at_client(command)? } else { network.at_server(command) };
    Process::start(command.env("TOLLFREE_SECRET", "the-secret-of-the-soak"), &[])?.ready("listening")
}

fn drain(gateway: Process) -> Result<()> {
    gateway.interrupt();
    let log = gateway.finish(Duration::ZERO)?;
    ensure!(log.ends_with("every connection is back in the kernel"), "a gateway did not drain:\n{log}");
    Ok(())
}
