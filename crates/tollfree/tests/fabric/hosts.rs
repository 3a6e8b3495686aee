//! Hosts made of network namespaces, joined by veth pairs and a bridge, with no way to the outside.
//!
//! The namespaces have no names, so they go with the last descriptor and process in them.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use tollfree::mem::{Access, Import, Region};

use crate::support::*;

pub const SECRET: &str = "the-secret-of-these-tests";
pub const PORT: u16 = 7000;

pub fn ip(host: usize) -> String {
    format!("10.0.0.{}", host + 1)
}

/// Where the process that [`Network::node`] starts on this host listens.
pub fn address(host: usize) -> String {
    format!("{}:{PORT}", ip(host))
}

pub fn import(host: usize, name: &str) -> Import {
    Import::open(&format!("{}/{name}", address(host))).unwrap()
}

pub fn export(name: &str, len: usize, access: Access) -> Region {
    let region = Region::new(len, access).unwrap();
    region.export(name).unwrap();
    region
}

/// The rows of this host's table of TCP sockets whose state is `state`, in the kernel's hexadecimal.
pub fn tcp_sockets(state: &str) -> usize {
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    tables.concat().lines().filter(|row| row.split_whitespace().nth(3) == Some(state)).count()
}

/// Runs a command to its successful end, and returns its output.
#[track_caller]
pub fn run(command: &mut Command, input: &str) -> String {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{text}{errors}", output.status);
    text
}

struct Namespace(File);

impl Namespace {
    fn new() -> Self {
        let make = || {
            // SAFETY: it moves only this thread, which then ends.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(make).join().unwrap()
    }

    /// Makes `command` run in here, with none of this process's settings, and die with the calling thread.
    fn adopt(&self, mut command: Command) -> Command {
        for (name, _) in env::vars().filter(|(name, _)| name.starts_with("TOLLFREE_")) {
            command.env_remove(name);
        }
        let file = self.0.try_clone().unwrap();
        // SAFETY: plain system calls.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                let has_moved = libc::setns(file.as_raw_fd(), libc::CLONE_NEWNET) == 0;
                if has_moved { Ok(()) } else { Err(std::io::Error::last_os_error()) }
            })
        };
        command
    }

    fn ip(&self, lines: &str) {
        run(self.adopt(Command::new("ip")).args(["-batch", "-"]), lines);
    }
}

pub struct Network {
    switch: Namespace,
    hosts: Vec<Namespace>,
    _dog: Box<dyn std::any::Any>,
}

impl Network {
    /// `None` if the test is to return.
    pub fn new(count: usize) -> Option<Self> {
        needs_root().then(|| {
            let mut network = Self { switch: Namespace::new(), hosts: Vec::new(), _dog: Box::new(watchdog()) };
            network.switch.ip("link add name switch up type bridge\n");
            network.hosts = (0..count).map(|host| network.plug_in(host)).collect();
            network
        })
    }

    fn plug_in(&self, host: usize) -> Namespace {
        let (namespace, card) = (Namespace::new(), format!("name eth0 address 02:00:00:00:00:{host:02x}"));
        let path = format!("/proc/{}/fd/{}", process::id(), namespace.0.as_raw_fd());
        self.switch.ip(&format!("link add name port{host} up master switch type veth peer {card} netns {path}\n"));
        // Without segmentation offload, a packet that is dropped is no longer than one on a wire.
        let card = "link set dev eth0 gso_max_segs 1 up";
        namespace.ip(&format!("link set dev lo up\naddress add {}/24 dev eth0\n{card}\n", ip(host)));
        namespace
    }

    /// Limits what a host can send to this many kilobits a second.
    pub fn throttle(&self, host: usize, rate: u32) {
        let limit = format!("qdisc add dev eth0 root tbf rate {rate}kbit burst 16kb latency 50ms");
        run(self.on(host, Command::new("tc")).args(limit.split(' ')), "");
    }

    /// Cuts a host's cable, so that its peers hear nothing of what becomes of it.
    pub fn unplug(&self, host: usize) {
        self.switch.ip(&format!("link delete dev port{host}\n"));
    }

    /// Gives an unplugged host's address to one whose kernel knows nothing of the old connections.
    pub fn reboot(&mut self, host: usize) {
        self.hosts[host] = self.plug_in(host);
    }

    /// `command` on a host, with the secret.
    pub fn on(&self, host: usize, command: Command) -> Command {
        let mut command = self.hosts[host].adopt(command);
        command.env("TOLLFREE_SECRET", SECRET);
        command
    }

    /// Plays a part on a host, in a process that does not listen.
    pub fn client(&self, host: usize, role: &Role, part: &str, variables: &[(&str, &str)]) -> Child {
        Child::start(self.on(host, role.command(part)).envs(variables.iter().copied()))
    }

    /// Plays a part in a process that listens at the host's [`address`], and waits for its first signal.
    pub fn node(&self, host: usize, role: &Role, part: &str, variables: &[(&str, &str)]) -> Child {
        let address = address(host);
        let mut child = self.client(host, role, part, &[&[("TOLLFREE_LISTEN", &*address)], variables].concat());
        child.await_signal();
        child
    }

    /// Makes a host drop the arriving packets that match an nftables expression, until the result is healed.
    pub fn drop_packets(&self, host: usize, which: &str) -> Fault<'_> {
        self.filter(host, &format!("{which} counter drop"))
    }

    /// As [`drop_packets`](Self::drop_packets), but they are only counted.
    pub fn count_packets(&self, host: usize, which: &str) -> Fault<'_> {
        self.filter(host, &format!("{which} counter"))
    }

    fn filter(&self, host: usize, rule: &str) -> Fault<'_> {
        let chain = format!("type filter hook input priority 0; iifname eth0 {rule};");
        let fault = Fault(self, host);
        fault.nft(&format!("table inet fault {{\nchain input {{ {chain} }}\n}}\n"));
        fault
    }
}

#[must_use]
pub struct Fault<'a>(&'a Network, usize);

impl Fault<'_> {
    fn nft(&self, script: &str) -> String {
        run(self.0.on(self.1, Command::new("nft")).args(["-f", "-"]), script)
    }

    /// How many packets it has dropped.
    pub fn count(&self) -> u64 {
        self.counter("packets")
    }

    pub fn bytes(&self) -> u64 {
        self.counter("bytes")
    }

    fn counter(&self, name: &str) -> u64 {
        let table = self.nft("list table inet fault\n");
        table.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
    }

    pub fn heal(self) {
        self.nft("delete table inet fault\n");
    }
}
