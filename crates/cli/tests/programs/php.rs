//! Stock PHP. It loads its extensions with `RTLD_DEEPBIND`, so their calls and libpq's are bound straight to libc.

use std::process::Command;

use crate::echo::{BUSY, assert_both_gain, assert_both_still_promoted, assert_promoted_at, echo_through};
use crate::support::{
    Address, Counters, Postgresql, Process, Scratch, assert_doctor_approves, children, launched, needs, needs_that,
    plain, run,
};
use crate::{python, source};

/// The echo client that works by way of this extension, unless the test is to be skipped.
fn client(extension: &str) -> Option<Command> {
    let is_loaded = || run(plain("php").arg("-m")).lines().any(|line| line == extension);
    (needs(&["php"]) && needs_that(is_loaded(), &format!("PHP's {extension} extension"))).then(|| {
        let mut php = launched("php");
        php.arg(source("echo.php")).arg(extension);
        php
    })
}

#[test]
fn an_imported_stream_stays_promoted() {
    if let Some(client) = client("sockets").filter(|_| needs(&["python3"])) {
        assert_promoted_at(&Address::ipv4(), python::blocking(launched("python3")), client);
    }
}

#[test]
fn mysqli_poll_sees_the_replies_of_a_promoted_mariadb() {
    let Some(client) = client("mysqli").filter(|_| needs(&["mariadbd"])) else { return };
    let (files, address) = (Scratch::new(), Address::ipv4());
    let mut command = launched("mariadbd");
    // With no grant tables, an empty folder will do for a database. Only root needs `--user`, and others ignore it.
    command.args(["--no-defaults", "--skip-grant-tables", "--user=root", "--bind-address=127.0.0.1"]);
    command.args(["--datadir", "--secure-file-priv"].map(|option| format!("{option}={}", files.root().display())));
    command.arg("--socket").arg(files.path("socket")).args(["--port", &address.port_or_path()]);
    let server = Process::serving(&mut command, &address);
    let client = echo_through(&address, client, BUSY);
    assert_both_gain([&server, &client]);
}

#[test]
fn pdo_on_postgresql_is_promoted() {
    let Some(client) = client("pdo_pgsql") else { return };
    let Some(server) = Postgresql::launched() else { return };
    let address = Address::Tcp(format!("127.0.0.1:{}", server.port).parse().unwrap());
    let client = echo_through(&address, client, BUSY);
    assert_both_still_promoted(&[Counters::of_all(&children(server.process.pid())), Counters::of(&client)]);
    assert_doctor_approves(&[server.process.pid(), client.pid()]);
}
