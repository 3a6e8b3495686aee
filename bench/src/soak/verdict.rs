//! What a scene recorded, and what is judged from the whole of it: growth, and the promoted share.

use serde::{Deserialize, Serialize};

use super::family::Footprint;
use super::schedule::FAULTS;

/// The share that a launched scene must reach, over all and in its last third, and that its twin must not.
const PROMOTED: f64 = 0.25;

/// One round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chapter {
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
pub struct Story {
    pub chapters: Vec<Chapter>,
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
pub fn promoted_share(chapters: &[Chapter]) -> f64 {
    let (kernel, all) = chapters.iter().fold((0.0, 0), |sum, one| (sum.0 + one.loopback_bytes, sum.1 + one.bytes));
    (1.0 - kernel / all as f64).max(0.0)
}

/// The first and the last third.
pub fn ends<T>(all: &[T]) -> [&[T]; 2] {
    let third = all.len().div_ceil(3);
    [&all[..third], &all[all.len() - third..]]
}

impl Story {
    /// The footprints of the last server and of the client that is never killed, a round apart.
    pub fn lives(&self) -> [(&'static str, Vec<Footprint>); 2] {
        let born = self.chapters.iter().rposition(|chapter| chapter.new_server).unwrap_or(0);
        [
            ("server", self.chapters[born..].iter().map(|chapter| chapter.server).collect()),
            ("client", self.chapters.iter().map(|chapter| chapter.client).collect()),
        ]
    }

    pub fn complaints(&self, launched: bool) -> Vec<String> {
        let mut complaints = Vec::new();
        // Descriptor pressure keeps connections in the kernel for a few rounds, so a fair sample has every fault.
        let last = self.chapters.len().saturating_sub(FAULTS.len().max(self.chapters.len() / 3));
        for (when, chapters) in [("over all", &self.chapters[..]), ("at the end", &self.chapters[last..])] {
            let share = promoted_share(chapters);
            if (share >= PROMOTED) != launched {
                complaints.push(format!("{:.0}% of the bytes were promoted {when}", share * 100.0));
            }
        }
        for (who, life) in self.lives() {
            for Gauge { name, read, slack } in GAUGES {
                // A leak raises the floor, which a passing child or buffer does not.
                let [early, late] = ends(&life).map(|part| part.iter().map(read));
                let (early, late) = (early.max().unwrap_or(0), late.min().unwrap_or(0));
                if late > early + slack {
                    complaints.push(format!("the {who} grew from at most {early} {name} to at least {late}"));
                }
            }
        }
        complaints
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn story(change: impl Fn(u64, &mut Chapter)) -> Story {
        let mut chapters = vec![Chapter { bytes: 1000, loopback_bytes: 100.0, ..Chapter::default() }; 30];
        (0..).zip(&mut chapters).for_each(|(round, chapter)| change(round, chapter));
        Story { chapters }
    }

    #[test]
    fn a_descriptor_lost_each_round_fails_and_a_spike_does_not() {
        let leak = story(|round, chapter| chapter.server.descriptors = round);
        assert_eq!(leak.complaints(true), ["the server grew from at most 9 descriptors to at least 20"]);
        assert!(story(|round, chapter| chapter.client.kibibytes = round / 29 * 99_999).complaints(true).is_empty());
    }

    #[test]
    fn promotion_must_last_and_must_not_show_on_the_kernel() {
        let fading = story(|round, chapter| chapter.loopback_bytes = if round < 20 { 0.0 } else { 1050.0 });
        assert_eq!(fading.complaints(true), ["0% of the bytes were promoted at the end"]);
        assert_eq!(story(|_, _| {}).complaints(false).len(), 2);
    }
}
