//! Which fault comes when. The same seed gives every scene the same schedule.

use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillServer,
    KillClient,
    StopServer,
    StopClient,
    SwitchServerOff,
    SwitchClientOff,
    /// More connections than the server has descriptors.
    CrowdServer,
    /// A client opens files until it may not.
    StarveClient,
}

pub const FAULTS: [Fault; 8] = [
    Fault::KillServer,
    Fault::KillClient,
    Fault::StopServer,
    Fault::StopClient,
    Fault::SwitchServerOff,
    Fault::SwitchClientOff,
    Fault::CrowdServer,
    Fault::StarveClient,
];

impl Fault {
    /// Whether a working connection may end.
    pub fn may_break(self) -> bool {
        self == Self::KillServer
    }

    /// Whether a new connection may fail, or a server say that it is busy.
    pub fn may_refuse(self) -> bool {
        matches!(self, Self::KillServer | Self::CrowdServer | Self::StarveClient)
    }
}

#[derive(Debug, PartialEq)]
pub struct Round {
    pub fault: Fault,
    /// How long the fault lasts.
    pub hold: Duration,
    /// When the round is over, from the start of the first.
    pub end: Duration,
}

/// Takes the faults from one shuffled list of all kinds after another.
///
/// A new server would hide a leak, so it is killed first of all, and never after a third of the time.
pub fn deal(seed: u64, time: Duration) -> Vec<Round> {
    let mut random = Rng::with_seed(seed);
    let count = (time.as_secs() as usize / 5).max(FAULTS.len());
    let mut faults = Vec::new();
    while faults.len() < count {
        let mut deck = FAULTS;
        random.shuffle(&mut deck[usize::from(faults.is_empty())..]);
        let spare_server = !faults.is_empty() && faults.len() + deck.len() > count / 3;
        faults.extend(deck.into_iter().filter(|&fault| !(spare_server && fault == Fault::KillServer)));
    }
    let length = time / count as u32;
    let round = |(index, fault)| Round { fault, hold: length * random.u32(5..30) / 100, end: length * index };
    (1..=count as u32).zip(faults).map(round).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_soak_has_every_fault() {
        let rounds = deal(7, Duration::from_secs(16));
        assert!(FAULTS.iter().all(|&fault| rounds.iter().any(|round| round.fault == fault)));
    }

    #[test]
    fn the_seed_decides_and_the_last_server_lives_long() {
        let deal = |seed| deal(seed, Duration::from_secs(1200));
        assert_eq!(deal(1), deal(1));
        assert_ne!(deal(1), deal(2));
        assert!(deal(1).iter().all(|round| round.fault != Fault::KillServer || round.end.as_secs() <= 400));
    }
}
