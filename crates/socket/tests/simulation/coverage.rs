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
    RingBytes >= 50_000_000,
    KernelBytes >= 50_000_000,
    FastWrites >= 4000,
    FastReads >= 4000,
    /// Writes that began in the ring and went on in the kernel.
    Spills >= 15,
    /// Writes that opened a ring again.
    Reopenings >= 250,
    /// Reads that took both pieces of a ring that had wrapped.
    Wraps >= 40,
    /// TCP writes that took the kernel because a second had passed.
    LeaseWrites >= 20,
    WakeUps >= 1400,
    /// Sleeps that began while another thread slept on the same doorbell.
    SharedSleeps >= 400,
    WaitsForRoom >= 50,
    HandOvers >= 200,
    Resends >= 35,
    Resets >= 100,
    Interruptions >= 20,
    Jumps >= 20,
    /// Those of a process whose rings had carried bytes.
    Kills >= 40,
    Stops >= 80,
    SwitchPoints >= 600_000,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage([Cell<u64>; FLOORS.len()]);

impl Coverage {
    pub fn get(&self, seen: Seen) -> u64 {
        self.0[seen as usize].get()
    }

    pub fn add(&self, seen: Seen, count: u64) {
        self.0[seen as usize].set(self.get(seen) + count);
    }

    pub fn note(&self, seen: Seen, happened: bool) {
        self.add(seen, happened.into());
    }
}
