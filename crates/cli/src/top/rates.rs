//! What happened between two samples, by the second.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use tollfree_observe::{Connection, Counts};

use crate::inspect::{GroupSample, Sample};

pub struct Rates {
    before: Vec<Sample>,
    now: Vec<Sample>,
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
    pub fn new(now: Vec<Sample>) -> Self {
        Self { before: Vec::new(), now, between: Duration::MAX }
    }

    pub fn then(self, now: Vec<Sample>, between: Duration) -> Self {
        Self { before: self.now, now, between }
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

impl Process<'_> {
    fn rate(&self, now: u64, before: u64) -> u64 {
        (now.saturating_sub(before) as f64 / self.between.as_secs_f64()) as u64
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
