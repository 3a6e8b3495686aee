//! Network namespaces, and the bridges and NAT between them.

use std::process::Command;

use crate::support::{Process, eventually, needs, needs_root, plain, run};

/// Whether this machine can make them. If not, the test is to return.
#[must_use]
pub fn needs_namespaces() -> bool {
    needs(&["cc", "ip", "nft", "unshare", "nsenter", "setpriv", "python3"]) && needs_root()
}

/// A network namespace and a mount namespace, which last for as long as this does.
pub struct Namespace(Process);

impl Namespace {
    pub fn new() -> Self {
        let mut holder = Process::start(plain("unshare").args(["--net", "--mount", "cat"]));
        holder.ask("started");
        let namespace = Self(holder);
        namespace.sh("ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        namespace
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// A command that runs its arguments inside.
    pub fn enter(&self) -> Command {
        let mut command = plain("nsenter");
        command.args(["--net", "--mount", "--target", &self.pid().to_string()]);
        command
    }

    /// Runs a script inside, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(self.enter().args(["sh", "-ec", &format!("PATH=$PATH:/usr/sbin; {script}")]))
    }

    #[track_caller]
    pub fn nft(&self, rules: &str) {
        run(self.enter().arg(plain("nft").get_program()).arg(rules));
    }
}

/// A host with one bridge, at 10.0.0.1 and fd00::1, that forwards packets.
pub struct Host(pub Namespace);

impl Host {
    pub fn new() -> Self {
        let host = Namespace::new();
        host.sh("ip link add bridge0 type bridge; ip link set bridge0 up
            ip address add 10.0.0.1/24 dev bridge0; ip address add fd00::1/64 dev bridge0 nodad
            echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
        Self(host)
    }

    /// A namespace on the bridge, at 10.0.0.N and fd00::N.
    pub fn container(&self, number: u8) -> Namespace {
        let container = Namespace::new();
        self.0.sh(&format!(
            "ip link add port{number} type veth peer name eth0 netns {}; ip link set port{number} master bridge0 up",
            container.pid()
        ));
        container.sh(&format!(
            "ip link set eth0 up; ip address add 10.0.0.{number}/24 dev eth0; ip address add fd00::{number}/64 dev eth0 nodad
            ip route add default via 10.0.0.1; ip route add default via fd00::1"
        ));
        // The kernel adds an IPv6 address's own route later.
        let has_route = |inside: &Namespace, number| {
            inside.sh("ip -6 route show table local").contains(&format!("fd00::{number} "))
        };
        eventually("the addresses work", || has_route(&container, number) && has_route(&self.0, 1));
        container
    }

    /// Sends what comes to port 80 of the host or of a service address, 10.96.0.1 or fd96::1, on to port 7000 of a
    /// container. `four` and `six` choose that, and `masquerade` is the statement that rewrites the source.
    pub fn publish(&self, four: &str, six: &str, masquerade: &str) {
        self.0.nft(&format!(
            "table inet nat {{
                chain before {{
                    type nat hook prerouting priority -100;
                    meta nfproto ipv4 tcp dport 80 dnat ip to {four} : 7000; meta nfproto ipv6 tcp dport 80 dnat ip6 to {six} : 7000;
                }};
                chain after {{ type nat hook postrouting priority 100; ct status dnat {masquerade}; }};
            }}"
        ));
    }
}

/// A host with a client's container, number 2, and a server's, number 3.
pub fn two_containers() -> (Host, Namespace, Namespace) {
    let host = Host::new();
    let (client, server) = (host.container(2), host.container(3));
    (host, client, server)
}
