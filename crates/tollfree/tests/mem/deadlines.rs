//! What has arrived is delivered under a deadline of now, and a backlog holds up neither a deadline nor a sibling.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tollfree::mem::stream::{self, Listener};
use tollfree::rpc::{Client, Server};

use crate::fibers::on_a_fiber;
use crate::rpc::connected;
use crate::stream::pipe;
use crate::support::*;

/// Tries `call` under deadlines of now, until it does not time out. Between hosts, an arrival takes a while.
fn polled<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match tollfree::with_deadline(Instant::now(), &mut call) {
            Err(error) if error.kind() == ErrorKind::TimedOut => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
}

fn on_a_thread_and_on_a_fiber(test: impl Fn() + Sync) {
    let _dog = watchdog();
    test();
    on_a_fiber(test);
}

#[test]
fn a_deadline_of_now_delivers_a_request_a_reply_a_stream_and_its_bytes() {
    on_a_thread_and_on_a_fiber(|| {
        let (server, client, name) = connected();
        let mut call = client.start(b"ask").unwrap();
        assert_eq!(tollfree::with_deadline(Instant::now(), || call.wait()).unwrap_err().kind(), ErrorKind::TimedOut);
        polled(|| server.receive()).unwrap().reply(b"answer").unwrap();
        assert_eq!(polled(|| call.wait()).unwrap(), b"answer");

        let (listener, mut text) = (Listener::bind(&name).unwrap(), [0; 9]);
        stream::connect(&name).unwrap().1.write_all(b"words").unwrap();
        let mut reader = polled(|| listener.accept()).unwrap().0;
        assert_eq!([(); 2].map(|()| polled(|| reader.read(&mut text)).unwrap()), [5, 0]);
    });
}

#[test]
fn one_deadline_of_now_delivers_a_whole_backlog_and_sends_nothing() {
    on_a_thread_and_on_a_fiber(|| {
        let (region, import) = pair(8);
        (0..1000).for_each(|word| import.notify(0, &[], word).unwrap());
        tollfree::with_deadline(Instant::now(), || {
            assert!(std::iter::from_fn(|| region.wait().ok()).map(|taken| taken.word()).eq(0..1000));
            assert_eq!(import.notify(0, &[], 0).unwrap_err().kind(), ErrorKind::TimedOut);
        });
        assert_eq!(region.poll().unwrap(), None);
    });
}

#[test]
fn a_caller_that_only_polls_learns_that_the_server_died() {
    let server = role(|name| Server::bind(name).map(|_server| linger()).unwrap());
    let (_dog, name) = (watchdog(), name());
    let mut server = server.start(&name);
    server.await_signal();
    let client = Client::connect(&name).unwrap();
    let mut call = client.start(b"").unwrap();
    server.kill();
    fails(polled(|| call.wait()), ErrorKind::ConnectionReset, "died");
}

/// Runs `test` with each kind of call that takes from a queue. The queue is refilled, whatever the deadline.
fn with_endless_backlogs(test: impl Fn(&mut dyn FnMut() -> io::Result<()>)) {
    let (region, import) = pair(8);
    let (server, client, _) = connected();
    let (mut reader, mut writer) = pipe();
    let refill = |send: &mut (dyn FnMut() + Send)| std::thread::scope(|scope| drop(scope.spawn(send)));
    test(&mut || {
        refill(&mut || import.notify(0, &[], 0).unwrap());
        region.wait().map(drop)
    });
    test(&mut || {
        refill(&mut || drop(client.start(b"").unwrap()));
        server.receive().map(drop)
    });
    test(&mut || {
        refill(&mut || writer.write_all(&[1; 10_000]).unwrap());
        reader.read(&mut [0; 100_000]).map(drop)
    });
}

#[test]
fn a_loop_over_an_endless_backlog_ends_at_its_deadline() {
    on_a_thread_and_on_a_fiber(|| {
        for time in [Duration::ZERO, Duration::from_millis(20)] {
            with_endless_backlogs(|take| {
                let (deadline, mut late) = (Instant::now() + time, 0);
                let error = tollfree::with_deadline(deadline, || {
                    loop {
                        late += usize::from(Instant::now() >= deadline);
                        assert!(late < 100, "the loop outruns its deadline");
                        if let Err(error) = take() {
                            return error;
                        }
                    }
                });
                assert_eq!(error.kind(), ErrorKind::TimedOut);
            });
        }
    });
}

#[test]
fn a_fiber_with_an_endless_backlog_lets_a_siblings_timer_fire() {
    on_a_fiber(|| {
        with_endless_backlogs(|take| {
            let has_fired = Rc::new(Cell::new(false));
            let flag = has_fired.clone();
            tollfree::spawn(move || flag.set(tollfree::sleep(Duration::from_millis(10)).is_ok())).unwrap();
            while !has_fired.get() {
                take().unwrap();
            }
        });
    });
}
