//! Hosts on one switch, their gateways, and proof that those carry a connection.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;

use tollfree_gateway::status::{self, Peer as Link, Problem};
use tollfree_socket::rendezvous::folder::Folder;

use crate::network::{self, Namespace, needs_namespaces};
use crate::scene::{MESSAGE, Peer, Scene, Start};
use crate::support::{Process, TOLLFREE, eventually, needs_that};

const SECRET: &str = "the-secret-of-these-tests";
/// A gateway that carries whatever is busy, and that no lack of CPU time makes give up.
pub const PATIENT: &str = "--always --timeout 600";
/// Options of `peer.c` for a connection that is busy, and leaves the CPUs to others.
pub const PACED: &str = "pause_us=300";

pub struct Host {
    pub inside: Namespace,
    pub folder: PathBuf,
    pub ip: IpAddr,
    pub scene: Rc<Scene>,
    switch: Rc<network::Host>,
    number: u8,
}

/// Hosts whose addresses rise, so that each dials the later ones. `None` if the test is to be skipped.
pub fn hosts<const N: usize>() -> Option<[Host; N]> {
    if !(needs_namespaces() && needs_that(env!("EMBEDDED_LIBRARY_HAS_FABRIC") == "true", "libfabric's headers")) {
        return None;
    }
    let (scene, switch) = (Rc::new(Scene::new()), Rc::new(network::Host::new()));
    Some(std::array::from_fn(|index| {
        let number = index as u8 + 2;
        let (inside, folder) = (switch.container(number), scene.make_folder(&format!("host{number}"), 0o1777));
        Host { inside, folder, ip: [10, 0, 0, number].into(), scene: scene.clone(), switch: switch.clone(), number }
    }))
}

impl Host {
    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    /// Where its gateway listens.
    pub fn address(&self) -> SocketAddr {
        self.at(7400)
    }

    /// A launched program of root's, with this host's folder. Its connections count as busy at once.
    pub fn program(&self) -> Start<'_> {
        self.scene.at(&self.inside).with_folder(&self.folder).under(&["env", "TOLLFREE_PROMOTE_AFTER=2"])
    }

    /// The command line of its gateway. `wrapper` is variables, and then a program that executes its arguments.
    pub fn gateway_command(&self, wrapper: &[&str], options: &str) -> Command {
        // The build folder may be closed to other users.
        let (tollfree, mut command) =
            (self.scene.scratch.path(&format!("tollfree{}", self.number)), self.inside.enter());
        if !tollfree.exists() {
            self.inside.sh(&format!("touch '{0}'; mount --bind '{TOLLFREE}' '{0}'", tollfree.display()));
        }
        command.env("TOLLFREE_SECRET", SECRET).arg("env").args(wrapper).arg(tollfree).arg("gateway");
        command.args(["--listen", &self.address().to_string(), "--rendezvous"]).arg(&self.folder);
        command.args(options.split_whitespace());
        command
    }

    /// Starts a gateway, and waits until it listens.
    pub fn gateway_under(&self, wrapper: &[&str], options: &str) -> Gateway {
        let mut process = Process::start(&mut self.gateway_command(wrapper, options));
        let greeting = process.line();
        assert!(greeting.starts_with(&format!("gateway listening on {}", self.address())), "{greeting}");
        Gateway { process, greeting, folder: self.folder.clone() }
    }

    /// The same, as root and with one peer.
    pub fn gateway(&self, peer: &Host, options: &str) -> Gateway {
        self.gateway_under(&[], &format!("--peer {} {options}", peer.address()))
    }

    /// Takes its cable out of the switch, which tells nobody, or puts it back.
    pub fn plug(&self, is_in: bool) {
        self.switch.0.sh(&format!(
            "ip link set port{} {}",
            self.number,
            if is_in { "master bridge0" } else { "nomaster" }
        ));
    }

    /// Applies a firewall rule to what comes in, until [`Self::lift_filter`].
    pub fn filter(&self, rule: &str) {
        self.inside
            .nft(&format!("table inet filter {{ chain rules {{ type filter hook input priority 0; {rule}; }}; }}"));
    }

    pub fn lift_filter(&self) {
        self.inside.nft("delete table inet filter");
    }
}

/// The gateways of two hosts, once they have a link.
pub fn link(a: &Host, b: &Host, options: &str) -> [Gateway; 2] {
    let [far, near] = [b.gateway(a, options), a.gateway(b, options)];
    near.await_link(None);
    far.await_link(None);
    [near, far]
}

/// A running gateway, which is killed on drop.
pub struct Gateway {
    pub process: Process,
    /// Its first line.
    pub greeting: String,
    folder: PathBuf,
}

impl Gateway {
    /// Its links. On a busy machine it may have to be asked again.
    #[track_caller]
    pub fn links(&self) -> Vec<Link> {
        let (folder, mut answer) = (Folder::open(&self.folder).unwrap(), None);
        eventually("the gateway answers", || {
            assert!(!self.process.has_ended(), "the gateway has ended");
            answer = status::query(&folder).ok().flatten();
            answer.is_some()
        });
        answer.unwrap().1.peers
    }

    /// The link to its only peer.
    #[track_caller]
    pub fn link(&self) -> Link {
        self.links().remove(0)
    }

    /// Waits until that has this problem, or none.
    #[track_caller]
    pub fn await_link(&self, problem: Option<Problem>) {
        eventually(&format!("the link's problem is {problem:?}"), || self.link().problem == problem);
    }

    /// The bytes that it has carried, either way.
    pub fn bytes(&self) -> u64 {
        self.links().iter().map(|link| link.counts.bytes_in + link.counts.bytes_out).sum()
    }

    /// One of the amounts in its `/proc/PID/status`, in KiB.
    pub fn memory(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
        line.trim().trim_end_matches(" kB").parse().unwrap()
    }

    /// Waits until all of a pair's connections are promoted, and sees its rings and this gateway carry more of their bytes.
    #[track_caller]
    pub fn assert_carries(&self, pair: &mut Pair) {
        const MORE: u64 = 4 * MESSAGE;
        let mut checked = 0;
        eventually("the connections take the gateway", || {
            checked = pair.client.carried();
            pair.client.counters().connections(None) == pair.connections
        });
        let (by_ring, bytes) = (pair.client.counters().by_ring(), self.bytes());
        eventually("the gateway carries their bytes", || {
            let counters = pair.client.counters();
            let is_by_ring = counters.by_ring() > by_ring + MORE && counters.connections(None) == pair.connections;
            pair.client.carried() > checked + MORE && is_by_ring && self.bytes() > bytes + MORE
        });
        assert_eq!([&pair.client, &pair.server].map(|end| end.process.errors()), ["", ""]);
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.process.kill();
    }
}

/// A client and its server.
pub struct Pair {
    pub client: Peer,
    pub server: Peer,
    pub connections: usize,
}

impl Pair {
    /// Both ends get these options of `peer.c`.
    pub fn start(client: Start<'_>, server: Start<'_>, address: SocketAddr, connections: usize, options: &str) -> Self {
        let arguments = format!("{address} connections={connections} strict=1 {options}");
        let server = server.serve(&arguments);
        Self { client: client.connect(&arguments), server, connections }
    }

    /// One paced connection from `a` to this port of `b`.
    pub fn paced(a: &Host, b: &Host, port: u16, options: &str) -> Self {
        Self::start(a.program(), b.program(), b.at(port), 1, &format!("{PACED} {options}"))
    }

    /// A pair that blocks in its reads, one that waits in `poll`, and one that waits in epoll.
    pub fn of_each_kind(a: &Host, b: &Host) -> [Self; 3] {
        [(7001, "blocking=1"), (7002, "polling=1"), (7003, "")].map(|(port, kind)| Self::paced(a, b, port, kind))
    }
}
