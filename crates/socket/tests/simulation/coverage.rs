//! Counts of what the schedules reached, so that a run which never left the kernel cannot pass.

use std::cell::Cell;

macro_rules! events {
    ($($(#[$doc:meta])* $name:ident >= $floor:expr,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Seen {
            $($(#[$doc])* $name,)*
        }

        /// Each with the least that 1,000 schedules must reach, which is about half of what they do.
        pub const FLOORS: &[(Seen, u64)] = &[$((Seen::$name, $floor),)*];
    };
}

events! {
    RingBytes >= 12_000_000,
    KernelBytes >= 58_000_000,
    FastWrites >= 3100,
    FastReads >= 1700,
    /// Writes that began in the ring and went on in the kernel.
    Spills >= 33,
    /// Writes that opened a ring again.
    Reopenings >= 100,
    /// Reads that took both pieces of a ring that had wrapped.
    Wraps >= 4,
    /// TCP writes that took the kernel because a second had passed.
    LeaseWrites >= 75,
    /// Rings whose pages were freed. Random schedules are seldom idle for long enough.
    Trims >= 0,
    WakeUps >= 1300,
    /// Reads that slept in the kernel while another thread had the doorbell.
    SleepsBesideTheDoorbell >= 190,
    WaitsForRoom >= 310,
    HandOvers >= 110,
    Resends >= 41,
    /// Reads by the core of bytes that it throws away: repeats, or what an abort leaves.
    Discards >= 28,
    Resets >= 95,
    Interruptions >= 13,
    Jumps >= 15,
    AbortedCalls >= 5,
    /// Those of a process whose rings had carried bytes.
    Kills >= 60,
    Stops >= 150,
    /// Those of a process whose end had other holders.
    KillsAmongHolders >= 38,
    StopsAmongHolders >= 61,
    /// Switch points at which a process stood still for the next disturbance.
    ChosenSteps >= 130,
    /// Forks of a process without a channel, and with one.
    EarlyForks >= 110,
    LateForks >= 160,
    /// Closes of a spare number by a process that had the user's mark.
    CoveredMarks >= 24,
    Execs >= 22,
    Passes >= 120,
    /// Holders that started without the library.
    PlainHolders >= 150,
    Records >= 150,
    ExportedReads >= 420,
    /// Claims of exported bytes of which another holder had read some meanwhile.
    LateClaims >= 8,
    ChannelsFromLockers >= 4,
    /// Writes to a channel that was made after a socket had changed hands.
    RingWritesAfterHandOver >= 210,
    /// Those by a holder other than the first.
    RingWritesByHeirs >= 120,
    /// Those to a channel other than the first.
    RingWritesAfresh >= 90,
    /// Changes of the send buffer that had the ring's bytes sent again.
    ResendsForBuffers >= 13,
    SwitchPoints >= 730_000,
    /// The rest happen only between hosts.
    GatewayBytes >= 0,
    GatewayResends >= 0,
    LostFrames >= 0,
    Resumptions >= 0,
    BrokenCircuits >= 0,
}

/// The same as [`FLOORS`], for the schedules between hosts.
pub const FLOORS_BETWEEN_HOSTS: &[(Seen, u64)] = &[
    (Seen::GatewayBytes, 2_400_000),
    (Seen::FastWrites, 1600),
    (Seen::Reopenings, 35),
    (Seen::LeaseWrites, 90),
    (Seen::GatewayResends, 16),
    (Seen::LostFrames, 7),
    (Seen::Resumptions, 80),
    (Seen::BrokenCircuits, 30),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage([Cell<u64>; FLOORS.len()]);

impl Default for Coverage {
    fn default() -> Self {
        Self([const { Cell::new(0) }; FLOORS.len()])
    }
}

impl Coverage {
    pub fn get(&self, seen: Seen) -> u64 {
        self.0[seen as usize].get()
    }

    pub fn add(&self, seen: Seen, count: u64) {
        self.0[seen as usize].set(self.get(seen) + count);
    }

    pub fn include(&self, other: &Self) {
        FLOORS.iter().for_each(|&(seen, _)| self.add(seen, other.get(seen)));
    }

    pub fn note(&self, seen: Seen, happened: bool) {
        self.add(seen, happened.into());
    }
}
