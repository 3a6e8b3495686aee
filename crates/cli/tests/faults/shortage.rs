//! Without descriptors or memory to spare, the kernel carries the stream.

use tollfree_observe::Reason;

use crate::peer::Kind;
use crate::procfs;
use crate::scene::{BOTH, CLIENT, SERVER, Scene, Transport, for_each, pairs};
use crate::script::Script;

/// After so many moves of the handshake, this end is next to listen, to connect or to accept.
const LISTENING: (usize, usize) = (0, CLIENT);
const CONNECTING: (usize, usize) = (1, SERVER);
const ACCEPTING: (usize, usize) = (2, CLIENT);

fn starved(transport: Transport, (moves, end): (usize, usize), limit: &str, reason: Reason) -> Scene {
    let mut scene = Script::handshake(moves).play(transport);
    scene.ends[end].must(&format!("starve {limit}"));
    scene.assert_carries_on();
    scene.ends[end].counters().assert_in_kernel(reason);
    scene
}

#[test]
fn promotion_waits_until_there_are_descriptors_again() {
    for_each([LISTENING, CONNECTING, ACCEPTING], |transport, step @ (_, end)| {
        let mut scene = starved(transport, step, "NOFILE", Reason::Descriptors);
        scene.ends[end].must("restore_limit");
        scene.promote();
        scene.assert_nothing_is_left();
    });
}

#[test]
fn both_ends_stay_in_the_kernel_when_one_cannot_have_the_memory() {
    // Only the connecting end makes a file, so only it can be held to a file size.
    for_each([(CONNECTING, "AS"), (ACCEPTING, "AS"), (CONNECTING, "FSIZE")], |transport, (step @ (_, end), limit)| {
        let mut scene = starved(transport, step, limit, Reason::Memory);
        assert_eq!(scene.ends[1 - end].counters().by_ring(), 0);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_promoted_stream_carries_on_with_no_memory_at_all() {
    let calls = ["send", "use_poll", "use_select", "use_epoll", "fork"];
    for_each(pairs(calls, ["send 0", "send"]), |transport, (call, unread)| {
        let mut scene = Scene::promoted(transport);
        let [client, server] = &mut scene.ends;
        client.must(unread);
        server.must("starve AS 0");
        server.must(call);
        scene.assert_carries_on();
        scene.ends[SERVER].must("restore_limit");
        scene.ends[SERVER].must("close");
        assert_eq!(scene.ends[CLIENT].ask("drain"), "end");
        scene.ends[SERVER].kill();
        scene.assert_nothing_is_left();
    });
}

#[test]
fn programs_that_are_short_from_the_start_work_without_counters() {
    for_each(["starve AS", "starve FSIZE"], |transport, starve| {
        let mut scene = Scene::starting(transport, [Kind::Launched; 2]);
        scene.ends.iter_mut().for_each(|peer| peer.must(starve));
        scene.connect();
        scene.assert_carries_on();
        assert_eq!(scene.ends.each_ref().map(|peer| peer.counters().total(|counts| counts.kernel_out)), [0; 2]);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_program_gets_every_descriptor_that_its_limit_allows() {
    const LIMIT: u32 = 64;
    for_each(pairs(BOTH, ["send 0", "send 5000"]), |transport, (end, unread)| {
        let mut scene = Scene::starting(transport, [Kind::Launched; 2]);
        scene.ends[end].must(&format!("cap_descriptors {LIMIT}"));
        let spare = LIMIT as usize - procfs::descriptors_below(LIMIT, scene.ends[end].pid());
        scene.connect();
        scene.promote();
        scene.ends.iter_mut().for_each(|peer| peer.must(unread));
        assert_eq!(scene.ends[end].ask("count_free_descriptors"), (spare - 1).to_string(), "only the socket may count");
        scene.assert_carries_on();
        scene.ends[1 - end].counters().assert_promoted();
        scene.assert_nothing_is_left();
    });
}
