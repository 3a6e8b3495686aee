//! What users type: variables and addresses.

use std::io::ErrorKind;

use tollfree::mem::{Access, Import, Nodes, Region};

use crate::hosts::*;
use crate::support::*;

#[test]
fn a_bad_variable_is_named() {
    let role = role(|words| {
        let error = Region::new(8, Access::Read).unwrap().export("name").and_then(|()| Nodes::join()).unwrap_err();
        assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    });
    let Some(network) = Network::new(1) else { return };
    for (variables, words) in [
        ("TRANSPORT=fabric", "this process has no address"),
        ("LISTEN=7000", "TOLLFREE_LISTEN: \"7000\" is not HOST:PORT"),
        ("LISTEN=0.0.0.0:7000", "the address of one interface"),
        ("LISTEN=10.0.0.9:7000", "cannot listen at 10.0.0.9:7000"),
        ("LISTEN=10.0.0.1:0 SECRET=short", "16 or more characters"),
        ("LISTEN=10.0.0.1:0 NODE_TIMEOUT=0", "TOLLFREE_NODE_TIMEOUT is \"0\": it must be a number of seconds"),
        ("LISTEN=10.0.0.1:0 MAX_REGISTERED=much", "TOLLFREE_MAX_REGISTERED is \"much\""),
        ("LISTEN=10.0.0.1:0 NODE=0 NODES=2", "need a place to meet"),
        ("TRANSPORT=tcp", "it must be auto or fabric"),
        ("ROOT=10.0.0.1:7000", "no launcher has numbered this process"),
        ("ROOT=10.0.0.1:7000 NODES=2", "TOLLFREE_NODES is set, but TOLLFREE_NODE is not"),
        ("ROOT=10.0.0.1:7000 NODE=2 NODES=2", "a number from 0 to 1"),
        ("ROOT=10.0.0.1:65535 NODE=0 NODES=2", "2 nodes need as many ports"),
        ("ROOT=10.9.0.1:7000 NODE=1 NODES=2", "no interface leads to 10.9.0.1:7000"),
    ] {
        let mut command = network.on(0, role.command(words));
        let pairs = variables.split(' ').filter_map(|variable| variable.split_once('='));
        Child::start(command.envs(pairs.map(|(name, value)| (format!("TOLLFREE_{name}"), value)))).finish();
    }
}

#[test]
fn a_host_may_be_a_name_or_an_address_of_either_family() {
    let role = role(|address| {
        let region = export("name", 8, Access::ReadWrite);
        Import::open(&format!("{address}/name")).unwrap().notify(0, &[], 0).unwrap();
        assert!(region.wait().unwrap().sender().is_remote());
    });
    let Some(network) = Network::new(1) else { return };
    for (listen, address) in
        [("localhost:7000", "127.0.0.1:7000"), (" 127.0.0.1:7001\r", "localhost:7001"), ("[::1]:7002", "[::1]:7002")]
    {
        network.client(0, &role, address, &[("TOLLFREE_LISTEN", listen), ("TOLLFREE_TRANSPORT", "fabric")]).finish();
    }
}

#[test]
fn a_bad_address_is_explained() {
    let role = role(|_| {
        for address in ["10.0.0.1/name", "10.0.0.1:/name", "10.0.0.1:70000/name", ":7000/name"] {
            fails(Import::open(address), ErrorKind::InvalidInput, "HOST:PORT/NAME");
        }
        fails(Import::open("10.0.0.1:7000"), ErrorKind::InvalidInput, "HOST:PORT/NAME");
        fails(Import::open("10.0.0.1:7000/"), ErrorKind::InvalidInput, "from 1 to 64");
        fails(Import::open("10.9.0.1:7000/name"), ErrorKind::HostUnreachable, "cannot reach 10.9.0.1:7000");
        fails(Import::open("10.0.0.1:7000/name"), ErrorKind::NotFound, "nothing listens at 10.0.0.1:7000");
        fails(Import::open("10.9.0.1:7000/name"), ErrorKind::HostUnreachable, "cannot reach 10.9.0.1:7000");
    });
    let Some(network) = Network::new(1) else { return };
    network.client(0, &role, "", &[]).finish();
}

#[test]
fn a_port_in_use_is_named() {
    let role = role(|part| {
        let exported = Region::new(8, Access::Read).unwrap().export(part);
        if part == "second" {
            fails(exported, ErrorKind::AddrInUse, "cannot listen at 10.0.0.1:7000");
        }
        linger();
    });
    let Some(network) = Network::new(1) else { return };
    let _first = network.node(0, &role, "first", &[]);
    network.node(0, &role, "second", &[]).finish();
}
