//! The posted receives and the seqlock under loom, which tries every interleaving and permitted stale load.

#![allow(unsafe_code)] // loom's cell checks each access that is made through it.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::thread;

use crate::posted::{DestinationId, PIECE, PostedReceives, Route};
use crate::seqlock;

/// Two pieces race with a post and its closing. Each must be in the destination exactly if the run says so.
#[test]
fn a_closed_post_tells_exactly_which_pieces_were_redirected() {
    loom::model(|| {
        let shared = Arc::new((Box::<PostedReceives>::default(), [UnsafeCell::new(false), UnsafeCell::new(false)]));
        let far = shared.clone();
        let sender = thread::spawn(move || {
            [0, 1].map(|index| match far.0.route(index * PIECE..2 * PIECE, 7) {
                Route::Default(_) => false,
                Route::Posted(claim) => {
                    // SAFETY: loom fails the test if this races.
                    far.1[claim.distance / PIECE].with_mut(|cell| unsafe { *cell = true });
                    claim.commit();
                    true
                }
            })
        });
        let (posted, destination) = &*shared;
        posted.post(0, 0..2 * PIECE, DestinationId { region: 1, key: 1 });
        while posted.close(0).is_some() {
            thread::yield_now();
        }
        let run = posted.run(0).unwrap_or_default();
        // SAFETY: loom fails the test if this races.
        let landed = [0, 1].map(|index| destination[index].with(|cell| unsafe { *cell }));
        assert_eq!(landed, [0, PIECE].map(|offset| run.contains(&offset)));
        assert_eq!(landed, sender.join().unwrap());
    });
}

/// A link's writer publishes two short records, while its reader takes the first from the copy beside the tail.
#[test]
fn a_reader_never_accepts_a_copy_that_the_next_record_has_torn() {
    loom::model(|| {
        let shared = Arc::new([(); 4].map(|()| AtomicU32::new(0)));
        let far = shared.clone();
        let writer = thread::spawn(move || {
            let [tail, stamp, data @ ..] = &*far;
            for record in [1, 2] {
                seqlock::write(
                    || stamp.store(record, Relaxed),
                    || data.iter().for_each(|word| word.store(record, Relaxed)),
                );
                tail.store(record, Release);
            }
        });
        let [tail, stamp, data @ ..] = &*shared;
        if tail.load(Acquire) != 0 {
            let copy = seqlock::read(|| stamp.load(Relaxed) == 1, || data.each_ref().map(|word| word.load(Relaxed)));
            assert!(copy.is_none_or(|copy| copy == [1, 1]), "{copy:?}");
        }
        writer.join().unwrap();
    });
}
