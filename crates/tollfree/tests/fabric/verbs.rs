//! libfabric's verbs provider, on the mock devices of `verbs.c`: what they are asked to register.

use std::process::Command;

use tollfree::mem::{Import, Registrations};

use crate::hosts::*;
use crate::support::*;

/// Has a listening process dial `peer`, which never answers. Returns what the devices were asked, and its error.
fn dial(peer: &str, variables: &[(&str, &str)]) -> Option<(Vec<String>, String)> {
    let role = role(|peer| {
        let error = Import::open(&format!("{peer}:{PORT}/name")).unwrap_err();
        // This waits for the engine, which is still closing that session.
        Registrations::now();
        eprintln!("error: {error}");
        // libfabric would empty its cache as the process exits.
        // SAFETY: a plain system call.
        unsafe { libc::_exit(0) }
    });
    let (network, folder) = (Network::new(1)?, tempfile::tempdir().unwrap());
    let (source, devices) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fabric/verbs.c"), folder.path().join("verbs.so"));
    run(Command::new("cc").args(["-shared", "-fPIC", source, "-lfabric", "-o"]).arg(&devices), "");
    run(network.on(0, Command::new("ip")).args(["address", "add", "10.0.0.254/24", "dev", "eth0"]), "");

    let mut command = network.on(0, role.command(peer));
    command.env("LD_PRELOAD", devices).env("FI_PROVIDER", "verbs").env("TOLLFREE_LISTEN", address(0));
    let output = command.env("TOLLFREE_NODE_TIMEOUT", "1").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {text}", output.status);
    let lines = |start| text.lines().filter_map(move |line| line.strip_prefix(start)).map(String::from);
    Some((lines("device: ").collect(), lines("error: ").collect()))
}

/// The provider opened an endpoint, which it does only on its domain's device.
#[track_caller]
fn assert_tried((requests, error): &(Vec<String>, String)) {
    assert!(error.contains("did not answer"), "{error}: {requests:?}");
}

#[test]
fn a_registration_has_only_its_own_rights_and_ends_when_it_is_closed() {
    for monitor in [None, Some("memhooks"), Some("userfaultfd")] {
        let variables = monitor.map(|monitor| [("FI_MR_CACHE_MONITOR", monitor), ("FI_MR_CACHE_MAX_COUNT", "100")]);
        let Some(outcome) = dial(&ip(1), variables.as_ref().map_or(&[], |variables| variables)) else { return };
        assert_tried(&outcome);
        let count = |wanted: &str| outcome.0.iter().filter(|request| *request == wanted).count();
        assert_eq!(count("register for remote writes"), 0, "{monitor:?}");
        assert!(count("deregister") > 0 && count("deregister") == count("register with fewer rights"), "{outcome:?}");
    }
}

#[test]
fn a_cache_that_another_user_of_libfabric_keeps_on_is_refused() {
    let Some((_, error)) = dial(&ip(1), &[("HAS_ANOTHER_DOMAIN", "1")]) else { return };
    assert!(error.contains("set FI_MR_CACHE_MAX_COUNT=0"), "{error}");
    assert_tried(&dial(&ip(1), &[("HAS_ANOTHER_DOMAIN", "1"), ("FI_MR_CACHE_MAX_COUNT", "0")]).unwrap());
}

#[test]
fn a_peer_that_the_routes_reach_by_another_device_is_dialed_from_the_domains_own() {
    dial("10.0.0.200", &[]).inspect(assert_tried);
}
