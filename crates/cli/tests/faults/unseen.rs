//! A write that passes every wrapper by ends in a reset, and never in a clean end.

use tollfree_observe::Reason;

use crate::scene::{BOTH, CLIENT, Scene, for_each, pairs};

#[test]
fn a_reader_that_is_waiting_notices_a_raw_write() {
    for_each(pairs(BOTH, [false, true]), |transport, (end, epoll)| {
        let mut scene = Scene::promoted(transport);
        let [writer, reader] = scene.split(end);
        if epoll {
            reader.must("use_epoll");
        }
        reader.block_in("drain");
        writer.must("send_raw");
        assert_eq!([reader.outcome(), writer.ask("drain")], ["ECONNRESET"; 2]);
        reader.assert_reason(Reason::Bypassed);
        scene.assert_nothing_is_left();
    });
}

#[test]
fn a_reader_that_comes_late_gets_a_reset_however_the_writer_goes_on() {
    let endings: [&[&str]; 6] = [
        &["close"],
        &["shut_down"],
        &["kill"],
        &["hand_over", "send", "close"],
        &["send 300000", "close"],
        &["send 300000", "kill"],
    ];
    for_each(endings, |transport, ending| {
        let mut scene = Scene::with_unread_ring_bytes(transport, CLIENT, 100);
        let [writer, reader] = &mut scene.ends;
        writer.must("send_raw");
        writer.must("send");
        for &step in ending {
            match step {
                "kill" => writer.kill(),
                // The writer may have noticed by now.
                step => _ = writer.ask(step),
            }
        }
        assert_eq!(reader.ask("discard"), "ECONNRESET");
    });
}
