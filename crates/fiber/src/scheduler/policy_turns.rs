//! Giving turns in the order that a policy picks. The [driver](crate::schedule::driver) holds the ready fibers
//! meanwhile.

#![allow(unsafe_code)] // Stack switching.

use std::io;
use std::time::Instant;

use crate::fiber::State;
use crate::id::FiberId;
use crate::running::{as_no_fiber, on_fiber};
use crate::schedule::driver::{PolicyDriver, Role};
use crate::schedule::policy::Setting;
use crate::scheduler::Scheduler;
use crate::scheduler::turns::Turn;

impl Scheduler {
    /// Gives one turn under a policy. Takes the time at which the turn begins, and leaves that of its end.
    ///
    /// # Panics
    ///
    /// If the caller is a fiber.
    pub fn run_picked(&self, now: &mut Instant) -> Option<Turn> {
        let driver = self.driver()?;
        self.admit_all(driver, None);
        let (id, role) = driver.choose()?;
        let fiber = self.fiber(id);
        assert!(fiber.state() == State::Ready && !on_fiber(), "only a ready fiber can have a turn");
        // SAFETY: the fiber has left the queue, and the driver returns each admission once.
        let turn = unsafe { self.run(fiber) };
        let began = std::mem::replace(now, Instant::now());
        let ended = fiber.state() == State::Free;
        let is_visible = role == Role::Program;
        let is_woken = self.admit_all(driver, is_visible.then_some(id));
        if is_visible {
            driver.ask(|policy| policy.stopped(id.index(), *now - began, ended));
        }
        if ended {
            driver.forget(id);
        } else if is_woken || turn == Turn::Yielded {
            driver.admit(id, None);
        }
        self.set_alarm(driver);
        Some(turn)
    }

    /// Moves the queue's fibers to the driver. That is done before and after each turn, so the fiber that has just run
    /// is the parent of every new fiber in the queue.
    ///
    /// Returns whether the queue held the parent itself, which the policy has woken. The caller admits the parent, once
    /// the policy knows that its turn is over.
    fn admit_all(&self, driver: &PolicyDriver, parent: Option<FiberId>) -> bool {
        let mut is_woken = false;
        while let Some(id) = self.queue.pick().map(|fiber| fiber.id) {
            if Some(id) == parent { is_woken = true } else { driver.admit(id, parent) }
        }
        is_woken
    }

    fn set_alarm(&self, driver: &PolicyDriver) {
        let at = driver.ask(|policy| policy.wake_at()).flatten();
        self.timers.borrow_mut().set_alarm(at);
    }

    /// Tells the policy that the time which it asked for has come.
    pub(super) fn on_alarm(&self, now: Instant) {
        if let Some(driver) = self.driver() {
            driver.ask(|policy| policy.woken(now));
            self.set_alarm(driver);
        }
    }

    /// Passes a setting of the running fiber to the policy, if there is a policy.
    pub(crate) fn apply_setting(&self, fiber: FiberId, setting: Setting) -> io::Result<()> {
        let Some(driver) = self.driver() else { return Ok(()) };
        as_no_fiber(|| {
            // The fibers that it has spawned so far inherit the setting that it had until now.
            self.admit_all(driver, Some(fiber));
            driver.ask(|policy| policy.set(fiber.index(), setting)).unwrap_or(Ok(()))
        })
    }
}
