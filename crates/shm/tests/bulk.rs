//! Streaming copies, and choosing when to make them.

#![allow(unsafe_code)] // The copy takes raw pointers.

use proptest::prelude::*;
use tollfree_shm::bulk::{Chooser, LONG, Stores};

/// How many of 640 copies stream, when each kind takes this long.
fn streamed(chooser: &mut Chooser, cached: u64, streaming: u64) -> usize {
    let mut copy = || {
        let stores = chooser.choose();
        chooser.learn(stores, LONG, if stores == Stores::Cached { cached } else { streaming });
        stores
    };
    (0..640).filter(|_| copy() == Stores::Streaming).count()
}

#[test]
fn the_choice_follows_the_reader_as_it_moves_away_and_back() {
    let mut chooser = Chooser::default();
    assert_eq!(streamed(&mut chooser, 600, 1000), 10, "only the trials");
    assert!(streamed(&mut chooser, 3000, 1000) > 600);
    assert!(streamed(&mut chooser, 600, 1000) < 80);
}

#[test]
fn a_narrow_win_or_one_slow_copy_does_not_start_streaming() {
    let mut chooser = Chooser::default();
    assert_eq!(streamed(&mut chooser, 1200, 1000), 10);
    chooser.learn(Stores::Cached, LONG, u64::MAX);
    assert_eq!(chooser.choose(), Stores::Cached);
}

proptest! {
    #[test]
    fn a_streaming_copy_writes_its_bytes_and_no_others(from in 0..130_usize, to in 0..130_usize, size in 0..700_usize) {
        let source: Vec<u8> = (0..1000).map(|index| (index % 251 + 1) as u8).collect();
        let (mut target, mut expected) = (vec![0; 1000], vec![0; 1000]);
        expected[to..to + size].copy_from_slice(&source[from..from + size]);
        // SAFETY: both stretches lie within their own vectors.
        assert!(unsafe { Stores::Streaming.copy(source[from..].as_ptr(), target[to..].as_mut_ptr(), size) });
        prop_assert_eq!(target, expected);
    }
}
