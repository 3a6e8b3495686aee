//! An exporter that watches its importers come and go.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use tollfree::mem::{Access, Departure, Event, Import, Peer, Region};

use crate::support::*;

fn watched(access: Access) -> (Region, String) {
    let (region, name) = (Region::new(8, access).unwrap(), name());
    region.watch_importers();
    region.export(&name).unwrap();
    (region, name)
}

#[track_caller]
fn arrival(region: &Region) -> Peer {
    match region.wait_event().unwrap() {
        Event::Arrived(peer) => peer,
        other => panic!("{other:?} is no arrival"),
    }
}

#[test]
fn an_importer_arrives_notifies_and_leaves_however_it_ends() {
    let importer = role(|argument| {
        let (name, end) = argument.split_once(' ').unwrap();
        let import = Import::open(name).unwrap();
        import.notify(0, &[], 7).unwrap();
        linger();
        match end {
            "panic" => std::panic::resume_unwind(Box::new(())),
            "exit" => std::process::exit(0),
            _ => {}
        }
    });
    let (_dog, (region, name)) = (watchdog(), watched(Access::ReadWrite));
    let ends = [
        ("drop", Departure::Closed),
        ("panic", Departure::Closed),
        ("exit", Departure::Died),
        ("kill", Departure::Died),
    ];
    for (end, departure) in ends {
        let mut child = importer.start(&format!("{name} {end}"));
        let peer = arrival(&region);
        assert_eq!(peer.process(), Some(child.id()));
        child.await_signal();
        let _child = if end == "kill" {
            child.kill();
            None
        } else {
            child.resume();
            Some(child)
        };
        let Event::Notified(notification) = region.wait_event().unwrap() else { panic!("no notification came") };
        assert_eq!((notification.sender(), notification.word()), (peer, 7));
        assert_eq!(region.wait_event().unwrap(), Event::Left(peer, departure), "{end}");
        assert_eq!(region.poll_event().unwrap(), None);
    }
}

#[test]
fn a_silent_reader_wakes_a_sleeper_as_it_comes_and_as_it_goes() {
    let (_dog, (region, _)) = (watchdog(), watched(Access::Read));
    let (near, far) = UnixStream::pair().unwrap();
    region.export_over(&near).unwrap();
    assert_eq!(region.poll_event().unwrap(), None, "an offer that is not taken is no arrival");
    thread::scope(|scope| {
        let waiter = scope.spawn(|| arrival(&region));
        let_others_sleep();
        let (import, peer) = (Import::receive(&far).unwrap(), waiter.join().unwrap());
        let waiter = scope.spawn(|| region.wait_event().unwrap());
        let_others_sleep();
        drop(import);
        assert_eq!(waiter.join().unwrap(), Event::Left(peer, Departure::Closed));
    });
}

#[test]
fn importers_that_came_and_went_unseen_are_all_reported_in_order() {
    let (_dog, (region, name)) = (watchdog(), watched(Access::ReadWrite));
    (0..50).for_each(|word| Import::open(&name).unwrap().notify(0, &[], word).unwrap());
    let mut stories = std::collections::BTreeMap::<_, String>::new();
    for _ in 0..150 {
        let (peer, letter) = match region.wait_event().unwrap() {
            Event::Arrived(peer) => (peer, 'a'),
            Event::Notified(notification) => (notification.sender(), 'n'),
            Event::Left(peer, Departure::Closed) => (peer, 'l'),
            other => panic!("{other:?}"),
        };
        stories.entry(peer.id()).or_default().push(letter);
    }
    assert!(stories.len() == 50 && stories.values().all(|story| story == "anl"), "{stories:?}");
}

#[test]
fn watching_starts_with_those_present_and_an_unexport_ends_them() {
    let (_dog, (region, _import)) = (watchdog(), pair(8));
    fails(region.wait_event(), ErrorKind::InvalidInput, "watch its importers");
    region.watch_importers();
    let peer = arrival(&region);
    region.unexport().unwrap();
    assert_eq!(region.wait_event().unwrap(), Event::Left(peer, Departure::Closed));
    fails(region.wait_event(), ErrorKind::BrokenPipe, "unexported");
}

#[test]
fn a_loop_that_takes_only_notifications_hears_of_neither() {
    let _dog = watchdog();
    for (region, name) in [exported(8, Access::ReadWrite), watched(Access::ReadWrite)] {
        drop(Import::open(&name).unwrap());
        Import::open(&name).unwrap().notify(0, &[], 1).unwrap();
        assert_eq!(region.wait().unwrap().word(), 1);
        waits(|| region.wait());
    }
}

#[test]
fn an_event_loop_and_a_handler_hear_of_both() {
    let (_dog, (region, name)) = (watchdog(), watched(Access::Read));
    let next = || loop {
        poll(&mut [PollFd::new(&region, PollFlags::IN)], None).unwrap();
        if let Some(event) = region.poll_event().unwrap() {
            return event;
        }
    };
    let import = Import::open(&name).unwrap();
    let Event::Arrived(peer) = next() else { panic!("nobody arrived") };
    assert_eq!(region.poll_event().unwrap(), None);
    drop(import);
    assert_eq!(next(), Event::Left(peer, Departure::Closed));

    let (report, reports) = mpsc::channel();
    let _handler = region.handle_events(move |_, event| report.send(event).unwrap()).unwrap();
    drop(Import::open(&name).unwrap());
    let Event::Arrived(peer) = reports.recv().unwrap() else { panic!("nobody arrived") };
    assert_eq!(reports.recv().unwrap(), Event::Left(peer, Departure::Closed));
}
