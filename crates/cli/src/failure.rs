//! The command's own failures, with the exit statuses that `env` uses.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// tollfree itself failed.
pub const OWN: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A message and the status to exit with.
pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    /// A failure that is not the program's.
    pub fn own(message: impl Display) -> Self {
        Self { status: OWN, message: message.to_string() }
    }

    /// The program could not be started.
    pub fn to_start(program: &OsStr, error: &io::Error) -> Self {
        let status = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
        Self { status, message: format!("cannot run '{}': {error}", program.display()) }
    }

    /// Prints the message. The status stands even if nobody reads it.
    pub fn report(self) -> ExitCode {
        let _ = writeln!(io::stderr(), "tollfree: {}", self.message);
        self.status.into()
    }
}

/// Points out a problem that does not stop the command.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "tollfree: warning: {message}");
}
