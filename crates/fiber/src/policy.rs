//! Which ready fiber runs next. The scheduler knows nothing about order beyond these three operations.

use std::collections::VecDeque;

use crate::fiber::FiberId;

/// Fibers run in the order in which they became ready.
#[derive(Default)]
pub struct RoundRobin(VecDeque<FiberId>);

impl RoundRobin {
    /// Learns that a fiber is ready. It is told once, until it picks that fiber.
    #[inline]
    pub fn ready(&mut self, fiber: FiberId) {
        self.0.push_back(fiber);
    }

    #[inline]
    pub fn pick(&mut self) -> Option<FiberId> {
        self.0.pop_front()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.len()
    }
}
