//! What connections cost in memory, while they live and after.

use crate::peer::Kind;
use crate::procfs;
use crate::scene::{Scene, for_each};

#[test]
fn small_messages_keep_at_most_32_kib_resident() {
    for_each([()], |transport, ()| {
        let mut scene = Scene::promoted(transport);
        scene.converse(6000);
        for peer in &scene.ends {
            // That is twice round each ring, had it not been rewound.
            assert!(peer.counters().by_ring() > 1 << 20, "{:?}", peer.counters());
            let resident = procfs::resident_kib(peer.pid());
            assert!((1..=32).contains(&resident), "{resident} KiB are resident");
        }
    });
}

#[test]
fn a_closed_connection_gives_its_share_of_max_memory_back() {
    for_each([()], |transport, ()| {
        // There is room for one connection.
        let mut scene = Scene::connected(transport, [Kind::Configured("TOLLFREE_MAX_MEMORY=40K"); 2]);
        for _ in 0..3 {
            scene.promote();
            scene.assert_nothing_is_left();
            scene.connect();
        }
    });
}

/// The library's private tables are made for the first connection, and must serve for the rest.
#[test]
fn later_connections_add_no_mapping() {
    for_each([()], |transport, ()| {
        let mut scene = Scene::promoted(transport);
        let mut mappings = Vec::new();
        for _ in 0..12 {
            scene.assert_nothing_is_left();
            mappings.push(scene.ends.each_ref().map(|peer| procfs::mappings(peer.pid()).len()));
            scene.connect();
            scene.promote();
        }
        assert!(mappings.iter().all(|counts| *counts == mappings[0]), "{mappings:?}");
    });
}

#[test]
fn past_max_memory_a_writer_spills_and_stays_promoted() {
    for_each([()], |transport, ()| {
        let mut scene = Scene::connected(transport, [Kind::Configured("TOLLFREE_MAX_MEMORY=40K"); 2]);
        scene.promote();
        scene.ends.iter_mut().for_each(|peer| peer.must("send 30000"));
        scene.assert_carries_on();
        for peer in &scene.ends {
            let resident = procfs::resident_kib(peer.pid());
            assert!((1..=32).contains(&resident), "{resident} KiB are resident");
        }
        scene.promote();
    });
}
