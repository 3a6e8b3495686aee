//! Joining each socket to its far end, and summing the connections of two programs on one address.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;

use super::estimate::{BREAK_EVEN, Load, Traffic};
use super::watch::{Host, TcpTrack, UnixTrack};
use crate::inspect::{Gateway, Service, processes};

/// The processes of one program at one end. It has none if the caller may not see them, or they had ended.
#[derive(Clone, Debug, Default)]
pub struct End {
    pub name: Option<String>,
    pub service: Option<Service>,
    pub pids: BTreeSet<u32>,
}

/// Two programs that talk on one address.
#[derive(Debug, Default)]
pub struct Pair {
    pub client: End,
    pub server: End,
    pub address: String,
    /// The connections that were in use and are still open.
    pub open: u64,
    pub closed_per_second: f64,
    pub crosses_namespaces: bool,
    pub load: Load,
}

impl Pair {
    /// Whether it is a doorbell or a link of one of these, which is no traffic of a program's.
    pub fn involves(&self, gateways: &[Gateway]) -> bool {
        let is_end = |pid| self.client.pids.contains(&pid) || self.server.pids.contains(&pid);
        self.address.ends_with("/tollfree-gateway") || gateways.iter().any(|gateway| gateway.pid.is_some_and(is_end))
    }
}

type Program = (Option<String>, Option<Service>);

struct Joiner<'a> {
    host: &'a Host,
    programs: HashMap<u32, Program>,
    pairs: BTreeMap<(String, Program, Program), Pair>,
}

/// The local pairs, busiest first, and the TCP connections that have their far end somewhere else.
pub fn find(host: &Host) -> (Vec<Pair>, Vec<&TcpTrack>) {
    let mut joiner = Joiner { host, programs: HashMap::new(), pairs: BTreeMap::new() };
    let elsewhere = joiner.join_tcp();
    joiner.join_unix();
    let mut pairs: Vec<_> = joiner.pairs.into_values().collect();
    share_cpu_time(host, &mut pairs, &elsewhere);
    pairs.sort_by(|a, b| b.load.busyness().total_cmp(&a.load.busyness()));
    (pairs, elsewhere)
}

impl<'a> Joiner<'a> {
    fn pair(&mut self, address: String, pids: [Option<u32>; 2]) -> &mut Pair {
        let [client, server] = pids.map(|pid| {
            let describe = |&pid: &u32| (processes::name(pid).ok(), Service::of(pid));
            pid.map(|pid| self.programs.entry(pid).or_insert_with_key(describe).clone()).unwrap_or_default()
        });
        let pair = self.pairs.entry((address, client, server)).or_insert_with_key(|(address, client, server)| {
            let end =
                |(name, service): &Program| End { name: name.clone(), service: service.clone(), ..End::default() };
            Pair { client: end(client), server: end(server), address: address.clone(), ..Pair::default() }
        });
        pair.client.pids.extend(pids[0]);
        pair.server.pids.extend(pids[1]);
        pair
    }

    /// Returns the sockets whose far end was not found.
    fn join_tcp(&mut self) -> Vec<&'a TcpTrack> {
        let host = self.host;
        let listeners: HashMap<_, _> = host.listeners.iter().map(|(at, it)| ((*at, it.local), it.inode)).collect();
        let listener = |track: &TcpTrack| {
            let local = track.last.local;
            let any = [[0; 4].into(), [0; 16].into()].map(|ip| SocketAddr::new(ip, local.port()));
            [local].iter().chain(&any).find_map(|address| listeners.get(&(track.namespace, *address)).copied())
        };
        let listened: HashSet<_> = listeners.keys().map(|(_, address)| address.port()).collect();
        // A server may have closed its listener. Its port is then likely to be the lower.
        let is_server = |track: &&TcpTrack| {
            let (local, remote) = (track.last.local.port(), track.last.remote.port());
            listener(track).is_some() || (!listened.contains(&remote) && local < remote)
        };
        let (servers, clients): (Vec<_>, Vec<_>) = host.tcp.iter().partition(is_server);
        let mut by_port = HashMap::<u16, Vec<&TcpTrack>>::new();
        clients.into_iter().for_each(|client| by_port.entry(client.last.local.port()).or_default().push(client));
        let mut elsewhere = Vec::new();
        for server in servers {
            let candidates = by_port.entry(server.last.remote.port()).or_default();
            let mirrored = candidates.iter().position(|client| mirrors(client, server));
            let Some(index) = mirrored.or_else(|| candidates.iter().position(|client| has_same_bytes(client, server)))
            else {
                elsewhere.push(server);
                continue;
            };
            let client = candidates.swap_remove(index);
            let holder = |inode| host.holders.get(&inode).copied();
            let client_pid =
                holder(client.last.inode).or_else(|| host.callers.get(&client.last.remote.port()).copied());
            let server_pid = holder(server.last.inode).or_else(|| holder(listener(server)?));
            let pair = self.pair(server.last.local.to_string(), [client_pid, server_pid]);
            pair.crosses_namespaces |= client.namespace != server.namespace;
            pair.open += u64::from(!server.has_closed);
            pair.closed_per_second += f64::from(u8::from(server.has_closed)) / host.seconds;
            pair.load.traffic.get_or_insert_default().add(&traffic(server, host.seconds));
        }
        elsewhere.into_iter().chain(by_port.into_values().flatten()).collect()
    }

    fn join_unix(&mut self) {
        let host = self.host;
        let holder = |track: &UnixTrack| host.holders.get(&track.last.inode).copied();
        let mut known = HashMap::new();
        let mut tracks: Vec<_> = host.unix.values().collect();
        tracks.sort_by_key(|track| (holder(track).is_none(), track.last.inode));
        for server in tracks {
            let Some(client) = host.unix.get(&server.last.peer) else { continue };
            let rank = |track: &UnixTrack| (track.last.name.is_some(), track.last.inode);
            let (name, changes) = (server.last.name.as_deref(), server.changes + client.changes);
            // A launched process's doorbell is no traffic of its program's.
            if rank(server) < rank(client) || name.is_some_and(|name| name.contains("tollfree/")) {
                continue;
            }
            let is_lasting = 2 * server.looks > host.looks;
            let mut pids = [holder(client), holder(server)];
            if let Some(name) = name.filter(|_| !is_lasting) {
                let earlier = *known.entry(name).or_insert(pids);
                pids = [pids[0].or(earlier[0]), pids[1].or(earlier[1])];
            } else if changes < 2 {
                continue;
            }
            let pair = self.pair(name.unwrap_or("socketpair").into(), pids);
            if let [Some(near), Some(far)] = pids.map(|pid| host.namespaces.get(&pid?)) {
                pair.crosses_namespaces |= near != far;
            }
            if is_lasting {
                pair.open += 1;
                pair.load.activity += f64::from(changes) / f64::from(host.looks);
            } else {
                pair.closed_per_second += 1.0 / host.seconds;
            }
        }
        // One visit is no conversation.
        let seconds = host.seconds;
        self.pairs.retain(|_, it| it.load.traffic.is_some() || it.open > 0 || it.closed_per_second * seconds > 2.5);
    }
}

/// Whether two sockets have each other's addresses. Those of loopback mean something only within a namespace.
fn mirrors(client: &TcpTrack, server: &TcpTrack) -> bool {
    let may_meet = client.namespace == server.namespace || !client.last.remote.ip().is_loopback();
    may_meet && (client.last.local, client.last.remote) == (server.last.remote, server.last.local)
}

/// NAT changes addresses, but usually leaves the client's port, and never changes how much was carried.
fn has_same_bytes(client: &TcpTrack, server: &TcpTrack) -> bool {
    // The kernel counts a SYN and a FIN as bytes.
    const SLACK: u64 = 4;
    let span = |track: &TcpTrack| match track.has_closed {
        true => (track.last.bytes, track.last.bytes + SLACK),
        false => (track.first.map_or(0, |first| first.bytes), track.last.bytes + SLACK),
    };
    let ((client_from, client_to), (server_from, server_to)) = (span(client), span(server));
    client_from <= server_to && server_from <= client_to
}

pub fn traffic(track: &TcpTrack, seconds: f64) -> Traffic {
    let (segments, bytes) = track.first.map_or((0, 0), |first| (first.segments, first.bytes));
    let is_lasting = track.first.is_some() && !track.has_closed;
    let promoted_from = if is_lasting { segments } else { segments.max(BREAK_EVEN) };
    let rate = |last: u64, first| last.saturating_sub(first) as f64 / seconds;
    Traffic {
        messages: rate(track.last.segments, segments),
        bytes: rate(track.last.bytes, bytes),
        promotable: rate(track.last.segments, promoted_from),
    }
}

/// Splits each process's CPU time among all that it talks to, by how much each costs the kernel.
fn share_cpu_time(host: &Host, pairs: &mut [Pair], elsewhere: &[&TcpTrack]) {
    let ends = |pair: &Pair| {
        let weight = pair.load.busyness();
        let of = |end: &End| Vec::from_iter(end.pids.iter().map(|&pid| (pid, weight / end.pids.len() as f64)));
        [of(&pair.client), of(&pair.server)].concat()
    };
    let remote =
        |track: &&TcpTrack| Some((*host.holders.get(&track.last.inode)?, traffic(track, host.seconds).most_cost()));
    let mut weights = HashMap::<u32, f64>::new();
    for (pid, weight) in pairs.iter().flat_map(ends).chain(elsewhere.iter().filter_map(remote)) {
        *weights.entry(pid).or_default() += weight;
    }
    for pair in pairs {
        for (pid, weight) in ends(pair).into_iter().filter(|&(_, weight)| weight > 0.0) {
            let usage = host.usage.get(&pid).copied().unwrap_or_default();
            pair.load.cpu += usage.total * weight / weights[&pid];
            pair.load.waiting += usage.waiting * weight / weights[&pid];
            pair.load.system += usage.system * weight / weights[&pid];
        }
    }
}
