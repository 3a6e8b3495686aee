//! One writer's frames, for many readers.

use std::io::ErrorKind::{AddrInUse, BrokenPipe, ConnectionReset, InvalidInput};
use std::io::Read;
use std::time::Instant;
use std::{fs, io};

use tollfree::job::{Publisher, SlowReader, Subscriber};

use crate::hosts;
use crate::nodes::*;
use crate::support::*;

fn frame(number: u64, most: usize) -> Vec<u8> {
    pattern(number, most - number as usize % 3)
}

fn publish(publisher: &mut Publisher, numbers: std::ops::Range<u64>) {
    for number in numbers {
        let mut loan = publisher.loan().unwrap();
        let bytes = frame(number, loan.len());
        loan[..bytes.len()].copy_from_slice(&bytes);
        assert_eq!(loan.publish(bytes.len()).unwrap(), number);
    }
}

#[track_caller]
fn expect(subscriber: &mut Subscriber, numbers: std::ops::Range<u64>, most: usize) {
    for number in numbers {
        let got = subscriber.receive().unwrap();
        assert!((got.sequence(), got.missed()) == (number, 0) && *got == frame(number, most), "{number}: {got:?}");
    }
}

/// Starts a writer on the first host, and gives its address to readers on the second.
fn writer(cluster: &Cluster, role: &Role) -> (Child, impl Fn(&str) -> Child) {
    let (name, listen) = (name(), cluster.network().map(|_| hosts::address(0)));
    let mut command = cluster.on(0, role.command(&format!("writer {name}")));
    let writer = Child::start(command.envs(listen.iter().map(|address| ("TOLLFREE_LISTEN", address))));
    let address = listen.map_or(name.clone(), |host| format!("{host}/{name}"));
    (writer, move |part| Child::start(&mut cluster.on(1, role.command(&format!("{part} {address}")))))
}

#[test]
fn readers_see_the_writers_own_memory_and_cannot_write_it() {
    let (_dog, name) = (watchdog(), name());
    let mut publisher = Publisher::new(&name, 5000, 4, SlowReader::HoldsBack).unwrap();
    let mut subscriber = Subscriber::open(&name).unwrap();
    assert!(subscriber.poll().unwrap().is_none());
    waits(|| subscriber.receive().map(drop));
    fails(publisher.loan().unwrap().publish(5001), InvalidInput, "at most 5000 bytes");
    let mut loan = publisher.loan().unwrap();
    let written = loan.as_mut_ptr();
    loan.publish(1).unwrap();
    let seen = subscriber.poll().unwrap().unwrap().as_ptr();
    // SAFETY: both point into live mappings, and no reference does.
    unsafe {
        written.write_volatile(42);
        assert_eq!(seen.read_volatile(), 42);
        let page = seen.map_addr(|address| address / 4096 * 4096).cast_mut().cast();
        assert_eq!(libc::mprotect(page, 4096, libc::PROT_READ | libc::PROT_WRITE), -1);
        assert_eq!(
            fs::File::open("/dev/zero")
                .unwrap()
                .read(std::slice::from_raw_parts_mut(seen.cast_mut(), 1))
                .unwrap_err()
                .raw_os_error(),
            Some(libc::EFAULT)
        );
    }
    fails(Publisher::new(&name, 1, 1, SlowReader::Misses), AddrInUse, "already");
    fails(Publisher::new("other", 0, 1, SlowReader::Misses), InvalidInput, "bytes, not 0");
    fails(Publisher::new("other", 1, 0, SlowReader::Misses), InvalidInput, "frames, not 0");
}

#[test]
fn a_slow_reader_holds_the_writer_back_until_it_moves_or_goes() {
    let (_dog, name) = (watchdog(), name());
    let mut publisher = Publisher::new(&name, 100, 4, SlowReader::HoldsBack).unwrap();
    publish(&mut publisher, 0..10);
    let mut late = Subscriber::open(&name).unwrap();
    publish(&mut publisher, 10..11);
    waits(|| publisher.loan().map(drop));
    expect(&mut late, 7..9, 100);
    publish(&mut publisher, 11..13);
    waits(|| publisher.flush());
    drop(late);
    publish(&mut publisher, 13..100);
    assert_eq!(publisher.readers(), 0);
}

#[test]
fn a_slow_reader_is_told_what_it_missed_and_keeps_the_frame_that_it_holds() {
    let (_dog, name) = (watchdog(), name());
    let mut publisher = Publisher::new(&name, 100, 4, SlowReader::Misses).unwrap();
    let mut subscriber = Subscriber::open(&name).unwrap();
    publish(&mut publisher, 0..1);
    let held = subscriber.receive().unwrap();
    publish(&mut publisher, 1..1000);
    assert!(*held == frame(0, 100));
    drop((held, publisher));
    assert_eq!(subscriber.receive().map(|got| (got.sequence(), got.missed())).unwrap(), (996, 995));
    expect(&mut subscriber, 997..1000, 100);
    fails(subscriber.receive().map(drop), BrokenPipe, "has ended its frames");
}

#[test]
fn under_a_racing_writer_every_frame_is_whole_or_counted_as_missed() {
    const FRAMES: u64 = 10_000;
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part == "writer" {
            let mut publisher = Publisher::new(address, 600, 2, SlowReader::Misses).unwrap();
            publisher.wait_for_readers(2).unwrap();
            publish(&mut publisher, 0..FRAMES);
            return publisher.flush().unwrap();
        }
        let (mut subscriber, mut next) = (Subscriber::open_waiting(address).unwrap(), 0);
        while next < FRAMES {
            let got = subscriber.receive().unwrap();
            assert!(got.sequence() == next + got.missed() && *got == frame(got.sequence(), 600));
            next = got.sequence() + 1;
        }
    });
    for cluster in Cluster::both(2) {
        let (_dog, (writer, reader)) = (watchdog(), writer(&cluster, &role));
        [reader("one"), reader("other"), writer].into_iter().for_each(Child::finish);
    }
}

#[test]
fn frames_cross_once_for_each_host_and_none_is_lost_when_the_relaying_reader_is_killed() {
    const LEN: usize = 100_000;
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part == "writer" {
            let mut publisher = Publisher::new(address, LEN, 4, SlowReader::HoldsBack).unwrap();
            publisher.wait_for_readers(4).unwrap();
            publish(&mut publisher, 0..60);
            return publisher.flush().unwrap();
        }
        let read = || {
            let mut subscriber = Subscriber::open_waiting(address).unwrap();
            signal();
            expect(&mut subscriber, 0..30, LEN);
            if part == "victim" {
                let _held = subscriber.receive().unwrap();
                linger();
            }
            expect(&mut subscriber, 30..60, LEN);
        };
        if part == "fiber" { on_a_fiber(read) } else { read() }
    });
    for cluster in Cluster::both(2) {
        let counter = cluster.network().map(|network| network.count_packets(1, "meta l4proto tcp"));
        let (_dog, (writer, reader)) = (watchdog(), writer(&cluster, &role));
        let mut victim = reader("victim");
        victim.await_signal();
        let others = ["fiber", "thread", "thread"].map(reader);
        victim.await_signal();
        victim.kill();
        others.into_iter().chain([writer]).for_each(Child::finish);
        // Four copies would be over 200 frames.
        assert!(counter.is_none_or(|counter| (60..100).contains(&(counter.bytes() as usize / LEN))));
    }
}

#[test]
fn readers_go_on_while_the_relaying_reader_is_stopped() {
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part == "writer" {
            let mut publisher = Publisher::new(address, 100, 8, SlowReader::HoldsBack).unwrap();
            linger();
            publish(&mut publisher, 0..5);
            return linger();
        }
        let mut subscriber = Subscriber::open_waiting(address).unwrap();
        signal();
        while part == "polling" && subscriber.poll().unwrap().map(|got| assert_eq!(got.sequence(), 0)).is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        expect(&mut subscriber, (part == "polling").into()..5, 100);
    });
    let Some(cluster) = Cluster::new(2) else { return };
    let (_dog, (mut writer, reader)) = (watchdog(), writer(&cluster, &role));
    let [relaying, waiting, polling] = ["relaying", "waiting", "polling"].map(|part| {
        let mut reader = reader(part);
        reader.await_signal();
        reader
    });
    relaying.freeze();
    writer.resume();
    [reader("late"), waiting, polling].into_iter().for_each(Child::finish);
    // The writer's exit would wait for it.
    relaying.kill();
    writer.finish();
}

fn has_thread(prefix: &[u8]) -> bool {
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| fs::read(task.path().join("comm")));
    names.flatten().any(|name| name.starts_with(prefix))
}

#[test]
fn a_busy_reader_goes_on_after_the_writer_has_dropped_its_relay() {
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part == "writer" {
            let mut publisher = Publisher::new(address, 100, 8, SlowReader::HoldsBack).unwrap();
            publish(&mut publisher, 0..1);
            linger();
            while publisher.readers() > 1 {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            linger();
            publish(&mut publisher, 1..5);
            return publisher.flush().unwrap();
        }
        let mut subscriber = Subscriber::open_waiting(address).unwrap();
        expect(&mut subscriber, 0..1, 100);
        linger();
        if part == "relaying" {
            eventually(|| !has_thread(b"tollfree-relay"))
        } else {
            expect(&mut subscriber, 1..5, 100)
        }
    });
    let Some(cluster) = Cluster::new(2) else { return };
    let (_dog, (mut writer, reader)) = (watchdog(), writer(&cluster, &role));
    writer.await_signal();
    let [relaying, busy] = ["relaying", "busy"].map(|part| {
        let mut reader = reader(part);
        reader.await_signal();
        reader
    });
    relaying.freeze();
    writer.resume();
    writer.await_signal();
    relaying.thaw();
    relaying.finish();
    writer.resume();
    [busy, writer].into_iter().for_each(Child::finish);
}

#[test]
fn an_idle_writer_keeps_nothing_for_a_host_whose_readers_have_gone() {
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part != "writer" {
            let _subscriber = Subscriber::open_waiting(address).unwrap();
            return linger();
        }
        let _publisher = Publisher::new(address, 10, 8, SlowReader::HoldsBack).unwrap();
        linger();
        eventually(|| !has_thread(b"tollfree-fanout"));
    });
    let Some(cluster) = Cluster::new(2) else { return };
    let (writer, reader) = writer(&cluster, &role);
    reader("reader").finish();
    writer.finish();
}

#[test]
fn readers_get_the_last_frames_and_then_hear_how_the_writer_ended() {
    let role = role(|part| {
        let (part, address) = part.split_once(' ').unwrap();
        if part == "writer" {
            let mut publisher = Publisher::new(address, 10, 8, SlowReader::HoldsBack).unwrap();
            publisher.wait_for_readers(1).unwrap();
            publish(&mut publisher, 0..3);
            return linger();
        }
        let mut subscriber = Subscriber::open_waiting(address).unwrap();
        expect(&mut subscriber, 0..3, 10);
        signal();
        let error = loop {
            match tollfree::with_deadline(Instant::now(), || subscriber.poll().map(|found| assert!(found.is_none()))) {
                Ok(()) => std::thread::yield_now(),
                Err(error) => break io::Result::<()>::Err(error),
            }
        };
        if part == "killed" {
            fails(error, ConnectionReset, "the writer died")
        } else {
            fails(error, BrokenPipe, "has ended")
        }
    });
    for (cluster, part) in ["killed", "dropped"].into_iter().flat_map(|part| Cluster::both(2).map(move |it| (it, part)))
    {
        let (_dog, (writer, reader)) = (watchdog(), writer(&cluster, &role));
        let mut reader = reader(part);
        reader.await_signal();
        if part == "killed" {
            writer.kill()
        } else {
            writer.finish()
        }
        reader.finish();
    }
}
