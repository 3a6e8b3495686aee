//! A stopped end holds nobody up, and the stream carries on when it continues.

use crate::peer::Kind;
use crate::scene::{BOTH, CLIENT, SERVER, Scene, for_each, pairs};
use crate::script::Script;
use crate::support::eventually;

fn assert_outlasts_a_stop(scene: &mut Scene, end: usize) {
    scene.ends[end].stop();
    scene.catch_up(1 - end);
    let [stopped, other] = scene.split(end);
    (0..5).for_each(|_| other.must("send"));
    other.block_in("receive");
    stopped.resume();
    stopped.must("send");
    assert_eq!(other.outcome(), "ok");
    scene.assert_carries_on();
}

#[test]
fn the_handshake_finishes_after_a_stop_at_each_step() {
    for_each(pairs(Script::each_step(Kind::Launched), BOTH), |transport, (script, end)| {
        let mut scene = script.play(transport);
        assert_outlasts_a_stop(&mut scene, end);
        scene.promote();
        scene.assert_nothing_is_left();
    });
}

#[test]
fn the_kernel_carries_the_stream_for_a_peer_that_stalls_within_a_step() {
    for_each(Script::each_step_with_a_mock(), |transport, script| {
        let mut scene = script.play(transport);
        assert_outlasts_a_stop(&mut scene, SERVER);
        assert_eq!(scene.ends[CLIENT].counters().by_ring(), 0);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_long_write_survives_stops_of_either_end() {
    // More than the kernel and the ring hold together, so the first stop is certain to come in mid-write.
    const SIZE: u64 = 64 << 20;
    for_each(BOTH, |transport, end| {
        let mut scene = Scene::promoted(transport);
        let (goal, before) = (scene.ends[CLIENT].sent() + SIZE, scene.ends[CLIENT].counters().by_ring());
        scene.ends[CLIENT].block_in(&format!("send {SIZE}"));
        scene.ends[end].stop();
        assert!(scene.ends[CLIENT].sent() < goal);
        scene.ends[SERVER].process.tell(&format!("receive {SIZE}"));
        loop {
            scene.ends[1 - end].await_state('S');
            let received = scene.ends[SERVER].received();
            scene.ends[end].resume();
            if received == goal {
                break;
            }
            eventually("more bytes arrive", || scene.ends[SERVER].received() > received);
            scene.ends[end].stop();
        }
        assert_eq!(scene.ends.each_mut().map(|peer| peer.outcome()), ["ok"; 2]);
        assert!(scene.ends[CLIENT].counters().by_ring() > before);
        scene.promote();
        scene.assert_nothing_is_left();
    });
}
