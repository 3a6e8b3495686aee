//! What happened between two samples, by the second.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use tollfree_gateway::status::Peer;
use tollfree_observe::{Connection, Counts};

use crate::inspect::{Gateway, GroupSample, Sample};

pub struct Rates {
    before: Vec<Sample>,
    now: Vec<Sample>,
    gateways_before: Vec<Gateway>,
    pub gateways: Vec<Gateway>,
    between: Duration,
}

/// One process's part.
pub struct Process<'a> {
    pub now: &'a Sample,
    before: Option<&'a Sample>,
    between: Duration,
}

/// Amounts for each second.
#[derive(Clone, Copy, Default)]
pub struct Flow {
    pub ring: u64,
    pub kernel: u64,
    pub doorbells: u64,
    pub spin_ns: u64,
}

impl Rates {
    pub fn new((now, gateways): (Vec<Sample>, Vec<Gateway>)) -> Self {
        Self { before: Vec::new(), now, gateways_before: Vec::new(), gateways, between: Duration::MAX }
    }

    pub fn then(self, (now, gateways): (Vec<Sample>, Vec<Gateway>), between: Duration) -> Self {
        Self { before: self.now, now, gateways_before: self.gateways, gateways, between }
    }

    /// A gateway's links, each with its bytes, pieces and messages. Those that are down come first, and then the busiest.
    pub fn links<'a>(&self, gateway: &'a Gateway) -> Vec<(&'a Peer, [u64; 3])> {
        let counts = |Peer { counts, .. }: &Peer| {
            [counts.bytes_in.saturating_add(counts.bytes_out), counts.pieces, counts.messages]
        };
        let earlier = self.gateways_before.iter().filter(|before| before.id == gateway.id).flat_map(Gateway::peers);
        let earlier: HashMap<_, _> = earlier.map(|peer| (peer.address, counts(peer))).collect();
        let link = |peer: &'a Peer| -> (_, [u64; 3]) {
            let (now, before) = (counts(peer), earlier.get(&peer.address).copied().unwrap_or_default());
            (peer, std::array::from_fn(|which| rate(now[which], before[which], self.between)))
        };
        let mut links = Vec::from_iter(gateway.peers().iter().map(link));
        links.sort_by_key(|&(peer, [bytes, ..])| (peer.problem.is_none(), Reverse(bytes)));
        links
    }

    /// The processes, busiest first.
    pub fn processes(&self) -> impl Iterator<Item = Process<'_>> {
        let process = |now| {
            let now: &Sample = now;
            Process { now, before: self.before.iter().find(|before| before.pid == now.pid), between: self.between }
        };
        let mut processes: Vec<_> = self.now.iter().map(process).collect();
        processes.sort_by_cached_key(|process| Reverse((process.flow().bytes(), process.calls().0)));
        processes.into_iter()
    }
}

impl Flow {
    pub fn bytes(self) -> u64 {
        self.ring.saturating_add(self.kernel)
    }
}

fn rate(now: u64, before: u64, between: Duration) -> u64 {
    (now.saturating_sub(before) as f64 / between.as_secs_f64()) as u64
}

impl Process<'_> {
    fn rate(&self, now: u64, before: u64) -> u64 {
        rate(now, before, self.between)
    }

    fn flow_between(&self, now: Counts, before: Counts) -> Flow {
        Flow {
            ring: self.rate(now.by_ring(), before.by_ring()),
            kernel: self.rate(now.by_kernel(), before.by_kernel()),
            doorbells: self.rate(now.doorbells, before.doorbells),
            spin_ns: self.rate(now.spin_ns, before.spin_ns),
        }
    }

    pub fn flow(&self) -> Flow {
        self.flow_between(self.now.totals(), self.before.map(Sample::totals).unwrap_or_default())
    }

    /// The process's connections, busiest first.
    pub fn connections(&self) -> Vec<(&Connection, Flow)> {
        let earlier = self.before.iter().flat_map(|before| before.connections());
        let earlier: HashMap<_, _> = earlier.map(|connection| (connection.fd, connection.counts)).collect();
        let flow = |now: &Connection| self.flow_between(now.counts, earlier.get(&now.fd).copied().unwrap_or_default());
        let mut connections: Vec<_> = self.now.connections().iter().map(|now| (now, flow(now))).collect();
        connections.sort_by_key(|(_, flow)| Reverse(flow.bytes()));
        connections
    }

    /// Each group, with its calls, crossings and batches.
    pub fn groups(&self) -> impl Iterator<Item = (&GroupSample, [u64; 3])> {
        let counts = |group: &GroupSample| [group.calls, group.crossings, group.batch_count()];
        self.now.groups.iter().enumerate().map(move |(index, group)| {
            let before = self.before.and_then(|before| before.groups.get(index)).map(counts).unwrap_or_default();
            (group, std::array::from_fn(|which| self.rate(counts(group)[which], before[which])))
        })
    }

    /// The calls and crossings of all its groups.
    pub fn calls(&self) -> (u64, u64) {
        let add = |(calls, crossings): (u64, u64), (_, [more, others, _]): (_, [u64; 3])| {
            (calls.saturating_add(more), crossings.saturating_add(others))
        };
        self.groups().fold((0, 0), add)
    }
}
