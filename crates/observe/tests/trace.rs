//! A tracer gets each event once and whole, or counts it as lost.

use std::thread;

use tollfree_observe::trace::{EVENTS, Kind, Reader, THREADS, ThreadRing, now};
use tollfree_observe::{Page, Sockets};

#[test]
fn every_event_is_delivered_in_order_or_counted_as_lost() {
    let (page, _file) = Page::<Sockets>::create().unwrap();
    let (mut reader, mut events, total) = (Reader::new(&page.trace), Vec::new(), 20 * EVENTS as u32);
    reader.lease(u64::MAX);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut ring = ThreadRing::default();
            (0..total).for_each(|index| page.trace.record(&mut ring, Kind::Doorbell, index, index + 1));
        });
        while !writer.is_finished() {
            reader.drain(&mut events);
        }
    });
    reader.drain(&mut events);
    assert_eq!(events.len() as u64 + reader.lost(), u64::from(total));
    assert!(events.iter().all(|event| event.kind == Kind::Doorbell && event.detail == event.subject + 1));
    assert!(events.windows(2).all(|pair| pair[0].subject < pair[1].subject && pair[0].time <= pair[1].time));
}

#[test]
fn a_tracer_that_falls_behind_and_a_thread_without_a_ring_lose_counted_events() {
    let (page, _file) = Page::<Sockets>::create().unwrap();
    let (mut reader, mut events, mut ring) = (Reader::new(&page.trace), Vec::new(), ThreadRing::default());
    reader.lease(u64::MAX);
    (0..EVENTS + 9).for_each(|_| page.trace.record(&mut ring, Kind::Wake, 0, 0));
    (0..THREADS).for_each(|_| page.trace.record(&mut ThreadRing::default(), Kind::Sleep, 0, 0));
    reader.drain(&mut events);
    assert_eq!((events.len(), reader.lost()), (EVENTS - 1 + THREADS - 1, 10 + 1));
}

#[test]
fn recording_stops_when_the_lease_runs_out() {
    let (page, _file) = Page::<Sockets>::create().unwrap();
    let (mut reader, mut events) = (Reader::new(&page.trace), Vec::new());
    reader.lease(now() - 1);
    page.trace.record(&mut ThreadRing::default(), Kind::Doorbell, 0, 0);
    reader.drain(&mut events);
    assert!(!page.trace.is_on() && events.is_empty());
}
