//! Tests that run in a launched copy of this program, which has both ends of their connections.

use std::io::{Read, Write};
use std::{env, process, thread};

use crate::BACK_ENDS;
use crate::support::{Counters, Process, eventually, launched};

const IS_LAUNCHED: &str = "TOLLFREE_TEST_IS_LAUNCHED";

/// Runs the calling test again in such a copy, where this runs `body`.
pub fn launched_on_each_back_end(body: impl FnOnce()) {
    if env::var_os(IS_LAUNCHED).is_some() {
        return body();
    }
    for back_end in BACK_ENDS {
        let mut copy = launched(env::current_exe().unwrap());
        copy.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        let report = Process::start(copy.env(IS_LAUNCHED, "1").env("TOLLFREE_BACKEND", back_end)).finish();
        assert!(report.contains("1 passed"), "{report}");
    }
}

#[track_caller]
pub fn expect(mut socket: impl Read, text: &[u8]) {
    let mut came = vec![0; text.len()];
    socket.read_exact(&mut came).unwrap();
    assert_eq!(came, text);
}

/// Talks until the rings carry all of a stretch.
pub fn await_promotion(ends: [impl Read + Write + Copy; 2]) {
    let by_ring = || Counters::of_all(&[process::id()]).by_ring();
    eventually("the connection is promoted", || {
        let before = by_ring();
        for _ in 0..100 {
            for [mut from, to] in [ends, [ends[1], ends[0]]] {
                from.write_all(b"x").unwrap();
                expect(to, b"x");
            }
        }
        // Each byte counts at both of its ends.
        by_ring() - before == 400
    });
}
