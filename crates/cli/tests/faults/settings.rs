//! A bad value that `tollfree run` had no chance to refuse turns the library off, and says so once.

use tollfree_observe::Reason;

use crate::peer::Kind;
use crate::scene::{CLIENT, SERVER, Scene, for_each};

const MISTAKES: [&str; 5] = [
    "TOLLFREE_SPIN=maybe",
    "TOLLFREE_PROMOTE_AFTER=-1",
    "TOLLFREE_MAX_MEMORY=lots",
    "TOLLFREE_ONLY=99999",
    "TOLLFREE_EXCEPT=two\nlines",
];

#[test]
fn a_bad_variable_prints_one_line_and_the_program_works() {
    for_each(MISTAKES, |transport, mistake| {
        let mut scene = Scene::starting(transport, [Kind::Configured(mistake), Kind::Launched]);
        let (name, value) = mistake.split_once('=').unwrap();
        let complaint = scene.ends[CLIENT].outcome();
        let quotes_it = complaint.contains(&format!("'{}' for {name}", value.escape_debug()));
        assert!(complaint.starts_with("tollfree: ") && quotes_it, "{complaint}");
        // A second line would be taken for a wrong answer.
        scene.connect();
        scene.assert_carries_on();
        scene.ends[SERVER].counters().assert_in_kernel(Reason::NoAnswer);
        scene.assert_nothing_is_left();
    });
}
