//! The ring and the sleep protocol under loom, which tries every interleaving and permitted stale load.

#![allow(unsafe_code)] // loom's cell checks each access that is made through it.

use std::prelude::rust_2024::*;
use std::vec;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Notify};
use loom::thread;

use crate::ring::{CAPACITY, Consumer, Control, Producer, Span};
use crate::sleep::{self, Notified, SleepToken, Sleeper, Tokens};

/// The model moves half a ring at a time, so two cells stand for the buffer.
const HALF: usize = CAPACITY / 2;
const SEALED: u32 = 1;

#[derive(Default)]
struct Ring {
    control: Control,
    sleeper: Sleeper,
    halves: [UnsafeCell<u8>; 2],
}

impl Ring {
    fn cell(&self, span: Span) -> &UnsafeCell<u8> {
        &self.halves[span.offset() / HALF]
    }

    fn push(&self, producer: &mut Producer, value: u8) -> bool {
        let room = producer.room(&self.control, HALF).unwrap();
        room.size() == HALF && {
            // SAFETY: loom fails the test if this races.
            self.cell(room).with_mut(|cell| unsafe { *cell = value });
            producer.publish(&self.control, HALF, 0, 0)
        }
    }

    fn pop(&self, consumer: &mut Consumer) -> Option<u8> {
        let unread = consumer.unread(&self.control, self.control.state()).unwrap();
        (unread.size() > 0).then(|| {
            // SAFETY: loom fails the test if this races.
            let value = self.cell(unread).with(|cell| unsafe { *cell });
            consumer.consume(&self.control, HALF);
            value
        })
    }
}

#[test]
fn bytes_arrive_in_order_across_wraps_and_rewinds() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let far = ring.clone();
        let writer = thread::spawn(move || {
            let mut producer = Producer::default();
            (1..=3).filter(|&value| far.push(&mut producer, value)).collect::<Vec<u8>>()
        });
        let mut consumer = Consumer::default();
        let mut received: Vec<u8> = (0..2).filter_map(|_| ring.pop(&mut consumer)).collect();
        let sent = writer.join().unwrap();
        received.extend(std::iter::from_fn(|| ring.pop(&mut consumer)));
        assert!(sent.len() >= 2);
        assert_eq!(received, sent);
    });
}

#[test]
fn a_seal_divides_the_published_bytes_from_the_refused() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let far = ring.clone();
        let writer = thread::spawn(move || {
            let mut producer = Producer::default();
            (1..=2).filter(|&value| far.push(&mut producer, value)).collect::<Vec<u8>>()
        });
        ring.control.raise(SEALED);
        let mut consumer = Consumer::default();
        let received: Vec<u8> = std::iter::from_fn(|| ring.pop(&mut consumer)).collect();
        assert_eq!(received, writer.join().unwrap());
    });
}

/// Takes one value from each ring, sleeping when there is none. A lost wake-up is a deadlock, which loom reports.
fn gather(rings: &[Ring], doorbell: &Notify, mut token: impl FnMut() -> SleepToken) -> usize {
    let mut consumers = vec![Consumer::default(); rings.len()];
    let mut found = 0;
    while found < rings.len() {
        let token = token();
        rings.iter().for_each(|ring| ring.sleeper.announce(token));
        sleep::fence();
        match rings.iter().zip(&mut consumers).filter_map(|(ring, consumer)| ring.pop(consumer)).count() {
            0 => doorbell.wait(),
            count => found += count,
        }
        rings.iter().for_each(|ring| _ = ring.sleeper.retract(token));
    }
    found
}

fn scatter_and_gather<const RINGS: usize>(token: fn(&Tokens) -> SleepToken) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let shared = Arc::new((std::array::from_fn::<_, RINGS, _>(|_| Ring::default()), Notify::new()));
        let far = shared.clone();
        let writer = thread::spawn(move || {
            let notified = Notified::default();
            for ring in &far.0 {
                assert!(ring.push(&mut Producer::default(), 1));
                if let Some(token) = ring.sleeper.claim().filter(|&token| !notified.contains(7, token)) {
                    far.1.notify();
                    notified.insert(7, token);
                }
            }
        });
        let tokens = Tokens::default();
        assert_eq!(gather(&shared.0, &shared.1, || token(&tokens)), RINGS);
        writer.join().unwrap();
    });
}

#[test]
fn a_sleeper_never_misses_a_write() {
    scatter_and_gather::<1>(Tokens::fresh);
    scatter_and_gather::<1>(|_| SleepToken::ALWAYS);
}

#[test]
fn one_wake_up_for_each_sleep_is_enough_for_all_its_rings() {
    scatter_and_gather::<2>(Tokens::fresh);
}

/// Each thread stands for a waiter that has other rings too. So only a claim of its own token, or of `ALWAYS`, which no
/// earlier wake-up can stand in for, is sure to reach it.
#[test]
fn two_sleepers_on_one_word_are_both_woken() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (ring, tokens) = (Arc::new(Ring::default()), Tokens::default());
        // The second sleeps twice, as after a time-out. Its retracting must leave the first one's announcement.
        let sleepers = [(tokens.fresh(), false), (tokens.fresh(), true)].map(|(token, sleeps_twice)| {
            let ring = ring.clone();
            thread::spawn(move || {
                if sleeps_twice {
                    ring.sleeper.announce(token);
                    ring.sleeper.retract(token);
                }
                ring.sleeper.announce(token);
                sleep::fence();
                (ring.control.state().tail() == 0).then_some(token)
            })
        });
        assert!(ring.push(&mut Producer::default(), 1));
        let claimed = ring.sleeper.claim();
        for token in sleepers.into_iter().filter_map(|sleeper| sleeper.join().unwrap()) {
            assert!(claimed == Some(token) || claimed == Some(SleepToken::ALWAYS), "{token:?} sleeps on: {claimed:?}");
        }
    });
}
