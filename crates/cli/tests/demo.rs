//! `tollfree demo` reports what happened, and leaves no process behind.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

const WATCHDOG: Duration = Duration::from_secs(60);

fn tollfree() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tollfree"));
    command.env_clear().env("TMPDIR", env!("CARGO_TARGET_TMPDIR")).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn read_in_time(mut pipe: impl Read + Send + 'static) -> Option<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(std::io::read_to_string(&mut pipe).unwrap()));
    receiver.recv_timeout(WATCHDOG).ok()
}

#[test]
fn it_promotes_both_connections() {
    let output = tollfree().arg("demo").output().unwrap();
    let promoted = String::from_utf8_lossy(&output.stdout).contains("Both connections were promoted");
    assert!(output.status.success() && promoted, "{output:?}");
}

#[test]
fn it_says_plainly_when_the_kernel_carried_everything() {
    let output = tollfree().arg("demo").env("TOLLFREE_ONLY", "@nothing").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let [progress, report] = [output.stderr, output.stdout].map(|text| String::from_utf8(text).unwrap());
    assert!((1..=4).all(|step| progress.contains(&format!("[{step}/4]"))), "{progress}");
    for label in ["mean latency", "CPU per round trip", "throughput", "CPU per GiB"] {
        let row = report.lines().find(|line| line.contains(label)).unwrap();
        let figures: Vec<f64> = row.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        assert!(figures.len() == 2 && figures.iter().all(|figure| figure.is_finite()), "{row}");
    }
    assert_eq!(report.matches("100.00%").count(), 4, "{report}");
    assert_eq!(report.matches("Promotion did not happen").count(), 2, "{report}");
}

#[test]
fn its_children_die_with_it() {
    let mut demo = tollfree().arg("demo").spawn().unwrap();
    let mut progress = BufReader::new(demo.stderr.take().unwrap());
    assert!(progress.by_ref().lines().any(|line| line.unwrap().contains("[2/4]")));
    // Stopped, they cannot end of their own accord. The pipe closes only when both are gone.
    let children = children_of(demo.id());
    children.iter().for_each(|&child| kill_process(child, Signal::STOP).unwrap());
    demo.kill().unwrap();
    demo.wait().unwrap();
    if read_in_time(progress).is_none() {
        children.iter().for_each(|&child| _ = kill_process(child, Signal::KILL));
        panic!("the children outlived the demo");
    }
    assert_eq!(children.len(), 2);
}

fn children_of(parent: u32) -> Vec<Pid> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|text| text.contains(&format!("\nPPid:\t{parent}\n")))
    };
    pids.filter(is_child).filter_map(Pid::from_raw).collect()
}

#[test]
fn a_wrong_payload_is_an_error() {
    let mut server = tollfree().args(["demo-peer", &process::id().to_string(), "server"]).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    TcpStream::connect(format!("127.0.0.1:{port}")).unwrap().write_all(&[7; 64]).unwrap();
    let complaint = read_in_time(server.stderr.take().unwrap());
    assert_eq!(complaint.as_deref(), Some("tollfree: message 0 arrived with the wrong bytes\n"));
    assert_eq!(server.wait().unwrap().code(), Some(125));
}
