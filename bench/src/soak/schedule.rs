//! Which fault comes when. The seed decides.

use std::time::Duration;

use fastrand::Rng;

use super::server::Service;
use super::turn::Turn;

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
    /// Other processes take turns on a client's connections.
    ShareSockets(Turn),
    ReloadServer,
    /// A firewall drops what the clients send.
    ClosePort,
    CutLink,
    StopGateway,
    /// One is told to end, and starts again.
    DrainGateway,
    /// One is killed, and starts again within the time-out.
    KillGateway,
    /// The same, but after the time-out.
    LoseGateway,
}

pub const FAULTS: [Fault; 19] = [
    Fault::KillServer,
    Fault::KillClient,
    Fault::StopServer,
    Fault::StopClient,
    Fault::SwitchServerOff,
    Fault::SwitchClientOff,
    Fault::CrowdServer,
    Fault::StarveClient,
    Fault::ShareSockets(Turn::Fork),
    Fault::ShareSockets(Turn::Spawn),
    Fault::ShareSockets(Turn::SpawnUnlaunched),
    Fault::ShareSockets(Turn::Message),
    Fault::ReloadServer,
    Fault::ClosePort,
    Fault::CutLink,
    Fault::StopGateway,
    Fault::DrainGateway,
    Fault::KillGateway,
    Fault::LoseGateway,
];

impl Fault {
    /// Whether a working connection may end. nginx's old workers close theirs.
    pub fn may_break(self, service: Service) -> bool {
        matches!(self, Self::KillServer | Self::LoseGateway) || (self, service) == (Self::ReloadServer, Service::Nginx)
    }

    /// Whether a new connection may fail, or a server say that it is busy.
    pub fn may_refuse(self, service: Service) -> bool {
        self.may_break(service) || matches!(self, Self::CrowdServer | Self::StarveClient)
    }

    /// Its round's share of the time. TCP takes seconds to get over a drop, and a gateway to time out.
    fn weight(self) -> u32 {
        if matches!(self, Self::ClosePort | Self::LoseGateway) { 3 } else { 1 }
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

/// Takes the faults from one shuffled list of all `kinds` after another.
///
/// A new server would hide a leak, so it is killed first of all, and never after a third of the time.
pub fn deal(kinds: &[Fault], seed: u64, time: Duration) -> Vec<Round> {
    let mut random = Rng::with_seed(seed);
    let count = (time.as_secs() as usize / 5).max(kinds.len());
    let mut faults = Vec::new();
    while faults.len() < count {
        let mut deck = kinds.to_vec();
        random.shuffle(&mut deck[usize::from(faults.is_empty())..]);
        let spare_server = !faults.is_empty() && faults.len() + deck.len() > count / 4;
        faults.extend(deck.into_iter().filter(|&fault| !(spare_server && fault == Fault::KillServer)));
    }
    faults.truncate(count);
    let (length, mut end) = (time / faults.iter().map(|fault| fault.weight()).sum(), Duration::ZERO);
    let round = |fault: Fault| {
        end += length * fault.weight();
        Round { fault, hold: length * random.u32(5..30) / 100, end }
    };
    faults.into_iter().map(round).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_soak_has_every_fault() {
        let rounds = deal(&FAULTS, 7, Duration::from_secs(16));
        assert!(FAULTS.iter().all(|&fault| rounds.iter().any(|round| round.fault == fault)));
    }

    #[test]
    fn the_seed_decides_and_the_last_server_lives_long() {
        let deal = |seed| deal(&FAULTS, seed, Duration::from_secs(1200));
        assert_eq!(deal(1), deal(1));
        assert_ne!(deal(1), deal(2));
        assert!(deal(1).iter().all(|round| round.fault != Fault::KillServer || round.end.as_secs() <= 400));
    }
}
