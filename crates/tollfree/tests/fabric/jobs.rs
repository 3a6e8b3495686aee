//! Nodes that find each other.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use tollfree::mem::{Access, Import, Nodes};

use crate::all_to_all;
use crate::hosts::*;
use crate::support::*;

/// Starts node `id` of `count` on `host`, numbered by the variables with these names.
fn start(network: &Network, host: usize, role: &Role, part: &str, [id, count]: [(&str, usize); 2]) -> Child {
    start_with(network, host, role, part, [id, count], &[])
}

fn start_with(
    network: &Network,
    host: usize,
    role: &Role,
    part: &str,
    [id, count]: [(&str, usize); 2],
    more: &[(&str, &str)],
) -> Child {
    let (root, values) = (address(0), [id.1, count.1].map(|number| number.to_string()));
    let variables = [("TOLLFREE_ROOT", &*root), (id.0, &values[0]), (count.0, &values[1])];
    network.client(host, role, part, &[&variables, more].concat())
}

fn numbered(id: usize, count: usize) -> [(&'static str, usize); 2] {
    [("TOLLFREE_NODE", id), ("TOLLFREE_NODES", count)]
}

#[test]
fn sixteen_hosts_exchange_blocks_all_to_all() {
    let role = role(|_| all_to_all::main().unwrap());
    let Some(network) = Network::new(16) else { return };
    // Node 0 comes last, so the others have to wait for it.
    let nodes: Vec<_> = (0..16).rev().map(|id| (id, start(&network, id, &role, "", numbered(id, 16)))).collect();
    for (id, mut node) in nodes {
        node.await_line(&format!("node {id} checked 16 blocks, 15 from other hosts"));
        node.finish();
    }
}

#[test]
fn a_refused_export_leaves_the_name_with_its_holder() {
    let role = role(|part| {
        if part == "importer" {
            return import(0, "name").fetch(0, &mut [0]).unwrap();
        }
        let _holder = export("name", 8, Access::Read);
        let second = tollfree::mem::Region::new(8, Access::Read).unwrap();
        assert_eq!(second.export("name").unwrap_err().kind(), ErrorKind::AddrInUse);
        linger();
    });
    let Some(network) = Network::new(2) else { return };
    let mut node = start(&network, 0, &role, "node", numbered(0, 1));
    node.await_signal();
    network.client(1, &role, "importer", &[]).finish();
}

#[test]
fn nodes_that_slurm_has_numbered_share_memory_with_those_on_their_host() {
    let role = role(|_| all_to_all::main().unwrap());
    let Some(network) = Network::new(2) else { return };
    let nodes =
        [0, 1, 2, 3].map(|id| start(&network, id / 3, &role, "", [("SLURM_PROCID", id), ("SLURM_STEP_NUM_TASKS", 4)]));
    for (mut node, remote) in nodes.into_iter().zip([1, 1, 1, 3]) {
        node.await_line(&format!("checked 4 blocks, {remote} from other hosts"));
        node.finish();
    }
}

#[test]
fn a_node_that_is_started_again_rejoins_and_one_that_does_not_fit_is_told_why() {
    let role = role(|part| {
        let _region = export("name", 8, Access::Read);
        let Ok(id) = part.parse() else { return fails(Nodes::join(), ErrorKind::Other, part) };
        let nodes = Nodes::join().unwrap();
        let addresses: Vec<_> = nodes.addresses().iter().map(ToString::to_string).collect();
        assert_eq!((nodes.id(), nodes.count(), addresses.join(" ")), (id, 2, "10.0.0.1:7000 10.0.0.2:7001".into()));
        linger();
        Import::open("10.0.0.2:7001/name").unwrap().fetch(0, &mut [0]).unwrap();
    });
    let Some(network) = Network::new(3) else { return };
    let mut root = start(&network, 0, &role, "0", numbered(0, 2));
    start(&network, 1, &role, "1", numbered(1, 2)).await_signal();
    root.await_signal();
    let mut again = start(&network, 1, &role, "1", numbered(1, 2));
    again.await_signal();
    start(&network, 2, &role, "it has 2 nodes, not 3", numbered(2, 3)).finish();
    start(&network, 2, &role, "that node is at 10.0.0.2:7001 already", numbered(1, 2)).finish();
    root.finish();
}

#[test]
fn node_0_rejoins_each_time_it_is_started_again_while_any_other_node_is_left() {
    let role = role(|_| {
        let _region = export("name", 8, Access::Read);
        let addresses = Nodes::join().unwrap().addresses().to_vec();
        assert_eq!(format!("{addresses:?}"), "[10.0.0.1:7000, 10.0.0.2:7001, 10.0.0.3:7002]");
        linger();
        Import::open("10.0.0.1:7000/name").unwrap().fetch(0, &mut [0]).unwrap();
    });
    let Some(network) = Network::new(3) else { return };
    let mut nodes = [0, 1, 2].map(|id| start(&network, id, &role, "", numbered(id, 3)));
    nodes.iter_mut().for_each(Child::await_signal);
    let [mut root, survivor, other] = nodes;
    other.kill();
    for _ in 0..2 {
        root.kill();
        root = start(&network, 0, &role, "", numbered(0, 3));
        root.await_signal();
    }
    start(&network, 2, &role, "", numbered(2, 3)).finish();
    survivor.finish();
}

/// Node 1 of an old job outlives its node 0. A new job then meets at the same root, with its node 1 on another host.
#[test]
fn a_survivor_of_an_old_job_neither_joins_nor_reaches_a_new_one() {
    let role = role(|part| {
        let _region = export("name", 8, Access::ReadWrite);
        signal();
        let nodes = Nodes::join().unwrap();
        if part == "new" {
            assert_eq!(format!("{:?}", nodes.addresses()), "[10.0.0.1:7000, 10.0.0.3:7001]");
        }
        linger();
        if part == "refused" {
            fails(Import::open("10.0.0.1:7000/name"), ErrorKind::PermissionDenied, "belongs to another job");
        }
    });
    let Some(network) = Network::new(3) else { return };
    let slurm = |id| [("SLURM_PROCID", id), ("SLURM_STEP_NUM_TASKS", 2)];
    let cases = [
        (1, "refused", "TOLLFREE_JOB"),
        (0, "refused", "TOLLFREE_JOB"),
        (1, "refused", "SLURM_STEP_ID"),
        (0, "old", "TOLLFREE_SECRET"),
    ];
    for (survivors_host, part, variable) in cases {
        let start = |host, id, part, job| {
            let rank = if variable.starts_with("SLURM") { slurm(id) } else { numbered(id, 2) };
            let mut node = start_with(&network, host, &role, part, rank, &[(variable, job)]);
            node.await_signal();
            node
        };
        let [old, new] = ["the-old-job-of-this-test", "the-new-job-of-this-test"];
        let [mut root, mut survivor] = [start(0, 0, "old", old), start(survivors_host, 1, part, old)];
        [&mut root, &mut survivor].into_iter().for_each(Child::await_signal);
        root.kill();
        let mut root = start(0, 0, "new", new);
        // The survivor looks for node 0 once a second. In a job with no id, its reminder is held for three.
        thread::sleep(Duration::from_millis(if variable == "TOLLFREE_SECRET" { 3500 } else { 1500 }));
        let mut other = start(2, 1, "new", new);
        [&mut root, &mut other].into_iter().for_each(Child::await_signal);
        [survivor, other, root].into_iter().for_each(Child::finish);
    }
}
