//! Debian's hiredis, libpq and libcurl, unmodified, on the fibers of one thread. The programs are in `stock/`.
//!
//! In each round a program checks its answers, and has all its fibers waiting for the server at one moment.

use std::process::Command;

use rustix::process::Signal;
use tollfree_observe::Reason;

use crate::support::{
    Address, CProgram, Counters, Postgresql, Process, Scratch, TOLLFREE, eventually, launched, needs, needs_that,
    noise, plain,
};
use crate::{BACK_ENDS, command, on_fibers};

const ALL_IS_WELL: &str = "all waited at once, and every answer was right";

/// Builds a program with the library that pkg-config knows as `package`, unless the test is to be skipped.
fn build(name: &str, package: &str) -> Option<CProgram> {
    let ask = || Process::start(plain("pkg-config").args(["--cflags", "--libs", package])).wait();
    let (status, options) = needs(&["cc", "pkg-config"]).then(ask)?;
    needs_that(status.success(), &format!("the headers of {package}"))
        .then(|| on_fibers(&format!("stock/{name}.c"), &options.split_whitespace().collect::<Vec<_>>()))
}

fn plain_round(client: &mut Process) -> String {
    client.ask("")
}

/// Has a client work until its `busy` connections have settled in `state`, where `None` is promoted, and once more.
fn assert_settles(command: &mut Command, busy: usize, state: Option<Reason>, round: impl Fn(&mut Process) -> String) {
    let mut client = Process::start(command);
    let mut work = || {
        assert_eq!(round(&mut client), ALL_IS_WELL);
        Counters::of(&client)
    };
    eventually(&format!("{busy} connections are in the state {state:?}"), || work().connections(state) >= busy);
    let (before, after) = (work(), work());
    let by_ring = after.by_ring() - before.by_ring();
    let by_kernel = after.total(|counts| counts.by_kernel()) - before.total(|counts| counts.by_kernel());
    match state {
        None => assert!(by_ring > 4 * by_kernel, "rings carried {by_ring} bytes, and the kernel {by_kernel}"),
        Some(reason) => after.assert_in_kernel(reason),
    }
    assert_eq!(client.errors(), "");
    assert_eq!(client.finish(), "");
}

fn assert_hiredis_works(mut server: Command, state: Option<Reason>) {
    if !needs(&["redis-server"]) {
        return;
    }
    let Some(program) = build("redis", "hiredis") else { return };
    let (address, files) = (Address::ipv4(), Scratch::new());
    let port = address.port_or_path();
    server.args(["--bind", "127.0.0.1", "--port", &port, "--tcp-backlog", "2000", "--save", ""]);
    let _server = Process::serving(server.args(["--logfile", "/dev/stderr"]).current_dir(files.root()), &address);
    for back_end in BACK_ENDS {
        assert_settles(command(&program, back_end).arg(&port), 1000, state, plain_round);
    }
}

#[test]
fn a_thousand_hiredis_clients_share_a_thread() {
    assert_hiredis_works(plain("redis-server"), Some(Reason::NoAnswer));
}

#[test]
fn a_thousand_hiredis_clients_are_promoted_with_redis_under_run() {
    assert_hiredis_works(launched("redis-server"), None);
}

fn assert_libpq_works(start: fn() -> Option<Postgresql>, state: Option<Reason>) {
    let Some(program) = build("postgresql", "libpq") else { return };
    let Some(server) = start() else { return };
    let settings = format!("host=localhost hostaddr=127.0.0.1 port={} user=tester dbname=postgres", server.port);
    for back_end in BACK_ENDS {
        assert_settles(command(&program, back_end).arg(&settings), 50, state, plain_round);
        let connected = || crate::support::children(server.process.pid()).len() > 40;
        eventually("the server has room for the next client", || !connected());
    }
}

#[test]
fn fifty_libpq_sleeps_overlap() {
    assert_libpq_works(Postgresql::plain, Some(Reason::NoAnswer));
}

#[test]
fn fifty_libpq_sleeps_overlap_and_are_promoted_with_postgresql_under_run() {
    assert_libpq_works(Postgresql::launched, None);
}

fn assert_libcurl_works(mut server: Command, state: Option<Reason>) {
    let Some(program) = build("curl", "libcurl") else { return };
    let site = Scratch::new();
    for number in 0..20 {
        site.write(&number.to_string(), noise(1 + number * number * number * 7, number));
    }
    let mut server = Process::start(server.arg("serve").arg(site.root()).args(["--listen", "0", "--threads", "1"]));
    let url = server.line().split_once(" at ").unwrap().1.to_owned();
    let round = |client: &mut Process| {
        server.signal(Signal::STOP);
        assert_eq!(client.ask(""), "all are waiting");
        server.signal(Signal::CONT);
        client.line()
    };
    for back_end in BACK_ENDS {
        assert_settles(command(&program, back_end).arg(&url).current_dir(site.root()), 100, state, round);
    }
}

#[test]
fn libcurl_is_promoted_by_serve_with_no_launcher() {
    assert_libcurl_works(plain(TOLLFREE), None);
}

#[test]
fn libcurl_is_promoted_by_serve_under_run() {
    assert_libcurl_works(launched(TOLLFREE), None);
}

#[test]
fn libcurl_stays_in_the_kernel_if_serve_is_switched_off() {
    let mut server = plain(TOLLFREE);
    server.env("TOLLFREE_OFF", "1");
    assert_libcurl_works(server, Some(Reason::NoAnswer));
}
