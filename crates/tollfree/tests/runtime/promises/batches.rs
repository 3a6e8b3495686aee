//! A batch is bounded in count and time, and a lone fiber never waits for a batch to fill.

use std::cell::Cell;
use std::io::Write;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{net, thread};

use tollfree::net::{UdpSocket, UnixStream};
use tollfree::{Group, yield_now};

use crate::support::*;

everywhere!(
    busy_fibers_cannot_hold_a_call_back,
    a_fiber_whose_calls_never_wait_cannot_hold_a_call_back,
    a_slow_read_never_delays_a_fast_one,
);

fn busy_fibers_cannot_hold_a_call_back(on: On) {
    on.run(|| {
        let done = Rc::new(Cell::new(false));
        // Some yield, and some never do but are always ready again.
        let busy = spawn_many(10, |number| {
            let done = done.clone();
            move || {
                while !done.get() {
                    if number == 0 { spawn(|| ()).join().unwrap() } else { yield_now() }
                }
            }
        });
        let (mut near, far) = tcp_pair();
        let reader = spawn(move || read_byte(far).unwrap());
        pause();
        near.write_all(&[9]).unwrap();
        assert_eq!(reader.join().unwrap(), 9);
        assert_eq!(tollfree::blocking(|| 5), 5);
        done.set(true);
        join_all(busy);
    });
}

fn a_fiber_whose_calls_never_wait_cannot_hold_a_call_back(on: On) {
    on.run(|| {
        let (mut near, far) = tcp_pair();
        let reader = spawn(move || read_byte(far).unwrap());
        pause();
        let sink = UdpSocket::bind("127.0.0.1:0").unwrap();
        near.write_all(&[9]).unwrap();
        while !reader.is_finished() {
            sink.send_to(b"noise", sink.local_addr().unwrap()).unwrap();
        }
        assert_eq!(reader.join().unwrap(), 9);
    });
}

fn a_slow_read_never_delays_a_fast_one(on: On) {
    on.run(|| {
        let ((slow, mut slow_peer), (fast, mut fast_peer)) = (tcp_pair(), tcp_pair());
        fast_peer.write_all(&[1]).unwrap();
        let (slow, fast) = (spawn(move || read_byte(slow).unwrap()), spawn(move || read_byte(fast).unwrap()));
        assert_eq!((fast.join().unwrap(), slow.is_finished()), (1, false));
        slow_peer.write_all(&[2]).unwrap();
        assert_eq!(slow.join().unwrap(), 2);
    });
}

/// How many of `fibers`, which each spend `turn` and then send, had their turn before the first send arrived.
fn turns_before_the_batch_went(fibers: usize, turn: Duration) -> usize {
    On::Uring.run(|| {
        let sink = net::UdpSocket::bind("127.0.0.1:0").unwrap();
        sink.set_nonblocking(true).unwrap();
        let source = UdpSocket::bind("127.0.0.1:0").unwrap();
        source.connect(sink.local_addr().unwrap()).unwrap();
        let sockets = Rc::new((source, sink));
        let saw_nothing = spawn_many(fibers, |_| {
            let sockets = sockets.clone();
            move || {
                let start = Instant::now();
                while start.elapsed() < turn {}
                let saw_nothing = sockets.1.peek(&mut [0]).is_err();
                sockets.0.send(&[0]).unwrap();
                saw_nothing
            }
        });
        // This turn is as long as theirs. After a short one, the clock would next be read three turns later.
        thread::sleep(turn);
        join_all(saw_nothing).into_iter().filter(|&nothing| nothing).count()
    })
}

#[test]
fn a_batch_is_bounded_in_count_and_in_time() {
    assert!(turns_before_the_batch_went(3000, Duration::ZERO) <= 1024);
    assert_eq!(turns_before_the_batch_went(20, Duration::from_millis(1)), 1);
}

#[test]
fn a_burst_of_results_is_handed_out_at_once() {
    if !needs_io_uring() {
        return;
    }
    On::Uring.run(|| {
        let (sockets, peers): (Vec<_>, Vec<_>) = (0..400).map(|_| UnixStream::pair().unwrap()).unzip();
        let readers: Vec<_> = sockets.into_iter().map(|socket| spawn(move || read_byte(socket).unwrap())).collect();
        pause();
        pause();
        peers.iter().for_each(|peer| assert_eq!(rustix::io::write(peer, &[1]), Ok(1)));
        let mut slow_turns = 0;
        while !readers.iter().all(|reader| reader.is_finished()) {
            thread::sleep(Duration::from_millis(1));
            yield_now();
            slow_turns += 1;
        }
        assert!(slow_turns <= 5, "{slow_turns}");
    });
}

#[test]
fn a_lone_fiber_never_waits_for_a_batch_to_fill() {
    if !needs_io_uring() {
        return;
    }
    let group = Group::new();
    let counters = group.counters();
    On::Uring.run_group(group, |_| {
        let (idle, _peer) = UnixStream::pair().unwrap();
        let idle = Rc::new(idle);
        let crowd = spawn_many(400, |_| {
            let idle = idle.clone();
            move || read_byte(&*idle)
        });
        pause();
        // A wait for more results would end in a time-out, which the kernel counts as a sleep.
        let sleeps = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<u64>().ok())
        };
        // Sockets that the standard library made stay in the kernel.
        let pair = <[_; 2]>::from(std::os::unix::net::UnixStream::pair().unwrap()).map(UnixStream::from);
        let ([mut near, far], sleeps_before) = (pair, sleeps().unwrap());
        let before = counters.crossings();
        for _ in 0..2000 {
            near.write_all(&[1]).unwrap();
            read_byte(&far).unwrap();
        }
        assert_eq!(counters.crossings() - before, 4000);
        assert!(sleeps().unwrap() - sleeps_before < 100);
        crowd.iter().for_each(|fiber| fiber.cancel());
    });
}
