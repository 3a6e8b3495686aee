//! One server and its two clients, put through the schedule.

use std::ffi::OsStr;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::family::{self, Footprint, Stopped};
use super::load::{HURRY, STARVE, TICK};
use super::schedule::{self, Fault, Round};
use super::server::{self, ADDRESS, Service};
use super::verdict::{History, RoundRecord};
use crate::harness::{Process, Setup, catch_interrupts, network, pause};

/// Lower than the default, since the load is paced and its connections last seconds.
pub const PROMOTE_AFTER: &str = "16";

#[derive(Clone, Serialize, Deserialize)]
pub struct Scene {
    pub service: Service,
    /// Whether it uses tollfree, or is the kernel's twin of a scene that does.
    pub launched: bool,
    pub launcher: PathBuf,
    pub folder: PathBuf,
    pub seed: u64,
    pub time: Duration,
}

impl Scene {
    pub fn name(&self) -> String {
        format!("{}, {}", self.service.name(), if self.launched { "tollfree" } else { "kernel" })
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Setup::command_with(&self.launcher, self.launched.then_some(&["--promote-after", PROMOTE_AFTER]), program)
    }

    /// Prints the `History`, or fails at the first wrong byte, hang or lost connection.
    pub fn run(&self) -> Result<()> {
        catch_interrupts();
        ensure!(network::isolate()?, "the soak needs a network namespace, and may not make one");
        server::prepare(self)?;
        let server = server::start(self)?;
        let clients = [Client::start(self, 0)?, Client::start(self, 1)?];
        server::limit_descriptors(self, &server)?;
        let mut stage = Stage { scene: self, clients, server, clients_started: 2, record: RoundRecord::default() };
        pause(Duration::from_millis(500))?;
        stage.clients.iter_mut().try_for_each(|client| client.refresh().map(drop))?;

        let (start, mut records, mut was_short) = (Instant::now(), Vec::new(), false);
        for round in schedule::deal(self.seed, self.time) {
            let played = network::metered(|| stage.play(&round, start + round.end, was_short));
            let ((), loopback_bytes) = played.with_context(|| {
                let log = stage.server.last_lines().unwrap_or_default();
                format!("the server's log ends:\n{log}\n\nround {} ({:?})", records.len() + 1, round.fault)
            })?;
            let end = start.elapsed().as_secs_f64();
            records.push(RoundRecord { end, loopback_bytes, ..std::mem::take(&mut stage.record) });
            was_short = round.fault.may_refuse();
        }
        println!("{}", serde_json::to_string(&History { records })?);
        Ok(())
    }
}

/// The client that is never killed, so that its leaks add up, and the one that is.
const SURVIVOR: usize = 0;
const VICTIM: usize = 1;

struct Stage<'a> {
    scene: &'a Scene,
    clients: [Client; 2],
    server: Process,
    clients_started: u64,
    record: RoundRecord,
}

impl Stage<'_> {
    /// `was_short` says that the last round was short of something, so that its refusals may trail into this one.
    fn play(&mut self, round: &Round, end: Instant, was_short: bool) -> Result<()> {
        let mut before = self.clients.each_ref().map(|client| client.tally.clone());
        self.inject(round)?;
        if round.fault == Fault::KillClient {
            before[VICTIM] = Default::default();
        }
        pause(end.saturating_duration_since(Instant::now() + 10 * TICK))?;
        // Last of all, or the next fault might free a connection that hangs.
        self.clients.iter_mut().try_for_each(Client::await_progress)?;
        pause(end.saturating_duration_since(Instant::now()))?;

        for (client, before) in self.clients.iter_mut().zip(before) {
            client.refresh()?;
            let (now, record) = (&client.tally, &mut self.record);
            let (breaks, refusals) = (now.breaks - before.breaks, now.refusals - before.refusals);
            ensure!(breaks == 0 || round.fault.may_break(), "a connection was lost: {}", now.last_failure);
            ensure!(refusals == 0 || round.fault.may_refuse() || was_short, "a refusal: {}", now.last_failure);
            record.connections += now.connections - before.connections;
            record.requests += now.requests - before.requests;
            record.bytes += now.bytes - before.bytes;
        }
        self.record.new_server = round.fault == Fault::KillServer;
        self.record.server = Footprint::of(&self.server)?;
        self.record.client = Footprint::of(&self.clients[SURVIVOR].process)?;
        Ok(())
    }

    /// Begins the fault while the clients run flat out, so that it meets bytes in flight, and ends it.
    fn inject(&mut self, &Round { fault, hold, .. }: &Round) -> Result<()> {
        self.hurry(true)?;
        pause(TICK * 3 / 2)?;
        let rest = |stage: &Self| stage.hurry(false).and_then(|()| pause(hold));
        let survivor = &self.clients[SURVIVOR];
        match fault {
            Fault::KillServer => {
                Stopped::new(&self.server)?.kill()?;
                self.server.reap()?;
                rest(self)?;
                self.server = server::start(self.scene)?;
                self.clients.iter_mut().try_for_each(Client::await_progress)?;
                server::limit_descriptors(self.scene, &self.server)
            }
            Fault::KillClient => {
                let victim = &mut self.clients[VICTIM];
                let before = victim.tally.clone();
                victim.refresh()?;
                self.record.requests += victim.tally.requests - before.requests;
                self.record.bytes += victim.tally.bytes - before.bytes;
                Stopped::new(&victim.process)?.kill()?;
                rest(self)?;
                self.clients[VICTIM] = Client::start(self.scene, self.clients_started)?;
                self.clients_started += 1;
                Ok(())
            }
            Fault::StopServer => Stopped::new(&self.server).and_then(|_stopped| rest(self)),
            Fault::StopClient => Stopped::new(&survivor.process).and_then(|_stopped| rest(self)),
            Fault::SwitchServerOff | Fault::SwitchClientOff => {
                let process = if fault == Fault::SwitchServerOff { &self.server } else { &survivor.process };
                self.switch(process, "off")?;
                rest(self)?;
                self.switch(process, "on")
            }
            Fault::CrowdServer => {
                let crowd = (0..family::DESCRIPTORS).map(|_| TcpStream::connect(ADDRESS));
                let _crowd = crowd.collect::<Result<Vec<_>, _>>()?;
                self.hurry(false)?;
                // Redis spins while it cannot accept.
                pause(hold / 3)
            }
            Fault::StarveClient => {
                survivor.order(STARVE, true)?;
                pause(TICK)?;
                rest(self)?;
                Ok(survivor.order(STARVE, false)?)
            }
        }
    }

    fn hurry(&self, in_force: bool) -> Result<()> {
        Ok(self.clients.iter().try_for_each(|client| client.order(HURRY, in_force))?)
    }

    /// On the kernel there is nothing to switch.
    fn switch(&self, process: &Process, state: &str) -> Result<()> {
        if self.scene.launched {
            let mut ctl = Command::new(&self.scene.launcher);
            Process::start(ctl.args(["ctl", &process.id().to_string(), state]), &[])?.finish(Duration::ZERO)?;
        }
        Ok(())
    }
}
