//! The addresses of a process's sockets, from the kernel's tables, so that the process need not record them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::SocketAddr;

use procfs::process::Process;

use super::diag::{Diag, namespace_of};
use super::processes;

/// A connection's two addresses, as the kernel spells them. A Unix socket has at most its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ends {
    pub local: Option<String>,
    pub remote: Option<String>,
}

impl Ends {
    /// Both, if it is a TCP connection.
    pub fn tcp(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.local.as_ref()?.parse().ok().zip(self.remote.as_ref()?.parse().ok())
    }
}

/// The tables of the network namespaces that have been asked about, by inode.
#[derive(Default)]
pub struct Addresses(HashMap<u64, HashMap<u64, Ends>>);

impl Addresses {
    /// The sockets of a process's network namespace, by inode.
    pub fn table(&mut self, pid: u32) -> Option<&HashMap<u64, Ends>> {
        Some(self.0.entry(namespace_of(pid).ok()?).or_insert_with(|| {
            let spell = |address| Some(canonical(address).to_string());
            let ends = |(inode, local, remote)| (inode, Ends { local: spell(local), remote: spell(remote) });
            tcp_sockets(pid).into_iter().map(ends).chain(unix_sockets(pid)).collect()
        }))
    }
}

/// The inode of the TCP socket with these addresses, in a process's network namespace.
pub fn find_tcp(pid: u32, local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    let is_it = |&(_, near, far): &_| (canonical(near), canonical(far)) == (local, remote);
    tcp_sockets(pid).into_iter().find(is_it).map(|(inode, ..)| inode)
}

/// Whether a network namespace that this user can see has a TCP socket with these addresses. NAT hides one.
pub fn is_on_this_host(local: SocketAddr, remote: SocketAddr) -> bool {
    let mut seen = HashSet::new();
    let mut members = processes::pids().filter(|&pid| namespace_of(pid).is_ok_and(|namespace| seen.insert(namespace)));
    members.any(|pid| find_tcp(pid, local, remote).is_some())
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The tables in `/proc` are several times slower than `sock_diag`, but can be read without entering the namespace.
fn tcp_sockets(pid: u32) -> Vec<(u64, SocketAddr, SocketAddr)> {
    if let Ok(sockets) = Diag::open(pid).and_then(|diag| diag.all_tcp()) {
        return sockets.into_iter().map(|socket| (socket.inode, socket.local, socket.remote)).collect();
    }
    let tables = Process::new(pid as i32).into_iter().flat_map(|process| [process.tcp(), process.tcp6()]);
    tables.flatten().flatten().map(|socket| (socket.inode, socket.local_address, socket.remote_address)).collect()
}

/// A name can hold spaces and any bytes, which `procfs` would cut short or refuse.
fn unix_sockets(pid: u32) -> Vec<(u64, Ends)> {
    let table = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    let socket = |line: &str| {
        let rest = (0..6).try_fold(line, |rest, _| Some(rest.split_once(' ')?.1.trim_start()))?;
        let (inode, name) = rest.split_once(' ').map_or((rest, None), |(inode, name)| (inode, Some(name.to_owned())));
        Some((inode.parse().ok()?, Ends { local: name, remote: None }))
    };
    String::from_utf8_lossy(&table).lines().filter_map(socket).collect()
}
