//! Flags, counters and barriers, and the sequential mode.

use std::cell::RefCell;
use std::io::{self, Error, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use tollfree::sync::{Barrier, Counter, Flag};
use tollfree::{Chunks, Group, Schedule, parallel_for, scope, sequentially, yield_now};

use crate::support::*;

#[track_caller]
fn assert_fails<T>(outcome: io::Result<T>, kind: ErrorKind, cause: &str) {
    let error = outcome.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn a_flag_carries_its_first_value_to_fibers_and_threads() {
    let flag = Flag::new();
    thread::scope(|threads| {
        let waiter = threads.spawn(|| *flag.wait().unwrap());
        let seen = On::Uring.run_group(Group::new().clients(2), |client| {
            if client == 0 {
                pause();
                flag.set("first").unwrap();
                assert_fails(flag.set("second"), ErrorKind::AlreadyExists, "set already");
            }
            *flag.wait().unwrap()
        });
        assert_eq!((waiter.join().unwrap(), &seen[..]), ("first", &["first"; 2][..]));
    });
}

#[test]
fn a_counter_lets_through_only_the_waits_that_it_has_reached() {
    On::Uring.run(|| {
        let (counter, passed) = (&Counter::new(), &RefCell::new(Vec::new()));
        scope(|scope| {
            for value in [5, 2, 0, u64::MAX, 3] {
                scope.spawn(move || counter.wait(value).map(|()| passed.borrow_mut().push(value)))?;
            }
            for (amount, expected) in [(0, &[0][..]), (1, &[]), (3, &[2, 3]), (1, &[5]), (u64::MAX - 5, &[u64::MAX])] {
                counter.add(amount)?;
                yield_now();
                assert_eq!(passed.take(), expected);
            }
            Ok(())
        })
        .unwrap();
        assert_fails(counter.add(1), ErrorKind::InvalidInput, "overflow");
    });
}

#[test]
fn a_wait_that_gives_up_leaves_a_flag_or_a_counter_usable() {
    let check = || {
        let (flag, counter) = (Flag::new(), Counter::new());
        assert_eq!(
            [errno(within(SHORT_WAIT, || flag.wait())), errno(within(SHORT_WAIT, || counter.wait(1)))],
            [Some(libc::ETIMEDOUT); 2]
        );
        flag.set(()).and(counter.add(1)).and(flag.wait()).and(counter.wait(1)).unwrap();
    };
    On::Uring.run(check);
    watched(check);
}

#[test]
fn a_waiter_whose_producer_has_failed_is_told_why() {
    type Producer = fn() -> io::Result<()>;
    let producers: [(Producer, &str); 3] = [
        (|| Err(Error::other("no paper")), "a producer has failed: no paper"),
        (|| panic::resume_unwind(Box::new(())), "a producer has panicked"),
        (|| Ok(()), "a producer has ended without setting its flag"),
    ];
    On::Uring.run(|| {
        for (producer, cause) in producers {
            let flags = Rc::new([Flag::<u8>::new(), Flag::new()]);
            let (for_relay, for_waiter) = (flags.clone(), flags.clone());
            spawn(move || for_relay[1].guard(|| for_relay[1].set(*for_relay[0].wait()?)));
            let waiter = spawn(move || for_waiter[1].wait().copied());
            yield_now();
            let _ = panic::catch_unwind(AssertUnwindSafe(|| flags[0].guard(producer)));
            assert_eq!(waiter.join().unwrap().unwrap_err().to_string(), cause);
            assert_fails(flags[0].set(1), ErrorKind::BrokenPipe, cause);
            assert_fails(flags[0].wait(), ErrorKind::BrokenPipe, cause);
        }
    });
}

#[test]
fn what_was_produced_before_a_failure_stays() {
    let (counter, flag) = (Counter::new(), Flag::new());
    let failure = || Err::<(), _>(Error::other("no ink"));
    counter.guard(|| counter.add(1)).unwrap();
    assert_fails(counter.guard(|| counter.add(1).and(failure())), ErrorKind::Other, "no ink");
    assert_fails(flag.guard(|| flag.set(4).and(failure())), ErrorKind::Other, "no ink");
    assert_fails(counter.add(1), ErrorKind::BrokenPipe, "no ink");
    assert_fails(watched(|| counter.wait(3)), ErrorKind::BrokenPipe, "no ink");
    assert_eq!(counter.wait(2).and(flag.wait()).unwrap(), &4);
}

#[test]
fn a_barrier_keeps_fibers_and_a_thread_in_step() {
    let (barrier, arrivals) = (Barrier::new(5), AtomicU64::new(0));
    let party = || {
        (1..=200).try_for_each(|round| {
            arrivals.fetch_add(1, Relaxed);
            barrier.wait().map(|()| assert!((round * 5..round * 5 + 5).contains(&arrivals.load(Relaxed))))
        })
    };
    thread::scope(|threads| {
        threads.spawn(|| party().unwrap());
        On::Uring.run_group(Group::new().clients(2), |_| scope(|scope| scope.spawn(party).and(party())).unwrap());
    });
    assert_eq!(arrivals.into_inner(), 1000);
}

#[test]
fn a_party_that_leaves_or_fails_breaks_the_barrier() {
    On::Uring.run(|| {
        for (leaves, cause) in [(true, "has left the barrier"), (false, "no legs")] {
            let barrier = Rc::new(Barrier::new(3));
            let theirs = barrier.clone();
            let other = spawn(move || theirs.wait());
            yield_now();
            if leaves {
                assert_eq!(errno(within(SHORT_WAIT, || barrier.wait())), Some(libc::ETIMEDOUT));
            } else {
                barrier.guard(|| Err::<(), _>(Error::other("no legs"))).unwrap_err();
            }
            assert_fails(other.join().unwrap(), ErrorKind::BrokenPipe, cause);
            assert_fails(barrier.wait(), ErrorKind::BrokenPipe, cause);
        }
    });
    assert!(panic::catch_unwind(|| Barrier::new(0)).is_err());
}

/// Folds numbers into a hash in an order that only a counter and flags impose.
fn ordered_hash() -> io::Result<u64> {
    let (turn, hash, parts) = (Counter::new(), AtomicU64::new(1), [const { Flag::new() }; 60]);
    parallel_for(&mut [(); 20], Chunks::Dynamic(1), |chunk, _| {
        scope(|scope| {
            let (turn, hash, parts) = (&turn, &hash, &parts);
            (chunk * 3..chunk * 3 + 3).try_for_each(|step| {
                scope.spawn(move || {
                    let earlier: u64 = if step == 0 { 0 } else { *parts[step / 2].wait()? };
                    parts[step].set(earlier * 3 + step as u64)?;
                    turn.wait(step as u64)?;
                    let before = hash.load(Relaxed);
                    yield_now();
                    hash.store(before.wrapping_mul(31) ^ earlier, Relaxed);
                    turn.add(1)
                })
            })
        })
    })?;
    Ok(hash.into_inner())
}

#[test]
fn every_schedule_gives_the_result_of_the_sequential_run() {
    let expected = sequentially(ordered_hash).unwrap();
    assert_eq!(On::Uring.run(|| sequentially(ordered_hash)).unwrap(), expected);
    for seed in 0..12 {
        let group = Group::new().clients(1 + seed as usize % 3).schedule(Schedule::random(seed));
        assert!(On::Uring.run_group(group, |_| ordered_hash().unwrap()).iter().all(|&hash| hash == expected));
    }
}

#[test]
fn a_barrier_that_a_cancellation_breaks_is_not_reported_as_the_cause() {
    fn stuck(dismiss: bool) -> io::Result<()> {
        let barrier = Barrier::new(3);
        scope(|scope| {
            (0..2).try_for_each(|_| scope.spawn(|| barrier.wait()))?;
            yield_now();
            if dismiss {
                scope.cancel();
            }
            Ok(())
        })
    }
    On::Uring.run(|| {
        stuck(true).unwrap();
        let owner = spawn(|| stuck(false));
        pause();
        owner.cancel();
        assert_eq!(owner.join().unwrap().unwrap_err().raw_os_error(), Some(libc::ECANCELED));
    });
}

#[test]
fn the_sequential_mode_reports_a_wait_that_would_block_and_its_place() {
    On::Uring.run(|| {
        let line = line!() + 4;
        let backwards = || {
            let counter = Counter::new();
            scope(|scope| {
                scope.spawn(|| counter.wait(5))?;
                counter.add(5)
            })
        };
        let report = format!("reach 5, which is at 0, would block a sequential run, at {}:{line}:", file!());
        assert_fails(sequentially(backwards), ErrorKind::Deadlock, &report);
        assert_fails(sequentially(|| Flag::<()>::new().wait().copied()), ErrorKind::Deadlock, "a flag");
        assert_fails(sequentially(|| Barrier::new(3).wait()), ErrorKind::Deadlock, "2 more at a barrier");
        // The mode ends with its closure, and is not a sibling's.
        backwards().unwrap();
        sequentially(|| spawn(backwards).join()).unwrap().unwrap();
    });
}
