//! Python's blocking sockets, asyncio and TLS.

use std::process::Command;

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{Scratch, launched, needs, plain, run};

/// Gives a `python3` command one of the programs in `sources/` to run.
pub fn script(mut python: Command, name: &str) -> Command {
    python.arg("-B").arg(source(name));
    python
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
