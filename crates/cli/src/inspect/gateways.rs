//! Finding the gateways that serve processes, and their state in JSON.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use procfs::process::Process;
use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, open, openat, openat2};
use serde_json::{Value, json};
use tollfree_gateway::status::{self, Peer, Status};
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_socket::settings::{self, Rendezvous};

use super::diag::namespace_of;
use super::processes;
use crate::text::printable;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A gateway at one moment.
pub struct Gateway {
    /// The path of its folder, as the process through which it was found has it.
    pub folder: String,
    /// The folder's device and inode.
    pub id: (u64, u64),
    /// `None` if it is outside this pid namespace, or is known only by its folder and has not answered.
    pub pid: Option<u32>,
    /// Its state, or why that could not be had.
    pub status: Result<Status, String>,
}

/// A folder that may have a gateway.
struct Place {
    folder: OwnedFd,
    path: OsString,
    /// The gateway that has it open.
    holder: Option<u32>,
}

impl Place {
    /// The folder that a process's variables choose.
    fn chosen_by(pid: u32) -> Option<Self> {
        let mut variables = Process::new(pid as i32).ok()?.environ().ok()?;
        let named = variables.remove(OsStr::from_bytes(settings::RENDEZVOUS.to_bytes())).filter(|it| !it.is_empty());
        let choice = named.as_ref().map_or(Ok(Rendezvous::Default), |named| Rendezvous::parse(named.as_bytes()));
        let (path, root) = (choice.ok()?.path()?, open(format!("/proc/{pid}/root"), FOLDER, Mode::empty()).ok()?);
        // Before Linux 5.6, or under a filter, an absolute link such as /var/run leads out of a container.
        let folder = openat2(&root, path, FOLDER, Mode::empty(), ResolveFlags::IN_ROOT)
            .or_else(|_| openat(&root, [b".", path].concat(), FOLDER, Mode::empty()));
        Some(Self { folder: folder.ok()?, path: OsStr::from_bytes(path).into(), holder: None })
    }

    /// The folder of a process that is a gateway.
    fn held_by(pid: u32) -> Option<Self> {
        let has_command = |line: Vec<u8>| line.split(|&byte| byte == 0).nth(1) == Some(b"gateway");
        if !processes::name(pid).ok()?.contains("tollfree")
            || !has_command(fs::read(format!("/proc/{pid}/cmdline")).ok()?)
        {
            return None;
        }
        fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().find_map(|entry| {
            let folder = open(entry.path(), FOLDER, Mode::empty()).ok()?;
            Some(Self { folder, path: fs::read_link(entry.path()).ok()?.into(), holder: Some(pid) })
        })
    }

    /// The folders of all the gateways that this user may inspect.
    fn all_held() -> impl Iterator<Item = Self> {
        processes::pids().filter_map(Self::held_by)
    }
}

/// Asks each folder's gateway once.
fn ask(places: impl Iterator<Item = Place>) -> impl Iterator<Item = Gateway> {
    let mut seen = HashSet::new();
    places.filter_map(move |Place { folder, path, holder }| {
        let id = fstat(&folder).ok().map(|it| (it.st_dev, it.st_ino)).filter(|&id| seen.insert(id))?;
        let folder = Folder::open(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()?;
        let (pid, status) = match status::query(&folder).transpose()? {
            Ok((pid, mut status)) => {
                // Any user may run one.
                status.peers.sort_by_key(|peer| peer.address);
                status.peers.dedup_by_key(|peer| peer.address);
                (Some(pid).filter(|&pid| pid != 0), Ok(status))
            }
            Err(error) => (holder, Err(printable(&error.to_string()))),
        };
        Some(Gateway { folder: path.to_string_lossy().into_owned(), id, pid, status })
    })
}

impl Gateway {
    /// Every gateway that this user may inspect, and those in the folders of this process and of these.
    pub fn on_host(pids: impl IntoIterator<Item = u32>) -> Vec<Self> {
        let chosen = [std::process::id()].into_iter().chain(pids).filter_map(Place::chosen_by);
        ask(Place::all_held().chain(chosen)).collect()
    }

    /// Those of these processes that are gateways.
    pub fn among(pids: impl IntoIterator<Item = u32>) -> Vec<Self> {
        ask(pids.into_iter().filter_map(Place::held_by)).collect()
    }

    /// The gateways in the folders of these processes, and then the others in their network namespaces. Servers such as
    /// Redis and nginx write their titles over the variable that names the folder.
    pub fn serving(pids: &[u32]) -> Vec<Self> {
        let namespaces: HashSet<_> = pids.iter().filter_map(|&pid| namespace_of(pid).ok()).collect();
        let is_near =
            |place: &Place| place.holder.is_some_and(|pid| namespace_of(pid).is_ok_and(|it| namespaces.contains(&it)));
        let own = pids.iter().filter_map(|&pid| Place::held_by(pid).or_else(|| Place::chosen_by(pid)));
        ask(own.chain(Place::all_held().filter(is_near))).collect()
    }

    /// Its network namespace, if that can be seen.
    pub fn namespace(&self) -> Option<u64> {
        namespace_of(self.pid?).ok()
    }

    pub fn peers(&self) -> &[Peer] {
        self.status.as_ref().map_or(&[], |status| &status.peers)
    }

    /// The peer on the host with this address.
    pub fn peer(&self, host: IpAddr) -> Option<&Peer> {
        self.peers().iter().find(|peer| peer.address.ip() == host)
    }

    /// Its folder and its number, for a message.
    pub fn title(&self) -> String {
        let pid = self.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
        format!("gateway in {}{pid}", printable(&self.folder))
    }

    pub fn json(&self) -> Value {
        let peer = |peer: &Peer| {
            json!({
                "address": peer.address,
                "link": link_id(peer),
                "explanation": peer.problem.map(|problem| problem.to_string()),
                "carried": peer.carried,
                "waiting": peer.waiting,
                "counts": {
                    "in_bytes": peer.counts.bytes_in,
                    "out_bytes": peer.counts.bytes_out,
                    "pieces": peer.counts.pieces,
                    "messages": peer.counts.messages,
                    "resumed": peer.counts.resumed,
                    "resets": peer.counts.resets,
                },
            })
        };
        let status = self.status.as_ref().ok();
        json!({
            "pid": self.pid,
            "folder": self.folder,
            "error": self.status.as_ref().err(),
            "listen": status.map(|status| status.listen),
            "provider": status.map(|status| &status.provider),
            "always": status.map(|status| status.always),
            "draining": status.map(|status| status.is_draining),
            "peers": self.peers().iter().map(peer).collect::<Value>(),
        })
    }
}

/// The state of a link, in JSON and in Prometheus's labels.
pub fn link_id(peer: &Peer) -> &'static str {
    peer.problem.map_or("up", |problem| problem.id())
}
