//! What only shows between hosts. The tests in `mem` cover the rest, on both transports.

use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{Access, Import, Registrations};
use tollfree::rpc::{Client, Extent, Server};

use crate::hosts::*;
use crate::support::*;

const LARGE: usize = 6 << 20;

fn idle_exporter() {
    let _region = export("region", LARGE, Access::ReadWrite);
    linger();
}

#[test]
fn a_peer_on_this_host_uses_shared_memory_and_one_on_another_the_network() {
    let role = role(|part| {
        if part == "exporter" {
            let region = export("region", 8, Access::ReadWrite);
            signal();
            for is_remote in [false, true] {
                let arrival = region.wait().unwrap();
                assert_eq!((arrival.sender().is_remote(), region.load(0).unwrap()), (is_remote, arrival.word()));
            }
            return linger();
        }
        let (import, word) = (import(0, "region"), part.len() as u64);
        import.notify(0, &word.to_le_bytes(), word).unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let ways = (maps.contains("memfd:tollfree-region"), maps.contains("libfabric"), tcp_sockets("01"));
        assert_eq!(ways, if part == "near" { (true, false, 0) } else { (false, true, 1 + usize::from(is_on_rxm())) });
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    network.client(0, &role, "near", &[]).finish();
    network.client(1, &role, "far", &[]).finish();
    exporter.finish();
}

/// Long transfers bypass the messages that short ones travel in, and many of each are under way at once.
#[test]
fn long_and_short_transfers_take_effect_in_order_while_the_exporter_does_nothing() {
    let role = role(|part| {
        if part == "exporter" {
            return idle_exporter();
        }
        let (import, mut model, mut state) = (import(0, "region"), vec![0; LARGE], 1_u64);
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        for _ in 0..8 {
            let (mut sends, mut fetches) = (Vec::new(), Vec::new());
            for seed in 0..25 {
                let len = [0, 8, 70_000, (256 << 10) - 1, 256 << 10, (1 << 20) + 1, 5 << 20][below(7)];
                let offset = below(if len < 100 { 300_000 } else { 100_000 });
                if below(3) == 0 {
                    fetches.push((import.start_fetch(offset, vec![0; len]), model[offset..][..len].to_vec()));
                } else {
                    model[offset..][..len].copy_from_slice(&pattern(seed, len));
                    sends.push(import.start_send(offset, pattern(seed, len)));
                }
            }
            sends.iter_mut().for_each(|send| send.wait().unwrap());
            for (mut fetch, expected) in fetches {
                fetch.wait().unwrap();
                assert!(fetch.into_buffer() == expected);
            }
        }
        let counts = Registrations::now();
        assert!(counts.hits() + counts.misses() > 50, "too few went direct: {counts:?}");
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
}

#[test]
fn a_notification_follows_all_of_a_long_send() {
    let role = role(|part| {
        let (size, rounds) = (LARGE / 3, 0..30);
        if part == "exporter" {
            let (region, mut bytes) = (export("region", 30 * size, Access::ReadWrite), vec![0; size]);
            signal();
            for round in rounds {
                let arrival = region.wait().unwrap();
                assert_ne!(region.load(arrival.range().end - 8).unwrap(), 0);
                region.read(arrival.range().start, &mut bytes).unwrap();
                assert!(arrival.word() == round && bytes == pattern(round, size));
            }
            return;
        }
        let import = import(0, "region");
        let start = |round| import.start_notify(round as usize * size, pattern(round, size), round);
        rounds.map(start).collect::<Vec<_>>().iter_mut().for_each(|send| send.wait().unwrap());
        let counts = Registrations::now();
        assert_eq!(counts.hits() + counts.misses(), 30);
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
    exporter.finish();
}

#[test]
fn a_buffer_that_is_taken_back_early_is_left_alone_and_its_send_goes_on() {
    let role = role(|part| {
        if part == "exporter" {
            return idle_exporter();
        }
        let (import, mut fetched) = (import(0, "region"), vec![0; LARGE]);
        for round in 0..12 {
            // Each round takes the buffers back at a later stage.
            let pause = || thread::sleep(std::time::Duration::from_micros(round * round * 50));
            let send = import.start_send(0, pattern(round, LARGE));
            pause();
            let mut buffer = send.into_buffer();
            buffer.fill(0);
            let fetch = import.start_fetch(0, buffer);
            pause();
            let mut buffer = fetch.into_buffer();
            buffer.fill(0);
            import.fetch(0, &mut fetched).unwrap();
            assert!(fetched == pattern(round, LARGE) && buffer == vec![0; LARGE]);
        }
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
}

#[test]
fn a_deadline_ends_a_transfer_to_a_stopped_exporter() {
    let role = role(|part| {
        if part == "exporter" {
            return idle_exporter();
        }
        let (import, mut bytes) = (import(0, "region"), pattern(1, LARGE));
        linger();
        waits(|| import.send(0, &bytes));
        waits(|| import.fetch(0, &mut bytes));
        bytes.fill(0);
        linger();
        let mut fetched = vec![0; LARGE];
        tollfree::with_deadline(Instant::now() + std::time::Duration::from_secs(100), || import.fetch(0, &mut fetched))
            .unwrap();
        assert!(fetched == pattern(1, LARGE) && bytes == vec![0; LARGE]);
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    let mut importer = network.client(1, &role, "importer", &[]);
    importer.await_signal();
    exporter.freeze();
    importer.resume();
    importer.await_signal();
    exporter.thaw();
    importer.finish();
}

/// A fault holds the copy up near its end, until another thread has had an answer from another host.
#[test]
fn copying_the_rest_of_a_send_that_is_given_up_holds_up_no_other_transfer() {
    const HUGE: usize = 48 << 20;
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn hold(_: i32) {
        IS_HELD.store(true, Relaxed);
        eventually(|| !IS_HELD.load(Relaxed));
    }
    // SAFETY: the page is inside the message, and a fault there interrupts nothing but a copy.
    let protect = |access| assert_eq!(unsafe { libc::mprotect(PAGE.load(Relaxed) as *mut _, 4096, access) }, 0);
    let role = role(|part| {
        if part == "exporter" {
            let _region = export("region", HUGE, Access::ReadWrite);
            return linger();
        }
        let (stopped, other, mut bytes) = (import(0, "region"), import(2, "region"), pattern(1, HUGE));
        PAGE.store((bytes.as_ptr().addr() + HUGE - 8192).next_multiple_of(4096), Relaxed);
        // SAFETY: the handler only waits.
        unsafe { libc::signal(libc::SIGSEGV, hold as *const () as usize) };
        protect(libc::PROT_NONE);
        linger();
        thread::scope(|scope| {
            scope.spawn(|| waits(|| stopped.send(0, &bytes)));
            eventually(|| IS_HELD.load(Relaxed));
            other.fetch(0, &mut [0]).unwrap();
            protect(libc::PROT_READ | libc::PROT_WRITE);
            IS_HELD.store(false, Relaxed);
        });
        bytes.fill(0);
        linger();
        stopped.fetch(0, &mut bytes).unwrap();
        assert!(bytes == pattern(1, HUGE));
    });
    let Some(network) = Network::new(3) else { return };
    let [exporter, _other] = [0, 2].map(|host| network.node(host, &role, "exporter", &[]));
    let mut importer = network.client(1, &role, "importer", &[]);
    importer.await_signal();
    exporter.freeze();
    importer.resume();
    importer.await_signal();
    exporter.thaw();
    importer.finish();
}

#[test]
fn a_client_that_does_not_listen_lends_an_extent_and_its_last_bytes_survive_its_exit() {
    let role = role(|part| {
        if part == "server" {
            let (server, listener) = (Server::bind("name").unwrap(), Listener::bind("name").unwrap());
            signal();
            let (request, mut bytes) = (server.receive().unwrap(), vec![0; LARGE]);
            request.open(&request.value().unwrap()).unwrap().fetch(0, &mut bytes).unwrap();
            request.reply_value(&(bytes == pattern(1, LARGE))).unwrap();
            bytes.clear();
            listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
            return assert!(bytes == pattern(2, LARGE));
        }
        let (region, name) = (export("argument", LARGE, Access::Read), format!("{}/name", address(0)));
        region.write(0, &pattern(1, LARGE)).unwrap();
        let extent = Extent::new(&region, 0..LARGE).unwrap();
        assert!(Client::connect(&name).unwrap().call_value::<_, bool>(&extent).unwrap());
        assert_eq!(tcp_sockets("0A"), usize::from(is_on_rxm()));
        stream::connect(&name).unwrap().1.write_all(&pattern(2, LARGE)).unwrap();
    });
    let Some(network) = Network::new(2) else { return };
    let server = network.node(0, &role, "server", &[]);
    network.client(1, &role, "client", &[]).finish();
    server.finish();
}

/// The library's threads and libfabric's descriptors stay for the life of a process, so this counts from their start.
#[test]
fn nothing_is_left_of_peers_that_have_gone() {
    let role = role(|part| {
        if part == "exporter" {
            let (region, _server) = (export("name", 8, Access::ReadWrite), Server::bind("name").unwrap());
            let (listener, idle) = (Listener::bind("name").unwrap(), holdings());
            signal();
            for _ in 0..40 {
                drop((region.wait().unwrap(), listener.accept().unwrap()));
            }
            return eventually(|| holdings() == idle);
        }
        let (name, mut idle) = (format!("{}/name", address(0)), None);
        fails(Import::open(&format!("{}/other", address(0))), ErrorKind::NotFound, "no region named");
        for _ in 0..20 {
            idle.get_or_insert_with(holdings);
            Import::open(&name).unwrap().notify(0, b"x", 0).unwrap();
            drop((Client::connect(&name).unwrap(), stream::connect(&name).unwrap()));
        }
        eventually(|| Some(holdings()) == idle);
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    (0..2).for_each(|_| network.client(1, &role, "importer", &[]).finish());
    exporter.finish();
}

#[test]
fn a_forked_child_is_refused_its_parents_import_and_leaves_it_working() {
    let role = role(|part| {
        if part == "exporter" {
            return idle_exporter();
        }
        let (import, mut word) = (import(0, "region"), [0; 8]);
        let mut send = import.start_send(0, *b"parent's");
        // SAFETY: the child takes no lock but the allocator's, which `fork` leaves free, and ends without unwinding.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let outcomes = [import.send(0, b"child's!"), import.fetch(0, &mut word), send.wait()];
                let is_refused =
                    |outcome: std::io::Result<()>| outcome.is_err_and(|it| it.kind() == ErrorKind::Unsupported);
                libc::_exit((!outcomes.into_iter().all(is_refused)).into());
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        send.wait().and_then(|()| import.fetch(0, &mut word)).unwrap();
        assert_eq!((status, &word), (0, b"parent's"));
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
}
