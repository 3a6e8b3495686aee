//! `select!`, on fibers and on plain threads.

use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use tollfree::mem::{Access, Import, Region};
use tollfree::net::{TcpListener, TcpStream, UdpSocket};
use tollfree::rpc::{Client, Server};
use tollfree::sync::channel;
use tollfree::{Readable, Writable, is_cancellation, select, with_timeout};

use crate::support::*;

everywhere!(each_kind_of_source_ends_the_wait, a_cancellation_ends_the_wait);

fn each_kind_of_source_ends_the_wait(on: On) {
    on.run(|| each_kind(&format!("{on:?}")));
}

#[test]
fn each_kind_of_source_ends_a_threads_wait() {
    watched(|| each_kind("thread"));
    refusing(CONTAINER, || watched(|| each_kind("filtered")));
}

fn each_kind(tag: &str) {
    let name = format!("select-{}-{tag}", std::process::id());
    let (listener, (mut near, far)) = (TcpListener::bind("127.0.0.1:0").unwrap(), tcp_pair());
    let (datagrams, (mut pipe, mut pipe_input)) = (UdpSocket::bind("127.0.0.1:0").unwrap(), std::io::pipe().unwrap());
    let (region, server) = (Region::new(64, Access::ReadWrite).unwrap(), Server::bind(&name).unwrap());
    region.export(&name).unwrap();
    let (import, client) = (Import::open(&name).unwrap(), Client::connect(&name).unwrap());
    let (other_server, (sender, numbers)) = (Server::bind(&format!("{name}-2")).unwrap(), channel(1));
    let other_client = Client::connect(&format!("{name}-2")).unwrap();
    let (mut call, (order, orders)) = (Some(other_client.start(b"ask").unwrap()), channel(1));
    thread::scope(|threads| {
        threads.spawn(|| {
            for step in orders.iter() {
                pause();
                match step {
                    0 => sender.send(7).unwrap(),
                    1 => near.write_all(b"s").unwrap(),
                    2 => drop(TcpStream::connect(listener.local_addr().unwrap()).unwrap()),
                    3 => _ = datagrams.send_to(b"d", datagrams.local_addr().unwrap()).unwrap(),
                    4 => pipe_input.write_all(b"p").unwrap(),
                    5 => import.notify(0, b"", 9).unwrap(),
                    6 => drop(client.start(b"request").unwrap()),
                    _ => other_server.receive().unwrap().reply(b"reply").unwrap(),
                }
            }
        });
        for step in 0..8 {
            order.send(step).unwrap();
            let seen = select! {
                number = &numbers => (0, number.unwrap() == 7),
                () = &far => (1, read_byte(&far).unwrap() == b's'),
                accepted = &listener => (2, accepted.unwrap().1.ip().is_loopback()),
                () = &datagrams => (3, datagrams.recv(&mut [0; 9]).unwrap() == 1),
                () = Readable(pipe.as_fd()) => (4, read_byte(&mut pipe).unwrap() == b'p'),
                notification = &region => (5, notification.unwrap().word() == 9),
                request = &server => (6, request.unwrap().bytes() == b"request"),
                reply = call.as_mut() => (7, reply.unwrap() == b"reply"),
                () = FOR_EVER => unreachable!(),
            };
            assert_eq!(seen.unwrap(), (step, true));
        }
        drop(order);
    });
    let soon = Instant::now() + SHORT_WAIT;
    assert!(select! { _ = &numbers => false, () = soon => Instant::now() >= soon }.unwrap());
    let late = with_timeout(SHORT_WAIT, || select! { _ = &numbers => (), () = &far => () });
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
    Writable(&pipe_input).wait().unwrap();
    assert_eq!(with_timeout(SHORT_WAIT, || Readable(&pipe).wait()).unwrap_err().kind(), ErrorKind::TimedOut);
}

fn a_cancellation_ends_the_wait(on: On) {
    on.run(|| {
        let mut waiter = spawn(|| {
            let ((_near, far), listener) = (tcp_pair(), TcpListener::bind("127.0.0.1:0").unwrap());
            is_cancellation(&select! { () = &far => (), _ = &listener => () }.unwrap_err())
        });
        assert!(select! { () = &mut waiter => false, () = 5 * SHORT_WAIT => true }.unwrap());
        waiter.cancel();
        select! { () = &mut waiter => () }.unwrap();
        assert!(waiter.join().unwrap());
    });
}

#[test]
fn racing_selects_lose_and_repeat_nothing() {
    const COUNT: usize = 3000;
    let [(first, from_first), (second, from_second)] = [channel(1), channel(2)];
    let mut taken = thread::scope(|threads| {
        threads.spawn(move || (0..COUNT).try_for_each(|value| first.send(value)));
        threads.spawn(move || {
            (COUNT..2 * COUNT).try_for_each(|value| select! { () = &second => second.try_send(value).unwrap() })
        });
        let take_all = |_| {
            let (mut open, mut taken) = (vec![&from_first, &from_second], Vec::new());
            while !open.is_empty() {
                match select! { taken = open.clone() => taken }.unwrap() {
                    (_, Ok(value)) => taken.push(value),
                    (index, Err(_)) => _ = open.remove(index),
                }
            }
            taken
        };
        try_run(tollfree::Group::new().clients(3), take_all).unwrap().concat()
    });
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..2 * COUNT));
}

#[test]
fn ready_sources_share_the_choice_and_come_before_a_time_out() {
    let [(first, from_first), (second, from_second)] = [channel(200), channel(200)];
    (0..200).for_each(|_| (first.send(0).unwrap(), second.send(1).unwrap()).0);
    let choose =
        |_| select! { () = Duration::ZERO => 1000, a = &from_first => a.unwrap(), b = &from_second => b.unwrap() };
    let seconds: usize = (0..200).map(choose).map(Result::unwrap).sum();
    assert!((20..180).contains(&seconds), "{seconds}");
}

#[test]
fn a_reset_is_left_for_the_read() {
    On::Uring.run(|| {
        let (near, far) = tcp_pair();
        near.set_linger(Some(Duration::ZERO)).unwrap();
        spawn(move || drop(near));
        select! { () = &far => () }.unwrap();
        assert_eq!(errno(read_byte(&far)), Some(libc::ECONNRESET));
    });
}
