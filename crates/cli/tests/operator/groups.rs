//! The commands on groups of fibers: `tollfree serve`'s, and one that this test program runs as a child of itself.

use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use tollfree::net::UnixStream;
use tollfree::{Calls, Group, Pool, blocking, spawn};

use crate::scene::{attempt, diagnose, refusing, stat, tollfree};
use crate::support::{Address, Process, Scratch, assert_doctor_approves, eventually, needs, plain};

pub const NAME: &str = "sh\"op.\x1b[1m";
const PAIRS: usize = 20;

/// Starts this program again, to run only the calling test, which then runs the group instead of returning from here.
pub fn group() -> Process {
    if env::var_os("RUN_THE_GROUP").is_some() {
        let group = Group::new().name(NAME).pool(Calls::BLOCKING, Pool::threads(2));
        #[allow(unsafe_code)]
        // SAFETY: no fiber waits while it holds a lock, or while a thread-local refers to its stack.
        let outcome = unsafe { group.run(|_| obey()) };
        panic!("{outcome:?}");
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env("RUN_THE_GROUP", "1");
    let mut process = Process::start(&mut command);
    while !process.line().ends_with("ready") {}
    process
}

/// Answers each line of input, having done what it says.
fn obey() {
    println!("ready");
    while let Some(Ok(order)) = blocking(|| io::stdin().lock().lines().next()) {
        match order.as_str() {
            "chatter" => (0..PAIRS).for_each(|_| chatter()),
            "hog" => drop(spawn(|| hog(|work| work()))),
            "hog in a worker" => drop(spawn(|| hog(blocking))),
            "stick" => drop(spawn(|| {
                loop {
                    thread::park()
                }
            })),
            _ => {}
        }
        let worker = || {
            (
                rustix::process::getpriority_process(None).unwrap(),
                rustix::thread::sched_getaffinity(None).unwrap().count(),
            )
        };
        println!("{:?}", blocking(worker));
    }
    std::process::exit(0);
}

fn chatter() {
    // Promoted, these would make no calls to count.
    tollfree::net::set_promotion(false);
    let (near, far) = UnixStream::pair().unwrap();
    (&near).write_all(b"x").unwrap();
    for mut end in [near, far] {
        drop(spawn(move || while end.read(&mut [0]).and_then(|_| end.write(b"x")).is_ok() {}));
    }
}

fn hog(run: fn(fn())) {
    loop {
        run(|| {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(30) {}
        });
        tollfree::sleep(Duration::from_millis(20)).unwrap();
    }
}

#[test]
fn stat_shows_clients_pools_batches_and_crossings_saved() {
    let mut process = group();
    process.ask("chatter");
    eventually("many calls are made", || stat(process.pid())["groups"][0]["calls"].as_u64() > Some(10_000));
    let group = stat(process.pid())["groups"][0].take();
    assert_eq!((&group["name"], &group["clients"][0]["fibers"]), (&NAME.into(), &(2 * PAIRS + 1).into()));
    assert_eq!([&group["pools"][0]["kind"], &group["pools"][1]["kind"]], ["io_uring", "threads"]);
    assert!(group["crossings_saved"].as_u64() > Some(5_000), "{group}");
    assert!(tollfree("stat", process.pid(), &[]).contains("  group sh\"op.\\u{1b}[1m: "));
    assert!(
        tollfree("stat", process.pid(), &["--prometheus"])
            .contains(r#"group="sh\"op.\\u{1b}[1m",index="0",le="+Inf"}"#)
    );
    assert_eq!(attempt(&["doctor", &process.pid().to_string(), "--for", "100ms"]).0, 0);
}

#[test]
fn ctl_changes_where_and_how_workers_run() {
    let mut process = group();
    let (own, pid) = (rustix::thread::sched_getaffinity(None).unwrap(), process.pid());
    let set = |setting: &str| tollfree("ctl", pid, &[&format!("{NAME}.blocking.{setting}")]);
    set("nice=19");
    set(&format!("cpus={}", (0..1024).find(|&cpu| own.is_set(cpu)).unwrap()));
    assert_eq!(process.ask(""), "(19, 1)");
    set("cpus=any");
    set("concurrency=1");
    assert_eq!(process.ask(""), format!("(19, {})", own.count()));
    assert_eq!(stat(pid)["groups"][0]["pools"][1]["concurrency"], 1);
    set("cpus=1023");
    process.ask("");
    assert!(stat(pid)["groups"][0]["pools"][1]["refusal"].is_string());
    for (wrong, message) in [(format!("{NAME}.net.nice=1"), "worker threads"), ("shop.wait=any".into(), "there is 'sh")]
    {
        let (status, _, complaint) = attempt(&["ctl", &pid.to_string(), &wrong]);
        assert!(status == 125 && complaint.contains(message) && !complaint.contains('\x1b'), "{complaint}");
    }
}

#[test]
fn ctl_changes_the_wait_mode() {
    let mut process = group();
    let (pid, thread) = (process.pid(), stat(process.pid())["groups"][0]["clients"][0]["thread"].take());
    let is_asleep = || std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/stat")).unwrap().contains(") S ");
    tollfree("ctl", pid, &[&format!("{NAME}.wait=none")]);
    process.ask("");
    eventually("the client never sleeps", || (0..200).all(|_| !is_asleep()));
    tollfree("ctl", pid, &[&format!("{NAME}.wait=any")]);
    eventually("the client sleeps", is_asleep);
}

#[test]
fn doctor_finds_a_fiber_that_hogs_its_client_now_and_then_or_for_good() {
    let mut mended = group();
    mended.ask("hog in a worker");
    eventually("the fix works", || {
        !attempt(&["doctor", &mended.pid().to_string(), "--for", "200ms"]).1.contains("hog: ")
    });
    drop(mended);
    let mut process = group();
    process.ask("hog");
    eventually("it is caught between turns", || diagnose(process.pid(), "hog").1.contains("times, for up to"));
    process.tell("stick");
    eventually("it is caught in one", || diagnose(process.pid(), "hog").1.contains("all this time"));
    let line = include_str!("groups.rs").lines().position(|line| line.contains("\"stick\" =>")).unwrap() + 1;
    eventually("it is named", || {
        diagnose(process.pid(), "hog").1.contains(&format!("operator/groups.rs:{line}, has held"))
    });
}

/// Asks a server for one page after another. Gives the server, which is still running.
fn assert_lone_client_shows(mut tollfree: Command, cause: &str) -> (Process, Address, Scratch) {
    let (files, address) = (Scratch::new(), Address::ipv4());
    let server =
        Process::serving(tollfree.arg("serve").arg(files.root()).args(["--listen", &address.to_string()]), &address);
    let mut client = io::BufReader::new(TcpStream::connect(address.to_string()).unwrap());
    for _ in 0..3000 {
        client.get_mut().write_all(b"HEAD /none HTTP/1.1\r\nHost: here\r\n\r\n").unwrap();
        assert!((&mut client).lines().any(|line| line.unwrap().is_empty()));
    }
    assert_eq!(diagnose(server.pid(), cause).0, 1);
    (server, address, files)
}

#[test]
fn doctor_finds_io_uring_refused_and_then_batches_of_one_until_there_are_more_connections() {
    if needs(&["cc", "wrk"]) {
        let files = Scratch::new();
        assert_lone_client_shows(refusing("io_uring", &files), "io-uring-refused");
        let (server, address, _files) = assert_lone_client_shows(refusing("ptrace", &files), "batches-of-one");
        let _load = Process::start(plain("wrk").args(["-t1", "-c64", "-d5m", &format!("http://{address}/")]));
        assert_doctor_approves(&[server.pid()]);
    }
}
