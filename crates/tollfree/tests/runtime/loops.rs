//! Parallel loops across a group's clients.

use std::io::{self, Error, ErrorKind};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

use tollfree::sync::{Barrier, Counter, Flag, Mutex};
use tollfree::{Chunks, Group, parallel_for, sequentially, sleep};

use crate::support::*;

everywhere!(each_item_is_visited_once_while_every_client_runs_loops, a_failure_cancels_the_other_clients_waits);

const KINDS: [Chunks; 3] = [Chunks::Blocked, Chunks::Cyclic(3), Chunks::Dynamic(3)];

/// Runs `main` on client 1 of three. The others have no fibers of their own.
fn on_one_of_three<T: Send>(on: On, main: impl Fn() -> T + Sync) -> T {
    on.run_group(Group::new().clients(3), |client| (client == 1).then(&main)).remove(1).unwrap()
}

fn client() -> char {
    thread::current().name().unwrap().chars().last().unwrap()
}

/// The client that each of `count` items went to.
fn places(count: usize, chunks: Chunks) -> String {
    let mut places = vec!['?'; count];
    parallel_for(&mut places, chunks, |_, chunk| {
        chunk.fill(client());
        Ok(())
    })
    .unwrap();
    places.into_iter().collect()
}

/// Gives each of three clients one item.
fn each_client(body: impl Fn(usize) -> io::Result<()> + Sync) -> io::Result<()> {
    parallel_for(&mut [(); 3], Chunks::Blocked, |client, _| body(client))
}

fn each_item_is_visited_once_while_every_client_runs_loops(on: On) {
    on.run_group(Group::new().clients(3), |_| {
        for (chunks, count) in KINDS.into_iter().flat_map(|chunks| [0, 1, 2, 3, 10, 1000].map(|it| (chunks, it))) {
            let mut items = vec![0; count];
            let add = |first, chunk: &mut [usize]| {
                chunk.iter_mut().zip(first..).for_each(|(item, index)| *item += index + 1);
                Ok(())
            };
            parallel_for(&mut items, chunks, add).unwrap();
            assert!(items.into_iter().eq(1..=count), "{chunks:?} of {count}");
        }
    });
}

#[test]
fn chunks_go_to_the_clients_that_their_kind_says_even_after_those_have_run_out_of_fibers() {
    on_one_of_three(On::Uring, || {
        pause();
        assert_eq!(places(8, Chunks::Blocked), "00011122");
        assert_eq!(places(2, Chunks::Blocked), "01");
        assert_eq!(places(9, Chunks::Cyclic(2)), "001122001");
        assert_eq!(places(9, Chunks::Dynamic(9)), "111111111");
        assert_eq!(sequentially(|| places(4, Chunks::Blocked)), "1111");
        // None of these can end until three clients have taken one each.
        let meeting = Barrier::new(3);
        parallel_for(&mut [(); 3], Chunks::Dynamic(1), |_, _| meeting.wait()).unwrap();
    });
}

#[test]
fn a_client_that_is_stuck_holds_up_neither_dynamic_chunks_nor_a_deadline() {
    let ((release, released), stuck) = (mpsc::channel(), Flag::new());
    let released = std::sync::Mutex::new(released);
    On::Uring.run_group(Group::new().clients(2), |client| {
        if client == 1 {
            stuck.set(()).unwrap();
            return released.lock().unwrap().recv().unwrap();
        }
        stuck.wait().unwrap();
        assert_eq!(places(6, Chunks::Dynamic(1)), "000000");
        let blocked = within(SHORT_WAIT, || parallel_for(&mut [(); 2], Chunks::Blocked, |_, _| Ok(())));
        assert_eq!(blocked.unwrap_err().kind(), ErrorKind::TimedOut);
        release.send(()).unwrap();
    });
}

fn a_failure_cancels_the_other_clients_waits(on: On) {
    on_one_of_three(on, || {
        let ((_near, far), waiting, ended) = (tcp_pair(), Counter::new(), AtomicUsize::new(0));
        let outcome = each_client(|client| {
            if client == 2 {
                return waiting.wait(2).and(Err(Error::other("the cause")));
            }
            waiting.add(1)?;
            read_byte(&far).inspect_err(|_| _ = ended.fetch_add(1, SeqCst)).map(drop)
        });
        assert_eq!((outcome.unwrap_err().to_string().as_str(), ended.into_inner()), ("the cause", 2));
        pause();
    });
}

#[test]
fn a_panic_continues_in_the_caller_and_no_more_chunks_begin() {
    on_one_of_three(On::Uring, || {
        for chunks in [Chunks::Cyclic(1), Chunks::Dynamic(1)] {
            let body = |index, _: &mut [()]| if index == 50 { panic::resume_unwind(Box::new(index)) } else { Ok(()) };
            let endless = AssertUnwindSafe(|| parallel_for(&mut [(); usize::MAX], chunks, body));
            assert_eq!(panic::catch_unwind(endless).unwrap_err().downcast_ref(), Some(&50_usize));
        }
    });
}

#[test]
fn the_cause_is_reported_even_if_its_effect_comes_first() {
    on_one_of_three(On::Uring, || {
        let flag = Flag::<()>::new();
        let outcome = each_client(|client| match client {
            // Only the waiter's failure ends this sleep.
            0 => flag.guard(|| Err(Error::other("the cause"))).inspect_err(|_| _ = sleep(FOR_EVER)),
            _ => flag.wait().copied(),
        });
        assert_eq!(outcome.unwrap_err().to_string(), "the cause");
    });
}

#[test]
fn the_callers_cancellation_and_deadline_reach_every_client() {
    on_one_of_three(On::Uring, || {
        assert_eq!(errno(within(SHORT_WAIT, || each_client(|_| sleep(FOR_EVER)))), Some(libc::ETIMEDOUT));
        let begun = Arc::new(Counter::new());
        let theirs = begun.clone();
        let caller = spawn(move || {
            let nested = each_client(|_| each_client(|_| theirs.add(1).and_then(|()| sleep(FOR_EVER))));
            [nested, each_client(|_| unreachable!())].map(errno)
        });
        begun.wait(9).unwrap();
        caller.cancel();
        assert_eq!(caller.join().unwrap(), [Some(libc::ECANCELED); 2]);

        let busy = spawn(|| parallel_for(&mut [(); usize::MAX], Chunks::Dynamic(1), |_, _| Ok(())));
        pause();
        busy.cancel();
        assert_eq!(errno(busy.join().unwrap()), Some(libc::ECANCELED));
    });
}

#[test]
fn a_fiber_that_a_chunk_leaves_behind_keeps_the_whole_group() {
    let seen = Arc::new(Mutex::new(String::new()));
    on_one_of_three(On::Uring, || {
        let leave_behind = |_, _: &mut [()]| {
            let seen = seen.clone();
            tollfree::spawn(move || sleep(SHORT_WAIT).map(|()| *seen.lock() = places(3, Chunks::Blocked))).map(drop)
        };
        parallel_for(&mut [()], Chunks::Blocked, leave_behind).unwrap();
    });
    assert_eq!(*seen.lock(), "012");
}

#[test]
fn off_a_fiber_the_chunks_run_in_order_and_a_size_of_zero_is_refused() {
    let begun = Mutex::new(Vec::new());
    let note = |first, chunk: &mut [()]| {
        begun.lock().push((first, chunk.len()));
        Ok(())
    };
    KINDS.into_iter().for_each(|chunks| parallel_for(&mut [(); 4], chunks, note).unwrap());
    for chunks in [Chunks::Cyclic(0), Chunks::Dynamic(0)] {
        assert!(parallel_for(&mut [], chunks, note).unwrap_err().to_string().contains("size of 0"));
    }
    assert_eq!(*begun.lock(), [(0, 4), (0, 3), (3, 1), (0, 3), (3, 1)]);
}

#[test]
fn a_child_that_is_forked_in_a_chunk_runs_no_other() {
    passes_in_own_process(&[], || {
        let (visits, note) = io::pipe().unwrap();
        let visit = |first: usize, _: &mut [()]| {
            rustix::io::write(&note, &[b'0' + first as u8])?;
            if first == 0 {
                // SAFETY: the child only returns, and so ends.
                assert!(unsafe { libc::fork() } >= 0);
            }
            Ok(())
        };
        On::Uring.run(|| parallel_for(&mut [(); 4], Chunks::Dynamic(1), visit).unwrap());
        drop(note);
        assert_eq!(io::read_to_string(visits).unwrap(), "0123");
    });
}
