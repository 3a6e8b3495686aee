//! Scopes: borrowing, and how errors, panics, cancellation and deadlines travel through them.

use std::cell::{Cell, RefCell};
use std::io::{self, Error, ErrorKind, Write};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use tollfree::sync::Mutex;
use tollfree::{Scope, scope, sequentially, sleep, yield_now};

use crate::support::*;

everywhere!(a_failure_ends_calls_in_flight_before_the_scope_returns);

fn fail<T>(text: &str) -> io::Result<T> {
    Err(Error::other(text))
}

/// Sleeps until it is cancelled, and then counts itself, but only after another turn.
fn linger(ended: &Cell<usize>) -> io::Result<()> {
    let outcome = sleep(FOR_EVER);
    yield_now();
    ended.set(ended.get() + 1);
    outcome
}

#[test]
fn fibers_borrow_and_have_ended_when_it_returns() {
    On::Uring.run(|| {
        let mut squares = [0; 100];
        let value = scope(|scope| {
            for (number, square) in squares.iter_mut().enumerate() {
                // Each hands its work to another, which outlives both it and the body.
                scope.spawn(move || scope.spawn(move || sleep(SHORT_WAIT).map(|()| *square = number * number)))?;
            }
            Ok("the body's")
        });
        assert_eq!(value.unwrap(), "the body's");
        assert_eq!(squares, std::array::from_fn(|number| number * number));
    });
}

fn a_failure_ends_calls_in_flight_before_the_scope_returns(on: On) {
    on.run(|| {
        let ((mut near, far), mut heard) = (tcp_pair(), None);
        let outcome = scope(|scope| {
            scope.spawn(|| read_byte(&far).inspect_err(|error| heard = error.raw_os_error()).map(drop))?;
            scope.spawn(|| sleep(SHORT_WAIT).and_then(|()| fail("the cause")))?;
            sleep(FOR_EVER)
        });
        assert_eq!((outcome.unwrap_err().to_string().as_str(), heard), ("the cause", Some(libc::ECANCELED)));
        // The owner is no longer cancelled, and no read is left to take this.
        near.write_all(&[7]).unwrap();
        assert_eq!(read_byte(&far).unwrap(), 7);
    });
}

#[test]
fn a_panic_anywhere_waits_for_the_rest_and_outranks_an_error() {
    On::Uring.run(|| {
        for in_body in [true, false] {
            let ended = Cell::new(0);
            let body = AssertUnwindSafe(|| {
                scope(|scope| {
                    scope.spawn(|| linger(&ended))?;
                    scope.spawn(|| fail("an error"))?;
                    scope.spawn(move || if in_body { Ok(()) } else { panic::resume_unwind(Box::new(5)) })?;
                    if in_body { panic::resume_unwind(Box::new(5)) } else { Ok(()) }
                })
            });
            assert_eq!(panic::catch_unwind(body).unwrap_err().downcast_ref(), Some(&5));
            assert_eq!(ended.get(), 1);
        }
    });
}

#[test]
fn an_error_whose_destructor_panics_cannot_end_it_early() {
    #[derive(Debug)]
    struct Bomb;
    impl std::fmt::Display for Bomb {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a bomb")
        }
    }
    impl std::error::Error for Bomb {}
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic::resume_unwind(Box::new(()));
        }
    }
    On::Uring.run(|| {
        let ended = Cell::new(0);
        let body = AssertUnwindSafe(|| {
            scope(|scope| {
                scope.spawn(|| fail("first"))?;
                scope.spawn(|| linger(&ended))?;
                sleep(FOR_EVER).map_err(|_| Error::other(Bomb))
            })
        });
        assert!(panic::catch_unwind(body).is_err());
        assert_eq!(ended.get(), 1);
    });
}

#[test]
fn cancelling_the_owner_reaches_any_depth_and_lasts() {
    fn descend(levels: usize, ended: &Cell<usize>) -> io::Result<()> {
        scope(|scope| scope.spawn(|| if levels == 0 { linger(ended) } else { descend(levels - 1, ended) }))
    }
    On::Uring.run(|| {
        let owner = spawn(|| {
            let ended = Cell::new(0);
            (errno(descend(2000, &ended)), ended.get(), errno(sleep(FOR_EVER)), errno(descend(1, &ended)))
        });
        (0..2100).for_each(|_| yield_now());
        owner.cancel();
        let cancelled = Some(libc::ECANCELED);
        assert_eq!(owner.join().unwrap(), (cancelled, 1, cancelled, cancelled));
    });
}

#[test]
fn fibers_are_cancelled_while_the_body_is_in_a_wait_that_is_not() {
    On::Uring.run(|| {
        let owner = spawn(|| {
            let lock = Mutex::new(());
            scope(|scope| {
                scope.spawn(|| (lock.lock(), sleep(FOR_EVER)).1)?;
                yield_now();
                drop(lock.lock());
                Ok(())
            })
        });
        pause();
        owner.cancel();
        assert_eq!(errno(owner.join().unwrap()), Some(libc::ECANCELED));
    });
}

#[test]
fn a_failure_stays_inside_its_scope_and_reaches_those_within() {
    On::Uring.run(|| {
        let ended = Cell::new(0);
        let outcome = scope(|outer| {
            outer.spawn(|| linger(&ended))?;
            assert!(scope(|inner| inner.spawn(|| fail("inner"))).is_err());
            pause();
            assert_eq!(ended.get(), 0);

            outer.spawn(|| fail("outer"))?;
            assert_eq!(errno(scope(|inner| inner.spawn(|| linger(&ended)))), Some(libc::ECANCELED));
            assert_eq!(errno(sleep(FOR_EVER)), Some(libc::ECANCELED));
            outer.spawn(|| linger(&ended))
        });
        assert_eq!((outcome.unwrap_err().to_string().as_str(), ended.get()), ("outer", 3));
        pause();
    });
}

#[test]
fn a_cancellation_that_comes_after_a_failure_is_not_lost() {
    On::Uring.run(|| {
        let lock = Rc::new(Mutex::new(()));
        let (held, theirs) = (lock.lock(), lock.clone());
        let owner = spawn(move || {
            let failed = scope(|scope| scope.spawn(|| fail("first")).map(|()| drop(theirs.lock())));
            (failed.is_err(), errno(sleep(FOR_EVER)))
        });
        pause();
        owner.cancel();
        drop(held);
        assert_eq!(owner.join().unwrap(), (true, Some(libc::ECANCELED)));
    });
}

#[test]
fn the_winner_of_a_race_cancels_the_rest_without_failing_it() {
    fn race<'scope>(scope: &'scope Scope<'scope, '_>, ended: &'scope Cell<usize>) -> io::Result<()> {
        scope.spawn(|| sleep(SHORT_WAIT).map(|()| scope.cancel()))?;
        scope.spawn(|| linger(ended))?;
        sleep(2 * SHORT_WAIT)?;
        scope.spawn(|| linger(ended))
    }
    On::Uring.run(|| {
        let ended = Cell::new(0);
        scope(|scope| race(scope, &ended)).unwrap();
        sequentially(|| scope(|scope| race(scope, &ended))).unwrap();
        assert_eq!(ended.get(), 4);
    });
}

#[test]
fn work_that_runs_in_place_is_cancelled_and_limited_as_a_fiber_would_be() {
    On::Uring.run(|| {
        let run = || {
            let ended = Cell::new(0);
            scope(|scope| {
                within(std::time::Duration::ZERO, || scope.spawn(|| sleep(SHORT_WAIT / 10).map(|()| ended.set(10))))?;
                sleep(SHORT_WAIT)?;
                scope.spawn(|| {
                    scope.spawn(|| {
                        scope.cancel();
                        linger(&ended)
                    })?;
                    linger(&ended)
                })?;
                sleep(SHORT_WAIT)
            })
            .map(|()| ended.get())
        };
        assert_eq!(sequentially(run).unwrap(), 12);
    });
}

#[test]
fn the_callers_deadline_holds_for_the_fibers() {
    let outcome = On::Uring.run(|| within(SHORT_WAIT, || scope(|scope| scope.spawn(|| sleep(FOR_EVER)))));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_destructor_can_run_one_while_unwinding() {
    struct Tidy(Rc<Cell<bool>>);
    impl Drop for Tidy {
        fn drop(&mut self) {
            scope(|scope| scope.spawn(|| sleep(SHORT_WAIT).map(|()| self.0.set(true)))).unwrap();
        }
    }
    On::Uring.run(|| {
        let done = Rc::new(Cell::new(false));
        let tidy = Tidy(done.clone());
        let unwinder = spawn(move || {
            let _tidy = tidy;
            panic::resume_unwind(Box::new(()))
        });
        assert!(unwinder.join().is_err() && done.get());
    });
}

#[test]
fn off_a_fiber_only_the_sequential_mode_can_spawn() {
    let order = RefCell::new(String::new());
    let write = |letter| sleep(SHORT_WAIT / 10).map(|()| order.borrow_mut().push(letter));
    let run = || scope(|scope| scope.spawn(|| write('a')).and_then(|()| write('b')));
    sequentially(run).unwrap();
    assert!(run().unwrap_err().to_string().contains("inside Group::run"));
    assert_eq!(order.take(), "ab");
}
