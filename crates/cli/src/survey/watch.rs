//! Watching a host's sockets and processes for a while, without touching any of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use crate::inspect::diag::{self, Closings, Diag, Tcp, Unix};
use crate::inspect::{OpenFiles, processes};

/// The time between two looks at the queues of Unix sockets, and at the TCP sockets that have closed.
const PAUSE: Duration = Duration::from_millis(10);
/// Looking at the queues takes at most one part in this many of a CPU.
const SHARE: u32 = 10;
/// How long to look for the clients of connections that close at once.
const SEARCH_TIME: Duration = Duration::from_millis(200);

/// What was seen.
#[derive(Default)]
pub struct Host {
    pub seconds: f64,
    pub tcp: Vec<TcpTrack>,
    /// The listeners, each with its network namespace.
    pub listeners: Vec<(u64, Tcp)>,
    pub unix: HashMap<u64, UnixTrack>,
    /// How often the Unix sockets were looked at.
    pub looks: u32,
    /// The process that holds each socket, by inode.
    pub holders: HashMap<u64, u32>,
    /// A process that was caught with a short connection to each port.
    pub callers: HashMap<u16, u32>,
    pub usage: HashMap<u32, Usage>,
    /// The network namespace of each process.
    pub namespaces: HashMap<u32, u64>,
    pub hidden_processes: usize,
    pub hidden_namespaces: usize,
    pub missed_closings: bool,
}

/// A TCP socket, from the start of the watch to its end or to the socket's own.
pub struct TcpTrack {
    pub namespace: u64,
    pub first: Option<Tcp>,
    pub last: Tcp,
    pub has_closed: bool,
}

/// A Unix socket, over the looks that found it.
pub struct UnixTrack {
    pub last: Unix,
    pub looks: u32,
    /// How many of them found another amount unread than the one before.
    pub changes: u32,
}

/// A process's CPU time, in CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub total: f64,
    pub system: f64,
    /// The time for which it was ready to run, and had no CPU.
    pub waiting: f64,
}

struct Namespace {
    inode: u64,
    diag: Diag,
    closings: Option<Closings>,
    first: HashMap<u64, Tcp>,
    closed: Vec<Tcp>,
}

pub fn watch(period: Duration) -> io::Result<Host> {
    crate::descriptors::raise_limit();
    let mut host = Host::default();
    let mut namespaces = host.open_namespaces()?;
    let (start, times_before) = (Instant::now(), times());
    for namespace in &mut namespaces {
        namespace.first = namespace.diag.tcp(None)?.into_iter().map(|socket| (socket.cookie, socket)).collect();
    }
    host.hidden_processes = host.note_holders(&Vec::from_iter(processes::pids()));
    let mut next_look = Instant::now();
    loop {
        if Instant::now() >= next_look {
            let began = Instant::now();
            host.look_at_unix_sockets(&namespaces);
            next_look = began + SHARE * began.elapsed();
        }
        namespaces.iter_mut().for_each(Namespace::drain);
        let Some(left) = period.checked_sub(start.elapsed()) else { break };
        thread::sleep(left.min(PAUSE));
    }
    host.seconds = start.elapsed().as_secs_f64();
    host.note_usage(&times_before);
    namespaces.iter_mut().try_for_each(|namespace| host.finish(namespace))?;
    host.find_new_holders(&namespaces);
    Ok(host)
}

/// Each process's user, system and waiting time so far, in seconds.
fn times() -> HashMap<u32, [f64; 3]> {
    let tick = 1.0 / procfs::ticks_per_second() as f64;
    let times = |pid| {
        let (stat, delays) = (processes::stat(pid)?, processes::run_delays(pid));
        let waiting = delays.into_iter().map(|(_, delay)| delay as f64 / 1e9).sum();
        Some((pid, [stat.utime as f64 * tick, stat.stime as f64 * tick, waiting]))
    };
    processes::pids().filter_map(times).collect()
}

impl Namespace {
    fn drain(&mut self) {
        self.closings.iter_mut().for_each(|closings| closings.drain(&mut self.closed));
    }
}

impl Host {
    fn open_namespaces(&mut self) -> io::Result<Vec<Namespace>> {
        let own = std::process::id();
        Diag::open(own).map_err(|error| io::Error::other(format!("cannot list sockets: sock_diag: {error}")))?;
        let mut members = BTreeMap::new();
        for pid in [own].into_iter().chain(processes::pids()) {
            if let Ok(inode) = diag::namespace_of(pid) {
                self.namespaces.insert(pid, inode);
                members.entry(inode).or_insert(pid);
            }
        }
        let open = |(&inode, &pid): (&u64, &u32)| {
            let (diag, closings) = (Diag::open(pid).ok()?, Closings::follow(pid).ok());
            Some(Namespace { inode, diag, closings, first: HashMap::new(), closed: Vec::new() })
        };
        let opened: Vec<_> = members.iter().filter_map(open).collect();
        self.hidden_namespaces = members.len() - opened.len();
        Ok(opened)
    }

    /// Returns how many of the processes may not be inspected. Of two holders the later one stays, which is the worker
    /// and not the server that forked it.
    fn note_holders(&mut self, pids: &[u32]) -> usize {
        let mut hidden = 0;
        for (files, &pid) in processes::ask_each(pids, OpenFiles::of).into_iter().zip(pids) {
            match files {
                Ok(files) => self.holders.extend(files.sockets.into_iter().map(|(_, inode)| (inode, pid))),
                Err(error) => {
                    hidden += usize::from(error.kind() == ErrorKind::PermissionDenied && !is_kernel_thread(pid))
                }
            }
        }
        hidden
    }

    fn look_at_unix_sockets(&mut self, namespaces: &[Namespace]) {
        self.looks += 1;
        for socket in namespaces.iter().flat_map(|namespace| namespace.diag.unix().unwrap_or_default()) {
            if let Some(track) = self.unix.get_mut(&socket.inode) {
                track.changes += u32::from(track.last.unread != socket.unread);
                (track.last, track.looks) = (socket, track.looks + 1);
            } else {
                self.unix.insert(socket.inode, UnixTrack { last: socket, looks: 1, changes: 0 });
            }
        }
    }

    fn note_usage(&mut self, before: &HashMap<u32, [f64; 3]>) {
        for (pid, after) in times() {
            let before = before.get(&pid).copied().unwrap_or_default();
            let [user, system, waiting] = [0, 1, 2].map(|kind| (after[kind] - before[kind]).max(0.0) / self.seconds);
            self.usage.insert(pid, Usage { total: user + system, system, waiting });
            if let (None, Ok(inode)) = (self.namespaces.get(&pid), diag::namespace_of(pid)) {
                self.namespaces.insert(pid, inode);
            }
        }
    }

    fn finish(&mut self, namespace: &mut Namespace) -> io::Result<()> {
        namespace.drain();
        self.missed_closings |= namespace.closings.take().is_none_or(|closings| closings.overflowed);
        let open = namespace.diag.tcp(None)?.into_iter().map(|socket| (socket, false));
        for (mut last, has_closed) in namespace.closed.drain(..).map(|socket| (socket, true)).chain(open) {
            let first = namespace.first.get(&last.cookie).copied();
            last.inode = last.inode.max(first.map_or(0, |first| first.inode));
            if last.listens {
                self.listeners.push((namespace.inode, last));
            } else if last.segments > first.map_or(0, |first| first.segments) {
                self.tcp.push(TcpTrack { namespace: namespace.inode, first, last, has_closed });
            }
        }
        Ok(())
    }

    /// Finds who holds the sockets that were made during the watch. A socket that has closed no longer says whose it was,
    /// so the callers of such a port have to be caught in the act.
    fn find_new_holders(&mut self, namespaces: &[Namespace]) {
        let is_new = |track: &&TcpTrack| track.first.is_none();
        let is_new_unix =
            |(inode, track): (&u64, &UnixTrack)| track.looks < self.looks && !self.holders.contains_key(inode);
        if !self.tcp.iter().any(|track| is_new(&track)) && !self.unix.iter().any(is_new_unix) {
            return;
        }
        let mut busy: Vec<_> = self.usage.iter().filter(|(_, usage)| usage.total > 0.0).map(|(&pid, _)| pid).collect();
        busy.sort_unstable();
        let listened: HashSet<_> = self.listeners.iter().map(|(_, listener)| listener.local.port()).collect();
        let called = self.tcp.iter().filter(is_new).filter(|track| track.has_closed);
        let mut ports: HashSet<_> = called.map(|track| (track.namespace, track.last.remote.port())).collect();
        ports.retain(|(_, port)| listened.contains(port));
        let (start, mut sockets) = (Instant::now(), Vec::new());
        loop {
            self.note_holders(&busy);
            for &(inode, port) in ports.iter().take_while(|_| start.elapsed() < SEARCH_TIME) {
                let Some(namespace) = namespaces.iter().find(|namespace| namespace.inode == inode) else { continue };
                let now = namespace.diag.tcp(Some(port)).unwrap_or_default();
                sockets.extend(now.into_iter().filter(|socket| !namespace.first.contains_key(&socket.cookie)));
            }
            let caller = |socket: &Tcp| Some((socket.remote.port(), *self.holders.get(&socket.inode)?));
            self.callers.extend(sockets.iter().filter_map(caller));
            ports.retain(|(_, port)| !self.callers.contains_key(port));
            if ports.is_empty() || start.elapsed() >= SEARCH_TIME {
                return;
            }
        }
    }
}

fn is_kernel_thread(pid: u32) -> bool {
    processes::stat(pid).is_some_and(|stat| stat.flags & libc::PF_KTHREAD as u32 != 0)
}
