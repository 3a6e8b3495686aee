//! What a scene recorded, and what is judged from the whole of it: growth, and the promoted share.

use serde::{Deserialize, Serialize};

use super::family::Footprint;
use super::schedule::FAULTS;

/// Of the bytes that skip the kernel under faults.
const LEAST_SHARE: f64 = 0.25;

/// One round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RoundRecord {
    pub connections: u64,
    pub requests: u64,
    pub bytes: u64,
    /// Of the packets to and from the server's port.
    pub kernel_bytes: u64,
    pub new_server: bool,
    pub server: Footprint,
    pub client: Footprint,
    pub gateway: Option<Footprint>,
}

#[derive(Serialize, Deserialize)]
pub struct History {
    pub records: Vec<RoundRecord>,
}

/// A count that must stay flat.
pub struct Gauge {
    pub name: &'static str,
    pub read: fn(&Footprint) -> u64,
    /// What connections coming and going can explain.
    slack: u64,
    /// What the heap of a server that collects garbage can.
    heap: u64,
}

pub const GAUGES: [Gauge; 4] = [
    Gauge { name: "descriptors", read: |footprint| footprint.descriptors, slack: 6, heap: 0 },
    Gauge { name: "rings", read: |footprint| footprint.rings, slack: 6, heap: 0 },
    Gauge { name: "mappings", read: |footprint| footprint.mappings, slack: 24, heap: 256 },
    Gauge { name: "KiB", read: |footprint| footprint.kibibytes, slack: 8192, heap: 128 << 10 },
];

/// The share of the checked bytes that the kernel did not carry. Headers count against it.
pub fn promoted_share(records: &[RoundRecord]) -> f64 {
    let (kernel, all) = records.iter().fold((0, 0), |sum, one| (sum.0 + one.kernel_bytes, sum.1 + one.bytes));
    (1.0 - kernel as f64 / all as f64).max(0.0)
}

/// The first and the last third.
pub fn ends<T>(all: &[T]) -> [&[T]; 2] {
    let third = all.len().div_ceil(3);
    [&all[..third], &all[all.len() - third..]]
}

impl History {
    /// The footprints of the last server and of the client and the gateway that are never killed, a round apart.
    pub fn lives(&self) -> impl Iterator<Item = (&'static str, Vec<Footprint>)> {
        let born = self.records.iter().rposition(|record| record.new_server).unwrap_or(0);
        let lives: [(_, Vec<_>); 3] = [
            ("server", self.records[born..].iter().map(|record| record.server).collect()),
            ("client", self.records.iter().map(|record| record.client).collect()),
            ("gateway", self.records.iter().filter_map(|record| record.gateway).collect()),
        ];
        lives.into_iter().filter(|(_, life)| !life.is_empty())
    }

    /// A launched scene must reach `LEAST_SHARE`, over all and in its last third, and no other may.
    pub fn problems(&self, launched: bool, collects_garbage: bool) -> Vec<String> {
        let mut problems = Vec::new();
        for (when, records) in [("over all", &self.records[..]), ("at the end", ends(&self.records)[1])] {
            // Some faults keep connections in the kernel for a few rounds, so a fair sample has each fault twice.
            let (share, is_fair) = (promoted_share(records), records.len() >= 2 * FAULTS.len());
            if is_fair && (share >= LEAST_SHARE) != launched {
                problems.push(format!("{:.0}% of the bytes were promoted {when}", share * 100.0));
            }
        }
        for (who, life) in self.lives() {
            for Gauge { name, read, slack, heap } in GAUGES {
                let slack = slack + if collects_garbage && who == "server" { heap } else { 0 };
                // A leak raises the floor, which a passing child or buffer does not.
                let [early, late] = ends(&life).map(|part| part.iter().map(read));
                let (early, late) = (early.max().unwrap_or(0), late.min().unwrap_or(0));
                if late > early + slack {
                    problems.push(format!("the {who} grew from at most {early} {name} to at least {late}"));
                }
            }
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(change: impl Fn(u64, &mut RoundRecord)) -> History {
        let mut records = vec![RoundRecord { bytes: 1000, kernel_bytes: 100, ..RoundRecord::default() }; 120];
        (0..).zip(&mut records).for_each(|(round, record)| change(round, record));
        History { records }
    }

    #[test]
    fn a_descriptor_lost_each_round_fails_and_a_spike_does_not() {
        let leak = history(|round, record| record.server.descriptors = round);
        assert_eq!(leak.problems(true, true), ["the server grew from at most 39 descriptors to at least 80"]);
        assert!(
            history(|round, record| record.client.kibibytes = round / 119 * 99_999).problems(true, false).is_empty()
        );
    }

    #[test]
    fn promotion_must_last_and_must_not_show_on_the_kernel() {
        let fading = history(|round, record| record.kernel_bytes = if round < 80 { 0 } else { 1050 });
        assert_eq!(fading.problems(true, false), ["0% of the bytes were promoted at the end"]);
        assert_eq!(history(|_, _| {}).problems(false, false).len(), 2);
    }
}
