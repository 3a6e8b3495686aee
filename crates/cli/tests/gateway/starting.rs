//! Starting gateways: their order, their peers, their secret and their user.

use std::os::unix::fs::chown;
use std::process::Command;

use rustix::process::Signal;
use tollfree_gateway::status::Problem;
use tollfree_observe::Reason;

use crate::hosts::{PACED, PATIENT, Pair, hosts};
use crate::operator::assert_diagnosis;
use crate::support::{Process, eventually};

const USER: u32 = 1001;
const AS_USER: &[&str] = &["setpriv", "--reuid=1001", "--regid=1001", "--clear-groups"];

#[test]
fn either_gateway_may_start_first_and_until_both_have_connections_stay_in_the_kernel() {
    let Some([a, b]) = hosts() else { return };
    for (port, first, second, problem, fix) in [
        (7000, &a, &b, Problem::Disconnected(libc::ECONNREFUSED), "with '--listen 10.0.0.3:7400'"),
        (7001, &b, &a, Problem::NotCalled, "at 10.0.0.2:7400, with this host among its peers"),
    ] {
        let early = first.gateway(second, PATIENT);
        early.await_link(Some(problem));
        let mut before = Pair::paced(first, second, port, "");
        before.client.assert_stays_in_kernel(50, &[Reason::GatewayDown]);
        assert_diagnosis(before.client.pid, "gateway-down", &problem.to_string(), fix);
        assert_diagnosis(early.process.pid(), "gateway-down", &problem.to_string(), fix);
        let late = second.gateway(first, PATIENT);
        late.assert_carries(&mut Pair::paced(first, second, port + 10, ""));
        before.client.advance(1000);
    }
}

#[test]
fn peers_come_from_a_file_that_all_hosts_share_and_sighup_reads_it_again() {
    let Some([a, b]) = hosts() else { return };
    let list = |text: &str| a.scene.scratch.write("peers", text);
    let (alone, both) = (format!("# the first\r\n{}\r\n", a.address()), format!("{}\n{}\n", a.address(), b.address()));
    let options = format!("{PATIENT} --peers {}", list(&alone).display());
    let (near, _far) = (a.gateway_under(&[], &options), b.gateway_under(&[], &options));
    let reload = |text: &str| {
        list(text);
        near.process.signal(Signal::HUP);
    };
    let mut unlisted = Pair::paced(&a, &b, 7000, "");
    unlisted.client.assert_stays_in_kernel(50, &[Reason::NoGateway]);
    assert_diagnosis(unlisted.client.pid, "no-gateway", "has no peer at 10.0.0.3", "'--peer 10.0.0.3:7400'");
    drop(unlisted);

    reload(&both);
    eventually("it has the new peer", || near.links().len() == 1);
    let mut pair = Pair::paced(&a, &b, 7001, "");
    near.assert_carries(&mut pair);
    reload("10.0.0.3\n");
    eventually("it names the faulty line", || near.process.errors().contains("line 1: '10.0.0.3' is not ADDR:PORT"));
    near.assert_carries(&mut pair);
    reload(&alone);
    eventually("the connection is in the kernel", || pair.client.counters().connections(None) == 0);
    pair.client.advance(1000);
    assert!(near.links().is_empty());
}

#[test]
fn gateways_with_two_secrets_carry_nothing() {
    let Some([a, b]) = hosts() else { return };
    let far =
        b.gateway_under(&["TOLLFREE_SECRET=the-secret-of-other-tests"], &format!("{PATIENT} --peer {}", a.address()));
    let near = a.gateway(&b, PATIENT);
    near.await_link(Some(Problem::Secret));
    let mut pair = Pair::paced(&a, &b, 7000, "");
    pair.client.assert_stays_in_kernel(50, &[Reason::GatewayDown]);
    assert_diagnosis(pair.client.pid, "gateway-down", "it has another TOLLFREE_SECRET", "the same TOLLFREE_SECRET");
    assert_eq!([near.bytes(), far.bytes()], [0, 0]);
}

#[track_caller]
fn assert_refused(mut command: Command, need: &str) {
    let mut process = Process::start(&mut command);
    let (status, output) = process.wait();
    assert_eq!((status.code(), output.as_str()), (Some(125), ""));
    assert!(process.errors().contains(need), "{}", process.errors());
}

#[test]
fn a_gateway_that_cannot_start_says_what_it_needs() {
    let Some([a, mut b]) = hosts() else { return };
    let peer = format!("--peer {}", b.address());
    for secret in [&["-u", "TOLLFREE_SECRET"][..], &["TOLLFREE_SECRET=short"]] {
        assert_refused(a.gateway_command(secret, &peer), "set TOLLFREE_SECRET to the same 16 or more characters");
    }
    let first = a.gateway(&b, PATIENT);
    assert_refused(a.gateway_command(&[], &peer), "cannot listen on 10.0.0.2:7400");
    let own = std::mem::replace(&mut b.folder, a.folder.clone());
    assert_refused(b.gateway_command(&[], &peer), "the rendezvous folder has a gateway already");
    b.folder = own;
    let _far = b.gateway(&a, PATIENT);
    first.assert_carries(&mut Pair::paced(&a, &b, 7000, ""));

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", first.process.pid())).unwrap();
    let library = maps.split_whitespace().find(|word| word.contains("/libfabric.so")).unwrap();
    a.inside.sh(&format!("mount --bind /dev/null {library}"));
    assert_refused(a.gateway_command(&[], &peer), "apt install libfabric1");
}

#[test]
fn an_ordinary_users_gateway_serves_that_user_and_others_only_if_the_folder_is_that_users() {
    let Some([a, b]) = hosts() else { return };
    let [near, _far] = [(&a, &b), (&b, &a)]
        .map(|(host, peer)| host.gateway_under(AS_USER, &format!("{PATIENT} --peer {}", peer.address())));
    near.await_link(None);
    let mut wary = Pair::paced(&a, &b, 7000, "");
    wary.client.assert_stays_in_kernel(50, &[Reason::GatewayUntrusted]);
    assert_diagnosis(wary.client.pid, "gateway-untrusted", "belongs to user 1001", "chown");
    assert_eq!((near.bytes(), near.link().waiting), (0, 0));

    near.assert_carries(&mut Pair::start(a.program().under(AS_USER), b.program().under(AS_USER), b.at(7001), 1, PACED));
    [&a, &b].iter().for_each(|host| chown(&host.folder, Some(USER), None).unwrap());
    near.assert_carries(&mut Pair::paced(&a, &b, 7002, ""));
}
