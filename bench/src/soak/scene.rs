//! One server and its two clients on one network, from their start to the check for leftovers.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::network::{Network, Topology};
use super::schedule::{self, Fault};
use super::server::Service;
use super::stage::Stage;
use super::verdict::History;
use super::{gateways, leftovers};
use crate::harness::{Setup, catch_interrupts};

/// Lower than the default, since the load is paced and its connections last seconds.
pub const PROMOTE_AFTER: &str = "16";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scene {
    pub service: Service,
    pub topology: Topology,
    /// Whether it uses tollfree.
    pub launched: bool,
    pub launcher: PathBuf,
    pub folder: PathBuf,
    pub seed: u64,
    pub time: Duration,
}

impl Scene {
    pub fn name(&self) -> String {
        format!("{} {}", self.service.name(), self.topology.name())
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Setup::command_with(&self.launcher, self.launched.then_some(&["--promote-after", PROMOTE_AFTER]), program)
    }

    pub fn has_gateways(&self) -> bool {
        self.launched && self.topology == Topology::Hosts
    }

    fn has(&self, fault: Fault) -> bool {
        match fault {
            Fault::ReloadServer => self.service.reloads(),
            Fault::CutLink => self.topology != Topology::Loopback,
            Fault::StopGateway | Fault::DrainGateway | Fault::KillGateway => self.has_gateways(),
            Fault::LoseGateway => self.has_gateways() && self.time >= 6 * gateways::TIMEOUT,
            _ => true,
        }
    }

    /// Prints the `History`, or fails at the first wrong byte, hang, lost connection or leftover.
    pub fn run(&self) -> Result<()> {
        catch_interrupts();
        leftovers::adopt_orphans()?;
        let network = Network::new(self.topology)?;
        let mut stage = Stage::new(self, &network)?;

        let (start, mut records) = (Instant::now(), Vec::new());
        let faults: Vec<_> = schedule::FAULTS.into_iter().filter(|&fault| self.has(fault)).collect();
        for round in schedule::deal(&faults, self.seed, self.time) {
            let played = stage.play(&round, start + round.end);
            records.push(played.with_context(|| {
                format!("the server's log ends:\n{}\n\nround {} ({:?})", stage.log(), records.len() + 1, round.fault)
            })?);
        }
        stage.finish().context("after the last round")?;
        leftovers::check(self, network)?;
        println!("{}", serde_json::to_string(&History { records })?);
        Ok(())
    }
}
