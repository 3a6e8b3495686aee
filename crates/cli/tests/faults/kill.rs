//! After a kill, the survivor gets every byte that was sent, and then what the kernel gives.

use crate::peer::Kind;
use crate::procfs;
use crate::scene::{BOTH, CLIENT, SERVER, Scene, for_each, pairs};
use crate::script::Script;
use crate::support::eventually;

/// Whether the survivor is already in a call when the other end dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Survivor {
    Idle,
    Reading,
}

const SURVIVORS: [Survivor; 2] = [Survivor::Idle, Survivor::Reading];

fn assert_survives(mut scene: Scene, victim: usize, state: Survivor) {
    let ending = if scene.unread(victim) > 0 { "ECONNRESET" } else { "end" };
    let [victim, survivor] = scene.split(victim);
    if state == Survivor::Reading {
        survivor.block_in("drain");
    }
    victim.kill();
    assert_eq!(if state == Survivor::Reading { survivor.outcome() } else { survivor.ask("drain") }, ending);
    assert_eq!(survivor.received(), victim.sent());
    assert_eq!(["drain", "flood"].map(|command| survivor.ask(command)), ["end", "EPIPE"]);
    scene.assert_nothing_is_left();
}

fn assert_survives_each_step(kind: Kind, state: Survivor) {
    for_each(pairs(Script::each_step(kind), BOTH), |transport, (script, victim)| {
        assert_survives(script.play(transport), victim, state);
    });
}

#[test]
fn the_kernel_gives_what_these_tests_expect() {
    assert_survives_each_step(Kind::Plain, Survivor::Idle);
}

#[test]
fn an_idle_end_survives_at_each_step_of_the_handshake() {
    assert_survives_each_step(Kind::Launched, Survivor::Idle);
}

#[test]
fn a_blocked_reader_survives_at_each_step_of_the_handshake() {
    assert_survives_each_step(Kind::Launched, Survivor::Reading);
}

#[test]
fn an_end_survives_a_peer_that_dies_within_a_step() {
    for_each(pairs(Script::each_step_with_a_mock(), SURVIVORS), |transport, (script, state)| {
        assert_survives(script.play(transport), SERVER, state);
    });
}

#[test]
fn nothing_is_left_when_both_ends_are_killed() {
    for_each(Script::each_step(Kind::Launched), |transport, script| {
        let mut scene = script.play(transport);
        for peer in &scene.ends {
            assert_eq!(procfs::shared_files(peer.pid()), [""; 0]);
            peer.kill();
        }
        scene.assert_nothing_is_left();
    });
}

/// Starts an endless write from one end, and lets the other read at least so many bytes of it. With none, it stays idle
/// and the write blocks.
fn start_flood(scene: &mut Scene, writer: usize, bytes: u64) {
    let [writer, reader] = scene.split(writer);
    let before = writer.counters().by_ring();
    writer.block_in("flood");
    if bytes > 0 {
        reader.process.tell("drain");
    }
    eventually("the flood is under way", || reader.received() >= bytes && writer.counters().by_ring() > before);
}

const PROGRESS: [u64; 3] = [0, 3 << 20, 20 << 20];

#[test]
fn every_byte_arrives_from_a_writer_killed_in_mid_write() {
    for_each(pairs(PROGRESS, BOTH), |transport, (bytes, end)| {
        let mut scene = Scene::promoted(transport);
        start_flood(&mut scene, end, bytes);
        let [writer, reader] = scene.split(end);
        let counted = writer.counters().total(|counts| counts.ring_out + counts.kernel_out);
        writer.kill();
        assert_eq!(if bytes > 0 { reader.outcome() } else { reader.ask("drain") }, "end");
        // The write that was cut short may have sent more.
        assert!(reader.received() >= writer.sent().max(counted), "{} bytes arrived", reader.received());
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_write_fails_when_its_reader_is_killed() {
    for_each(PROGRESS, |transport, bytes| {
        let mut scene = Scene::promoted(transport);
        start_flood(&mut scene, CLIENT, bytes);
        let [writer, reader] = &mut scene.ends;
        reader.kill();
        // In the kernel too, which it is depends on whether the reader had caught up.
        let error = writer.outcome();
        assert!(["ECONNRESET", "EPIPE"].contains(&&*error), "{error}");
        writer.assert_cannot_write();
        scene.assert_nothing_is_left();
    });
}
