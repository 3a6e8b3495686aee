//! Locks and channels, between fibers, clients and plain threads.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use tollfree::sync::{Condvar, Mutex, RwLock, Semaphore, channel};
use tollfree::{Group, yield_now};

use crate::support::*;

everywhere!(
    a_mutex_excludes_across_switches,
    a_channel_delivers_each_value_once_and_in_order,
    a_condition_variable_passes_a_turn_around
);

const PARTIES: usize = 10;

/// Runs `party` with each number below [`PARTIES`]: on four fibers in each of two clients, and on two threads.
fn mixed<T: Send + 'static>(on: On, party: impl Fn(usize) -> T + Send + Sync + 'static) -> Vec<T> {
    let party = Arc::new(party);
    let numbered = |number| {
        let party = party.clone();
        move || party(number)
    };
    let threads = [8, 9].map(|number| thread::spawn(numbered(number)));
    let fibers =
        on.run_group(Group::new().clients(2), |client| join_all(spawn_many(4, |at| numbered(client * 4 + at))));
    watched(|| fibers.into_iter().flatten().chain(threads.map(|thread| thread.join().unwrap())).collect())
}

fn a_mutex_excludes_across_switches(on: On) {
    let total = Mutex::new(0);
    let seen = mixed(on, move |_| {
        let add = |_| {
            let mut total = total.lock();
            let before = *total;
            yield_now();
            *total = before + 1;
            *total
        };
        (0..50).map(add).max()
    });
    assert_eq!(seen.into_iter().max(), Some(Some(PARTIES * 50)));
}

fn a_channel_delivers_each_value_once_and_in_order(on: On) {
    const EACH: usize = 300;
    let (sender, receiver) = channel(3);
    let received = mixed(on, move |party| {
        if party % 2 == 0 {
            (0..EACH).for_each(|number| sender.send((party, number)).unwrap());
            return Vec::new();
        }
        (0..EACH).map(|_| receiver.recv().unwrap()).collect()
    });
    for (values, party) in received.iter().flat_map(|values| (0..PARTIES).map(move |party| (values, party))) {
        assert!(values.iter().filter(|value| value.0 == party).is_sorted());
    }
    let mut all = received.concat();
    all.sort();
    assert!(all.into_iter().eq((0..PARTIES).step_by(2).flat_map(|party| (0..EACH).map(move |number| (party, number)))));
}

fn a_condition_variable_passes_a_turn_around(on: On) {
    let (turn, changed) = (Mutex::new(0), Condvar::new());
    let last = mixed(on, move |party| {
        let take_turn = |_| {
            let mut turn = changed.wait_while(turn.lock(), |turn| *turn % PARTIES != party).0;
            *turn += 1;
            changed.notify_all();
            *turn
        };
        (0..10).map(take_turn).max().unwrap()
    });
    assert_eq!(last, Vec::from_iter(91..=100));
}

#[test]
fn a_semaphore_admits_its_count() {
    let (permits, inside) = (Semaphore::new(3), AtomicUsize::new(0));
    let most = mixed(On::Uring, move |_| {
        permits.acquire().unwrap();
        let now = inside.fetch_add(1, Relaxed) + 1;
        pause();
        inside.fetch_sub(1, Relaxed);
        permits.release();
        now
    });
    assert_eq!(most.into_iter().max(), Some(3));
}

#[test]
fn readers_share_and_a_waiting_writer_holds_later_ones_back() {
    On::Uring.run(|| {
        let lock = Rc::new(RwLock::new(1));
        let (first, second) = (lock.read(), lock.read());
        let (for_writer, for_reader) = (lock.clone(), lock.clone());
        let writer = spawn(move || *for_writer.write() = 2);
        let late_reader = spawn(move || *for_reader.read());
        yield_now();
        assert!(lock.try_read().is_none() && lock.try_write().is_none());
        drop(first);
        yield_now();
        assert_eq!((*second, writer.is_finished()), (1, false));
        drop(second);
        assert_eq!(late_reader.join().unwrap(), 2);
    });
}

#[test]
fn a_lock_is_granted_in_order_even_to_the_cancelled() {
    On::Uring.run(|| {
        let order = Rc::new(Mutex::new(RefCell::new(Vec::new())));
        let held = order.lock();
        let fibers = spawn_many(5, |number| {
            let order = order.clone();
            move || order.lock().borrow_mut().push(number)
        });
        yield_now();
        fibers[2].cancel();
        yield_now();
        drop(held);
        assert_eq!(order.lock().take(), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_permit_that_races_a_cancellation_is_kept() {
    On::Uring.run(|| {
        let permits = Rc::new(Semaphore::new(0));
        let waiters = spawn_many(3, |_| {
            let permits = permits.clone();
            move || errno(permits.acquire())
        });
        yield_now();
        waiters[0].cancel();
        permits.release();
        waiters[1].cancel();
        yield_now();
        permits.release();
        assert_eq!(join_all(waiters), [None, Some(libc::ECANCELED), None]);
        assert!(!permits.try_acquire());
    });
}

#[test]
fn waits_that_time_out_lose_nothing() {
    let check = || {
        let (sender, receiver) = channel(1);
        assert_eq!(errno(within(SHORT_WAIT, || receiver.recv())), Some(libc::ETIMEDOUT));
        sender.send(1).unwrap();
        let unsent = within(SHORT_WAIT, || sender.send(2)).unwrap_err();
        assert_eq!((unsent.value, unsent.error.kind()), (2, ErrorKind::TimedOut));
        assert_eq!(receiver.recv().unwrap(), 1);

        let mutex = Mutex::new(());
        let (_guard, outcome) = within(SHORT_WAIT, || Condvar::new().wait_while(mutex.lock(), |()| true));
        assert_eq!((errno(outcome), mutex.try_lock().is_none()), (Some(libc::ETIMEDOUT), true));
    };
    On::Uring.run(check);
    watched(check);
}

#[test]
fn closing_one_end_of_a_channel_wakes_the_other() {
    On::Uring.run(|| {
        let (sender, receiver) = channel(1);
        let drain = spawn(move || (receiver.recv().unwrap(), receiver.recv().unwrap_err().kind()));
        sender.clone().send(1).unwrap();
        yield_now();
        drop(sender);
        assert_eq!(drain.join().unwrap(), (1, ErrorKind::BrokenPipe));

        let (sender, receiver) = channel(1);
        let fill = spawn(move || sender.send(1).and_then(|()| sender.send(2)).unwrap_err());
        yield_now();
        drop(receiver);
        let unsent = fill.join().unwrap();
        assert_eq!((unsent.value, unsent.error.kind()), (2, ErrorKind::BrokenPipe));
    });
}

#[test]
fn a_channel_can_be_polled_and_iterated() {
    let (sender, receiver) = channel(2);
    assert_eq!(receiver.try_recv().unwrap_err().kind(), ErrorKind::WouldBlock);
    let sent = [1, 2, 3].map(|value| sender.try_send(value).map_err(|unsent| (unsent.value, unsent.error.kind())));
    assert_eq!(sent, [Ok(()), Ok(()), Err((3, ErrorKind::WouldBlock))]);
    drop(sender);
    assert_eq!((receiver.try_recv().unwrap(), Vec::from_iter(receiver.iter())), (1, vec![2]));
    assert_eq!(receiver.try_recv().unwrap_err().kind(), ErrorKind::BrokenPipe);
}
