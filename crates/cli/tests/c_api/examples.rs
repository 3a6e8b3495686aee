//! The programs in `crates/ffi/examples`, run as their comments say.

use std::process::{self, Command};

use crate::support::{CProgram, FFI, Process, needs, plain, run};

fn example(name: &str) -> CProgram {
    CProgram::build(format!("{FFI}/examples/{name}.c"), &[])
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
}

#[test]
fn pipeline_adds_up_every_number() {
    if needs(&["cc"]) {
        let program = example("pipeline");
        assert_eq!(run(&mut plain(&program)), "the total is 500500\n");
    }
}

#[test]
fn region_receives_what_another_process_sends() {
    if needs(&["cc"]) {
        let (program, name) = (example("region"), &format!("c-example-{}", process::id()));
        let mut receiver = Process::start(plain(&program).args(["receive", name]));
        assert_eq!(receiver.line(), "exported");
        assert_fails(plain(&program).args(["send", name, &"x".repeat(4000)]), "out of bounds");
        run(plain(&program).args(["send", name, "hello"]));
        assert_eq!(receiver.finish(), "\"hello\" at offset 100, with the word 7\n");
    }
}

#[test]
fn rpc_answers_c_and_rust_alike() {
    if needs(&["cc"]) {
        let (program, name) = (example("rpc"), &format!("c-example-{}", process::id()));
        let mut server = Process::start(plain(&program).args(["serve", name]));
        assert_eq!(server.line(), "serving");
        assert_eq!(run(plain(&program).args(["call", name, "hello"])), "HELLO\n");
        assert_fails(plain(&program).args(["call", name, ""]), "there is no text");
        assert_eq!(tollfree::rpc::Client::connect(name).unwrap().call(b"a\0b").unwrap(), b"A\0B");
    }
}
