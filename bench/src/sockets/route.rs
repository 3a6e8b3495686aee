//! A client and a server in network namespaces of their own, on a bridge in a third or on one link. It needs root.

use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::TempDir;

use super::delay::Forwarder;
use crate::harness::network::{CONTAINER_DEVICE, HOST_DEVICE};
use crate::harness::{Process, Program};

const UNSHARE: Program = Program { name: "unshare", package: "util-linux" };
const NSENTER: Program = Program { name: "nsenter", package: "util-linux" };
const IP: Program = Program { name: "ip", package: "iproute2" };
const NFT: Program = Program { name: "nft", package: "nftables" };

/// The two ends of a link between hosts, until each is moved to its host.
const LINK_ENDS: [&str; 2] = ["client0", "server0"];

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// To the server's own address.
    Bridge,
    /// To the bridge's address, and on by DNAT, with masquerading.
    Published,
    /// As over the bridge, but each end has a rendezvous folder of its own, as on two hosts.
    Unshared,
    /// Such hosts, on one link.
    Hosts,
    /// The same, on a link that delays each packet.
    Delayed,
}

/// While it lasts, this thread is in the server's namespace, and reaches the server on loopback.
pub struct Route {
    way: Way,
    /// The processes that hold the host's namespace, the client's and the server's.
    holders: [Process; 3],
    /// The server's folder, and a second.
    folders: [TempDir; 2],
    home: File,
    _forwarder: Option<Forwarder>,
}

impl Route {
    /// The client's own address.
    pub const CLIENT: &str = "10.0.0.2";

    pub fn new(way: Way) -> Result<Self> {
        let hold = || {
            let mut command = Command::new(UNSHARE.find()?);
            Process::start(command.args(["--net", "sh", "-c", "echo started; exec sleep infinity"]), &[])?
                .ready("started")
        };
        // It is in memory, as /run is.
        let folder = || -> Result<_> {
            let folder = TempDir::with_prefix_in("tollfree-bench-", "/dev/shm")?;
            fs::set_permissions(&folder, Permissions::from_mode(0o1777))?;
            Ok(folder)
        };
        let holders = [hold().context("a route between namespaces needs root")?, hold()?, hold()?];
        let (folders, home) = ([folder()?, folder()?], File::open("/proc/thread-self/ns/net")?);
        enter_here(&holders[0])?;
        let _forwarder = (way == Way::Delayed).then(|| Forwarder::start(LINK_ENDS)).transpose();
        move_into_link_name_space(home.as_fd(), Some(LinkNameSpaceType::Network))?;
        let route = Self { way, holders, folders, home, _forwarder: _forwarder? };
        route.wire()?;
        enter_here(&route.holders[2])?;
        Ok(route)
    }

    fn wire(&self) -> Result<()> {
        let (ip, [host, containers @ ..]) = (IP.find()?, &self.holders);
        let sh = |holder, script: String| {
            let script = script.replace("IP", &ip.to_string_lossy());
            Process::start(enter(holder)?.args(["sh", "-ec", &script]), &[])?.finish(Duration::ZERO)
        };
        if matches!(self.way, Way::Hosts | Way::Delayed) {
            if self.way == Way::Hosts {
                sh(host, format!("IP link add {} type veth peer name {}", LINK_ENDS[0], LINK_ENDS[1]))?;
            }
            for ((number, container), end) in (2..).zip(containers).zip(LINK_ENDS) {
                sh(host, format!("IP link set {end} netns {} name {HOST_DEVICE} txqueuelen 10000 up", container.id()))?;
                sh(container, format!("IP link set lo up; IP address add 10.0.0.{number}/24 dev {HOST_DEVICE}"))?;
            }
            return Ok(());
        }
        sh(host, "IP link add bridge0 up type bridge; IP address add 10.0.0.1/24 dev bridge0".into())?;
        for (number, container) in (2..).zip(containers) {
            let peer = format!("{CONTAINER_DEVICE} netns {}", container.id());
            sh(host, format!("IP link add port{number} up master bridge0 type veth peer name {peer}"))?;
            let address = format!("10.0.0.{number}/24 dev {CONTAINER_DEVICE}");
            sh(container, format!("IP link set lo up; IP link set {CONTAINER_DEVICE} up; IP address add {address}"))?;
        }
        if self.way == Way::Published {
            let rules = "table ip nat {
                chain before { type nat hook prerouting priority -100; ip daddr 10.0.0.1 dnat to 10.0.0.3; };
                chain after { type nat hook postrouting priority 100; ct status dnat masquerade; };
            }";
            sh(host, format!("echo 1 >/proc/sys/net/ipv4/ip_forward; {} '{rules}'", NFT.find()?.display()))?;
        }
        Ok(())
    }

    /// The address at which the client finds the server.
    pub fn address(&self) -> &'static str {
        if self.way == Way::Published { "10.0.0.1" } else { "10.0.0.3" }
    }

    /// The server's rendezvous folder, and the one that the client has if that is on another host.
    pub fn folders(&self) -> [&std::path::Path; 2] {
        self.folders.each_ref().map(TempDir::path)
    }

    /// Makes a command the server's.
    pub fn at_server(&self, mut command: Command) -> Command {
        command.env("TOLLFREE_RENDEZVOUS", self.folders[0].path());
        command
    }

    /// Makes a command the client's.
    pub fn at_client(&self, command: &Command) -> Result<Command> {
        let mut entering = enter(&self.holders[1])?;
        entering.arg(command.get_program()).args(command.get_args());
        entering.env(
            "TOLLFREE_RENDEZVOUS",
            self.folders[usize::from(!matches!(self.way, Way::Bridge | Way::Published))].path(),
        );
        Ok(entering)
    }
}

fn enter_here(holder: &Process) -> Result<()> {
    let namespace = File::open(format!("/proc/{}/ns/net", holder.id()))?;
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn enter(holder: &Process) -> Result<Command> {
    let mut command = Command::new(NSENTER.find()?);
    command.args(["--net", "--target", &holder.id().to_string()]);
    Ok(command)
}

impl Drop for Route {
    fn drop(&mut self) {
        move_into_link_name_space(self.home.as_fd(), Some(LinkNameSpaceType::Network)).expect("the way back is open");
    }
}
