//! Providers that have no connections. All the other tests are run on one as well, by setting `FI_PROVIDER`.

use std::io::{ErrorKind, Read, Write};

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{Access, Import, Region, Registrations};
use tollfree::rpc::{Client, Server};

use crate::hosts::*;
use crate::support::*;

const RXM: &str = "tcp;ofi_rxm,tcp";
const RXD: &str = "udp;ofi_rxd,tcp";
/// What each kind of traffic moves, and the pieces in which it does so without going direct.
const SIZE: usize = 2 << 20;
const PIECE: usize = 32 << 10;

fn serve() {
    let region = export("name", SIZE, Access::ReadWrite);
    let (server, listener) = (Server::bind("name").unwrap(), Listener::bind("name").unwrap());
    signal();
    for seed in 0..2 {
        assert!(region.wait().unwrap().word() == seed && contents(&region) == pattern(seed, SIZE));
        server.receive().unwrap().reply(b"").unwrap();
    }
    for _ in 0..SIZE / PIECE {
        let request = server.receive().unwrap();
        let bytes = request.bytes().to_vec();
        request.reply(&bytes).unwrap();
    }
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    assert!(bytes == pattern(2, SIZE));
}

fn use_everything(direct_transfers: u64) {
    let name = format!("{}/name", address(0));
    let (import, client) = (Import::open(&name).unwrap(), Client::connect(&name).unwrap());
    for (seed, piece) in [(0, SIZE), (1, PIECE)] {
        let (bytes, mut fetched) = (pattern(seed, SIZE), vec![0; SIZE]);
        (0..).zip(bytes.chunks(piece)).for_each(|(index, part)| import.send(index * piece, part).unwrap());
        import.notify(0, &[], seed).unwrap();
        (0..).zip(fetched.chunks_mut(piece)).for_each(|(index, part)| import.fetch(index * piece, part).unwrap());
        assert!(fetched == bytes && client.call(b"").unwrap().is_empty());
    }
    let bytes = pattern(2, SIZE);
    bytes.chunks(PIECE).for_each(|part| assert!(client.call(part).unwrap() == part));
    stream::connect(&name).unwrap().1.write_all(&bytes).unwrap();
    let counts = Registrations::now();
    assert_eq!(counts.hits() + counts.misses(), direct_transfers);
}

/// The bytes that arrive on the session's connection, at the exporter and at the importer.
fn on_the_connection(providers: [&str; 2], direct_transfers: u64) -> Option<[usize; 2]> {
    let role = role(|part| part.parse().map_or_else(|_| serve(), use_everything));
    let network = Network::new(2)?;
    let meters =
        [(0, "dport"), (1, "sport")].map(|(host, end)| network.count_packets(host, &format!("tcp {end} {PORT}")));
    let server = network.node(0, &role, "server", &[("FI_PROVIDER", providers[0])]);
    network.client(1, &role, &direct_transfers.to_string(), &[("FI_PROVIDER", providers[1])]).finish();
    server.finish();
    Some(meters.map(|meter| meter.bytes() as usize))
}

#[test]
fn no_kind_of_traffic_takes_the_connection() {
    for provider in [RXM, RXD] {
        let Some(bytes) = on_the_connection([provider; 2], 2) else { return };
        assert!(bytes.iter().all(|bytes| (1..SIZE / 4).contains(bytes)), "{provider}: {bytes:?}");
    }
}

#[test]
fn peers_that_share_no_such_provider_keep_to_the_connection() {
    for (providers, direct) in [([RXM, "tcp"], 0), (["tcp", RXM], 0), ([RXM, RXD], 0), (["absent,tcp"; 2], 2)] {
        let Some([sent, fetched]) = on_the_connection(providers, direct) else { return };
        assert!(sent > 4 * SIZE && fetched > 3 * SIZE, "{providers:?}: {sent}, {fetched}");
    }
}

#[test]
fn a_peer_whose_datagrams_stop_is_dead_even_if_its_connection_works() {
    let role = role(|part| {
        if part == "exporter" {
            let _region = export("name", SIZE, Access::ReadWrite);
            return linger();
        }
        let import = import(0, "name");
        linger();
        fails(import.send(0, &pattern(1, SIZE)), ErrorKind::ConnectionReset, "cannot be reached");
        linger();
        crate::hosts::import(0, "name").send(0, &pattern(1, SIZE)).unwrap();
    });
    let Some(network) = Network::new(2) else { return };
    let variables = [("FI_PROVIDER", RXM), ("TOLLFREE_NODE_TIMEOUT", "2")];
    let _exporter = network.node(0, &role, "exporter", &variables);
    let mut importer = network.client(1, &role, "importer", &variables);
    importer.await_signal();
    let fault = network.drop_packets(0, &format!("tcp dport != {PORT}"));
    importer.resume();
    importer.await_signal();
    fault.heal();
    importer.finish();
}

#[test]
fn such_a_provider_alone_is_said_to_need_a_second() {
    let role = role(|_| fails(Region::new(8, Access::Read).unwrap().export("name"), ErrorKind::Unsupported, "efa,tcp"));
    let Some(network) = Network::new(1) else { return };
    network.client(0, &role, "", &[("FI_PROVIDER", "udp;ofi_rxd"), ("TOLLFREE_LISTEN", &address(0))]).finish();
}

#[test]
fn a_process_whose_first_provider_carries_nothing_says_why_once() {
    let role = role(|part| {
        if part == "exporter" {
            let _region = export("name", 8, Access::Read);
            return linger();
        }
        [0, 1].into_iter().for_each(|host| import(host, "name").fetch(0, &mut [0]).unwrap());
    });
    let Some(network) = Network::new(3) else { return };
    let _exporters = [0, 1].map(|host| network.node(host, &role, "exporter", &[("FI_PROVIDER", RXM)]));
    let cases = [
        (RXM, None),
        ("tcp,udp", None),
        ("absent,tcp", Some("libfabric does not offer \"absent\" on this host")),
        (RXD, Some("the peer at 10.0.0.1 does not use it")),
    ];
    for (providers, why) in cases {
        let output = network.on(2, role.command("importer")).env("FI_PROVIDER", providers).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        let warnings: Vec<_> = errors.lines().filter_map(|line| Some(line.split_once("FI_PROVIDER: ")?.1)).collect();
        assert!(output.status.success() && warnings == why.as_slice(), "{providers}: {errors}");
    }
}
