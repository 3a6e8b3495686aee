//! Programs whose calls pass through no preloaded library: they work, and stay in the kernel.

use std::process::Command;

use tollfree_observe::Reason;

use crate::echo::converse;
use crate::support::{Scratch, launched, needs, plain, run};
use crate::{python, source};

/// Builds an echo program, and has it be server and then client to a peer that could be promoted.
fn assert_stays_in_the_kernel(compiler: &mut Command, file: &str) {
    let files = Scratch::new();
    let program = files.path("echo");
    run(compiler.arg("-o").arg(&program).arg(source(file)).current_dir(files.root()));
    let peer = || python::blocking(launched("python3"));
    let [as_server, its_client] = converse(launched(&program), peer());
    let [its_server, as_client] = converse(peer(), launched(&program));
    assert_eq!([as_server.by_ring(), as_client.by_ring()], [0, 0]);
    its_client.assert_in_kernel(Reason::NoAnswer);
    its_server.assert_in_kernel(Reason::NoAnswer);
}

#[test]
fn a_go_program_stays_in_the_kernel() {
    if needs(&["go", "python3"]) {
        assert_stays_in_the_kernel(plain("go").arg("build"), "echo.go");
    }
}

#[test]
fn a_static_program_stays_in_the_kernel() {
    if needs(&["cc", "python3"]) {
        assert_stays_in_the_kernel(plain("cc").args(["-static", "-Wall"]), "echo.c");
    }
}
