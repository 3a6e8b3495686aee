//! A program that starts without tollfree starts with it, in silence, and also as a child.

mod children;
mod handlers;
mod image;
mod linking;
mod loaders;
mod sanitizers;
mod seccomp;
mod sites;
#[path = "../support/mod.rs"]
mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Process, Scratch, launched, plain, run};

/// What `report.c` prints when the library was left out.
const LEFT_OUT: &str = "kernel unset\n";

/// What it prints when it had the image, and was promoted.
const ENTERED: &str = "ring unset\n";

/// What it prints when it had the library, and was promoted.
fn promoted() -> String {
    format!("ring {}\n", library())
}

fn library() -> String {
    run(launched("printenv").arg("LD_PRELOAD")).trim_end().into()
}

/// The compilers whose programs get the image.
const WITHOUT_PRELOAD: [&[&str]; 3] = [&["cc", "-static"], &["musl-gcc"], &["musl-gcc", "-static"]];

/// Compiles a file of `sources`, without linking it to the library, as `name`.
fn build(files: &Scratch, name: &str, source: &str, compiler: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/starts/sources").join(source);
    let mut command = plain(compiler[0]);
    command.args(["-D_GNU_SOURCE", "-Wall", "-Werror", "-pthread", "-o", name]).arg(source).args(&compiler[1..]);
    run(command.current_dir(files.root()));
    files.path(name)
}

/// Writes an executable file.
fn executable(files: &Scratch, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    // Copied by another process: a child forked while we held the file open would make it busy (ETXTBSY).
    run(plain("cp").arg(files.write("draft", contents)).arg(files.path(name)));
    fs::set_permissions(files.path(name), Permissions::from_mode(0o755)).unwrap();
    files.path(name)
}

/// A program with `LD_PRELOAD` set by hand.
fn preloaded(program: impl AsRef<Path>) -> Command {
    let mut command = plain(program);
    command.env("LD_PRELOAD", library());
    command
}

/// The output of a command that succeeds and writes nothing to standard error.
#[track_caller]
fn quietly(command: &mut Command) -> String {
    let mut process = Process::start(command);
    let (status, output) = process.wait();
    assert!(status.success() && process.errors().is_empty(), "{command:?}: {status}: {}", process.errors());
    output
}

/// Runs a program by the launcher, as the child of a launched shell, and as the child of a shell that was preloaded by
/// hand.
#[track_caller]
fn assert_prints(program: &Path, expected: &str) {
    assert_eq!(quietly(&mut launched(program)), expected);
    for mut shell in [launched("sh"), preloaded("sh")] {
        assert_eq!(quietly(shell.args(["-c", r#""$0" && true"#]).arg(program)), expected);
    }
}
