//! `tollfree env`: prints the variables for whatever starts a program in place of `run`.

mod format;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;

use clap::Args;

use crate::failure::{self, Failure};
use crate::run::{self, Tuning};
use crate::{delivery, preload};

/// The folders that `PrivateTmp=` and `ProtectHome=` hide from a service.
const OFTEN_HIDDEN: [&str; 5] = ["/tmp", "/var/tmp", "/home", "/root", "/run/user"];

/// What follows `tollfree env`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    tuning: Tuning,

    /// Print a drop-in for a systemd service, which loads the installed library
    #[arg(long)]
    systemd: bool,

    /// Print the same variables as JSON
    #[arg(long)]
    json: bool,
}

/// Prints all of the variables, or none.
pub fn print(options: &Options) -> Result<(), Failure> {
    let mut variables = if options.systemd { for_a_service(&options.tuning) } else { for_a_shell(&options.tuning) }?;
    variables.sort();
    let text = match options {
        Options { json: true, .. } => format::json(&variables)?.into_bytes(),
        Options { systemd: true, .. } => format::drop_in(&variables)?.into_bytes(),
        _ => format::shell(&variables),
    };
    match io::stdout().write_all(&text) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::own(format_args!("cannot print: {error}"))),
        _ => Ok(()),
    }
}

/// The reader has not loaded the library, so nothing checks the path before each program that it starts. Nor is our count
/// of seccomp filters printed: the variables may be carried into a container, which has filters of its own.
fn for_a_shell(tuning: &Tuning) -> Result<Vec<(OsString, OsString)>, Failure> {
    run::changes(tuning, |_| delivery::lasting_library().map(Some))
}

/// A service inherits nothing from this process, and may run as any user.
fn for_a_service(tuning: &Tuning) -> Result<Vec<(OsString, OsString)>, Failure> {
    let library = delivery::installed_library().map_err(Failure::own)?;
    let name = library.display();
    if library.metadata().is_ok_and(|file| file.uid() != 0) {
        failure::warn(format_args!("root does not own {name}: use it only in its owner's services"));
    }
    if let Some(folder) = OFTEN_HIDDEN.iter().find(|folder| library.starts_with(folder)) {
        failure::warn(format_args!("many units hide {folder}, and so {name}: install under /usr/local for those"));
    }
    let mut variables = tuning.variables();
    variables.push((preload::VARIABLE.into(), library.into()));
    Ok(variables)
}
