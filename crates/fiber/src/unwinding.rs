//! Switching while a fiber unwinds.
//!
//! The standard library counts panics by thread. So the siblings of an unwinding fiber would seem to be panicking too,
//! and would poison any mutex that they unlocked. An unwinding fiber therefore keeps the client, and its waits block
//! the thread. But its destructor may be waiting for a sibling, so after [`MAX_SWITCH_DELAY`] it switches like any
//! other.

use std::thread;
use std::time::{Duration, Instant};

use crate::fiber::{Fiber, SwitchDelay};
use crate::running::with_running;
use crate::scheduler;

/// How long an unwinding fiber keeps its client, counted from its first wait.
const MAX_SWITCH_DELAY: Duration = Duration::from_millis(500);

/// Whether `fiber`, which is running, is unwinding.
#[inline(always)]
pub fn is_unwinding(fiber: &Fiber) -> bool {
    thread::panicking() && owns_panic(fiber)
}

#[cold]
fn owns_panic(fiber: &Fiber) -> bool {
    fiber.unwinding.get() || scheduler::with(|own| own.parked_unwinding.get()) == Some(0)
}

/// When an unwinding caller starts to [switch](crate::may_switch) again. A wait that blocks the thread must end by
/// then, and ask again. `None` for any other caller.
#[cold]
pub fn blocks_until() -> Option<Instant> {
    with_running(|fiber| {
        if !is_unwinding(fiber) {
            return None;
        }
        let turn = scheduler::with(|own| own.turns_given())?;
        let delay = fiber.switch_delay.get().filter(|delay| delay.turn == turn);
        let delay = delay.unwrap_or_else(|| SwitchDelay { until: Instant::now() + MAX_SWITCH_DELAY, turn });
        fiber.switch_delay.set(Some(delay));
        Some(delay.until)
    })?
}

/// Whether the caller is unwinding, and must not switch yet.
#[cold]
pub fn must_not_switch() -> bool {
    blocks_until().is_some_and(|until| Instant::now() < until)
}

/// Calls `switch`, and keeps track of which fibers are unwinding.
#[cold]
pub fn switch_while_panicking(fiber: &Fiber, switch: impl FnOnce()) {
    fiber.unwinding.set(owns_panic(fiber));
    let own_panics = usize::from(fiber.unwinding.get());
    scheduler::with(|own| {
        let delay = fiber.switch_delay.get().filter(|delay| own_panics > 0 && delay.turn == own.turns_given());
        own.parked_unwinding.set(own.parked_unwinding.get() + own_panics);
        switch();
        own.parked_unwinding.set(own.parked_unwinding.get() - own_panics);
        fiber.switch_delay.set(delay.map(|delay| SwitchDelay { turn: own.turns_given(), ..delay }));
        // With no other panic about, `owns_panic` needs no help, and cannot be misled once this one is caught.
        fiber.unwinding.set(fiber.unwinding.get() && own.parked_unwinding.get() > 0);
    });
}
