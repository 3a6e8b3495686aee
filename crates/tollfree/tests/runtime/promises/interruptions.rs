//! A result that beats its cancellation or deadline is delivered, and every wait can be cancelled.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{net, thread};

use tollfree::fs::File;
use tollfree::net::{TcpListener, UdpSocket, UnixStream};
use tollfree::yield_now;

use crate::support::*;

everywhere!(
    no_byte_is_lost_to_a_deadline_or_a_cancellation,
    no_connection_is_lost_to_a_deadline,
    a_cancelled_write_reports_what_it_sent,
    every_kind_of_wait_can_be_cancelled,
    more_cancellations_than_a_queue_holds_all_arrive,
    opens_that_wait_for_ever_starve_nothing_and_can_be_cancelled,
    those_who_lose_a_race_for_a_pipe_can_be_cancelled,
);

fn no_byte_is_lost_to_a_deadline_or_a_cancellation(on: On) {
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

fn no_connection_is_lost_to_a_deadline(on: On) {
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

fn a_cancelled_write_reports_what_it_sent(on: On) {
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

fn every_kind_of_wait_can_be_cancelled(on: On) {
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

fn more_cancellations_than_a_queue_holds_all_arrive(on: On) {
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

fn opens_that_wait_for_ever_starve_nothing_and_can_be_cancelled(on: On) {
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
    assert_eq!(errno(watched(|| within(SHORT_WAIT, || File::open(folder.path().join("0"))))), Some(libc::ETIMEDOUT));
}

fn those_who_lose_a_race_for_a_pipe_can_be_cancelled(on: On) {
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
