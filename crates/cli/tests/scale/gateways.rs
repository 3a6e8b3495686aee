//! Many hosts, each with connections to every other through their gateways.

use std::fs;
use std::time::Instant;

use crate::hosts::{PATIENT, hosts};
use crate::needs_descriptors;
use crate::scene::MESSAGE;
use crate::support::{announce, eventually};

#[test]
#[ignore = "takes 16 hosts and 10,000 connections"]
fn sixteen_hosts_carry_ten_thousand_connections_all_to_all() {
    const HOSTS: usize = 16;
    const EACH: usize = 10_000_usize.div_ceil(HOSTS * (HOSTS - 1));
    let Some(hosts) = hosts::<HOSTS>().filter(|_| needs_descriptors(8192)) else { return };
    let list: String = hosts.iter().map(|host| format!("{}\n", host.address())).collect();
    let options = format!("{PATIENT} --peers {}", hosts[0].scene.scratch.write("peers", list).display());
    let start = Instant::now();
    let gateways = Vec::from_iter(hosts.iter().rev().map(|host| host.gateway_under(&[], &options)));
    let links = || Vec::from_iter(gateways.iter().flat_map(|gateway| gateway.links()));
    eventually("all are linked", || {
        links().iter().filter(|link| link.problem.is_none()).count() == HOSTS * (HOSTS - 1)
    });
    let linked = start.elapsed();

    let servers = hosts.each_ref().map(|host| host.program().serve(&format!("{} strict=1", host.at(7000))));
    let routes = hosts.iter().flat_map(|from| hosts.iter().filter(|to| to.ip != from.ip).map(move |to| (from, to)));
    let mut clients = Vec::new();
    for (tag, (from, to)) in routes.enumerate() {
        let arguments = format!("{} connections={EACH} tag={tag} pause_us=5000 resting=1", to.at(7000));
        clients.push(from.program().connect(&arguments));
    }
    let start = Instant::now();
    clients.iter_mut().for_each(|client| client.process.tell(""));
    let await_all_promoted = |clients: &[crate::scene::Peer]| {
        for client in clients {
            eventually("its connections are promoted", || client.counters().connections(None) == EACH);
        }
    };
    await_all_promoted(&clients);
    let promoted = start.elapsed();

    // Each connection goes on, most of that by ring, and every link carries it.
    let (before, more) = (links(), 5 * MESSAGE * EACH as u64);
    let marks = Vec::from_iter(clients.iter().map(|client| client.counters().total(|counts| counts.ring_in) + more));
    for (client, mark) in clients.iter().zip(marks) {
        eventually("its rings carry the replies", || client.counters().total(|counts| counts.ring_in) >= mark);
    }
    clients.iter_mut().for_each(|client| client.process.tell(""));
    for client in &mut clients {
        let checked: u64 = client.process.line().split(' ').next().unwrap().parse().unwrap();
        assert!(checked >= 5 * MESSAGE, "{checked}");
    }
    await_all_promoted(&clients);
    for (before, after) in before.iter().zip(links()) {
        assert_eq!((after.carried, after.counts.resets), (2 * EACH as u64, 0));
        assert!(after.counts.bytes_in > before.counts.bytes_in + more, "{before:?}, {after:?}");
    }
    assert!(servers.iter().chain(&clients).all(|end| end.process.errors().is_empty()));

    let most = |name| gateways.iter().map(|gateway| gateway.memory(name)).max().unwrap();
    let descriptors = gateways.iter().map(|it| fs::read_dir(format!("/proc/{}/fd", it.process.pid())).unwrap().count());
    announce(&format!(
        "linked in {linked:.1?}, and {} connections carried in {promoted:.1?}; a gateway has up to {} KiB of its own, {} KiB \
         of rings and {} descriptors",
        clients.len() * EACH,
        most("RssAnon"),
        most("RssShmem"),
        descriptors.max().unwrap(),
    ));
}
