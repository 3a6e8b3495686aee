//! Scopes whose fibers fail alone, draining, and permits.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tollfree::sync::{Flag, Permit, Semaphore};
use tollfree::{is_cancellation, sleep, supervise, with_timeout, yield_now};

use crate::support::*;

#[test]
fn errors_and_panics_are_reported_and_the_rest_carry_on() {
    On::Uring.run(|| {
        let (reports, go, survived) = (RefCell::new(Vec::new()), Flag::new(), Cell::new(false));
        let report = |error: io::Error| reports.borrow_mut().push(error.to_string());
        let value = supervise(report, |scope| {
            scope.spawn(|| go.wait().map(|()| survived.set(true)))?;
            scope.spawn(|| Err(io::Error::other("a reset")))?;
            scope.spawn(|| panic!("a bug"))?;
            while reports.borrow().len() < 2 {
                sleep(SHORT_WAIT)?;
            }
            go.set(()).map(|()| 7)
        });
        assert_eq!((value.unwrap(), survived.get()), (7, true));
        assert_eq!(*reports.borrow(), ["a reset", "a fiber has panicked: a bug"]);
    });
}

#[test]
fn the_bodys_failure_cancels_the_fibers_without_a_report() {
    On::Uring.run(|| {
        let outcome = supervise(
            |error| panic!("{error}"),
            |scope| scope.spawn(|| sleep(FOR_EVER)).and(Err::<(), _>(io::Error::other("the listener"))),
        );
        assert_eq!(outcome.unwrap_err().to_string(), "the listener");
    });
}

#[test]
fn draining_ends_with_the_last_fiber_or_cancels_those_that_are_left() {
    On::Uring.run(|| {
        let drain = |sleeps: &[Duration], limit| {
            tollfree::scope(|scope| {
                sleeps
                    .iter()
                    .try_for_each(|&time| scope.spawn(move || if time.is_zero() { Ok(()) } else { sleep(time) }))?;
                yield_now();
                Ok(scope.drain(limit))
            })
        };
        assert_eq!(drain(&[SHORT_WAIT, SHORT_WAIT], FOR_EVER).unwrap(), 0);
        assert_eq!(drain(&[FOR_EVER, Duration::ZERO, FOR_EVER], SHORT_WAIT).unwrap(), 2);
        assert_eq!(drain(&[], Duration::MAX).unwrap(), 0);
    });
}

#[test]
fn a_permit_goes_back_when_it_is_dropped_even_by_a_panic() {
    On::Uring.run(|| {
        let places = Rc::new(Semaphore::new(1));
        let permit = Permit::acquire(places.clone()).unwrap();
        assert!(Permit::try_acquire(&*places).is_none());
        let late = with_timeout(SHORT_WAIT, || Permit::acquire(&*places)).unwrap_err();
        assert!(late.kind() == io::ErrorKind::TimedOut && !is_cancellation(&late));
        assert!(spawn(move || panic!("under {permit:?}")).join().is_err());
        let held = with_timeout(Duration::MAX, || Permit::acquire(&*places)).unwrap();
        assert!(!places.try_acquire(), "{held:?}");
    });
}
