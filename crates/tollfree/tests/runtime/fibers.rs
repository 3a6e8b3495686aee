//! Spawning, joining, yielding, sleeping and deadlines.

use std::backtrace::Backtrace;
use std::cell::RefCell;
use std::hint::black_box;
use std::io::Write;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tollfree::{Group, sleep, with_deadline, yield_now};

use crate::support::*;

everywhere!(sleepers_wake_in_order_and_never_early, the_earliest_deadline_holds_and_ends_with_its_scope);

#[test]
fn fibers_take_turns_in_order() {
    let order = On::Uring.run(|| {
        let order = Rc::new(RefCell::new(Vec::new()));
        join_all(spawn_many(3, |number| {
            let order = order.clone();
            move || {
                for _ in 0..3 {
                    order.borrow_mut().push(number);
                    yield_now();
                }
            }
        }));
        order.take()
    });
    assert_eq!(order, [0, 1, 2, 0, 1, 2, 0, 1, 2]);
}

fn sleepers_wake_in_order_and_never_early(on: On) {
    on.run(|| {
        let (start, woken) = (Instant::now() + SHORT_WAIT, Rc::new(RefCell::new(Vec::new())));
        join_all(spawn_many(50, |number| {
            let (at, woken) = (start + Duration::from_micros(number as u64 * 37 % 50 * 300), woken.clone());
            move || {
                let was_ahead = Instant::now() + SHORT_WAIT / 2 < start;
                assert_eq!(errno(with_deadline(at, || sleep(FOR_EVER))), Some(libc::ETIMEDOUT));
                assert!(Instant::now() >= at);
                woken.borrow_mut().extend(was_ahead.then_some(at));
            }
        }));
        assert!(woken.borrow().is_sorted());
        for time in [0, 50, 1500].map(Duration::from_micros) {
            let start = Instant::now();
            sleep(time).unwrap();
            assert!(start.elapsed() >= time);
        }
    });
}

fn check_deadlines() {
    let (mut near, far) = tcp_pair();
    let timed_out = Some(libc::ETIMEDOUT);
    assert_eq!(errno(within(SHORT_WAIT, || within(FOR_EVER, || read_byte(&far)))), timed_out);
    assert_eq!(errno(within(FOR_EVER, || within(SHORT_WAIT, || sleep(Duration::MAX)))), timed_out);
    // A deadline that has passed stops even a call that would not wait.
    assert_eq!(errno(within(Duration::ZERO, || near.write(&[1]))), timed_out);
    // One that was never reached leaves a timer behind, which must not end a later wait.
    let _ = within(SHORT_WAIT, || sleep(Duration::ZERO));
    let start = Instant::now();
    sleep(3 * SHORT_WAIT).unwrap();
    assert!(start.elapsed() >= 3 * SHORT_WAIT);
    near.write_all(&[2]).unwrap();
    assert_eq!(read_byte(&far).unwrap(), 2);
}

fn the_earliest_deadline_holds_and_ends_with_its_scope(on: On) {
    on.run(check_deadlines);
}

#[test]
fn deadlines_hold_on_a_plain_thread() {
    watched(check_deadlines);
}

#[test]
fn cancellation_lasts_and_does_not_pass_to_the_next_fiber() {
    On::Uring.run(|| {
        let early = spawn(|| [errno(sleep(FOR_EVER)), errno(sleep(Duration::ZERO))]);
        early.cancel();
        assert_eq!(early.join().unwrap(), [Some(libc::ECANCELED); 2]);

        let ended = spawn(|| ());
        yield_now();
        let successor = spawn(|| sleep(SHORT_WAIT).is_ok());
        ended.cancel();
        assert!(successor.join().unwrap());
    });
}

#[test]
fn a_group_waits_for_detached_fibers() {
    let (sender, receiver) = std::sync::mpsc::channel();
    On::Uring.run(|| {
        let sender = sender.clone();
        spawn(move || sender.send(sleep(SHORT_WAIT).is_ok()));
    });
    assert_eq!(receiver.try_recv(), Ok(true));
}

#[test]
fn spawning_off_a_fiber_says_what_to_do() {
    assert!(tollfree::spawn(|| ()).unwrap_err().to_string().contains("inside Group::run"));
}

#[test]
fn large_closures_and_results_are_carried() {
    let block = [3u8; 4000];
    assert_eq!(On::Uring.run(|| spawn(move || block).join().unwrap()), block);
}

#[test]
fn a_stack_has_the_size_that_was_asked_for() {
    let fill = || black_box(&mut [1u8; 3 << 20]).len();
    assert_eq!(On::Uring.run_group(Group::new().stack_size(4 << 20), |_| spawn(fill).join().unwrap()), [3 << 20]);
}

#[test]
fn a_backtrace_shows_the_fibers_own_frames() {
    #[inline(never)]
    fn deep_in_a_fiber() -> String {
        yield_now();
        black_box(Backtrace::force_capture()).to_string()
    }
    let trace = On::Uring.run(|| spawn(deep_in_a_fiber).join().unwrap());
    assert!(trace.contains("deep_in_a_fiber"), "{trace}");
}

#[test]
fn a_destructor_can_join_while_unwinding() {
    struct Joins(Option<tollfree::JoinHandle<u8>>);
    impl Drop for Joins {
        fn drop(&mut self) {
            assert_eq!(self.0.take().unwrap().join().unwrap(), 6);
        }
    }
    On::Uring.run(|| {
        let (mut near, far) = tcp_pair();
        let unwinder = spawn(|| {
            let _joins = Joins(Some(spawn(move || read_byte(far).unwrap())));
            panic!("unwinding")
        });
        // The reader must park as usual, although its thread is panicking.
        pause();
        near.write_all(&[6]).unwrap();
        assert!(unwinder.join().is_err());
    });
}

#[test]
fn a_group_inside_a_fiber_does_not_stop_its_siblings() {
    On::Uring.run(|| {
        let (sender, receiver) = tollfree::sync::channel(1);
        spawn(move || sender.send(1).unwrap());
        // SAFETY: no thread-local is used.
        assert_eq!(unsafe { Group::new().run(|_| receiver.recv().unwrap()) }.unwrap(), [1]);
    });
}
