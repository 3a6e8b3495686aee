//! The board under loom, which tries every interleaving and permitted stale load.

#![allow(unsafe_code)] // loom's cell checks each access that is made through it.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use crate::board::{Board, PIECE, Route, Target};

/// Two pieces race with a post and its closing. Each must be in the destination exactly if the run says so.
#[test]
fn a_closed_post_tells_exactly_which_pieces_were_redirected() {
    loom::model(|| {
        let shared = Arc::new((Box::<Board>::default(), [UnsafeCell::new(false), UnsafeCell::new(false)]));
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
        let (board, destination) = &*shared;
        board.pin(0, 0..2 * PIECE, Target { region: 1, ticket: 1 });
        while board.close(0).is_some() {
            thread::yield_now();
        }
        let run = board.run(0).unwrap_or_default();
        // SAFETY: loom fails the test if this races.
        let landed = [0, 1].map(|index| destination[index].with(|cell| unsafe { *cell }));
        assert_eq!(landed, [0, PIECE].map(|offset| run.contains(&offset)));
        assert_eq!(landed, sender.join().unwrap());
    });
}
