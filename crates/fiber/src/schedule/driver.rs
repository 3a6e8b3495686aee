//! Drives a scheduling policy, without trusting it.
//!
//! ```text
//!   spawn, wake --> the scheduler's queue --between turns--> the ready list --picked, or else the first--> a turn
//!                                                               '--> `Policy::ready`
//! ```
//!
//! Spawning and waking know nothing of policies, so round robin pays nothing for them, and no wake can enter a policy
//! that is already running. The ready list alone says which fibers are ready: the policy only advises.
//!
//! The runtime's helpers are hidden from the policy. They poll by yielding, so a high rank would let them starve the
//! program, and a low one would delay its most urgent fibers.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use crate::id::FiberId;
use crate::schedule::policy::Policy;
use crate::schedule::ready_list::ReadyList;
use crate::schedule::table::entry;

/// The first fiber of the ready list runs once it has been passed over this often. Counting turns, not time, keeps an
/// order repeatable.
const MAX_PASSED_OVER: u32 = 1024;
/// A helper waits for as many turns as there were fibers in the ready list, but for no more than this.
const MAX_HELPER_DELAY: usize = 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// Free, or new and not yet admitted.
    #[default]
    Unknown,
    Program,
    Helper,
}

#[derive(Default)]
struct Queues {
    roles: Vec<Role>,
    ready: ReadyList,
    passed_over: u32,
    /// How many turns the program's fibers have had.
    turns: u64,
    /// Ready helpers, each with the count of turns at which it is due.
    helpers: VecDeque<(u64, FiberId)>,
}

pub struct PolicyDriver {
    policy: RefCell<Box<dyn Policy>>,
    /// Never borrowed while the policy runs.
    queues: RefCell<Queues>,
    has_panicked: Cell<bool>,
    panic: Cell<Option<Box<dyn Any + Send>>>,
}

impl PolicyDriver {
    pub fn new(policy: Box<dyn Policy>) -> Self {
        Self {
            policy: policy.into(),
            queues: RefCell::default(),
            has_panicked: Cell::new(false),
            panic: Cell::new(None),
        }
    }

    /// Calls the policy, unless it has panicked. No fiber may count as running, or the policy could switch.
    #[inline]
    pub fn ask<T>(&self, question: impl FnOnce(&mut dyn Policy) -> T) -> Option<T> {
        if self.has_panicked.get() {
            return None;
        }
        let answer = panic::catch_unwind(AssertUnwindSafe(|| question(&mut **self.policy.borrow_mut())));
        let record = |panic| {
            self.has_panicked.set(true);
            self.panic.set(Some(panic));
        };
        answer.map_err(record).ok()
    }

    pub fn take_panic(&self) -> Option<Box<dyn Any + Send>> {
        self.panic.take()
    }

    /// How many ready fibers the driver holds.
    pub fn held(&self) -> usize {
        let queues = self.queues.borrow();
        queues.ready.len() + queues.helpers.len()
    }

    /// Hides a fiber that has just been spawned from the policy.
    pub fn hide(&self, helper: FiberId) {
        *entry(&mut self.queues.borrow_mut().roles, helper.index()) = Role::Helper;
    }

    /// Takes over a ready fiber from the scheduler's queue. `parent` counts only if the fiber is new.
    pub fn admit(&self, fiber: FiberId, parent: Option<FiberId>) {
        let mut queues = self.queues.borrow_mut();
        let role = *entry(&mut queues.roles, fiber.index());
        if role == Role::Helper {
            let due = queues.turns + queues.ready.len().min(MAX_HELPER_DELAY) as u64;
            return queues.helpers.push_back((due, fiber));
        }
        queues.roles[fiber.index()] = Role::Program;
        queues.ready.push(fiber.index());
        drop(queues);
        if role == Role::Unknown {
            self.ask(|policy| policy.spawned(fiber.index(), parent.map(FiberId::index)));
        }
        self.ask(|policy| policy.ready(fiber.index()));
    }

    /// Removes the fiber that is to run next. Each admission is returned exactly once.
    pub fn choose(&self) -> Option<(FiberId, Role)> {
        let mut queues = self.queues.borrow_mut();
        let first = queues.ready.first();
        if first.is_none() || queues.helpers.front().is_some_and(|&(due, _)| due <= queues.turns) {
            return queues.helpers.pop_front().map(|(_, helper)| (helper, Role::Helper));
        }
        let first = first?;
        let may_pass_over = queues.passed_over < MAX_PASSED_OVER;
        drop(queues);
        let picked = if may_pass_over { self.ask(|policy| policy.pick()).flatten() } else { None };
        let mut queues = self.queues.borrow_mut();
        let was_ready = picked.is_some_and(|picked| queues.ready.remove(picked));
        let chosen = match picked {
            Some(picked) if was_ready => picked,
            _ => {
                queues.ready.remove(first);
                first
            }
        };
        queues.passed_over = if chosen == first { 0 } else { queues.passed_over + 1 };
        queues.turns += 1;
        Some((FiberId::from_index(chosen), Role::Program))
    }

    /// Forgets a fiber that has ended, since its number will be used again.
    pub fn forget(&self, fiber: FiberId) {
        self.queues.borrow_mut().roles[fiber.index()] = Role::Unknown;
    }

    pub fn sends_batch(&self, calls: usize) -> bool {
        self.ask(|policy| policy.sends_batch(calls)) == Some(true)
    }
}
