//! Wait modes, and the batching that they are for.

use std::cell::Cell;
use std::io::{Read, Write};
use std::os::unix::net;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use tollfree::net::UnixStream;
use tollfree::{Calls, Group, Pool, Wait};

use crate::support::*;

everywhere!(
    an_endless_time_out_neither_spins_nor_holds_a_wake_from_another_thread,
    every_mode_carries_a_crowd,
    a_fixed_mode_gives_up_on_a_full_batch_and_never_holds_a_timer
);

/// Has `pairs` of fibers each send a byte back and forth.
fn converse(pairs: usize, rounds: u8) {
    join_all(spawn_many(pairs, |_| {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        spawn(move || {
            while let Ok(byte) = read_byte(&far) {
                far.write_all(&[byte + 1]).unwrap();
            }
        });
        move || {
            for round in 0..rounds {
                near.write_all(&[round]).unwrap();
                assert_eq!(read_byte(&near).unwrap(), round + 1);
            }
        }
    }));
}

fn every_mode_carries_a_crowd(on: On) {
    let brief = Duration::from_micros(500);
    for wait in [Wait::adaptive(), Wait::none(), Wait::any(), Wait::some(16, brief), Wait::all(brief)] {
        let group = Group::new().wait(wait);
        let counters = group.counters();
        on.run_group(group, |_| converse(50, 10));
        assert_eq!(counters.calls(), 50 * (4 * 10 + 1));
    }
}

#[test]
fn calls_enter_the_kernel_together() {
    if needs_io_uring() {
        let group = Group::new();
        let counters = group.counters();
        On::Uring.run_group(group, |_| converse(100, 50));
        assert!(counters.crossings() * 8 < counters.calls(), "{counters:?}");
    }
}

/// Four fibers read, and a thread answers them one by one. Returns how many answers the first to run could see.
fn answers_at_the_first_wake(on: On, group: Group) -> usize {
    let (readers, peers): (Vec<_>, Vec<_>) = (0..4).map(|_| net::UnixStream::pair().unwrap()).unzip();
    let sent = std::sync::Arc::new(std::sync::Mutex::new(0));
    let main = |_| {
        let first = Rc::new(Cell::new(None));
        let fibers = spawn_many(4, |number| {
            let (first, sent) = (first.clone(), sent.clone());
            let socket = UnixStream::from(readers[number].try_clone().unwrap());
            move || {
                read_byte(socket).unwrap();
                first.set(first.get().or(Some(*sent.lock().unwrap())));
            }
        });
        thread::scope(|scope| {
            scope.spawn(|| {
                for mut peer in &peers {
                    thread::sleep(SHORT_WAIT);
                    *sent.lock().unwrap() += 1;
                    peer.write_all(&[0]).unwrap();
                }
            });
            join_all(fibers);
        });
        first.get().unwrap()
    };
    on.run_group(group, main)[0]
}

#[test]
fn a_fixed_mode_waits_for_its_count() {
    for on in [On::Uring, On::Polled, On::Epoll] {
        assert!(answers_at_the_first_wake(on, Group::new().wait(Wait::some(3, FOR_EVER))) >= 3, "{on:?}");
        assert_eq!(answers_at_the_first_wake(on, Group::new().wait(Wait::all(FOR_EVER))), 4, "{on:?}");
    }
}

#[test]
fn a_fixed_mode_waits_for_its_count_of_workers() {
    let group = Group::new().pool(Calls::BLOCKING, Pool::threads(4).wait(Wait::all(FOR_EVER)));
    On::Uring.run_group(group, |_| {
        let start = Instant::now();
        let sleeper = |number| move || tollfree::blocking(|| thread::sleep(SHORT_WAIT * 10 * (number as u32 + 1)));
        let first = spawn_many(3, sleeper).remove(0);
        first.join().unwrap();
        assert!(start.elapsed() >= SHORT_WAIT * 30);
    });
}

fn a_fixed_mode_gives_up_on_a_full_batch_and_never_holds_a_timer(on: On) {
    for (timeout, timer_only) in [(SHORT_WAIT, false), (FOR_EVER, true)] {
        on.run_group(Group::new().wait(Wait::all(timeout)), |_| {
            let (near, far) = UnixStream::pair().unwrap();
            let near = Rc::new(near);
            let silent = spawn_many(2, |_| {
                let near = near.clone();
                move || (&*near).read(&mut [0]).unwrap()
            });
            pause();
            if !timer_only {
                converse(1, 2);
            }
            drop(far);
            assert_eq!(join_all(silent), [0, 0]);
        });
    }
}

#[test]
fn the_first_pool_to_be_satisfied_ends_the_wait() {
    for on in [On::Uring, On::Epoll] {
        let group = Group::new().wait(Wait::all(FOR_EVER)).pool(Calls::BLOCKING, Pool::threads(1).wait(Wait::any()));
        on.run_group(group, |_| {
            let (sockets, peers): (Vec<_>, Vec<_>) = (0..3).map(|_| UnixStream::pair().unwrap()).unzip();
            sockets.into_iter().for_each(|socket| drop(spawn(move || read_byte(socket))));
            tollfree::blocking(|| thread::sleep(SHORT_WAIT));
            drop(peers);
        });
    }
}

fn an_endless_time_out_neither_spins_nor_holds_a_wake_from_another_thread(on: On) {
    let group = Group::new().wait(Wait::all(Duration::MAX));
    let counters = group.counters();
    on.run_group(group, |_| {
        let (sockets, _peers): (Vec<_>, Vec<_>) = (0..4).map(|_| UnixStream::pair().unwrap()).unzip();
        sockets.into_iter().for_each(|socket| drop(spawn(move || read_byte(socket))));
        let ((sender, receiver), start) = (tollfree::sync::channel(1), Instant::now());
        thread::spawn(move || sender.send(tollfree::sleep(10 * SHORT_WAIT).is_ok()));
        assert!(receiver.recv().unwrap());
        assert!(u128::from(counters.crossings()) < 50 + start.elapsed().as_millis(), "{counters:?}");
    });
}

#[test]
fn a_group_applies_the_spin_setting_before_its_first_wait() {
    passes_in_own_process(&[("TOLLFREE_SPIN", "off")], || {
        assert!(!On::Uring.run(|| tollfree_observe::own::switches().may_spin()));
    });
}
