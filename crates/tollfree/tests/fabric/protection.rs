//! The secret, and checks that hold even for an importer that makes none of its own.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::{ptr, thread};

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{Access, Import};
use tollfree::rpc::{Client, Extent, Server};
use tollfree_fabric::{Answer, Circuit, Direction, Fabric, Hooks, Secret, Settings, Transfer};
use tollfree_rma_protocol::link::Fault;

use crate::hosts::*;
use crate::support::*;

const SIZE: usize = 1 << 20;

#[test]
fn nothing_listens_unless_an_address_is_given() {
    let role = role(|part| {
        if part == "exporter" {
            let _all = (export("name", 8, Access::Read), Server::bind("name").unwrap(), Listener::bind("name"));
            assert_eq!(tcp_sockets("0A"), 0);
            assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
            return linger();
        }
        fails(Import::open(&format!("{}/name", address(0))), ErrorKind::NotFound, "nothing listens at 10.0.0.1:7000");
        assert_eq!(tcp_sockets("0A"), 0);
    });
    let Some(network) = Network::new(2) else { return };
    let mut exporter = network.client(0, &role, "exporter", &[]);
    exporter.await_signal();
    network.client(1, &role, "importer", &[]).finish();
}

#[test]
fn only_the_secret_lets_a_peer_in_and_the_rule_still_decides() {
    let role = role(|part| {
        if part == "exporter" {
            let _all = (export("name", 8, Access::Read), Server::bind("name").unwrap(), Listener::bind("name"));
            let private = export("private", 8, Access::Read);
            private.allow(|peer| !peer.is_remote());
            return linger();
        }
        let name = format!("{}/name", address(0));
        if part == "member" {
            import(0, "name").fetch(0, &mut [0]).unwrap();
            return fails(Import::open(&name.replace("name", "private")), ErrorKind::PermissionDenied, "not allow");
        }
        fails(Import::open(&name), ErrorKind::PermissionDenied, part);
        fails(Import::open(&name.replace("name", "unknown")), ErrorKind::PermissionDenied, part);
        fails(Client::connect(&name), ErrorKind::PermissionDenied, part);
        fails(stream::connect(&name), ErrorKind::PermissionDenied, part);
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    for (secret, words) in [("the-secret-of-other-tests", "has another TOLLFREE_SECRET"), ("", "set TOLLFREE_SECRET")] {
        network.client(1, &role, words, &[("TOLLFREE_SECRET", secret)]).finish();
    }
    network.client(1, &role, "member", &[]).finish();
}

#[test]
fn a_listening_process_offers_only_its_own_names() {
    let role = role(|part| {
        if part == "importer" {
            import(0, "listener");
            return fails(Import::open(&format!("{}/neighbour", address(0))), ErrorKind::NotFound, "no region named");
        }
        let _region = export(part, 8, Access::Read);
        linger();
    });
    let Some(network) = Network::new(2) else { return };
    let (_listener, mut neighbour) =
        (network.node(0, &role, "listener", &[]), network.client(0, &role, "neighbour", &[]));
    neighbour.await_signal();
    network.client(1, &role, "importer", &[]).finish();
}

#[test]
fn a_process_that_does_not_listen_offers_only_what_it_has_made_an_extent_of() {
    let role = role(|part| {
        if part == "server" {
            let server = Server::bind("name").unwrap();
            let request = server.receive().unwrap();
            let (lent, guessed): (Extent, Extent) = request.value().unwrap();
            request.open(&lent).unwrap().fetch(0, &mut [0]).unwrap();
            fails(request.open(&guessed), ErrorKind::PermissionDenied, "not known to be");
            return request.reply_value(&()).unwrap();
        }
        let (lent, _private) = (export("lent", 8, Access::Read), export("private", 8, Access::Read));
        let extents = (Extent::new(&lent, 0..8).unwrap(), ("private", 0_usize, 8_usize));
        let connect = || Client::connect(&format!("{}/name", address(0)));
        eventually(|| connect().is_ok());
        let () = connect().unwrap().call_value(&extents).unwrap();
    });
    let Some(network) = Network::new(2) else { return };
    let server = network.client(0, &role, "server", &[("TOLLFREE_LISTEN", &address(0))]);
    network.client(1, &role, "client", &[]).finish();
    server.finish();
}

#[test]
fn a_client_of_another_protocol_gets_nothing_and_holds_up_nobody() {
    let role = role(|part| {
        if part == "exporter" {
            let _region = export("name", 8, Access::Read);
            return linger();
        }
        let connect = |bytes: &[u8]| {
            let mut stranger = TcpStream::connect(address(0)).unwrap();
            stranger.write_all(bytes).map(|()| stranger).unwrap()
        };
        let (import, request) = (import(0, "name"), b"GET / HTTP/1.1\r\nHost: example\r\nAccept: */*\r\n\r\n");
        let _slow = [connect(b""), connect(&request[..3])];
        drop(connect(b""));
        assert_eq!(connect(request).read(&mut [0]).unwrap_or(0), 0);
        import.fetch(0, &mut [0]).unwrap();
        linger();
    });
    let Some(network) = Network::new(2) else { return };
    let _exporter = network.node(0, &role, "exporter", &[]);
    let mut first = network.client(1, &role, "stranger", &[]);
    first.await_signal();
    network.client(1, &role, "stranger", &[]).finish();
}

/// The transport itself, without the checks that `Import` makes first.
fn unchecked() -> &'static Fabric {
    let (secret, timeout) = (Secret::new(SECRET.as_bytes()), 10_000_000_000);
    let settings = Settings { listen: None, secret, timeout, job: Default::default(), registration_limit: None };
    let spawn = |_: &str, work| thread::Builder::new().spawn(work).map(drop);
    let hooks = Hooks {
        spawn,
        request_offer: |_, _, _| None,
        close_on_fork: |_| Box::new(()),
        claim: Default::default,
        on_refusal: |_, _| (),
    };
    Fabric::start(settings, address(0).parse().unwrap(), hooks).unwrap()
}

fn open(fabric: &'static Fabric, name: &str) -> Circuit {
    let dial = fabric.dial(address(0).parse().unwrap(), Arc::new(|| {})).unwrap().0;
    eventually(|| dial.outcome().is_some());
    let circuit = fabric.open(dial.outcome().unwrap().unwrap(), (0, name), None, Arc::new(|| {})).unwrap();
    eventually(|| circuit.answer().is_some());
    if circuit.answer() == Some(Answer::Lost) {
        // The provider answers a bad direct transfer by hanging up.
        return open(fabric, name);
    }
    assert!(matches!(circuit.answer(), Some(Answer::Given(_, size)) if size == SIZE as u64));
    circuit
}

fn transfer(circuit: &Circuit, direction: Direction, offset: usize, buffer: &mut [u8]) -> Result<(), Fault> {
    // SAFETY: the buffer is borrowed until there is an outcome.
    let number =
        unsafe { circuit.submit(Transfer { direction, offset, buffer: ptr::from_mut(buffer), may_lend: true }) };
    let number = number.unwrap()?;
    eventually(|| circuit.outcome(number).is_some());
    circuit.outcome(number).unwrap()
}

#[test]
fn the_exporter_enforces_range_and_rights_for_messages_and_direct_transfers() {
    let role = role(|part| {
        if part == "exporter" {
            let regions =
                [("read", Access::Read), ("write", Access::ReadWrite)].map(|(name, access)| export(name, SIZE, access));
            regions.iter().for_each(|region| region.write(0, &pattern(1, SIZE)).unwrap());
            linger();
            for region in regions {
                assert!(contents(&region) == pattern(1, SIZE));
                assert!(std::iter::repeat_with(|| region.poll()).find_map(Result::ok).unwrap().is_none());
            }
            return;
        }
        let (fabric, long) = (unchecked(), SIZE / 2);
        // A direct transfer is a hit if the allocator has reused an earlier buffer's pages.
        let direct = || fabric.counts().hits + fabric.counts().misses;
        for direction in [Direction::Send, Direction::Notify(1), Direction::Fetch] {
            // The first 64 KiB of a long send travel ahead, so in the last case only the direct part is out of range.
            for (offset, len) in [(SIZE - 7, 8), (usize::MAX - 7, 8), (SIZE, long), (SIZE - (64 << 10), long)] {
                let mut buffer = pattern(1 + (offset % 251) as u64, len);
                buffer[len.min(64 << 10)..].fill(0);
                let (before, earlier) = (buffer.clone(), direct());
                assert!(transfer(&open(fabric, "write"), direction, offset, &mut buffer).is_err());
                assert!(buffer == before);
                if len == long && (offset < SIZE || direction == Direction::Fetch) {
                    assert_eq!(direct(), earlier + 1, "{direction:?} at {offset} did not go direct");
                }
            }
        }
        for (direction, len) in [(Direction::Send, 8), (Direction::Send, long), (Direction::Notify(1), 0)] {
            assert_eq!(transfer(&open(fabric, "read"), direction, 0, &mut vec![0; len]), Err(Fault::Garbage));
        }
        let mut fetched = vec![0; SIZE];
        transfer(&open(fabric, "read"), Direction::Fetch, 0, &mut fetched).unwrap();
        assert!(fetched == pattern(1, SIZE));
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
    exporter.finish();
}

#[test]
fn no_byte_lands_after_an_unexport_even_from_a_direct_send_under_way() {
    let role = role(|part| {
        const LARGE: usize = 16 << 20;
        if part == "exporter" {
            let region = export("name", LARGE, Access::ReadWrite);
            signal();
            eventually(|| region.load(SIZE).unwrap() != 0);
            region.unexport().unwrap();
            region.write(0, &vec![0; LARGE]).unwrap();
            linger();
            return assert!(contents(&region) == vec![0; LARGE]);
        }
        let (import, mut bytes) = (import(0, "name"), pattern(1, LARGE));
        fails(std::iter::repeat(()).try_for_each(|()| import.send(0, &bytes)), ErrorKind::BrokenPipe, "unexported");
        fails(import.fetch(0, &mut bytes), ErrorKind::BrokenPipe, "unexported");
    });
    let Some(network) = Network::new(2) else { return };
    let exporter = network.node(0, &role, "exporter", &[]);
    network.client(1, &role, "importer", &[]).finish();
    exporter.finish();
}
