//! What a scene recorded, and what is judged from the whole of it: growth, and the promoted share.

use serde::{Deserialize, Serialize};

use super::family::Footprint;
use super::schedule::FAULTS;

/// The share that a launched scene must reach, over all and in its last third, and that its twin must not.
const PROMOTED: f64 = 0.25;

/// One round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RoundRecord {
    /// Seconds since the first began.
    pub end: f64,
    pub connections: u64,
    pub requests: u64,
    pub bytes: u64,
    pub loopback_bytes: f64,
    pub new_server: bool,
    pub server: Footprint,
    pub client: Footprint,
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
}

pub const GAUGES: [Gauge; 3] = [
    Gauge { name: "descriptors", read: |footprint| footprint.descriptors, slack: 6 },
    Gauge { name: "mappings", read: |footprint| footprint.mappings, slack: 24 },
    Gauge { name: "KiB", read: |footprint| footprint.kibibytes, slack: 8192 },
];

/// The share of the checked bytes that the loopback device did not carry. Headers count against it.
pub fn promoted_share(records: &[RoundRecord]) -> f64 {
    let (kernel, all) = records.iter().fold((0.0, 0), |sum, one| (sum.0 + one.loopback_bytes, sum.1 + one.bytes));
    (1.0 - kernel / all as f64).max(0.0)
}

/// The first and the last third.
pub fn ends<T>(all: &[T]) -> [&[T]; 2] {
    let third = all.len().div_ceil(3);
    [&all[..third], &all[all.len() - third..]]
}

impl History {
    /// The footprints of the last server and of the client that is never killed, a round apart.
    pub fn lives(&self) -> [(&'static str, Vec<Footprint>); 2] {
        let born = self.records.iter().rposition(|record| record.new_server).unwrap_or(0);
        [
            ("server", self.records[born..].iter().map(|record| record.server).collect()),
            ("client", self.records.iter().map(|record| record.client).collect()),
        ]
    }

    pub fn problems(&self, launched: bool) -> Vec<String> {
        let mut problems = Vec::new();
        // Descriptor pressure keeps connections in the kernel for a few rounds, so a fair sample has every fault.
        let last = self.records.len().saturating_sub(FAULTS.len().max(self.records.len() / 3));
        for (when, records) in [("over all", &self.records[..]), ("at the end", &self.records[last..])] {
            let share = promoted_share(records);
            if (share >= PROMOTED) != launched {
                problems.push(format!("{:.0}% of the bytes were promoted {when}", share * 100.0));
            }
        }
        for (who, life) in self.lives() {
            for Gauge { name, read, slack } in GAUGES {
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
        let mut records = vec![RoundRecord { bytes: 1000, loopback_bytes: 100.0, ..RoundRecord::default() }; 30];
        (0..).zip(&mut records).for_each(|(round, record)| change(round, record));
        History { records }
    }

    #[test]
    fn a_descriptor_lost_each_round_fails_and_a_spike_does_not() {
        let leak = history(|round, record| record.server.descriptors = round);
        assert_eq!(leak.problems(true), ["the server grew from at most 9 descriptors to at least 20"]);
        assert!(history(|round, record| record.client.kibibytes = round / 29 * 99_999).problems(true).is_empty());
    }

    #[test]
    fn promotion_must_last_and_must_not_show_on_the_kernel() {
        let fading = history(|round, record| record.loopback_bytes = if round < 20 { 0.0 } else { 1050.0 });
        assert_eq!(fading.problems(true), ["0% of the bytes were promoted at the end"]);
        assert_eq!(history(|_, _| {}).problems(false).len(), 2);
    }
}
