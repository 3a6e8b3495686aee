//! What the kernel shows of a process and of what it has left behind.

use std::fs;
use std::path::Path;

const COUNTERS: &str = "memfd:tollfree-counters";
const RING: &str = "memfd:tollfree-ring";

fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

/// A process's descriptors and shared mappings, apart from the one of each that its counters may keep.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    descriptors: Vec<String>,
    shared_mappings: Vec<String>,
}

impl Holdings {
    pub fn of(pid: u32) -> Self {
        let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|entry| fs::read_link(entry.unwrap().path()));
        Self {
            descriptors: without_counters(links.map(|link| link.unwrap().display().to_string())),
            shared_mappings: without_counters(mappings(pid).into_iter().filter(|line| is_shared(line))),
        }
    }
}

fn is_shared(mapping: &str) -> bool {
    mapping.split(' ').nth(1).is_some_and(|access| access.ends_with('s'))
}

/// A process's writable shared mappings that have a name, and so would outlive it.
pub fn shared_files(pid: u32) -> Vec<String> {
    mappings(pid).into_iter().filter(|line| line.contains(" rw-s ") && !line.contains(" /memfd:")).collect()
}

fn without_counters(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut items: Vec<_> = items.collect();
    if let Some(counters) = items.iter().position(|item| item.contains(COUNTERS)) {
        items.remove(counters);
    }
    items
}

/// How many of its descriptors count against this limit.
pub fn descriptors_below(limit: u32, pid: u32) -> usize {
    numbers_in(format!("/proc/{pid}/fd")).filter(|&fd| fd < limit).count()
}

fn numbers_in(folder: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    fs::read_dir(folder).unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn mappings(pid: u32) -> Vec<String> {
    read(pid, "maps").lines().map(String::from).collect()
}

/// Whether it has mapped a connection's memory, made by tollfree or by the mock.
pub fn maps_a_ring(pid: u32) -> bool {
    mappings(pid).iter().any(|line| line.contains(RING) || line.contains("memfd:mock-ring"))
}

/// How much of its connection's memory is resident.
pub fn resident_kib(pid: u32) -> u64 {
    let details = read(pid, "smaps");
    let size = details.split_once(RING).unwrap().1.lines().find_map(|line| line.strip_prefix("Rss:"));
    size.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

/// `S` for asleep, `T` for stopped, and so on.
pub fn state(pid: u32) -> char {
    read(pid, "stat").rsplit_once(") ").unwrap().1.chars().next().unwrap()
}

/// Whether it sleeps in a system call that sends on a socket.
pub fn sleeps_in_send(pid: u32) -> bool {
    let call = read(pid, "syscall").split(' ').next().and_then(|number| number.parse().ok());
    matches!(call, Some(libc::SYS_sendto | libc::SYS_sendmsg))
}

/// Whether any socket has the handshake name of the connection with these inodes.
pub fn is_name_taken([one, other]: [u64; 2]) -> bool {
    let name = format!("@tollfree/{}/{}", one.min(other), one.max(other));
    read(std::process::id(), "net/unix").lines().any(|line| line.ends_with(&name))
}

/// How many relays were forked by programs with an argument in this folder.
pub fn relays(folder: &Path) -> Vec<u32> {
    let is_relay = |&pid: &u32| read(pid, "comm") == "tollfree-relay\n";
    numbers_in("/proc")
        .filter(is_relay)
        .filter(|&pid| read(pid, "cmdline").contains(folder.to_str().unwrap()))
        .collect()
}
