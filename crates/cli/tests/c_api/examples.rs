//! The programs in `crates/ffi/examples`, run as their comments say.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{self, Command};

use crate::support::{CProgram, FFI, Process, Scratch, needs, plain, run};

fn example(name: &str) -> CProgram {
    CProgram::build(format!("{FFI}/examples/{name}.c"), &[])
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
}

#[test]
fn copy_makes_a_new_file_with_the_same_bytes() {
    if needs(&["cc"]) {
        let (program, scratch, text) = (example("copy"), Scratch::new(), "some text\n".repeat(1_000_001));
        let from = scratch.write("from", &text);
        let to = from.with_file_name("to");
        run(plain(&program).args([&from, &to]));
        assert!(fs::read_to_string(&to).unwrap() == text);
        assert_fails(plain(&program).args([&from, &to]), "File exists");
    }
}

#[test]
fn echo_serves_many_connections_on_one_client() {
    if needs(&["cc"]) {
        let program = example("echo");
        let mut server = Process::start(&mut plain(&program));
        let address = format!("127.0.0.1:{}", server.line());
        let streams: Vec<_> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
        // The last is answered while every earlier one has a fiber waiting in `read`.
        for (mut stream, byte) in streams.iter().rev().zip(0_u8..) {
            let mut echo = [0; 3];
            stream.write_all(&[byte; 3]).and_then(|()| stream.read_exact(&mut echo)).unwrap();
            assert_eq!(echo, [byte; 3]);
        }
        assert!(fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().count() < 10);
    }
}

#[test]
fn pipeline_adds_up_every_number() {
    if needs(&["cc"]) {
        let program = example("pipeline");
        assert_eq!(run(&mut plain(&program)), "the total is 500500\n");
    }
}

#[test]
fn wavefront_agrees_with_its_sequential_run() {
    if needs(&["cc"]) {
        let program = example("wavefront");
        assert_eq!(run(&mut plain(&program)), "52 edits in parallel, and 52 in sequence\n");
    }
}

#[test]
fn schedules_shows_three_orders() {
    if needs(&["cc"]) {
        let program = example("schedules");
        assert_eq!(run(&mut plain(&program)), "round robin: abcabc\npriority: bbccaa\nnewest first: ccbbaa\n");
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
