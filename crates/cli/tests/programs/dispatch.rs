//! No socket call is missed, on the word of Syscall User Dispatch.

use std::path::Path;

use crate::echo::{BUSY, Server};
use crate::support::{Address, Counters, Process, Scratch, launched, needs, needs_root, plain, run};
use crate::{built, source};

/// What `dispatch.c` says of a server that accepts, serves and closes connections.
fn trapped_calls(program: &Path, server: std::process::Command, is_promoted: bool) -> String {
    let files = Scratch::new();
    run(plain("cc").args(["-Wall", "-Werror", "-o", "dispatch"]).arg(source("dispatch.c")).current_dir(files.root()));
    let server = Server::start(server, &Address::ipv4());
    let mut watcher = Process::start(plain(files.path("dispatch")).arg(server.process.pid().to_string()));
    assert_eq!(watcher.line(), "watching");
    // A server that is waiting in `accept` or in its poll has entered that call through tollfree already.
    server.echo_for(launched(program), 10).finish();
    let _client = server.echo_for(launched(program), if is_promoted { BUSY } else { 10 });
    if is_promoted {
        Counters::of(&server.process).assert_still_promoted();
    }
    watcher.finish()
}

#[test]
fn no_runtime_makes_a_socket_call_unseen() {
    if !(needs(&["cc"]) && needs_root()) {
        return;
    }
    let names = ["go-newest-static-echo", "go-newest-staticcgo-echo", "go-1.19-static-echo", "go-1.8-static-echo"];
    let others = ["go-newest-dynamic-echo", "c-musl-dynamic", "c-musl-static", "c-glibc-static", "rust-rustix"];
    for program in names.into_iter().chain(others).filter_map(built::program) {
        let report = trapped_calls(&program, launched(&program), true);
        assert!(report.starts_with("trapped "), "{program:?}:\n{report}");
    }
}

#[test]
fn the_trap_catches_a_program_that_is_not_patched() {
    if let Some(program) = built::program("go-newest-dynamic-echo").filter(|_| needs_root()) {
        let mut server = plain(&program);
        server.env("LD_PRELOAD", run(launched("printenv").arg("LD_PRELOAD")).trim_end()).env("TOLLFREE_OFF", "1");
        assert!(trapped_calls(&program, server, false).contains(&format!("missed {} at", libc::SYS_read)));
    }
}
