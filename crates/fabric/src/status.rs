//! What a circuit tells its program, and its session.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::offer::Verdict;

/// Makes the program look again. It runs under the engine's lock, and must not wait.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What came of asking for a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The exporter's verdict, and its region's size.
    Given(Verdict, u64),
    /// The peer exports no such name.
    Unknown,
    /// The session ended first.
    Lost,
}

/// What the program reads without the engine's lock.
pub struct Status {
    pub answer: OnceLock<Answer>,
    /// How many transfers have succeeded. They end in the order in which they began.
    pub done: AtomicU64,
    /// Why all the others failed. Once it is set, `done` stands still, and no buffer is in use.
    pub fault: OnceLock<Fault>,
    pub waker: Waker,
}

impl Status {
    pub fn answer(&self, answer: Answer) {
        self.answer.get_or_init(|| answer);
        (self.waker)();
    }
}

/// What a circuit needs after its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Another turn at once.
    More,
    /// A turn in each round.
    Watching,
    /// None until a frame or a wake-up comes for it.
    Nothing,
    /// To be removed.
    End,
}
