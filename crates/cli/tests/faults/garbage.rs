//! A peer that fills the shared header with garbage gets its connection reset, and does no other harm.

use tollfree_observe::Reason;

use crate::peer::Peer;
use crate::procfs;
use crate::scene::{Scene, for_each, pairs};
use crate::support::eventually;

/// The end that corrupts the header, and its command.
const CORRUPTIONS: [(usize, &str); 8] = [
    (0, "corrupt repeated 0"),
    (1, "corrupt repeated 255"),
    (0, "corrupt repeated 1"),
    (1, "corrupt random 1"),
    (0, "corrupt random 2"),
    (1, "corrupt random 3"),
    (0, "corrupt small 4"),
    (1, "corrupt small 5"),
];

/// What the corrupter does next. Garbage alone wakes nobody.
#[derive(Clone, Copy, Debug)]
enum NextAction {
    Ring,
    Write,
    Die,
}

fn assert_reset(survivor: &mut Peer, ending: &str) {
    assert_eq!(ending, "ECONNRESET");
    survivor.assert_reason(Reason::Garbled);
    assert_eq!(survivor.ask("drain"), "end");
    survivor.assert_cannot_write();
}

fn assert_a_sleeper_is_reset(prepare: impl Fn(&mut Peer)) {
    for_each(
        pairs(CORRUPTIONS, [NextAction::Ring, NextAction::Write, NextAction::Die]),
        |transport, ((end, corrupt), next_action)| {
            let mut scene = Scene::promoted(transport);
            let [corrupter, survivor] = scene.split(end);
            prepare(survivor);
            survivor.block_in("drain");
            corrupter.must(corrupt);
            match next_action {
                NextAction::Ring => corrupter.must("send_wake_up"),
                NextAction::Write => assert_ne!(corrupter.ask("send"), "ok"),
                NextAction::Die => corrupter.kill(),
            }
            let ending = survivor.outcome();
            assert_reset(survivor, &ending);
            scene.assert_nothing_is_left();
        },
    );
}

#[test]
fn an_end_that_is_blocked_in_read_is_reset() {
    assert_a_sleeper_is_reset(|_| {});
}

#[test]
fn an_end_that_is_blocked_in_epoll_is_reset() {
    assert_a_sleeper_is_reset(|survivor| survivor.must("use_epoll"));
}

#[test]
fn an_end_that_is_blocked_in_poll_is_reset() {
    assert_a_sleeper_is_reset(|survivor| survivor.must("use_poll"));
}

/// One wrong word may pass for the truth, and then garbles only the stream. It must still end.
#[test]
fn an_end_outlives_any_one_wrong_word() {
    for_each([()], |transport, ()| {
        let (mut scene, mut noticed) = (Scene::promoted(transport), 0);
        for seed in 0..100 {
            println!("seed {seed}");
            scene.ends.iter_mut().for_each(|peer| peer.must("send"));
            let [corrupter, survivor] = scene.split(seed % 2);
            corrupter.must(&format!("tamper {seed}"));
            survivor.must("try_calls");
            noticed += survivor.counters().connections(Some(Reason::Garbled));
            corrupter.must("close");
            let ending = survivor.ask("discard");
            assert!(["end", "ECONNRESET"].contains(&&*ending), "{ending}");
            scene.assert_nothing_is_left();
            scene.connect();
            scene.promote();
        }
        assert!(noticed > 0, "no word that matters was ever hit");
    });
}

/// A write on a Unix socket gives `EPIPE`, and leaves the reset for a read.
fn assert_a_writer_is_reset(survivor: &mut Peer) {
    let error = survivor.outcome();
    let ending = if error == "EPIPE" { survivor.ask("drain") } else { error };
    assert_reset(survivor, &ending);
}

#[test]
fn an_end_that_writes_next_is_reset() {
    for_each(CORRUPTIONS, |transport, (end, corrupt)| {
        let mut scene = Scene::promoted(transport);
        let [corrupter, survivor] = scene.split(end);
        corrupter.must(corrupt);
        survivor.process.tell("send");
        assert_a_writer_is_reset(survivor);
        scene.assert_nothing_is_left();
    });
}

/// The corrupter corrupts the header during an endless write, then finds its own garbage, and keeps its socket open.
fn assert_a_long_write_is_reset(prepare: impl Fn(&mut Peer, &Peer)) {
    for_each(CORRUPTIONS, |transport, (end, corrupt)| {
        let mut scene = Scene::promoted(transport);
        let [corrupter, survivor] = scene.split(end);
        survivor.process.tell("flood");
        prepare(corrupter, survivor);
        corrupter.must(corrupt);
        assert_eq!(corrupter.ask("drain"), "ECONNRESET");
        assert_a_writer_is_reset(survivor);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn an_end_that_is_blocked_in_write_is_reset() {
    assert_a_long_write_is_reset(|_, survivor| {
        eventually("the write sleeps in the kernel", || procfs::sleeps_in_send(survivor.pid()));
    });
}

#[test]
fn an_end_in_mid_write_is_reset() {
    assert_a_long_write_is_reset(|corrupter, _| corrupter.must("receive 3000000"));
}
