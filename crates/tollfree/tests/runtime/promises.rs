//! The six promises of cluster calls.

use std::cell::Cell;
use std::hint::black_box;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{net, thread};

use tollfree::fs::File;
use tollfree::net::{TcpListener, UdpSocket, UnixStream};
use tollfree::{Group, yield_now};

use crate::support::*;

everywhere!(
    p1_the_kernel_has_let_go_of_a_buffer_when_its_call_returns,
    p1_a_group_outlasts_calls_in_flight_when_main_panics,
    p2_no_byte_is_lost_to_a_deadline_or_a_cancellation,
    p2_no_connection_is_lost_to_a_deadline,
    p2_a_cancelled_write_reports_what_it_sent,
    p2_every_kind_of_wait_can_be_cancelled,
    p2_more_cancellations_than_a_queue_holds_all_arrive,
    p2_opens_that_wait_for_ever_starve_nothing_and_can_be_cancelled,
    p2_those_who_lose_a_race_for_a_pipe_can_be_cancelled,
    p3_a_queued_call_never_reaches_a_reused_number,
    p3_a_number_that_was_waited_on_can_be_waited_on_again,
    p4_busy_fibers_cannot_hold_a_call_back,
    p4_a_fiber_whose_calls_never_wait_cannot_hold_a_call_back,
    p4_a_slow_read_never_delays_a_fast_one,
    p6_a_panic_ends_one_fiber,
    p6_calls_made_while_unwinding_do_not_switch,
);

fn p1_the_kernel_has_let_go_of_a_buffer_when_its_call_returns(on: On) {
    on.run(|| {
        let (mut near, mut far) = tcp_pair();
        for round in 0..50 {
            let mut buffer = [0xAA; 64];
            let outcome = within(Duration::from_micros(20 * u64::from(round)), || near.read(&mut buffer));
            assert_eq!(errno(outcome), Some(libc::ETIMEDOUT));
            // A read that was still in flight would take this byte, and write it to the buffer.
            far.write_all(&[round]).unwrap();
            assert_eq!(read_byte(&near).unwrap(), round);
            assert_eq!(*black_box(&buffer), [0xAA; 64]);
        }
    });
}

fn p1_a_group_outlasts_calls_in_flight_when_main_panics(on: On) {
    let received = Arc::new(AtomicBool::new(false));
    let outcome = std::panic::catch_unwind(|| {
        on.run(|| {
            let ((near, mut far), received) = (tcp_pair(), received.clone());
            spawn(move || received.store(read_byte(near).unwrap() == 7, Ordering::Relaxed));
            yield_now();
            spawn(move || {
                pause();
                far.write_all(&[7]).unwrap();
            });
            panic!("main gives up");
        })
    });
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"main gives up"));
    assert!(received.load(Ordering::Relaxed));
}

fn p2_no_byte_is_lost_to_a_deadline_or_a_cancellation(on: On) {
    let sent = pattern(1500);
    let (near, mut far) = std::os::unix::net::UnixStream::pair().unwrap();
    let near = Arc::new(UnixStream::from(near));
    let (received, interruptions) = thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || {
            for (index, byte) in sent.iter().enumerate() {
                far.write_all(&[*byte]).unwrap();
                thread::sleep(Duration::from_micros(if index % 100 == 0 { 5000 } else { index as u64 % 50 }));
            }
        });
        on.run(|| {
            let (mut received, mut interruptions) = (Vec::new(), 0);
            for round in 0u64.. {
                let (limit, near) = (Duration::from_micros(round % 97), near.clone());
                let outcome = if round % 2 == 0 {
                    within(limit, || read_byte(&*near))
                } else {
                    let reader = spawn(move || read_byte(&*near));
                    tollfree::sleep(limit).unwrap();
                    reader.cancel();
                    reader.join().unwrap()
                };
                match outcome {
                    Ok(byte) => received.push(byte),
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                    Err(error) => {
                        assert_eq!(error.raw_os_error(), Some([libc::ETIMEDOUT, libc::ECANCELED][round as usize % 2]));
                        interruptions += 1;
                    }
                }
            }
            (received, interruptions)
        })
    });
    assert!(received == sent && interruptions > 0, "{} bytes, {interruptions} interruptions", received.len());
}

fn p2_no_connection_is_lost_to_a_deadline(on: On) {
    const COUNT: u8 = 100;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let caller = thread::spawn(move || {
        for number in 0..COUNT {
            net::TcpStream::connect(address).unwrap().write_all(&[number]).unwrap();
            thread::sleep(Duration::from_micros(u64::from(number)));
        }
    });
    let mut numbers = on.run(|| {
        let attempts = (0..).map(|round| within(Duration::from_micros(round % 89), || listener.accept()));
        let accepted =
            attempts.filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut));
        accepted.take(COUNT.into()).map(|accepted| read_byte(accepted.unwrap().0).unwrap()).collect::<Vec<_>>()
    });
    caller.join().unwrap();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..COUNT));
}

fn p2_a_cancelled_write_reports_what_it_sent(on: On) {
    on.run(|| {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let writer = spawn(move || {
            let (block, mut sent) = (vec![1; 1 << 20], 0);
            loop {
                match near.write(&block) {
                    Ok(count) => sent += count,
                    outcome => return (sent, errno(outcome)),
                }
            }
        });
        far.peek(&mut [0]).unwrap();
        pause();
        writer.cancel();
        let (sent, error) = writer.join().unwrap();
        assert_eq!((far.read_to_end(&mut Vec::new()).unwrap(), error), (sent, Some(libc::ECANCELED)));
    });
}

fn p2_every_kind_of_wait_can_be_cancelled(on: On) {
    on.run(|| {
        let (stream, _peer) = tcp_pair();
        let (mut full, _unread) = UnixStream::pair().unwrap();
        let ((empty_pipe, _writer), (_reader, full_pipe)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let (_sender, receiver) = tollfree::sync::channel::<()>(1);
        // A listener with a backlog of none holds one connection, and ignores the next.
        let crowded = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&crowded, 0).unwrap();
        let address = crowded.local_addr().unwrap();
        let _first = tollfree::net::TcpStream::connect(address).unwrap();
        let fibers = vec![
            spawn(move || errno(read_byte(stream))),
            spawn(move || errno(full.write_all(&vec![0; 8 << 20]))),
            spawn(|| errno(TcpListener::bind("127.0.0.1:0").unwrap().accept())),
            spawn(move || errno(tollfree::net::TcpStream::connect(address))),
            spawn(|| errno(UdpSocket::bind("127.0.0.1:0").unwrap().recv_from(&mut [0]))),
            spawn(|| errno(read_byte(File::from(OwnedFd::from(empty_pipe))))),
            spawn(|| errno(File::from(OwnedFd::from(full_pipe)).write_all(&vec![0; 8 << 20]))),
            spawn(|| errno(tollfree::sleep(FOR_EVER))),
            spawn(move || errno(receiver.recv())),
        ];
        pause();
        assert!(fibers.iter().all(|fiber| !fiber.is_finished()));
        fibers.iter().for_each(|fiber| fiber.cancel());
        assert_eq!(join_all(fibers), [Some(libc::ECANCELED); 9]);
    });
}

fn p2_more_cancellations_than_a_queue_holds_all_arrive(on: On) {
    on.run(|| {
        let (near, _far) = UnixStream::pair().unwrap();
        let near = Rc::new(near);
        let readers = spawn_many(5000, |_| {
            let near = near.clone();
            move || errno(read_byte(&*near))
        });
        pause();
        readers.iter().for_each(|reader| reader.cancel());
        assert!(join_all(readers).iter().all(|&error| error == Some(libc::ECANCELED)));
    });
}

fn p2_opens_that_wait_for_ever_starve_nothing_and_can_be_cancelled(on: On) {
    let folder = tempfile::tempdir().unwrap();
    on.run(|| {
        // More than the kernel's default of four workers for each CPU.
        let openers = spawn_many(4 * thread::available_parallelism().unwrap().get() + 8, |number| {
            let path = folder.path().join(number.to_string());
            make_fifo(&path);
            move || errno(if number % 2 == 0 { File::open(path) } else { File::create(path) })
        });
        pause();
        tollfree::fs::write(folder.path().join("plain"), "served").unwrap();
        openers.iter().for_each(|opener| opener.cancel());
        assert!(join_all(openers).iter().all(|&error| error == Some(libc::ECANCELED)));
    });
    assert_eq!(errno(watched(|| within(MOMENT, || File::open(folder.path().join("0"))))), Some(libc::ETIMEDOUT));
}

fn p2_those_who_lose_a_race_for_a_pipe_can_be_cancelled(on: On) {
    on.run(|| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let reader = Rc::new(File::from(OwnedFd::from(reader)));
        for _ in 0..20 {
            let rivals = spawn_many(8, |_| {
                let reader = reader.clone();
                move || read_byte(&*reader).is_ok()
            });
            yield_now();
            writer.write_all(&[1]).unwrap();
            while !rivals.iter().any(|rival| rival.is_finished()) {
                yield_now();
            }
            rivals.iter().for_each(|rival| rival.cancel());
            assert_eq!(join_all(rivals).into_iter().filter(|&won| won).count(), 1);
        }
    });
}

fn p3_a_queued_call_never_reaches_a_reused_number(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            for _ in 0..100 {
                let (old, mut old_peer) = UnixStream::pair().unwrap();
                let (number, old) = (old.as_raw_fd(), Rc::new(old));
                let theirs = old.clone();
                let writer = spawn(move || (&*theirs).write(b"old").unwrap_or(0));
                // The write is queued. Now everything that safe code can do to free the number is done.
                yield_now();
                writer.cancel();
                drop(old);
                let early = UnixStream::pair().unwrap();
                let sent = writer.join().unwrap();
                let late = UnixStream::pair().unwrap();
                assert!([&early.0, &late.0].iter().any(|socket| socket.as_raw_fd() == number));
                for (new, mut new_peer) in [early, late] {
                    (&new).write_all(b"new").unwrap();
                    drop(new);
                    assert_eq!(std::io::read_to_string(&mut new_peer).unwrap(), "new");
                }
                assert_eq!(old_peer.read_to_end(&mut Vec::new()).unwrap(), sent);
            }
        })
    });
}

fn p3_a_number_that_was_waited_on_can_be_waited_on_again(on: On) {
    passes_in_own_process(&[], || {
        on.run(|| {
            let (old, mut old_peer) = UnixStream::pair().unwrap();
            let (number, _clone) = (old.as_raw_fd(), old.try_clone().unwrap());
            assert_eq!(errno(within(MOMENT, || read_byte(old))), Some(libc::ETIMEDOUT));
            let (new, mut new_peer) = UnixStream::pair().unwrap();
            assert_eq!(new.as_raw_fd(), number);
            let reader = spawn(move || read_byte(new).unwrap());
            // The clone keeps the old socket alive, and with it any registration under the old number.
            old_peer.write_all(&[1]).unwrap();
            pause();
            new_peer.write_all(&[2]).unwrap();
            assert_eq!(reader.join().unwrap(), 2);
        })
    });
}

fn p4_busy_fibers_cannot_hold_a_call_back(on: On) {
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

fn p4_a_fiber_whose_calls_never_wait_cannot_hold_a_call_back(on: On) {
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

fn p4_a_slow_read_never_delays_a_fast_one(on: On) {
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
    On::Ring.run(|| {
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
fn p4_a_batch_is_bounded_in_count_and_in_time() {
    assert!(turns_before_the_batch_went(3000, Duration::ZERO) <= 1024);
    assert_eq!(turns_before_the_batch_went(20, Duration::from_millis(1)), 1);
}

#[test]
fn p4_a_burst_of_results_is_handed_out_at_once() {
    if !needs_io_uring() {
        return;
    }
    On::Ring.run(|| {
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
fn p4_a_lone_fiber_never_waits_for_company() {
    if !needs_io_uring() {
        return;
    }
    let group = Group::new();
    let counters = group.counters();
    On::Ring.run_group(group, |_| {
        let (idle, _peer) = UnixStream::pair().unwrap();
        let idle = Rc::new(idle);
        let crowd = spawn_many(400, |_| {
            let idle = idle.clone();
            move || read_byte(&*idle)
        });
        pause();
        // A wait for company would end in a time-out, which the kernel counts as a sleep.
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

/// The kinds of descriptor that this process has open.
fn open_kinds() -> String {
    let links =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

fn assert_runs_on_epoll(group: Group) {
    let outcome = try_run(group, |_| {
        let (mut near, far) = tcp_pair();
        near.write_all(&[3]).unwrap();
        (read_byte(far).unwrap(), open_kinds().contains("[eventpoll]"), open_kinds().contains("[io_uring]"))
    });
    assert_eq!(outcome.unwrap(), [(3, true, false)]);
}

#[test]
fn p5_epoll_takes_over_whichever_part_of_io_uring_is_refused() {
    passes_in_own_process(&[], || {
        for refused in CONTAINER[..3].chunks(1).chain([CONTAINER]) {
            refusing(refused, || assert_runs_on_epoll(Group::new()));
            refusing(refused, || {
                assert_runs_on_epoll(Group::new().pool(tollfree::Calls::ALL, tollfree::Pool::polled()))
            });
        }
    });
}

#[test]
fn p5_epoll_can_be_asked_for() {
    passes_in_own_process(&[("TOLLFREE_BACKEND", " Epoll\r")], || assert_runs_on_epoll(Group::new()));
}

#[test]
fn p5_the_ring_is_used_where_it_is_allowed() {
    if needs_io_uring() {
        passes_in_own_process(&[], || {
            let kinds = On::Ring.run(open_kinds);
            assert!(kinds.contains("[io_uring]") && !kinds.contains("[eventpoll]"), "{kinds}");
        });
    }
}

fn overflow_is_reported(refused: &[i64]) {
    fn descend(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box([descend(depth + 1); 32])[7] }
    }
    let line = line!() + 2;
    let output = in_own_process(&[], || {
        let main = |_| (spawn(|| ()).join(), spawn(|| descend(0)).join().is_ok()).1;
        refusing(refused, || try_run(Group::new().name("deep"), main)).unwrap();
    });
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(report.contains(&format!("fiber 2 of client 'deep-0', spawned at {}:{line}:", file!())), "{report}");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

#[test]
fn p6_an_overflow_names_its_fiber() {
    overflow_is_reported(&[]);
}

#[test]
fn p6_an_overflow_names_its_fiber_where_guards_need_mprotect() {
    overflow_is_reported(&[libc::SYS_madvise]);
}

#[test]
fn p6_the_smallest_stack_has_room_to_report_a_panic() {
    passes_in_own_process(&[("RUST_BACKTRACE", "full")], || {
        let group = Group::new().stack_size(16 << 10);
        assert_eq!(On::Ring.run_group(group, |_| spawn(|| panic!("small")).join().is_err()), [true]);
    });
}

fn p6_a_panic_ends_one_fiber(on: On) {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("an unwanted result");
        }
    }
    on.run(|| {
        let ((near, mut far), (doomed, watcher)) = (tcp_pair(), tcp_pair());
        let sibling = spawn(move || read_byte(near).unwrap());
        drop(spawn(|| PanicsWhenDropped));
        let panicked = spawn(move || {
            let _owned = doomed;
            pause();
            panic!("just this one")
        });
        assert_eq!(panicked.join().unwrap_err().downcast_ref(), Some(&"just this one"));
        assert_eq!(read_byte(watcher).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        far.write_all(&[4]).unwrap();
        assert_eq!(sibling.join().unwrap(), 4);
    });
}

fn p6_calls_made_while_unwinding_do_not_switch(on: On) {
    struct Farewell(tollfree::net::TcpStream);
    impl Drop for Farewell {
        fn drop(&mut self) {
            yield_now();
            pause();
            self.0.write_all(&[tollfree::blocking(|| 8)]).unwrap();
        }
    }
    on.run(|| {
        let ((near, far), mutex) = (tcp_pair(), Mutex::new(()));
        let guard = mutex.lock().unwrap();
        let unwinder = spawn(move || {
            let _farewell = Farewell(near);
            panic!("unwinding")
        });
        yield_now();
        drop(guard);
        assert!(unwinder.is_finished() && !mutex.is_poisoned());
        assert_eq!(read_byte(far).unwrap(), 8);
    });
}
