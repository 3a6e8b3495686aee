//! A session's message buffers, and the tokens by which completions name them.

use crate::wire::BODY;

/// The longest message: the longest body, and room for the short frames that share its message. Both hosts must agree.
pub const SLOT: usize = BODY + (4 << 10);
/// How many buffers there are each way.
pub const SLOTS: u32 = 8;

/// What a completion is for, within its session.
#[derive(Clone, Copy)]
pub enum Token {
    Received(u32),
    Sent(u32),
    /// A read or a write of this circuit's.
    Moved(u32),
}

impl Token {
    /// Circuits are numbered below this.
    pub const CIRCUITS: u32 = Self::LOANS - 1;
    /// What takes a circuit's place for the writes of the session's loans.
    pub const LOANS: u32 = Self::BUFFERS - 1;
    const BUFFERS: u32 = u32::MAX - 2 * SLOTS;

    pub fn encode(self, session: u32) -> u64 {
        let low = match self {
            Self::Moved(circuit) => circuit,
            Self::Received(slot) | Self::Sent(slot) => Self::BUFFERS + slot,
        };
        u64::from(session) << 32 | u64::from(low)
    }

    pub fn decode(token: u64) -> (u32, Self) {
        let own = match (token as u32).checked_sub(Self::BUFFERS) {
            None => Self::Moved(token as u32),
            Some(slot @ ..SLOTS) => Self::Received(slot),
            Some(slot) => Self::Sent(slot),
        };
        ((token >> 32) as u32, own)
    }
}
