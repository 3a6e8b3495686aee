//! A process in the folder gets no memory, and gives none, whatever it does with the names. It has the ends' own user.
//!
//! Each end has a folder of its own here, and only the stranger sees both. So it wins every race.

use tollfree_observe::Reason;

use crate::network::{Namespace, needs_namespaces, two_containers};
use crate::scene::{Scene, source};
use crate::support::{Process, eventually};

const CONNECTIONS: usize = 8;

/// `manner` is one of `stranger.py`'s. Some connection must come as far as to give `reason`.
fn assert_stranger_gains_nothing(manner: &str, is_unix: bool, reason: Reason) {
    if !needs_namespaces() {
        return;
    }
    let (scene, (_host, a, b), elsewhere) = (Scene::new(), two_containers(), Namespace::new());
    let folders = [&scene.folder, &scene.make_folder("second", 0o1777)];
    let mut stranger =
        Process::start(elsewhere.enter().arg("python3").arg(source("stranger.py")).arg(manner).args(folders));
    assert_eq!(stranger.line(), "ready");
    let address =
        if is_unix { scene.scratch.path("socket").to_str().unwrap().into() } else { "10.0.0.3:7000".to_owned() };
    let eager = ["env", "TOLLFREE_PROMOTE_AFTER=8"];
    let mut server = scene.at(&b).with_folder(folders[1]).under(&eager).serve(&address);
    let mut client = scene.at(&a).under(&eager).connect(&format!("{address} connections={CONNECTIONS} pause_us=1000"));
    let mut tally = || -> Vec<usize> { stranger.ask("").split(' ').map(|number| number.parse().unwrap()).collect() };
    let mut has_shown_reason = false;
    eventually("the stranger has had its tries", || {
        has_shown_reason |= client.counters().connections(Some(reason)) > 0;
        assert_eq!(client.counters().by_ring(), 0);
        has_shown_reason && tally()[0] >= 2 * CONNECTIONS
    });
    let reasons = [Reason::NotFound, Reason::Unproven, Reason::NoAnswer, Reason::Credentials];
    client.assert_stays_in_kernel(60, &reasons);
    server.assert_stays_in_kernel(0, &reasons);
    assert_eq!(tally()[1], 0, "the stranger was believed");
}

#[test]
fn one_that_forwards_every_message_between_two_tcp_ends() {
    assert_stranger_gains_nothing("forward", false, Reason::Unproven);
}

#[test]
fn one_that_calls_and_squats_on_tcp_names_with_forged_messages() {
    assert_stranger_gains_nothing("forge", false, Reason::Unproven);
}

#[test]
fn one_that_replays_an_earlier_meeting() {
    assert_stranger_gains_nothing("replay", false, Reason::Unproven);
}

#[test]
fn one_that_plants_links_to_other_sockets() {
    assert_stranger_gains_nothing("link", false, Reason::NotFound);
}

#[test]
fn one_that_forwards_between_two_unix_ends() {
    assert_stranger_gains_nothing("forward", true, Reason::Credentials);
}

#[test]
fn one_that_calls_and_squats_on_unix_names_with_a_token_of_its_own() {
    assert_stranger_gains_nothing("forge", true, Reason::Credentials);
}
