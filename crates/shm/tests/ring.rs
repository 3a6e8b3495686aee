//! The ring against a queue, and against a peer that writes garbage.

#![allow(unsafe_code)] // It overwrites the shared words, as a peer could.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tollfree_shm::ring::REWIND_INTERVAL;
use tollfree_shm::ring::{CAPACITY, Consumer, Control, Producer, Span};

fn places(span: Span) -> impl Iterator<Item = usize> {
    span.pieces().flat_map(|(offset, size)| offset..offset + size)
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![1..100usize, 1..3 * REWIND_INTERVAL, 1..2 * CAPACITY]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn it_behaves_like_a_bounded_queue(steps in prop::collection::vec((any::<bool>(), sizes()), 1..40)) {
        let (control, mut producer, mut consumer) = (Control::default(), Producer::default(), Consumer::default());
        let (mut buffer, mut queue, mut next) = (vec![0u32; CAPACITY], VecDeque::new(), 0);
        for (write, size) in steps {
            if write {
                let room = producer.room(&control, size).unwrap();
                prop_assert_eq!(room.size(), size.min(CAPACITY - queue.len()));
                for place in places(room) {
                    next += 1;
                    buffer[place] = next;
                    queue.push_back(next);
                }
                prop_assert!(producer.publish(&control, room.size(), 0, 0));
            } else {
                let unread = consumer.unread(&control, control.state()).unwrap();
                prop_assert_eq!(unread.size(), queue.len());
                let taken = unread.take(size);
                prop_assert!(places(taken).map(|place| buffer[place]).eq(queue.drain(..taken.size())));
                consumer.consume(&control, taken.size());
            }
        }
    }

    #[test]
    fn no_garbage_leads_outside_the_buffer(
        words in prop::collection::vec(prop_oneof![any::<u32>(), 0..2 * CAPACITY as u32], size_of::<Control>() / 4),
        size in sizes(),
    ) {
        let (mut control, mut producer) = (Control::default(), Producer::default());
        let room = producer.room(&control, CAPACITY).unwrap();
        prop_assert!(producer.publish(&control, room.size(), 0, 0));
        // SAFETY: `words` is as long as a `Control`, which is valid with any bits.
        unsafe { (&raw mut control).cast::<u32>().copy_from(words.as_ptr(), words.len()) };
        let spans = [producer.room(&control, size), Consumer::default().unread(&control, control.state())];
        prop_assert!(spans.into_iter().flatten().flat_map(Span::pieces).all(|(at, size)| at + size <= CAPACITY));
    }
}

#[test]
fn small_messages_stay_in_the_first_page() {
    for size in [1, 64, 100, 1500] {
        let (control, mut producer, mut consumer) = (Control::default(), Producer::default(), Consumer::default());
        for _ in 0..10_000 {
            let room = producer.room(&control, size).unwrap();
            assert!(room.offset() + size <= REWIND_INTERVAL);
            assert!(producer.publish(&control, size, 0, 0));
            assert_eq!(consumer.unread(&control, control.state()), Ok(room));
            consumer.consume(&control, size);
        }
    }
}

#[test]
fn positions_wrap_at_four_gibibytes() {
    let (control, mut producer, mut consumer) = (Control::default(), Producer::default(), Consumer::default());
    for _ in 0..50_000 {
        let room = producer.room(&control, 100_003).unwrap();
        assert!(producer.publish(&control, room.size(), 0, 0));
        assert_eq!(consumer.unread(&control, control.state()).map(Span::size), Ok(100_003));
        consumer.consume(&control, 100_003);
    }
}
