//! Calls.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::thread;

use serde::{Deserialize, Serialize};
use tollfree::mem::{Access, Region};
use tollfree::rpc::{Client, Extent, Server};

use crate::support::*;

const MOST: usize = 255 << 10;

pub fn connected() -> (Server, Client, String) {
    let name = name();
    (Server::bind(&name).unwrap(), Client::connect(&name).unwrap(), name)
}

pub fn echo(server: &Server, count: usize) {
    for _ in 0..count {
        let request = server.receive().unwrap();
        let bytes = request.bytes().to_vec();
        request.reply(&bytes).unwrap();
    }
}

#[test]
fn messages_of_every_size_make_the_round_trip() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    for len in (0..130).chain([4096, 100_000, MOST, 200_000, MOST]) {
        let mut call = client.start(&pattern(len as u64, len)).unwrap();
        echo(&server, 1);
        assert!(call.wait().unwrap() == pattern(len as u64, len));
        fails(call.wait(), ErrorKind::InvalidInput, "taken already");
    }
}

#[test]
fn a_message_that_is_too_long_fails_its_call_alone() {
    let (_dog, (server, client, _), long) = (watchdog(), connected(), vec![0; MOST + 1]);
    fails(client.start(&long), ErrorKind::InvalidInput, "Extent");
    let mut call = client.start(b"").unwrap();
    fails(server.receive().unwrap().reply(&long), ErrorKind::InvalidInput, "at most 261120 bytes");
    fails(call.wait(), ErrorKind::Other, "could not reply: a message has at most");
}

#[test]
fn replies_find_their_calls_in_any_order() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let calls: Vec<_> = (0..1000_u32).map(|number| client.start_value(&number).unwrap()).collect();
    let requests: Vec<_> = (0..1000).map(|_| server.receive().unwrap()).collect();
    for request in requests.into_iter().rev() {
        let number: u32 = request.value().unwrap();
        request.reply_value(&(2 * number)).unwrap();
    }
    assert!(calls.into_iter().map(|mut call| call.wait_value::<u32>().unwrap()).eq((0..2000).step_by(2)));
}

#[test]
fn more_calls_in_flight_than_both_rings_hold_do_not_deadlock() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let server = thread::spawn(move || (echo(&server, 500), server.receive()));
    let calls: Vec<_> = (0..500).map(|seed| client.start(&pattern(seed, 30_000)).unwrap()).collect();
    (0..).zip(calls).for_each(|(seed, mut call)| assert!(call.wait().unwrap() == pattern(seed, 30_000)));
    drop(client.start(b"last"));
    assert_eq!(server.join().unwrap().1.unwrap().bytes(), b"last");
}

#[test]
fn a_deadline_ends_the_wait_and_a_late_reply_reaches_no_other_call() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    waits(|| server.receive());
    let mut kept = client.start(b"kept").unwrap();
    waits(|| kept.wait());
    drop(client.start(b"abandoned").unwrap());
    let mut next = client.start(b"next").unwrap();
    echo(&server, 2);
    waits(|| next.wait());
    echo(&server, 1);
    assert_eq!((next.wait().unwrap(), kept.wait().unwrap()), (b"next".to_vec(), b"kept".to_vec()));
}

#[test]
fn failures_reach_the_caller() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let mut calls = [(); 4].map(|()| client.start(b"").unwrap());
    server.receive().unwrap().fail("no such key").unwrap();
    drop(server.receive().unwrap());
    server.receive().unwrap().reply(b"in time").unwrap();
    drop(server);
    fails(calls[3].wait(), ErrorKind::BrokenPipe, "the server has closed");
    fails(calls[0].wait(), ErrorKind::Other, "no such key");
    fails(calls[1].wait(), ErrorKind::Other, "dropped the request");
    assert_eq!(calls[2].wait().unwrap(), b"in time");
    fails(client.call(b""), ErrorKind::BrokenPipe, "the server has closed");
}

#[test]
fn a_client_that_reads_no_replies_holds_up_only_itself() {
    let (_dog, (server, slow, name)) = (watchdog(), connected());
    let mut calls: Vec<_> = (0..10).map(|_| slow.start(b"").unwrap()).collect();
    let answer = |seed| server.receive().unwrap().reply(&pattern(seed, 100_000)).unwrap();
    (0..3).for_each(answer);
    waits(|| server.receive());

    let other = Client::connect(&name).unwrap();
    let mut call = other.start(b"").unwrap();
    answer(99);
    assert!(call.wait().unwrap() == pattern(99, 100_000));
    thread::scope(|scope| {
        scope.spawn(|| ((3..10).for_each(answer), server.receive().map(drop)));
        let_others_sleep();
        (0..).zip(&mut calls).for_each(|(seed, call)| assert!(call.wait().unwrap() == pattern(seed, 100_000)));
        drop(other.start(b"stop"));
    });
}

#[test]
fn queued_replies_arrive_while_the_server_does_something_else_or_shuts_down() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let answer_two = |server: &Server| {
        let calls = [(); 2].map(|()| client.start(b"").unwrap());
        let requests = [(); 2].map(|()| server.receive().unwrap());
        requests.into_iter().for_each(|request| request.reply(&[1; 150_000]).unwrap());
        calls
    };
    answer_two(&server).iter_mut().for_each(|call| assert_eq!(call.wait().unwrap().len(), 150_000));

    let [mut first, mut second] = answer_two(&server);
    first.wait().unwrap();
    drop(server);
    assert_eq!(second.wait().unwrap().len(), 150_000);
}

#[test]
fn queued_replies_outlive_the_server_and_its_process() {
    const CALLS: u64 = 12;
    let size = |seed: u64| [200_000, 0, 77, MOST][seed as usize % 4];
    let server = role(|name| {
        let server = Server::bind(name).unwrap();
        signal();
        let requests: Vec<_> = (0..=CALLS).map(|_| server.receive().unwrap()).collect();
        let mut requests = requests.into_iter();
        (0..CALLS).zip(&mut requests).for_each(|(seed, request)| request.reply(&pattern(seed, size(seed))).unwrap());
        drop(server);
        fails(requests.next().unwrap().reply(b"late"), ErrorKind::BrokenPipe, "has closed");
    });
    let _dog = watchdog();
    for is_asleep in [false, true] {
        let name = name();
        let mut server = server.start(&name);
        server.await_signal();
        let client = Client::connect(&name).unwrap();
        let calls: Vec<_> = (0..CALLS).map(|_| client.start(b"").unwrap()).collect();
        let mut unanswered = client.start(b"").unwrap();
        if !is_asleep {
            server.finish();
        }
        fails(unanswered.wait(), ErrorKind::BrokenPipe, "has closed");
        (0..).zip(calls).for_each(|(seed, mut call)| assert!(call.wait().unwrap() == pattern(seed, size(seed))));
    }
}

#[test]
fn a_client_that_does_not_answer_holds_up_an_extent_only_for_a_while() {
    let caller = role(|server| {
        let (client, (region, _)) = (Client::connect(server).unwrap(), exported(8, Access::Read));
        let _call = client.start_value(&Extent::new(&region, 0..8).unwrap());
        linger();
    });
    let (_dog, (server, _, name)) = (watchdog(), connected());
    let (caller, request) = (caller.start(&name), server.receive().unwrap());
    caller.freeze();
    assert_eq!(request.open(&request.value().unwrap()).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn many_threads_in_many_processes_call_a_server_with_many_threads() {
    const EACH: usize = 1500;
    let caller = role(|name| {
        let client = &Client::connect(name).unwrap();
        thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || {
                    let requests = (0..EACH).map(|call| format!("{} {thread} {call}", std::process::id()).into_bytes());
                    requests.for_each(|request| assert_eq!(client.call(&request).unwrap(), request));
                });
            }
        });
    });
    let (_dog, (server, _idle, name)) = (watchdog(), connected());
    let callers = [(); 3].map(|()| caller.start(&name));
    thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| echo(&server, 4 * EACH)))));
    callers.into_iter().for_each(Child::finish);
}

/// A short message also travels beside the ring's tail, where the next one overwrites it.
#[test]
fn short_messages_that_chase_each_other_are_never_torn() {
    const CALLS: usize = 100_000;
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let message = |number: usize| vec![number as u8; number % 110];
    thread::scope(|scope| {
        scope.spawn(|| echo(&server, CALLS));
        for first in (0..CALLS).step_by(2) {
            let calls = [first, first + 1].map(|number| (number, client.start(&message(number)).unwrap()));
            calls.into_iter().for_each(|(number, mut call)| assert_eq!(call.wait().unwrap(), message(number)));
        }
    });
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Query<'a> {
    Find { key: &'a str, weights: BTreeMap<i64, f64> },
    Not(Box<Query<'a>>),
}

#[test]
fn values_are_typed_and_the_wrong_bytes_are_an_error() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let query = Query::Not(Box::new(Query::Find { key: "ключ", weights: [(-1, 0.5), (i64::MAX, 2.0)].into() }));
    let mut call = client.start_value(&query).unwrap();
    let request = server.receive().unwrap();
    assert_eq!(request.value::<Query>().unwrap(), query);
    fails(request.value::<u8>(), ErrorKind::InvalidData, "left over");
    request.reply(&[0xff]).unwrap();
    fails(call.wait_value::<String>(), ErrorKind::InvalidData, "the message is no alloc::string::String");

    let _call = client.start(&[1; MOST]).unwrap();
    fails(server.receive().unwrap().value::<Query>(), ErrorKind::InvalidData, "nested too deeply");
}

#[test]
fn a_deeply_nested_value_cannot_overflow_a_small_fiber() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let _calls = [client.start(&[1; MOST]).unwrap(), client.start(&[1, 0, 0, 0]).unwrap()];
    let [deep, shallow] = [(); 2].map(|()| server.receive().unwrap());
    let decode = |_| (deep.value::<Query>().map(drop), shallow.value::<Query>().is_ok());
    // SAFETY: the fiber never waits.
    let (deep, is_decoded) = unsafe { tollfree::Group::new().stack_size(32 << 10).run(decode) }.unwrap().remove(0);
    fails(deep, ErrorKind::InvalidData, "nested too deeply");
    assert!(is_decoded);
}

#[test]
fn a_large_argument_is_read_and_written_where_it_lies() {
    const LEN: usize = 4 << 20;
    let caller = role(|server| {
        let (client, (region, name)) = (Client::connect(server).unwrap(), exported(10 + LEN, Access::ReadWrite));
        for seed in 0..3 {
            region.write(10, &pattern(seed, LEN)).unwrap();
            client.call_value::<_, ()>(&Extent::new(&region, 10..10 + LEN).unwrap()).unwrap();
            assert!(contents(&region)[10..] == pattern(seed + 100, LEN));
            if seed == 1 {
                region.unexport().unwrap();
                region.export(&name).unwrap();
            }
        }
    });
    let (_dog, (server, _, name)) = (watchdog(), connected());
    let (caller, mut bytes) = (caller.start(&name), vec![0; LEN]);
    for seed in 0..3 {
        let request = server.receive().unwrap();
        let argument = request.open(&request.value().unwrap()).unwrap();
        argument.fetch(0, &mut bytes).unwrap();
        assert!(argument.len() == LEN && bytes == pattern(seed, LEN));
        fails(argument.send(1, &bytes), ErrorKind::InvalidInput, "out of bounds");
        argument.send(0, &pattern(seed + 100, LEN)).unwrap();
        request.reply_value(&()).unwrap();
    }
    caller.finish();
}

#[test]
fn an_extent_must_lie_in_a_named_region_of_the_callers_own() {
    let caller = role(|names| {
        let ((server, secret), (_own, own)) = (names.split_once(' ').unwrap(), exported(8, Access::Read));
        let client = Client::connect(server).unwrap();
        [(secret, 8_usize), (&own, 9)].iter().for_each(|&(name, len)| drop(client.start_value(&(name, 0_usize, len))));
        linger();
    });
    let (_dog, (server, _, name), (region, secret)) = (watchdog(), connected(), exported(8, Access::ReadWrite));
    fails(Extent::new(&region, 0..9), ErrorKind::InvalidInput, "out of bounds");
    fails(Extent::new(&Region::new(8, Access::Read).unwrap(), 0..8), ErrorKind::InvalidInput, "exported by name");
    let _caller = caller.start(&format!("{name} {secret}"));
    for (kind, why) in [(ErrorKind::PermissionDenied, "calling process's"), (ErrorKind::InvalidInput, "bounds")] {
        let request = server.receive().unwrap();
        fails(request.open(&request.value().unwrap()), kind, why);
    }
}

#[test]
fn a_server_hears_once_that_a_caller_has_gone() {
    use tollfree::mem::Departure;
    use tollfree::rpc::Event;
    let (_dog, (server, client, _)) = (watchdog(), connected());
    fails(server.poll_event(), ErrorKind::InvalidInput, "watch its clients");
    server.watch_clients();
    assert!(server.poll_event().unwrap().is_none());
    drop([b"one", b"two"].map(|request| client.start(request).unwrap()));
    let Event::Called(first) = server.wait_event().unwrap() else { panic!("it has not called") };
    assert!(!first.is_abandoned());
    drop(client);
    assert!(matches!(server.wait_event().unwrap(), Event::Called(second) if second.bytes() == b"two"));
    assert!(matches!(server.wait_event().unwrap(), Event::Left(peer, Departure::Closed) if peer == first.client()));
    assert!(first.is_abandoned() && server.poll_event().unwrap().is_none());
}

#[test]
fn a_client_waits_for_a_name() {
    let (_dog, name) = (watchdog(), name());
    let late = tollfree::with_timeout(std::time::Duration::from_millis(10), || Client::connect_when_bound(&name));
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(Client::connect_when_bound("no name").unwrap_err().kind(), ErrorKind::InvalidInput);
    thread::scope(|threads| {
        let caller = threads.spawn(|| Client::connect_when_bound(&name).unwrap().call(b"early").unwrap());
        echo(&Server::bind(&name).unwrap(), 1);
        assert_eq!(caller.join().unwrap(), b"early");
    });
}

#[test]
fn a_client_that_never_waits_is_told_of_room_replies_and_the_servers_end() {
    let (_dog, (server, client, _)) = (watchdog(), connected());
    let step = || tollfree::Readable(&client).wait().and_then(|()| client.poll());
    let request = vec![7; 100_000];
    let mut calls = Vec::from_iter(std::iter::from_fn(|| client.try_start(&request).unwrap()).take(1000));
    assert!(calls.len() < 1000 && !calls[0].is_done());
    let held = Vec::from_iter(calls.iter().map(|_| server.receive().unwrap()));
    while client.try_start(&request).unwrap().is_none() {
        step().unwrap();
    }
    held.into_iter().for_each(|request| request.reply(b"done").unwrap());
    while !calls.iter().all(|call| call.is_done()) {
        step().unwrap();
    }
    assert_eq!(calls[0].wait().unwrap(), b"done");
    drop(server);
    assert_eq!(std::iter::repeat_with(step).find_map(Result::err).unwrap().kind(), ErrorKind::BrokenPipe);
}
