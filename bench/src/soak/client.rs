//! A scene's handle on one running `load`.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::{env, io};

use anyhow::{Result, bail};

use super::load::{Load, TALLIES, Tally};
use super::network::Network;
use super::{Role, Scene, family};
use crate::harness::{Process, wait_until};

pub struct Client {
    pub process: Process,
    pub tally: Tally,
    folder: PathBuf,
    tallies: File,
    unread: String,
}

impl Client {
    /// Returns once each worker has been answered. Each client of a scene needs a `number` of its own.
    pub fn start(scene: &Scene, network: &Network, number: u64) -> Result<Self> {
        let folder = scene.folder.join(format!("load-{number}"));
        fs::create_dir(&folder)?;
        let tallies = File::create_new(folder.join(TALLIES))?;
        let seed = scene.seed.rotate_left(32) ^ number;
        let server = network.address().parse()?;
        let load = Load { service: scene.service, server, folder: folder.clone(), text_seed: scene.seed, seed };
        let mut command = scene.command(env::current_exe()?);
        command.args(Role::Load(load).arguments());
        let process = Process::start(&mut network.at_client(command)?, &[])?;
        let mut client = Self { process, tally: Tally::default(), folder, tallies, unread: String::new() };
        client.await_progress()?;
        family::limit_descriptors(client.process.id(), None)?;
        Ok(client)
    }

    /// Gives or withdraws one of the orders that `load` names.
    pub fn order(&self, order: &str, in_force: bool) -> io::Result<()> {
        if in_force { fs::write(self.folder.join(order), "") } else { fs::remove_file(self.folder.join(order)) }
    }

    /// Brings `tally` up to date, and says whether there was a new one. Fails if the load has ended.
    pub fn refresh(&mut self) -> Result<bool> {
        if self.process.has_ended() {
            bail!("a client ended: {}", self.process.last_lines()?);
        }
        self.tallies.read_to_string(&mut self.unread)?;
        let Some((lines, rest)) = self.unread.rsplit_once('\n') else { return Ok(false) };
        self.tally = serde_json::from_str(lines.rsplit('\n').next().unwrap_or(lines))?;
        self.unread = rest.into();
        Ok(true)
    }

    /// Waits for a tally that was taken after this call, and so after the load has seen its orders.
    pub fn await_tally(&mut self) -> Result<()> {
        self.refresh()?;
        // The first tally to come may have been taken already.
        (0..2).try_for_each(|_| wait_until("a client's tally: it hangs", || self.refresh()))
    }

    /// Waits until every worker has finished a batch that it began after this call.
    pub fn await_progress(&mut self) -> Result<()> {
        self.await_tally()?;
        let before = self.tally.batches;
        let advanced = wait_until("an answer: a connection hangs", || {
            self.refresh()?;
            Ok(self.tally.batches.iter().zip(before).all(|(&now, before)| now >= before + 2))
        });
        let Tally { batches, last_failure, .. } = &self.tally;
        advanced.map_err(|error| error.context(format!("batches {before:?} to {batches:?}, last `{last_failure}`")))
    }
}
