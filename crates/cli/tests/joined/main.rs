//! C code on fibers, whose plain libc calls are redirected: against threads, at its borders, and in stock libraries.

#[path = "../support/mod.rs"]
mod support;

mod differential;
mod instructions;
mod launched_copy;
mod regions;
mod scope;
mod stock;

use std::process::Command;

use support::{CProgram, plain};

const BACK_ENDS: [&str; 2] = ["auto", "epoll"];
/// The programs use GNU C's statement expressions.
const DIALECT: [&str; 3] = ["-std=gnu11", "-Wno-pedantic", "-Wno-unused-parameter"];

fn source(name: &str) -> String {
    format!("{}/tests/joined/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Builds a program whose actors are fibers.
fn on_fibers(name: &str, options: &[&str]) -> CProgram {
    CProgram::build(source(name), &[&DIALECT[..], &["-DFIBERS", &source("actors.c")], options].concat())
}

fn command(program: &CProgram, back_end: &str) -> Command {
    let mut command = plain(program);
    command.env("TOLLFREE_BACKEND", back_end);
    command
}
