//! A handshake from the wrong user, of the wrong version or with the wrong file leads to no shared memory, and
//! the stream carries on.

use tollfree_observe::Reason;

use crate::peer::{Kind, Peer};
use crate::procfs;
use crate::scene::{CLIENT, SERVER, Scene, Transport, for_each};
use crate::script::Script;
use crate::support::{TOLLFREE, needs_root, plain};

const NOBODY: u32 = 65534;

/// A third process, of another user, that claims to be the server.
fn impostor(scene: &Scene) -> Peer {
    let mut impostor = Peer::start(Kind::Mock, scene.files.path("ledger-impostor"));
    impostor.must(&format!("change_user {NOBODY}"));
    impostor.must(&scene.pose_as(SERVER));
    impostor
}

fn assert_refused(peer: &Peer, reason: Reason) {
    peer.counters().assert_in_kernel(reason);
    assert!(!procfs::maps_a_ring(peer.pid()));
}

fn assert_offer_was_ignored(mock: &mut Peer) {
    assert_eq!(["read_hello", "inspect_offer"].map(|command| mock.ask(command)), ["nothing", "untouched"]);
}

#[test]
fn another_user_who_takes_the_name_gets_no_memory() {
    if !needs_root() {
        return;
    }
    for_each([()], |transport, ()| {
        let mut scene = Script::handshake(0).play(transport);
        let mut impostor = impostor(&scene);
        impostor.must("listen_for_handshake");
        scene.assert_carries_on();
        for peer in &scene.ends {
            assert_refused(peer, Reason::Credentials);
            impostor.must("accept_handshake");
            assert_eq!(impostor.ask("read_hello"), "nothing");
        }
        impostor.process.finish();
        scene.assert_nothing_is_left();
    });
}

#[test]
fn another_user_who_connects_is_refused_and_the_real_peer_is_not() {
    if !needs_root() {
        return;
    }
    for_each([()], |transport, ()| {
        let mut scene = Script::handshake(1).play(transport);
        let mut impostor = impostor(&scene);
        impostor.must("connect_handshake");
        impostor.must("offer");
        scene.ends[CLIENT].must("send");
        assert_refused(&scene.ends[CLIENT], Reason::Credentials);
        assert_offer_was_ignored(&mut impostor);
        scene.promote();
        impostor.process.finish();
        scene.assert_nothing_is_left();
    });
}

/// A mock server connects to the client and makes an offer, and the stream goes on.
fn after_an_offer(transport: Transport, offer: &str) -> Scene {
    let mut scene = Scene::connected(transport, [Kind::Launched, Kind::Mock]);
    let [client, mock] = &mut scene.ends;
    client.must("send");
    mock.must("connect_handshake");
    mock.must(offer);
    scene.assert_carries_on();
    scene
}

fn assert_offers_are_refused(offers: &[&str]) {
    for_each(offers, |transport, offer| {
        let mut scene = after_an_offer(transport, offer);
        assert_refused(&scene.ends[CLIENT], Reason::Version);
        assert_offer_was_ignored(&mut scene.ends[SERVER]);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_sound_offer_from_the_mock_is_taken() {
    for_each(["offer 4 sound"], |transport, offer| {
        assert_eq!(after_an_offer(transport, offer).ends[SERVER].ask("inspect_offer"), "used");
    });
}

#[test]
fn a_file_with_the_wrong_seals_is_refused() {
    assert_offers_are_refused(&["offer 4 unsealed", "offer 4 shrinkable", "offer 4 unwritable"]);
}

#[test]
fn a_file_of_the_wrong_size_is_refused() {
    assert_offers_are_refused(&["offer 4 empty", "offer 4 short", "offer 4 long"]);
}

#[test]
fn a_hello_of_another_version_is_refused() {
    assert_offers_are_refused(&["offer 0", "offer 1", "offer 3", "offer 5", "offer 4294967295"]);
}

#[test]
fn the_doctor_names_another_version() {
    for_each(["offer 3"], |transport, offer| {
        let scene = after_an_offer(transport, offer);
        assert_refused(&scene.ends[CLIENT], Reason::Version);
        let doctor = plain(TOLLFREE).args(["doctor", &scene.ends[CLIENT].pid().to_string(), "--for", "10ms"]).output();
        let report = String::from_utf8(doctor.unwrap().stdout).unwrap();
        assert!(report.contains("\nversion: ") && report.contains("fix: start both ends with the same"), "{report}");
    });
}

/// The missing byte is a zero.
#[test]
fn a_hello_that_is_cut_short_is_refused() {
    for_each(["offer 4 sound 35"], |transport, offer| {
        let mut scene = after_an_offer(transport, offer);
        assert_refused(&scene.ends[CLIENT], Reason::Credentials);
        assert_offer_was_ignored(&mut scene.ends[SERVER]);
    });
}

/// Such a listener only closes the handshake, so the other end cannot tell it from a peer that has made way, and tries again.
#[test]
fn the_memory_is_given_back_when_a_listener_of_another_version_closes_the_handshake() {
    for_each([()], |transport, ()| {
        let mut scene = Scene::connected(transport, [Kind::Launched, Kind::Mock]);
        let [client, mock] = &mut scene.ends;
        mock.must("listen_for_handshake");
        client.must("send");
        mock.must("accept_handshake");
        assert_eq!(mock.ask("read_hello"), "version 4 with 1 file");
        mock.must("close_handshake");
        scene.assert_carries_on();
        assert_refused(&scene.ends[CLIENT], Reason::NoAnswer);
        scene.assert_nothing_is_left();
    });
}
