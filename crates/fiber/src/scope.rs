//! Scopes: fibers that borrow from their caller, and end before it goes on.

#![allow(unsafe_code)] // Fibers that borrow.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::cancel_scope::CancelScope;
use crate::deadline::{deadline, interrupted, with_only_deadline, with_timeout};
use crate::failures::{Failures, from_panic, is_effect};
use crate::host::caller_id;
use crate::interrupt::is_cancellation;
use crate::join::{id_of, not_a_fiber, spawn_unchecked};
use crate::local::drop_locals;
use crate::park::{park, wake};
use crate::sequential::is_sequential;

/// Starts fibers that may borrow whatever outlives the call of [`scope`].
///
/// They cannot borrow from inside it:
///
/// ```compile_fail,E0373
/// # use tollfree_fiber as tollfree;
/// tollfree::scope(|scope| {
///     let short_lived = 1;
///     scope.spawn(|| Ok(println!("{short_lived}")))
/// });
/// ```
///
/// It cannot be kept:
///
/// ```compile_fail
/// # use tollfree_fiber as tollfree;
/// let kept = tollfree::scope(|scope| Ok(scope));
/// ```
///
/// And it stays on its client:
///
/// ```compile_fail,E0277
/// # use tollfree_fiber as tollfree;
/// tollfree::scope(|scope| std::thread::scope(|threads| Ok(drop(threads.spawn(|| scope.cancel())))));
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    /// `None` off a fiber.
    cancel_scope: Option<Rc<CancelScope>>,
    deadline: Option<Instant>,
    failures: RefCell<Failures>,
    /// [`Self::cancel`] was called.
    is_cancelled: Cell<bool>,
    has_failed: Cell<bool>,
    /// Under [`supervise`], what is told of a fiber's failure.
    on_failure: Option<&'scope (dyn Fn(io::Error) + 'env)>,
    /// How many of its fibers have yet to end.
    living: Cell<usize>,
    is_draining: Cell<bool>,
    /// A cancel scope for each piece of work that the sequential mode is running on its caller.
    in_place: RefCell<Vec<Rc<CancelScope>>>,
    /// Both lifetimes are invariant, or a fiber could be given a shorter one.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Calls `body`, and returns once it and every fiber that was [spawned](Scope::spawn) in the scope have ended.
///
/// When one of them returns an error or panics, the rest are cancelled, and `body` too until it returns. The first
/// panic then continues in the caller, or else the first error is returned. Cancelling the caller cancels them all, and
/// its deadline holds for them. Nothing cuts the wait for them short.
pub fn scope<'env, T>(body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> io::Result<T>) -> io::Result<T> {
    run_scope(None, body)
}

/// Like [`scope`], but the fibers fail alone, as the connections of a server should.
///
/// A fiber that returns an error calls `on_failure` with it, and the others carry on. So does one that panics, with an
/// error that has the panic's text. If `body` fails, all are still cancelled. A cancellation is not reported.
pub fn supervise<'env, T>(
    on_failure: impl Fn(io::Error) + 'env,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> io::Result<T>,
) -> io::Result<T> {
    run_scope(Some(Box::new(on_failure)), body)
}

fn run_scope<'env, T>(
    on_failure: Option<Box<dyn Fn(io::Error) + 'env>>,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> io::Result<T>,
) -> io::Result<T> {
    let scope = Scope {
        on_failure: on_failure.as_deref(),
        living: Cell::new(0),
        is_draining: Cell::new(false),
        cancel_scope: CancelScope::open(),
        deadline: deadline(),
        failures: RefCell::default(),
        is_cancelled: Cell::new(false),
        has_failed: Cell::new(false),
        in_place: RefCell::default(),
        lifetimes: PhantomData,
    };
    let value = scope.note(panic::catch_unwind(AssertUnwindSafe(|| body(&scope))));
    if let Some(cancel_scope) = &scope.cancel_scope {
        cancel_scope.close();
    }
    scope.failures.take().report()?;
    Ok(value.expect("the body's failure would have been reported"))
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a fiber on the caller's client. It hands results back through what it borrows.
    ///
    /// Under [`sequentially`](crate::sequentially) it calls `work` at once instead.
    ///
    /// # Errors
    ///
    /// If the caller is not a fiber, or there is no room for a stack.
    #[track_caller]
    pub fn spawn(&'scope self, work: impl FnOnce() -> io::Result<()> + 'scope) -> io::Result<()> {
        if is_sequential() {
            self.run_in_place(work);
            return Ok(());
        }
        let cancel_scope = match &self.cancel_scope {
            Some(cancel_scope) if caller_id().is_some() => &**cancel_scope,
            _ => return Err(not_a_fiber()),
        };
        let body = move || {
            self.run(work);
            drop_locals();
            self.living.set(self.living.get() - 1);
            if self.living.get() == 0 && self.is_draining.get() {
                wake(cancel_scope.owner);
            }
            // SAFETY: this is the last thing that the fiber does.
            unsafe { cancel_scope.leave() };
        };
        // SAFETY: `scope` neither returns nor unwinds before `CancelScope::close`, which waits until this fiber has
        // left. By then `work` has been consumed, and the fiber ends without another switch. There is no handle to
        // forget. In a forked child `close` panics instead, but there the fiber never runs.
        let fiber = unsafe { spawn_unchecked(body) }?;
        self.living.set(self.living.get() + 1);
        cancel_scope.add(id_of(&fiber).expect("the fiber has yet to run"));
        Ok(())
    }

    /// Cancels the scope's fibers, present and future, but not its body. From now on it is no failure if one of them
    /// returns `ECANCELED`, or the error of a wait whose producer has failed.
    pub fn cancel(&self) {
        self.is_cancelled.set(true);
        if let Some(cancel_scope) = &self.cancel_scope {
            cancel_scope.cancel_fibers();
        }
        self.in_place.borrow().iter().for_each(|own_scope| own_scope.cancel_with_owner());
    }

    /// Gives the scope's fibers this long to end, and then [cancels](Self::cancel) the rest. Returns their number.
    ///
    /// The caller's own cancellation or deadline ends the wait early.
    ///
    /// # Panics
    ///
    /// If the caller is not the scope's body.
    #[track_caller]
    pub fn drain(&self, time: Duration) -> usize {
        let is_body = self.cancel_scope.as_ref().is_none_or(|scope| caller_id().is_none_or(|id| id == scope.owner));
        assert!(is_body, "only the body of a scope can drain it");
        self.is_draining.set(true);
        with_timeout(time, || {
            while self.living.get() > 0 && interrupted().is_ok() {
                park(deadline());
            }
        });
        self.is_draining.set(false);
        self.cancel();
        self.living.get()
    }

    /// Runs `work` on the caller, which can be cancelled meanwhile as a fiber of the scope could.
    fn run_in_place(&self, work: impl FnOnce() -> io::Result<()>) {
        let Some(own_scope) = CancelScope::open() else { return self.run(work) };
        if self.cancel_scope.as_deref().is_some_and(CancelScope::is_stopped) {
            own_scope.cancel_with_owner();
        }
        self.in_place.borrow_mut().push(own_scope.clone());
        self.run(work);
        self.in_place.borrow_mut().retain(|other| !Rc::ptr_eq(&own_scope, other));
        own_scope.close();
    }

    fn run(&self, work: impl FnOnce() -> io::Result<()>) {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| with_only_deadline(self.deadline, work)));
        match (outcome, self.on_failure) {
            (Ok(Err(error)), _) if self.is_cancelled.get() && is_effect(&error) => {}
            (outcome, None) => _ = self.note(outcome),
            // A panic in the report is the scope's own.
            (outcome, Some(on_failure)) => {
                _ = self.note(panic::catch_unwind(AssertUnwindSafe(|| {
                    match outcome.unwrap_or_else(|panic| Err(from_panic(&*panic))) {
                        Err(error) if !is_cancellation(&error) => on_failure(error),
                        _ => {}
                    }
                    Ok(())
                })))
            }
        }
    }

    fn note<T>(&self, outcome: thread::Result<io::Result<T>>) -> Option<T> {
        let value = self.failures.borrow_mut().note(outcome);
        if value.is_none() && !self.has_failed.get() {
            self.has_failed.set(true);
            if let Some(cancel_scope) = &self.cancel_scope {
                cancel_scope.cancel_with_owner();
            }
        }
        value
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
