//! Lost packets, partitions and dead hosts.

use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{Access, Import, Peer, Registrations};
use tollfree::rpc::{Client, Server};

use crate::hosts::*;
use crate::support::*;

const SLOT: usize = 300_000;
const SHORT_TIMEOUT: &[(&str, &str)] = &[("TOLLFREE_NODE_TIMEOUT", "2")];

/// Every fourth is long enough to go direct.
fn message(number: u64) -> Vec<u8> {
    pattern(number, [SLOT, 8, 5000, 0][number as usize % 4])
}

/// Takes numbered notifications, stream bytes and calls, and asserts that each comes once, whole and in its turn.
fn check_traffic() {
    let region = export("name", SLOT, Access::ReadWrite);
    let (server, listener) = (Server::bind("name").unwrap(), Listener::bind("name").unwrap());
    signal();
    let mut reader = listener.accept().unwrap().0;
    for number in 0.. {
        let request = server.receive().unwrap();
        let (called, is_last): (u64, bool) = request.value().unwrap();
        let (arrival, expected) = (region.poll().unwrap().unwrap(), message(number));
        assert_eq!((called, arrival.word(), arrival.range()), (number, number, 0..expected.len()));
        assert!(region.poll().unwrap().is_none() && contents(&region).starts_with(&expected));
        let mut streamed = vec![0; expected.len() / 10];
        reader.read_exact(&mut streamed).unwrap();
        assert!(expected.starts_with(&streamed));
        request.reply_value(&number).unwrap();
        if is_last {
            return assert_eq!(reader.read(&mut [0]).unwrap(), 0);
        }
    }
}

/// Sends what [`check_traffic`] expects, from its signal until it is resumed, and a few rounds more.
fn make_traffic() {
    let (name, is_over) = (format!("{}/name", address(0)), AtomicBool::new(false));
    let (import, client) = (Import::open(&name).unwrap(), Client::connect(&name).unwrap());
    let mut writer = stream::connect(&name).unwrap().1;
    thread::scope(|scope| {
        scope.spawn(|| (linger(), is_over.store(true, Relaxed)));
        for number in 0.. {
            let (bytes, is_last) = (message(number), number % 4 == 3 && is_over.load(Relaxed));
            let mut send = import.start_notify(0, bytes.clone(), number);
            let mut fetch = import.start_fetch(0, vec![0; bytes.len()]);
            writer.write_all(&bytes[..bytes.len() / 10]).unwrap();
            send.wait().and_then(|()| fetch.wait()).unwrap();
            assert!(fetch.into_buffer() == bytes);
            assert_eq!(client.call_value::<_, u64>(&(number, is_last)).unwrap(), number);
            if is_last {
                return;
            }
        }
    });
}

fn under_traffic(disturb: impl FnOnce(&Network)) {
    let role = role(|part| if part == "checker" { check_traffic() } else { make_traffic() });
    let Some(network) = Network::new(2) else { return };
    let checker = network.node(0, &role, "checker", &[]);
    let mut maker = network.client(1, &role, "maker", &[]);
    maker.await_signal();
    disturb(&network);
    maker.finish();
    checker.finish();
}

#[test]
fn lost_packets_lose_repeat_and_reorder_nothing() {
    under_traffic(|network| {
        let faults = [0, 1].map(|host| network.drop_packets(host, "numgen random mod 100 < 3"));
        eventually(|| faults.iter().all(|fault| fault.count() >= 200));
    });
}

#[test]
fn short_partitions_lose_repeat_and_reorder_nothing() {
    under_traffic(|network| {
        for hosts in [&[0][..], &[1], &[0, 1]] {
            let faults: Vec<_> = hosts.iter().map(|&host| network.drop_packets(host, "")).collect();
            thread::sleep(Duration::from_millis(500 * hosts.len() as u64));
            eventually(|| faults.iter().any(|fault| fault.count() > 0));
            faults.into_iter().for_each(Fault::heal);
            thread::sleep(Duration::from_millis(700));
        }
    });
}

/// Only the library's own timeout can end these waits: the kernel would go on trying for longer than the watchdog.
#[test]
fn a_dead_host_fails_its_pending_calls_leaves_the_others_working_and_can_come_back() {
    let role = role(|part| {
        if part == "exporter" {
            let _all = (export("name", 8 << 20, Access::ReadWrite), Server::bind("name"), Listener::bind("name"));
            return linger();
        }
        let (name, old, other) = (format!("{}/name", address(0)), import(0, "name"), import(2, "name"));
        let (client, (mut reader, mut writer)) = (Client::connect(&name).unwrap(), stream::connect(&name).unwrap());
        let mut call = client.start(b"").unwrap();
        old.send(0, b"old life").unwrap();
        linger();
        thread::scope(|scope| {
            let waiters = [
                scope.spawn(|| fails(old.send(0, &vec![1; 8 << 20]), ErrorKind::ConnectionReset, "cannot be reached")),
                scope.spawn(|| fails(old.fetch(0, &mut [0]), ErrorKind::ConnectionReset, "cannot be reached")),
                scope.spawn(|| fails(call.wait(), ErrorKind::ConnectionReset, "died")),
                scope.spawn(|| fails(reader.read(&mut [0]), ErrorKind::ConnectionReset, "died")),
                scope.spawn(|| fails(writer.write_all(&[1; 300_000]), ErrorKind::ConnectionReset, "died")),
            ];
            while !waiters.iter().all(|waiter| waiter.is_finished()) {
                other.send(0, b"x").unwrap();
                let_others_sleep();
            }
        });
        fails(Import::open(&name), ErrorKind::HostUnreachable, &address(0));
        linger();
        let mut word = [1; 8];
        eventually(|| Import::open(&name).and_then(|import| import.fetch(0, &mut word)).is_ok());
        assert_eq!(word, [0; 8]);
        fails(old.send(0, b"x"), ErrorKind::ConnectionReset, "died");
        other.send(0, b"x").unwrap();
    });
    let Some(mut network) = Network::new(3) else { return };
    let [doomed, _other] = [0, 2].map(|host| network.node(host, &role, "exporter", SHORT_TIMEOUT));
    let mut importer = network.client(1, &role, "importer", SHORT_TIMEOUT);
    importer.await_signal();
    network.unplug(0);
    doomed.kill();
    importer.resume();
    importer.await_signal();
    network.reboot(0);
    let _reborn = network.node(0, &role, "exporter", SHORT_TIMEOUT);
    importer.finish();
}

#[test]
fn a_node_that_is_back_before_its_death_was_noticed_is_imported_at_the_first_try() {
    let role = role(|part| {
        if let Ok(life) = part.parse() {
            let region = export("name", 8, Access::Read);
            return region.store(0, life).map(|()| linger()).unwrap();
        }
        let mut earlier = Vec::<Import>::new();
        for life in 0..3_u64 {
            let (import, mut word) = (import(0, "name"), [0; 8]);
            import.fetch(0, &mut word).unwrap();
            assert_eq!(u64::from_le_bytes(word), life);
            earlier.iter().for_each(|old| fails(old.fetch(0, &mut word), ErrorKind::ConnectionReset, "died"));
            earlier.push(import);
            linger();
        }
    });
    let Some(mut network) = Network::new(2) else { return };
    let mut exporter = network.node(0, &role, "0", &[]);
    let mut importer = network.client(1, &role, "importer", &[("TOLLFREE_NODE_TIMEOUT", "1000")]);
    for (life, is_reboot) in [("1", false), ("2", true)] {
        importer.await_signal();
        if is_reboot {
            network.unplug(0);
            network.reboot(0);
        }
        exporter.kill();
        exporter = network.node(0, &role, life, &[]);
        importer.resume();
    }
    importer.await_signal();
    importer.finish();
}

fn processor_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

#[test]
fn an_idle_importer_sleeps_and_is_kept_and_a_silent_one_is_reported() {
    let role = role(|part| {
        if part == "importer" {
            let import = import(0, "name");
            let before = processor_time();
            thread::sleep(Duration::from_secs(3));
            assert!(processor_time() - before < Duration::from_millis(300), "the library's thread does not sleep");
            return import.notify(0, &[], 0).map(|()| linger()).unwrap();
        }
        let region = export("name", 8, Access::ReadWrite);
        signal();
        let (sender, start) = (region.wait().unwrap().sender(), Instant::now());
        let error = region.wait().unwrap_err();
        assert_eq!((error.kind(), Peer::behind(&error)), (ErrorKind::ConnectionReset, Some(sender)));
        assert!(start.elapsed() > Duration::from_millis(500));
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", SHORT_TIMEOUT);
    let mut importer = network.client(1, &role, "importer", &[]);
    importer.await_signal();
    let _partition = network.drop_packets(0, "");
    exporter.finish();
}

/// Each transfer takes twice the timeout, and its bytes keep every beat waiting.
#[test]
fn a_slow_link_is_not_a_dead_one() {
    const SIZE: usize = 1 << 20;
    let role = role(|part| {
        if part == "exporter" {
            let _region = export("name", SIZE, Access::ReadWrite);
            return linger();
        }
        let (import, bytes, mut fetched) = (import(0, "name"), pattern(1, SIZE), vec![0; SIZE]);
        import.send(0, &bytes).and_then(|()| import.fetch(0, &mut fetched)).unwrap();
        assert!(fetched == bytes && Registrations::now().misses() == 2);
    });
    let Some(network) = Network::new(2) else { return };
    [0, 1].into_iter().for_each(|host| network.throttle(host, 2000));
    let variables = [SHORT_TIMEOUT[0], ("FI_PROVIDER", "tcp")];
    let _exporter = network.node(0, &role, "exporter", &variables);
    network.client(1, &role, "importer", &variables).finish();
}
