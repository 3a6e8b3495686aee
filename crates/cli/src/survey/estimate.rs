//! How much CPU time launching a pair would save at its present rate.
//!
//! What a ring removes is the kernel's work for each message, and that shows as the two programs' system time. So the
//! estimate follows the machine. It is a range, because system time has other parts, and because a reader that has to sleep
//! between messages must still be woken through the kernel. `bench/survey-check` compares it with measured savings.

/// A connection repays its promotion after about this many messages.
pub const BREAK_EVEN: u64 = 256;

/// The most and the least CPU time that the kernel is taken to spend, in seconds, at both ends together.
const PER_MESSAGE: [f64; 2] = [3e-6, 30e-6];
const PER_BYTE: [f64; 2] = [0.05e-9, 1e-9];
/// Below both of these rates, nearly every message has to wake its reader, which costs about what sending it did.
pub const BUSY_MESSAGES: f64 = 5_000.0;
const BUSY_BYTES: f64 = 50e6;
/// A pair that wants fewer CPUs than this has pauses. Unless its messages come this fast, those outlast a spin, which is then lost.
const FLAT_OUT: f64 = 0.8;
const DENSE_MESSAGES: f64 = 40_000.0;
/// The most that such spins cost: in seconds for each message, and in CPUs, since failed spins back off.
const LOST_SPIN: [f64; 2] = [60e-6, 0.25];
/// Unix sockets are busy if their queues differ this often between two looks.
const BUSY_QUEUES: f64 = 0.1;
/// The least part of the kernel's time that a busy pair saves.
const LEAST: f64 = 0.25;
/// The most. It is above one, since a program's own code runs faster with the kernel out of its caches.
const MOST: f64 = 1.4;
/// A restart is not recommended unless the kernel has this part of the pair's CPU time.
const WORTHWHILE: f64 = 0.2;

/// Amounts each second, both ways together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: f64,
    pub bytes: f64,
    /// The messages on connections that last long enough to be promoted.
    pub promotable: f64,
}

impl Traffic {
    pub fn add(&mut self, other: &Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.promotable += other.promotable;
    }

    /// The most that it can cost the kernel, in CPUs.
    pub fn most_cost(&self) -> f64 {
        self.messages * PER_MESSAGE[1] + self.bytes * PER_BYTE[1]
    }
}

/// What a pair does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// `None` for Unix sockets.
    pub traffic: Option<Traffic>,
    /// For those: how many of their queues had changed, on average, at each look.
    pub activity: f64,
    /// The pair's part of both programs' CPU time, and of their system time, in CPUs.
    pub cpu: f64,
    pub system: f64,
    /// Likewise, of the time for which they waited for a CPU.
    pub waiting: f64,
}

/// The CPUs that would be saved. Less than zero is a cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Saving {
    pub least: f64,
    pub most: f64,
    pub is_worthwhile: bool,
}

impl Load {
    /// A measure that ranks TCP and Unix pairs together. A queue that is always changing is taken to cost a CPU.
    pub fn busyness(&self) -> f64 {
        self.traffic.map_or(self.activity.min(1.0), |traffic| traffic.most_cost())
    }

    /// The part of its messages that rings could carry.
    pub fn promotable(&self) -> f64 {
        match self.traffic {
            Some(traffic) => traffic.promotable / traffic.messages.max(f64::MIN_POSITIVE),
            None => f64::from(u8::from(self.activity > 0.0)),
        }
    }

    pub fn saving(&self) -> Saving {
        let part = self.promotable();
        let (kernel, least, is_busy) = match self.traffic {
            Some(traffic) => (
                part * self.system.min(traffic.most_cost()),
                part * (traffic.messages * PER_MESSAGE[0] + traffic.bytes * PER_BYTE[0]),
                traffic.promotable >= BUSY_MESSAGES || part * traffic.bytes >= BUSY_BYTES,
            ),
            // With no count of messages, all of the system time may be for something else.
            None => (part * self.system, 0.0, self.activity >= BUSY_QUEUES),
        };
        let messages = self.traffic.map(|traffic| traffic.promotable);
        let has_no_pauses = self.cpu + self.waiting >= FLAT_OUT || messages >= Some(DENSE_MESSAGES);
        let is_worthwhile = is_busy && has_no_pauses && kernel > WORTHWHILE * self.cpu;
        let lost = messages.map_or(self.cpu, |messages| messages * LOST_SPIN[0]).min(LOST_SPIN[1]);
        let least = if is_worthwhile { least.min(LEAST * kernel) } else { 0.0 - lost };
        Saving { least, most: (MOST * kernel).min(self.cpu), is_worthwhile }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(messages: f64, promotable: f64, cpu: f64, system: f64) -> Load {
        Load { traffic: Some(Traffic { messages, bytes: 30.0 * messages, promotable }), cpu, system, ..Load::default() }
    }

    #[test]
    fn a_busy_pair_that_lives_in_the_kernel_is_worth_a_restart() {
        let saving = load(70_000.0, 70_000.0, 1.0, 0.8).saving();
        assert!(saving.is_worthwhile && 0.0 < saving.least && saving.most <= 1.0, "{saving:?}");
    }

    #[test]
    fn waiting_for_a_cpu_is_no_pause() {
        assert!(Load { waiting: 1.0, ..load(30_000.0, 30_000.0, 0.4, 0.3) }.saving().is_worthwhile);
    }

    #[test]
    fn short_connections_save_nothing() {
        assert_eq!(load(30_000.0, 0.0, 2.0, 1.7).saving(), Saving::default());
    }

    #[test]
    fn a_quiet_pair_a_paced_one_and_one_that_computes_are_not_recommended() {
        for load in
            [load(2_000.0, 2_000.0, 0.1, 0.05), load(20_000.0, 20_000.0, 0.5, 0.3), load(6_000.0, 6_000.0, 2.0, 0.1)]
        {
            assert!(!load.saving().is_worthwhile && load.saving().least < 0.0, "{load:?}");
        }
    }

    #[test]
    fn system_time_that_its_messages_cannot_explain_is_left_out() {
        assert!(load(100.0, 100.0, 1.0, 0.9).saving().most < 0.01);
    }
}
