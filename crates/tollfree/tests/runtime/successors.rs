//! Once a dead process has been waited for, its ports and its file locks are free.

use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, net, thread};

use rustix::fs::{FlockOperation, flock};
use rustix::process::{Pid, Signal, kill_process};
use tollfree::fs::File;
use tollfree::net::{TcpListener, UdpSocket, UnixListener};

use crate::support::*;

everywhere!(a_successor_finds_everything_free);

const FOLDER: &str = "TOLLFREE_TEST_FOLDER";

fn abstract_name(folder: &Path, tcp: impl std::fmt::Display) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("{tcp}{}", folder.file_name().unwrap().display())).unwrap()
}

/// Leaves a call in flight on everything that a successor could want, and prints the ports.
fn hold_everything(folder: &Path, exits: bool) {
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let unix = UnixListener::bind_addr(&abstract_name(folder, tcp.local_addr().unwrap())).unwrap();
    let addresses = [tcp.local_addr().unwrap(), udp.local_addr().unwrap()];
    let log = File::create(folder.join("log")).unwrap();
    let fifo = File::options().read(true).write(true).open(folder.join("fifo")).unwrap();
    [&log, &fifo].into_iter().for_each(|file| flock(file, FlockOperation::LockExclusive).unwrap());
    spawn(move || drop(tcp.accept()));
    spawn(move || drop(unix.accept()));
    spawn(move || drop(udp.recv(&mut [0])));
    spawn(move || drop(read_byte(fifo)));
    spawn(move || while log.write_at(&[1; 4096], 0).and_then(|_| log.sync_data()).is_ok() {});
    pause();
    println!("\nholding {} {}", addresses[0], addresses[1]);
    if exits {
        std::process::exit(0);
    }
}

fn a_successor_finds_everything_free(on: On) {
    if let Some(folder) = env::var_os(FOLDER) {
        return on.run(|| hold_everything(folder.as_ref(), env::var_os("TOLLFREE_TEST_EXIT").is_some()));
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    make_fifo(&folder.path().join("fifo"));
    for signal in [Some(Signal::KILL), Some(Signal::TERM), None].repeat(3) {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(FOLDER, folder.path())
            .stdout(Stdio::piped());
        let mut child = command.envs(signal.is_none().then_some(("TOLLFREE_TEST_EXIT", "1"))).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let addresses = lines.find_map(|line| Some(line.strip_prefix("holding ")?.to_owned())).unwrap();
        signal.inspect(|&signal| kill_process(Pid::from_child(&child), signal).unwrap());
        child.wait().unwrap();
        let (tcp, udp) = addresses.split_once(' ').unwrap();
        let lock = |name| {
            let file = fs::File::options().read(true).write(true).open(folder.path().join(name)).unwrap();
            flock(file, FlockOperation::NonBlockingLockExclusive).is_ok()
        };
        let free = [
            lock("log"),
            lock("fifo"),
            net::TcpListener::bind(tcp).is_ok(),
            net::UdpSocket::bind(udp).is_ok(),
            std::os::unix::net::UnixListener::bind_addr(&abstract_name(folder.path(), tcp)).is_ok(),
        ];
        assert_eq!(free, [true; 5], "after {signal:?}");
    }
}
