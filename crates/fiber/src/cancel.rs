//! Cancellation, and how it travels down through scopes.
//!
//! Each fiber has a chain of the scopes that it has open, from the innermost out, and each scope lists its fibers.
//! Cancelling a fiber cancels everything below it, for good. A scope that fails also interrupts its owner, but only
//! until the owner leaves it: so each scope remembers whether its owner is cancelled outside.
//!
//! A shield is a link in that chain with no fibers. A cancellation from outside it stops there, and is remembered in
//! the same way, until the owner leaves the shield.

#![allow(unsafe_code)] // Leaving a scope ends the borrows of its fiber.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;

use crate::allowances::Allowances;
use crate::cancel_scope::{CancelScope, outwards};
use crate::deadline::with_only_deadline;
use crate::host::{ScopeStep, caller_id, host};
use crate::id::FiberId;
use crate::park::{park, wake};
use crate::running::{current_id, on_fiber, with_running};
use crate::scheduler;
use crate::signals::{Watch, with_watch};

/// Makes the present call or wait of one of this thread's fibers fail, and every later one.
pub fn cancel(fiber: FiberId) {
    match host() {
        Some(host) => (host.cancel)(fiber.0),
        None => cancel_all(interrupt(fiber, None)),
    }
}

/// Cancels the fibers that the program has started on this thread, and so all below them.
pub fn cancel_roots() {
    cancel_all(scheduler::with(|own| own.roots()).unwrap_or_default());
}

/// Cancels these fibers and all below them. It does not recurse: scopes can nest more deeply than one stack could
/// follow.
fn cancel_all(mut fibers: Vec<FiberId>) {
    while let Some(fiber) = fibers.pop() {
        fibers.append(&mut interrupt(fiber, None));
    }
}

/// Cancels a fiber as far out as `limit`, and returns the fibers of those scopes, which are to follow it.
fn interrupt(id: FiberId, limit: Option<&CancelScope>) -> Vec<FiberId> {
    let mut below = Vec::new();
    scheduler::with(|own| {
        let fiber = own.fiber(id);
        let innermost = fiber.cancel_scope.borrow();
        let is_limit = |scope: &CancelScope| limit.is_some_and(|limit| ptr::eq(limit, scope));
        let within = outwards(innermost.as_deref()).take_while(|scope| !is_limit(scope));
        let shield = within.filter(|scope| scope.is_shield).last();
        let was_cancelled = shield.map_or(&fiber.cancelled, |shield| &shield.cancelled_outside).replace(true);
        if !was_cancelled {
            fiber.allowances.replace(Allowances::new());
        }
        if shield.is_none() {
            own.wake(id);
        }
        for scope in outwards(shield.or(innermost.as_deref())) {
            below.append(&mut scope.stop());
            if is_limit(scope) {
                break;
            }
            scope.cancelled_outside.set(true);
        }
    });
    below
}

impl CancelScope {
    /// Opens a scope on the calling fiber. A fiber must [close](Self::close) its scopes in reverse order.
    pub fn open() -> Option<Rc<Self>> {
        Self::link(false)
    }

    /// Opens a shield, in the same way. The caller is not cancelled inside it.
    pub fn open_shield() -> Option<Rc<Self>> {
        let shield = Self::link(true);
        with_running(|fiber| fiber.cancelled.set(false));
        shield
    }

    fn link(is_shield: bool) -> Option<Rc<Self>> {
        if let Some(host) = host() {
            let (cancelled_outside, fibers, stopped, closing) = Default::default();
            let (owner, hosted) = (caller_id()?, Some((host.open_scope)(is_shield)));
            return Some(Rc::new(Self {
                owner,
                outer: None,
                cancelled_outside,
                fibers,
                stopped,
                closing,
                is_shield,
                hosted,
            }));
        }
        with_running(|fiber| {
            let scope = Rc::new(Self {
                owner: fiber.id,
                outer: fiber.cancel_scope.take(),
                cancelled_outside: fiber.cancelled.clone(),
                fibers: RefCell::default(),
                stopped: fiber.cancelled.clone(),
                closing: Cell::new(false),
                is_shield,
                hosted: None,
            });
            fiber.cancel_scope.replace(Some(scope.clone()));
            scope
        })
    }

    /// Leaves a step to the host, if the scope is one of its. Returns whether it is.
    fn is_left_to_host(&self, step: ScopeStep, fiber: FiberId) -> bool {
        let Some(scope) = self.hosted else { return false };
        // A forked child has no fibers.
        let Some(host) = host() else { return true };
        // SAFETY: a scope stays on its thread, so the pointer is this host's. Closing is a scope's last step.
        unsafe { (host.scope)(scope, step, fiber.0) };
        true
    }

    /// Waits until the scope has no fibers. Panics only in a forked child, where they will never run.
    pub fn close(&self) {
        if self.is_left_to_host(ScopeStep::Close, self.owner) {
            return;
        }
        self.closing.set(true);
        while !self.fibers.borrow().is_empty() {
            assert!(on_fiber(), "a forked child cannot wait for its parent's fibers");
            park(None);
        }
        with_running(|fiber| {
            fiber.cancel_scope.replace(self.outer.clone());
            fiber.cancelled.set(self.cancelled_outside.get());
        });
    }

    pub fn add(&self, fiber: FiberId) {
        if self.is_left_to_host(ScopeStep::Add, fiber) {
            return;
        }
        scheduler::with(|own| own.exempt(fiber));
        self.fibers.borrow_mut().insert(fiber);
        if self.stopped.get() {
            cancel(fiber);
        }
    }

    /// Removes the calling fiber.
    ///
    /// # Safety
    ///
    /// The owner may then leave the scope. So the caller must end without using anything that it borrowed from the
    /// owner.
    pub unsafe fn leave(&self) {
        if self.is_left_to_host(ScopeStep::Leave, self.owner) {
            return;
        }
        let Some(id) = current_id() else { return };
        let mut fibers = self.fibers.borrow_mut();
        let was_member = fibers.remove(&id);
        if was_member && fibers.is_empty() && self.closing.get() {
            wake(self.owner);
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.get()
    }

    /// Marks the scope as stopped. Returns its fibers in reverse order, unless it was stopped already.
    fn stop(&self) -> Vec<FiberId> {
        if self.stopped.replace(true) { Vec::new() } else { self.fibers.borrow().iter().rev().copied().collect() }
    }

    pub fn cancel_fibers(&self) {
        cancel_all(self.stop());
        self.is_left_to_host(ScopeStep::CancelFibers, self.owner);
    }

    /// Cancels the scope's fibers, and its owner until that leaves the scope.
    pub fn cancel_with_owner(&self) {
        if self.is_left_to_host(ScopeStep::CancelWithOwner, self.owner) {
            return self.stopped.set(true);
        }
        cancel_all(interrupt(self.owner, Some(self)));
    }
}

/// Runs `f` out of reach of the caller's cancellation and deadline, to clean up. Both hold again afterwards.
///
/// A cancellation that comes meanwhile waits too, and does not reach the scopes that `f` opens. Nothing outside can end
/// a wait inside, so give `f` a [deadline](crate::with_deadline) of its own if it waits for a peer.
///
/// ```
/// # use tollfree_fiber as tollfree;
/// use std::time::{Duration, Instant};
///
/// tollfree::with_deadline(Instant::now(), || {
///     assert!(tollfree::shielded(|| tollfree::sleep(Duration::from_millis(1))).is_ok());
///     assert!(tollfree::sleep(Duration::from_millis(1)).is_err());
/// });
/// ```
pub fn shielded<T>(f: impl FnOnce() -> T) -> T {
    struct Close(Option<Rc<CancelScope>>);
    impl Drop for Close {
        fn drop(&mut self) {
            if let Some(shield) = &self.0 {
                shield.close();
            }
        }
    }
    let shield = Close(CancelScope::open_shield());
    let unlimited = || with_only_deadline(None, f);
    if shield.0.is_some() { unlimited() } else { with_watch(Watch::Off, unlimited).0 }
}
