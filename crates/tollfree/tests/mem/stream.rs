//! Pointer-based streams.

use std::io::{ErrorKind, Read, Write};
use std::thread;

use tollfree::mem::stream::{self, Listener, Reader, Writer};

use crate::support::*;

const RING: usize = 256 << 10;

/// One direction of a stream whose listener has gone.
pub fn pipe() -> (Reader, Writer) {
    let name = name();
    let listener = Listener::bind(&name).unwrap();
    let writer = stream::connect(&name).unwrap().1;
    (listener.accept().unwrap().0, writer)
}

#[test]
fn room_and_bytes_are_contiguous_in_place_across_the_rings_end() {
    let (_dog, (mut reader, mut writer)) = (watchdog(), pipe());
    // One byte always stays unread, so that the ring cannot rewind.
    writer.write_all(b"x").unwrap();
    for (seed, len) in [100_000, 100_001, 99_999, RING - 1, 7, RING - 1].into_iter().enumerate() {
        let (message, room) = (pattern(seed as u64, len), writer.reserve(len).unwrap());
        // SAFETY: the peer is this test, which keeps off the room.
        unsafe { std::slice::from_raw_parts_mut(room.as_ptr(), len) }.copy_from_slice(&message);
        room.commit(len).unwrap();
        let bytes = reader.peek(1 + len).unwrap();
        // SAFETY: as above.
        assert!(unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) }[1..] == message);
        bytes.consume(len).unwrap();
    }
}

#[test]
fn only_what_is_committed_shows_and_only_what_is_consumed_goes() {
    let (_dog, (mut reader, mut writer)) = (watchdog(), pipe());
    writer.reserve(4).unwrap().write(0, b"lost").unwrap();
    waits(|| reader.peek(1).map(drop));
    let room = writer.reserve(8).unwrap();
    room.write(0, b"abcdefgh").unwrap();
    room.commit(3).unwrap();
    waits(|| reader.peek(4).map(drop));
    assert_eq!(reader.peek(0).unwrap().len(), 3);
    reader.peek(3).unwrap().consume(1).unwrap();
    drop(writer);
    let (rest, mut text) = (reader.peek(100).unwrap(), [0; 2]);
    rest.read(0, &mut text).unwrap();
    assert_eq!((rest.len(), &text), (2, b"bc"));
    rest.consume(2).unwrap();
    assert!(reader.peek(1).unwrap().is_empty());
}

#[test]
fn counts_beyond_what_was_given_are_refused() {
    let (mut reader, mut writer) = pipe();
    fails(writer.reserve(RING + 1), ErrorKind::InvalidInput, "holds 262144");
    fails(reader.peek(RING + 1), ErrorKind::InvalidInput, "holds 262144");
    fails(writer.reserve(4).unwrap().write(2, b"abc"), ErrorKind::InvalidInput, "out of bounds");
    fails(writer.reserve(4).unwrap().commit(5), ErrorKind::InvalidInput, "out of bounds");
    writer.write_all(b"ab").unwrap();
    fails(reader.peek(1).unwrap().read(1, &mut [0; 2]), ErrorKind::InvalidInput, "out of bounds");
    fails(reader.peek(1).unwrap().consume(3), ErrorKind::InvalidInput, "out of bounds");
    assert_eq!(reader.peek(0).unwrap().len(), 2);
}

#[test]
fn a_full_ring_holds_the_writer_until_the_reader_leaves() {
    let (_dog, (reader, mut writer)) = (watchdog(), pipe());
    writer.reserve(RING).unwrap().commit(RING).unwrap();
    waits(|| writer.reserve(1).map(drop));
    let writer = thread::spawn(move || writer.write(b"x"));
    let_others_sleep();
    drop(reader);
    fails(writer.join().unwrap(), ErrorKind::BrokenPipe, "has closed");
}

#[test]
fn a_stream_that_ended_before_it_was_accepted_still_arrives() {
    let (_dog, name) = (watchdog(), name());
    let listener = Listener::bind(&name).unwrap();
    waits(|| listener.accept());
    ["", "words"].iter().for_each(|text| stream::connect(&name).unwrap().1.write_all(text.as_bytes()).unwrap());
    let_others_sleep();
    assert_eq!([(); 2].map(|()| std::io::read_to_string(listener.accept().unwrap().0).unwrap()), ["", "words"]);
}

#[test]
fn two_threads_drive_both_directions_through_another_process() {
    let echo = role(|name| {
        let (mut reader, mut writer) = stream::connect(name).unwrap();
        std::io::copy(&mut reader, &mut writer).unwrap();
    });
    let (_dog, name, message) = (watchdog(), name(), pattern(3, 20_000_000));
    let (listener, echo) = (Listener::bind(&name).unwrap(), echo.start(&name));
    let ((mut reader, mut writer, peer), mut echoed) = (listener.accept().unwrap(), Vec::new());
    assert_eq!(peer.process(), Some(echo.id()));
    thread::scope(|scope| {
        let pieces = message.chunks(99_991);
        scope.spawn(move || pieces.for_each(|piece| writer.write_all(piece).unwrap()));
        reader.read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == message);
    echo.finish();
}

#[test]
fn a_reserve_and_a_peek_that_together_exceed_the_ring_do_not_wait_for_each_other() {
    const TOTAL: usize = 6_000_000;
    let (_dog, message) = (watchdog(), &pattern(5, TOTAL));
    // How much is reserved, peeked at and consumed.
    for (piece, least, step) in
        [(200_000, RING, RING), (RING, 2, 99_991), (150_000, 180_000, 40_000), (RING, RING, 7_001)]
    {
        let (mut reader, mut writer) = pipe();
        thread::scope(|scope| {
            scope.spawn(move || {
                for part in [&message[..1]].into_iter().chain(message[1..].chunks(piece)) {
                    let room = writer.reserve(part.len()).unwrap();
                    room.write(0, part).unwrap();
                    room.commit(part.len()).unwrap();
                }
            });
            let (mut done, mut seen) = (0, vec![0; RING]);
            while done < TOTAL {
                let bytes = reader.peek(least).unwrap();
                let (seen, count) = (&mut seen[..bytes.len()], step.min(bytes.len()));
                bytes.read(0, seen).unwrap();
                assert!(seen.len() >= least.min(TOTAL - done) && message[done..].starts_with(seen));
                bytes.consume(count).unwrap();
                done += count;
            }
            assert!(reader.peek(1).unwrap().is_empty());
        });
    }
}
