//! Many hosts, each with connections to every other through their gateways.

use std::fs;
use std::time::Instant;

use crate::hosts::{PATIENT, hosts};
use crate::needs_descriptors;
use crate::scene::{MESSAGE, Peer};
use crate::support::{announce, eventually};

/// Gives all the clients a line at once, since each is slow to answer. Returns the fewest bytes of each one's connections.
fn ask_all(clients: &mut [Peer], line: &str) -> Vec<u64> {
    clients.iter_mut().for_each(|client| client.process.tell(line));
    clients.iter_mut().map(|client| client.process.line().split(' ').next().unwrap().parse().unwrap()).collect()
}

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
    let mut clients = Vec::from_iter(hosts.iter().enumerate().map(|(tag, from)| {
        let others = Vec::from_iter(hosts.iter().filter(|to| to.ip != from.ip).map(|to| to.at(7000).to_string()));
        from.program().connect(&format!("{} connections={EACH} tag={tag} resting=1", others.join(",")))
    }));
    let start = Instant::now();
    clients.iter_mut().for_each(|client| client.process.tell(""));
    let are_all_promoted = |end: &Peer| end.counters().connections(None) == (HOSTS - 1) * EACH;
    for end in servers.iter().chain(&clients) {
        eventually("a program's connections are all carried", || are_all_promoted(end));
    }
    let promoted = start.elapsed();

    // Every connection goes on, and every link carries that.
    let (marks, before) = (ask_all(&mut clients, "rest"), links());
    clients.iter_mut().for_each(|client| client.process.tell(""));
    eventually("the streams go on", || {
        ask_all(&mut clients, "").iter().zip(&marks).all(|(&carried, mark)| carried >= mark + 4 * MESSAGE)
    });
    ask_all(&mut clients, "rest");
    for (before, after) in before.iter().zip(links()) {
        assert_eq!((after.carried, after.counts.resets), (2 * EACH as u64, 0));
        assert!(after.counts.bytes_in > before.counts.bytes_in, "{before:?}, {after:?}");
    }
    assert!(servers.iter().chain(&clients).all(are_all_promoted));
    assert!(servers.iter().chain(&clients).all(|end| end.process.errors().is_empty()));

    let most = |name| gateways.iter().map(|gateway| gateway.memory(name)).max().unwrap();
    let descriptors = gateways.iter().map(|it| fs::read_dir(format!("/proc/{}/fd", it.process.pid())).unwrap().count());
    announce(&format!(
        "linked in {linked:.1?}, and {} connections carried in {promoted:.1?}; a gateway has up to {} KiB of its own, {} KiB \
         of rings and {} descriptors",
        HOSTS * (HOSTS - 1) * EACH,
        most("RssAnon"),
        most("RssShmem"),
        descriptors.max().unwrap(),
    ));
}
