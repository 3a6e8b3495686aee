//! Python's blocking sockets, asyncio, uvloop and TLS.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{Scratch, TEST_PROGRAMS, launched, needs, needs_that, plain, run};

/// Gives a `python3` command one of the programs in `sources/` to run.
pub fn script(mut python: Command, name: &str) -> Command {
    python.arg("-B").arg(source(name));
    python
}

/// A Python that has this package, unless the test is to be skipped.
pub fn with_package(name: &str) -> Option<PathBuf> {
    let has_it = |python: &PathBuf| {
        plain(python).args(["-c", &format!("import {name}")]).output().is_ok_and(|output| output.status.success())
    };
    let found = [Path::new(TEST_PROGRAMS).join("python/bin/python3"), "python3".into()].into_iter().find(has_it);
    needs_that(found.is_some(), &format!("Python's {name} package, as from .ci/test-programs")).then_some(found)?
}

/// The echo program with blocking sockets and a thread for each connection.
pub fn blocking(python: Command) -> Command {
    script(python, "echo_blocking.py")
}

#[test]
fn blocking_sockets_are_promoted() {
    if needs(&["python3"]) {
        assert_promoted_with_itself(|| blocking(launched("python3")));
    }
}

#[test]
fn asyncio_is_promoted() {
    if needs(&["python3"]) {
        assert_promoted_with_itself(|| script(launched("python3"), "echo_asyncio.py"));
    }
}

#[test]
fn uvloop_is_promoted() {
    if let Some(python) = with_package("uvloop") {
        assert_promoted_with_itself(|| script(launched(&python), "echo_uvloop.py"));
    }
}

#[test]
fn tls_is_promoted() {
    if !needs(&["python3", "openssl"]) {
        return;
    }
    let files = Scratch::new();
    let request = "req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem";
    run(plain("openssl").args(request.split(' ')).current_dir(files.root()));
    assert_promoted_with_itself(|| {
        let mut python = blocking(launched("python3"));
        python.env("TLS_FOLDER", files.root());
        python
    });
}
