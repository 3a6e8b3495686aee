//! Commands, under `tollfree run` or not.

use std::path::Path;
use std::process::Command;

use super::needs::locate;

/// The command under test.
pub const TOLLFREE: &str = env!("CARGO_BIN_EXE_tollfree");

/// A program without tollfree.
pub fn plain(program: impl AsRef<Path>) -> Command {
    Command::new(locate(&program).unwrap_or_else(|| program.as_ref().into()))
}

/// A program under `tollfree run`.
pub fn launched(program: impl AsRef<Path>) -> Command {
    launched_with(&[], program)
}

/// A program under `tollfree run` with these options.
pub fn launched_with(options: &[&str], program: impl AsRef<Path>) -> Command {
    launched_by(TOLLFREE.as_ref(), options, program)
}

/// As [`launched_with`], by a copy of the command.
pub fn launched_by(tollfree: &Path, options: &[&str], program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(tollfree);
    command.arg("run").args(options).arg("--").arg(plain(program).get_program());
    command
}
