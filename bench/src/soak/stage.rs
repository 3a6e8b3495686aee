//! A scene's running programs, and what each fault does to them.

use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Scene;
use super::client::Client;
use super::family::{self, Footprint, Stopped};
use super::gateways::{self, Gateways};
use super::load::{HURRY, RECONNECT, STARVE, TICK, Tally, WORKERS};
use super::network::Network;
use super::schedule::{Fault, Round};
use super::server::{self, Service};
use super::turn::Turn;
use super::verdict::{RoundRecord, promoted_share};
use crate::harness::{Process, pause, wait_until};

/// The client that is never killed, so that its leaks add up, and the one that is.
const SURVIVOR: usize = 0;
const VICTIM: usize = 1;

/// A firewall's drop stops a promoted connection within this time.
const FIREWALL_DELAY: Duration = Duration::from_secs(2);

pub struct Stage<'a> {
    scene: &'a Scene,
    network: &'a Network,
    clients: [Client; 2],
    server: Process,
    gateways: Option<Gateways<'a>>,
    clients_started: u64,
    /// The tallies and the kernel's bytes that earlier records have.
    recorded: ([Tally; 2], u64),
    record: RoundRecord,
    /// Whether the last round could refuse connections, so that its refusals may trail into this one.
    was_short: bool,
}

impl<'a> Stage<'a> {
    pub fn new(scene: &'a Scene, network: &'a Network) -> Result<Self> {
        let gateways = scene.has_gateways().then(|| Gateways::start(scene, network)).transpose()?;
        let server = server::start(scene, network)?;
        let clients = [Client::start(scene, network, 0)?, Client::start(scene, network, 1)?];
        server::limit_descriptors(scene, &server)?;
        let (recorded, record) = Default::default();
        Ok(Self { scene, network, clients, server, gateways, clients_started: 2, recorded, record, was_short: false })
    }

    pub fn log(&self) -> String {
        self.server.last_lines().unwrap_or_default() + &self.gateways.as_ref().map(Gateways::log).unwrap_or_default()
    }

    pub fn play(&mut self, round: &Round, end: Instant) -> Result<RoundRecord> {
        let service = self.scene.service;
        let (may_break, may_refuse) = (round.fault.may_break(service), round.fault.may_refuse(service));
        self.inject(round)?;
        pause(end.saturating_duration_since(Instant::now() + 10 * TICK))?;
        // Last of all, or the next fault might free a connection that hangs.
        self.await_progress()?;
        let record = self.take_record(may_break, may_refuse || self.was_short)?;
        self.was_short = may_refuse;
        Ok(RoundRecord { new_server: round.fault == Fault::KillServer, ..record })
    }

    /// Shows that new connections still take the fast path, and that the server lets go of their rings.
    pub fn finish(mut self) -> Result<()> {
        if self.scene.launched {
            self.reconnect(|| Ok(()))?;
            wait_until("bytes to skip the kernel again", || {
                // A tally lags behind the kernel's count, which would pass for promotion in a short window.
                pause(Duration::from_secs(2))?;
                Ok(promoted_share(&[self.take_record(false, self.was_short)?]) >= 0.2)
            })?;
        }
        drop(self.clients);
        wait_until("the server to unmap its rings", || {
            Ok(Footprint::of(&self.server)?.rings <= self.scene.service.own_rings())
        })?;
        self.gateways.map_or(Ok(()), Gateways::finish)
    }

    /// What has happened since the last record.
    fn take_record(&mut self, may_break: bool, may_refuse: bool) -> Result<RoundRecord> {
        for client in [SURVIVOR, VICTIM] {
            self.count(client, may_break, may_refuse)?;
        }
        let before = std::mem::replace(&mut self.recorded.1, self.network.kernel_bytes()?);
        Ok(RoundRecord {
            kernel_bytes: self.recorded.1 - before,
            gateway: self.gateways.as_ref().map(Gateways::footprint).transpose()?,
            server: Footprint::of(&self.server)?,
            client: Footprint::of(&self.clients[SURVIVOR].process)?,
            ..std::mem::take(&mut self.record)
        })
    }

    /// Adds a client's news to the record.
    fn count(&mut self, client: usize, may_break: bool, may_refuse: bool) -> Result<()> {
        self.clients[client].refresh()?;
        let now = &self.clients[client].tally;
        let before = std::mem::replace(&mut self.recorded.0[client], now.clone());
        ensure!(now.breaks == before.breaks || may_break, "a connection was lost: {}", now.last_failure);
        ensure!(now.refusals == before.refusals || may_refuse, "a refusal: {}", now.last_failure);
        self.record.connections += now.connections - before.connections;
        self.record.requests += now.requests - before.requests;
        self.record.bytes += now.bytes - before.bytes;
        Ok(())
    }

    /// Begins the fault while the clients run flat out, so that it meets bytes in flight, and ends it.
    fn inject(&mut self, &Round { fault, hold, .. }: &Round) -> Result<()> {
        self.order(HURRY, true)?;
        pause(TICK * 3 / 2)?;
        let survivor = &self.clients[SURVIVOR];
        match fault {
            Fault::KillServer => self.kill_server(hold),
            Fault::KillClient => self.kill_client(hold),
            Fault::StopServer => Stopped::new(&self.server).and_then(|_stopped| self.rest(hold)),
            Fault::StopClient => Stopped::new(&survivor.process).and_then(|_stopped| self.rest(hold)),
            Fault::SwitchServerOff => self.switch_off(&self.server, hold),
            Fault::SwitchClientOff => self.switch_off(&survivor.process, hold),
            Fault::CrowdServer => {
                let crowd = (0..family::DESCRIPTORS).map(|_| TcpStream::connect(server::ADDRESS));
                let _crowd = crowd.collect::<Result<Vec<_>, _>>()?;
                // Redis spins while it cannot accept.
                self.rest(hold / 3)
            }
            Fault::StarveClient => {
                survivor.order(STARVE, true)?;
                pause(TICK)?;
                self.rest(hold)?;
                Ok(survivor.order(STARVE, false)?)
            }
            Fault::ShareSockets(turn) => self.share_sockets(turn, hold),
            Fault::ReloadServer => self.reload_server(hold),
            Fault::ClosePort => self.network.while_port_is_closed(|| self.check_standstill(hold)),
            Fault::CutLink => self.network.while_link_is_cut(|| self.rest(hold)),
            Fault::StopGateway => self.gateways()?.freeze().and_then(|_stopped| self.rest(hold)),
            Fault::DrainGateway => self.replace_gateway(Gateways::drain, hold),
            Fault::KillGateway => self.replace_gateway(Gateways::kill, hold),
            Fault::LoseGateway => self.replace_gateway(Gateways::kill, gateways::TIMEOUT + hold),
        }
    }

    fn kill_server(&mut self, hold: Duration) -> Result<()> {
        Stopped::new(&self.server)?.kill()?;
        self.server.reap()?;
        self.rest(hold)?;
        self.server = server::start(self.scene, self.network)?;
        self.await_progress()?;
        server::limit_descriptors(self.scene, &self.server)
    }

    fn kill_client(&mut self, hold: Duration) -> Result<()> {
        self.count(VICTIM, false, self.was_short)?;
        Stopped::new(&self.clients[VICTIM].process)?.kill()?;
        self.rest(hold)?;
        self.clients[VICTIM] = Client::start(self.scene, self.network, self.clients_started)?;
        self.recorded.0[VICTIM] = Tally::default();
        self.clients_started += 1;
        Ok(())
    }

    fn gateways(&mut self) -> Result<&mut Gateways<'a>> {
        self.gateways.as_mut().context("the scene has no gateways")
    }

    fn replace_gateway(&mut self, end: fn(&mut Gateways<'a>) -> Result<()>, absence: Duration) -> Result<()> {
        end(self.gateways()?)?;
        self.rest(absence)?;
        self.gateways()?.restart()
    }

    fn switch_off(&self, process: &Process, hold: Duration) -> Result<()> {
        let switch = |state| {
            if self.scene.launched {
                let mut ctl = Command::new(&self.scene.launcher);
                Process::start(ctl.args(["ctl", &process.id().to_string(), state]), &[])?.finish(Duration::ZERO)?;
            }
            Ok(())
        };
        switch("off").and_then(|()| self.rest(hold)).and_then(|()| switch("on"))
    }

    fn share_sockets(&mut self, turn: Turn, hold: Duration) -> Result<()> {
        let enough = self.clients[SURVIVOR].tally.turns + WORKERS as u64;
        self.clients[SURVIVOR].order(&turn.order(), true)?;
        pause(TICK)?;
        self.rest(hold)?;
        let survivor = &mut self.clients[SURVIVOR];
        wait_until(
            "other processes to take their turns",
            || Ok(survivor.refresh()? && survivor.tally.turns >= enough),
        )?;
        Ok(survivor.order(&turn.order(), false)?)
    }

    /// Returns once the processes that the reload retires have ended.
    fn reload_server(&mut self, hold: Duration) -> Result<()> {
        let (pid, before) = (self.server.id(), family::children(self.server.id()));
        family::hang_up(pid)?;
        if self.scene.service == Service::Postgres {
            return self.rest(hold);
        }
        let has_begun = || Ok(family::children(pid).iter().any(|child| !before.contains(child)));
        self.rest(TICK).and_then(|()| wait_until("the server to start a successor", has_begun))?;
        pause(hold)?;
        let has_ended = || Ok(family::children(pid).len() <= before.len());
        self.reconnect(|| wait_until("the server's old processes to end", has_ended))
    }

    /// With the port closed, each worker can at most finish the batch that it has sent.
    fn check_standstill(&mut self, hold: Duration) -> Result<()> {
        self.rest(FIREWALL_DELAY)?;
        let batches = |stage: &mut Self| -> Result<Vec<u64>> {
            stage.clients.iter_mut().try_for_each(Client::await_tally)?;
            Ok(stage.clients.iter().flat_map(|client| client.tally.batches).collect())
        };
        let before = batches(self)?;
        pause(hold.clamp(8 * TICK, 20 * TICK))?;
        let after = batches(self)?;
        let has_stopped = before.iter().zip(&after).all(|(before, after)| after - before <= 1);
        has_stopped.then_some(()).with_context(|| format!("bytes passed the firewall: batches {before:?} to {after:?}"))
    }

    /// Has every worker end its connection, and keep each later one for one batch until `work` returns.
    fn reconnect(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.order(RECONNECT, true)?;
        self.await_progress()?;
        work()?;
        self.order(RECONNECT, false)
    }

    /// Lets the clients go back to their pace, and waits.
    fn rest(&self, time: Duration) -> Result<()> {
        self.order(HURRY, false)?;
        pause(time)
    }

    fn order(&self, order: &str, in_force: bool) -> Result<()> {
        Ok(self.clients.iter().try_for_each(|client| client.order(order, in_force))?)
    }

    fn await_progress(&mut self) -> Result<()> {
        self.clients.iter_mut().try_for_each(Client::await_progress)
    }
}
