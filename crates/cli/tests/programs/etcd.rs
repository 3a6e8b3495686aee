//! etcd and etcdctl, which speak gRPC.

use std::process::Command;

use crate::echo::assert_both_gain;
use crate::support::{Address, Process, Scratch, eventually, launched, needs, noise, run};

const KEYS: usize = 1000;

fn value(key: usize) -> String {
    noise(1 + key * 37 % 1000, key)
}

fn start(address: &Address, files: &Scratch) -> Process {
    let (clients, peers) = (format!("http://{address}"), format!("http://{}", Address::ipv4()));
    let mut command = launched("etcd");
    command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
    command.args(["--initial-cluster", &format!("default={peers}"), "--max-txn-ops", &KEYS.to_string()]);
    Process::serving(command.arg("--unsafe-no-fsync").current_dir(files.root()), address)
}

fn etcdctl(address: &Address) -> Command {
    let mut command = launched("etcdctl");
    command.args(["--dial-timeout=100s", "--command-timeout=100s", "--keepalive-timeout=100s"]);
    command.arg(format!("--endpoints={address}"));
    command
}

/// `make-mirror` is the one command of etcdctl that makes many calls and then stays connected: a put for each key.
#[test]
fn a_mirror_is_promoted() {
    if !needs(&["etcd", "etcdctl"]) {
        return;
    }
    let (address, files) = (Address::ipv4(), Scratch::new());
    let server = start(&address, &files);
    let mut transaction = Process::start(etcdctl(&address).arg("txn"));
    let puts: String = (0..KEYS).map(|key| format!("put original/{key:04} {}\n", value(key))).collect();
    // Empty lines end the conditions, the requests on success, and those on failure.
    transaction.tell(&format!("\n{puts}\n"));
    assert!(transaction.finish().starts_with("SUCCESS"));

    let copy = ["make-mirror", "--prefix=original/", "--dest-prefix=copy/", &address.to_string()];
    let mirror = Process::start(etcdctl(&address).args(copy));
    let get = |arguments: &[&str]| run(etcdctl(&address).args(["get", "--print-value-only"]).args(arguments));
    eventually("the last key is copied", || {
        assert!(!mirror.has_ended());
        !get(&[&format!("copy/{:04}", KEYS - 1)]).is_empty()
    });
    assert!(get(&["--prefix", "copy/"]).lines().eq((0..KEYS).map(value)), "the copies differ");
    assert_both_gain([&server, &mirror]);
}
