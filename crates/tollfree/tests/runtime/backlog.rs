//! A fiber whose calls never have to wait still gives way to its siblings, its deadline and its cancellation.

use std::cell::Cell;
use std::io::{self, ErrorKind, Write};
use std::rc::Rc;
use std::time::Instant;

use tollfree::sync::{Barrier, Counter, Flag, Mutex, RwLock, Semaphore, channel};
use tollfree::{with_deadline, yield_now};

use crate::support::*;

everywhere!(siblings_keep_their_timers_and_sockets);

type Step = Box<dyn FnMut() -> io::Result<()>>;

/// Calls that can fail, and that always find what they want.
fn fallible_steps() -> Vec<Step> {
    let ((to_fill, to_receive), (to_send, to_drain)) = (channel(1), channel(1));
    let (permits, counter) = (Semaphore::new(1), Counter::new());
    vec![
        Box::new(move || {
            _ = to_fill.try_send(());
            to_receive.recv()
        }),
        Box::new(move || {
            _ = to_drain.try_recv();
            Ok(to_send.send(())?)
        }),
        Box::new(move || permits.acquire().map(|()| permits.release())),
        Box::new(move || counter.wait(0)),
    ]
}

fn infallible_steps() -> Vec<Step> {
    let (mutex, lock, flag, barrier) = (Mutex::new(()), RwLock::new(()), Flag::new(), Barrier::new(1));
    flag.set(()).unwrap();
    vec![
        Box::new(move || {
            drop(mutex.lock());
            Ok(())
        }),
        Box::new(move || {
            drop(lock.read());
            Ok(())
        }),
        Box::new(move || flag.wait().copied()),
        Box::new(move || barrier.wait()),
    ]
}

fn until_it_fails(mut step: Step) -> Option<i32> {
    std::iter::repeat_with(&mut step).find_map(errno)
}

fn siblings_keep_their_timers_and_sockets(on: On) {
    on.run(|| {
        for mut step in fallible_steps().into_iter().chain(infallible_steps()) {
            let ((mut near, far), done) = (tcp_pair(), Rc::new(Cell::new(false)));
            let sibling = spawn({
                let done = done.clone();
                move || {
                    pause();
                    near.write_all(b"x").unwrap();
                    done.set(true);
                }
            });
            while !done.get() {
                step().unwrap();
            }
            sibling.join().unwrap();
            assert_eq!(read_byte(&far).unwrap(), b'x');
        }
    });
}

#[test]
fn an_endless_backlog_ends_at_the_deadline() {
    let check = || {
        for time in [SHORT_WAIT, std::time::Duration::ZERO] {
            for step in fallible_steps() {
                assert_eq!(within(time, || until_it_fails(step)), Some(libc::ETIMEDOUT));
            }
            // The same deadline, set anew around each call.
            for mut step in fallible_steps() {
                let at = Instant::now() + time;
                assert_eq!(until_it_fails(Box::new(move || with_deadline(at, &mut step))), Some(libc::ETIMEDOUT));
            }
        }
    };
    On::Uring.run(check);
    watched(check);
}

#[test]
fn an_endless_backlog_ends_at_a_cancellation() {
    On::Uring.run(|| {
        for step in fallible_steps() {
            let busy = spawn(move || until_it_fails(step));
            yield_now();
            busy.cancel();
            assert_eq!(busy.join().unwrap(), Some(libc::ECANCELED));
        }
    });
}

#[test]
fn a_deadline_of_now_delivers_all_that_has_arrived() {
    let check = || {
        let channels = [channel(1000), channel(1000)];
        let fill = || channels.iter().for_each(|(sender, _)| (0..1000).for_each(|value| sender.send(value).unwrap()));
        fill();
        let drained =
            with_deadline(Instant::now(), || channels.each_ref().map(|(_, receiver)| receiver.iter().count()));
        assert_eq!(drained, [1000, 1000]);
        fill();
        let poll = || with_deadline(Instant::now(), || channels[0].1.recv());
        assert!((0..1000).all(|value| poll().unwrap() == value));
        assert_eq!(poll().unwrap_err().kind(), ErrorKind::TimedOut);
    };
    On::Uring.run(check);
    watched(check);
}

#[test]
fn a_deadline_that_passes_leaves_a_long_backlog_in_its_channel() {
    On::Uring.run(|| {
        let (sender, receiver) = channel(1000);
        // On a crowded machine the deadline can pass before the first value is taken, which is the other case.
        let taken = std::iter::repeat_with(|| {
            while receiver.try_recv().is_ok() {}
            (0..1000).for_each(|value| sender.send(value).unwrap());
            let at = Instant::now() + SHORT_WAIT;
            with_deadline(at, || {
                receiver.recv().unwrap();
                std::thread::sleep(at.checked_duration_since(Instant::now())?);
                Some(1 + receiver.iter().count())
            })
        })
        .find_map(|taken| taken);
        assert_eq!((taken, receiver.recv().unwrap()), (Some(9), 9));
    });
}
