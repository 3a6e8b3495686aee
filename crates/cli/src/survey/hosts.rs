//! The connections to each other host, and whether a pair of gateways would gain there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::{Value, json};
use tollfree_gateway::QUORUM;
use tollfree_gateway::status::Peer;

use super::estimate::{BUSY_MESSAGES, Traffic};
use super::pairs::traffic;
use super::watch::{Host, TcpTrack};
use crate::advice;
use crate::inspect::{Gateway, link_id, processes};
use crate::text::{bytes, printable, table};

/// A connection is busy from this many messages a second.
const BUSY: f64 = 20.0;
/// The kernel counts segments, and not writes. On Ethernet, replies of over 8 KiB bring their mean size above this.
const LONGEST_SEGMENT: f64 = 1200.0;

/// What this host, or one of its network namespaces, has to do with another.
pub struct FarHost<'a> {
    address: IpAddr,
    /// This side's address, unless the kernel carried nothing.
    near: Option<IpAddr>,
    programs: BTreeSet<String>,
    /// The lasting connections that keep the kernel busy, and their traffic.
    busy: usize,
    traffic: Traffic,
    /// The same for those of them whose writes are short.
    short: usize,
    short_messages: f64,
    gateway: Option<&'a Gateway>,
}

/// The other hosts with which something is going on, busiest first.
pub fn find<'a>(host: &Host, elsewhere: &[&TcpTrack], gateways: &'a [Gateway]) -> Vec<FarHost<'a>> {
    let own = host.namespaces.get(&std::process::id()).copied().unwrap_or_default();
    let namespace = |gateway: &Gateway| gateway.namespace().unwrap_or(own);
    let new = |&(within, address): &(u64, IpAddr)| {
        let (near, programs, busy, traffic, short, short_messages) = Default::default();
        let gateway = gateways.iter().find(|gateway| namespace(gateway) == within);
        FarHost { address, near, programs, busy, traffic, short, short_messages, gateway }
    };
    let mut found = BTreeMap::new();
    for track in elsewhere.iter().filter(|track| !track.has_closed && !track.last.remote.ip().is_loopback()) {
        let (traffic, holder) = (traffic(track, host.seconds), host.holders.get(&track.last.inode).copied());
        if traffic.promotable < BUSY || gateways.iter().any(|gateway| is_link(gateway, track)) {
            continue;
        }
        let far = found.entry((track.namespace, track.last.remote.ip())).or_insert_with_key(new);
        (far.near, far.busy) = (Some(track.last.local.ip()), far.busy + 1);
        far.programs.extend(holder.and_then(|pid| processes::name(pid).ok()));
        far.traffic.add(&traffic);
        if traffic.bytes <= LONGEST_SEGMENT * traffic.messages {
            (far.short, far.short_messages) = (far.short + 1, far.short_messages + traffic.promotable);
        }
    }
    for gateway in gateways {
        for peer in gateway.peers().iter().filter(|peer| peer.carried > 0) {
            found.entry((namespace(gateway), peer.address.ip())).or_insert_with_key(new).gateway = Some(gateway);
        }
    }
    let mut found = Vec::from_iter(found.into_values());
    found.sort_by(|a, b| b.carried().cmp(&a.carried()).then(b.traffic.most_cost().total_cmp(&a.traffic.most_cost())));
    found
}

/// Whether a socket is a gateway's own connection to a peer.
fn is_link(gateway: &Gateway, track: &TcpTrack) -> bool {
    let Some((status, peer)) = gateway.status.as_ref().ok().zip(gateway.peer(track.last.remote.ip())) else {
        return false;
    };
    track.last.remote == peer.address || track.last.local.port() == status.listen.port()
}

impl FarHost<'_> {
    fn peer(&self) -> Option<&Peer> {
        self.gateway?.peer(self.address)
    }

    fn carried(&self) -> u64 {
        self.peer().map_or(0, |peer| peer.carried)
    }

    /// The state of the link to that host, or what it lacks.
    fn link(&self) -> &'static str {
        match (self.gateway, self.peer()) {
            (None, _) => "no-gateway",
            (Some(gateway), None) if gateway.status.is_err() => "unknown",
            (Some(_), None) => "not-a-peer",
            (_, Some(peer)) => link_id(peer),
        }
    }

    fn is_likely_to_gain(&self) -> bool {
        self.short >= QUORUM && self.short_messages >= BUSY_MESSAGES
    }

    fn verdict(&self) -> &'static str {
        match () {
            () if self.carried() > 0 => "carried",
            () if self.is_likely_to_gain() => "gateway",
            () => "little",
        }
    }

    /// What remains to be done, if that could help.
    fn step(&self) -> Option<String> {
        let near = self.near.filter(|_| self.verdict() == "gateway")?;
        Some(match self.peer().map(|peer| peer.problem) {
            Some(Some(problem)) => format!("mend the link, which is down: {problem}"),
            Some(None) => "launch the programs at both ends; if they are, ask 'tollfree doctor'".into(),
            None if self.gateway.is_some() => "run a gateway on that host, and make the two each other's peers".into(),
            None => advice::gateways(near, self.address),
        })
    }

    pub fn json(&self) -> Value {
        json!({
            "address": self.address,
            "programs": self.programs,
            "busy_connections": self.busy,
            "with_short_writes": self.short,
            "messages_per_second": self.traffic.messages,
            "bytes_per_second": self.traffic.bytes,
            "carried": self.carried(),
            "link": self.link(),
            "verdict": self.verdict(),
            "apply": self.step(),
        })
    }
}

/// A table of at most `most` of them, and the steps for those.
pub fn text(hosts: &[FarHost<'_>], most: usize) -> String {
    let (shown, rest) = hosts.split_at(hosts.len().min(most));
    let row = |far: &FarHost<'_>| {
        let programs = Vec::from_iter(far.programs.iter().map(|name| printable(name))).join(", ");
        vec![
            far.address.to_string(),
            if programs.is_empty() { "-".into() } else { programs },
            far.busy.to_string(),
            far.short.to_string(),
            format!("{:.0}", far.traffic.messages),
            bytes(far.traffic.bytes as u64),
            far.carried().to_string(),
            far.link().into(),
            far.verdict().into(),
        ]
    };
    let headings = ["OTHER HOST", "PROGRAMS", ">BUSY", ">SHORT", ">MSG/S", ">BYTES/S", ">CARRIED", "LINK", "VERDICT"];
    let mut text = table(0, &headings, &Vec::from_iter(shown.iter().map(row)));
    text.extend((!rest.is_empty()).then(|| format!("and {} quieter hosts, which --json lists\n", rest.len())));
    text.extend(shown.iter().filter_map(|far| Some(format!("\n{}: {}\n", far.address, far.step()?))));
    text
}
