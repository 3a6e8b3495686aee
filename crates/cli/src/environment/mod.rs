//! `tollfree env`: prints the variables for whatever starts a program in place of `run`.

mod format;
mod sandbox;
mod unit;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use clap::Args;
use tollfree_socket::settings::{self, Rendezvous};

use self::sandbox::Need;
use self::unit::Unit;
use crate::failure::{self, Failure};
use crate::run::{self, Tuning};
use crate::text::printable;
use crate::{advice, delivery, preload};

/// The folders that `PrivateTmp=` and `ProtectHome=` hide from a service.
const OFTEN_HIDDEN: [&str; 5] = ["/tmp", "/var/tmp", "/home", "/root", "/run/user"];

/// What follows `tollfree env`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    tuning: Tuning,

    /// Print a drop-in for a systemd service, which loads the installed library; with a UNIT, also what its sandbox needs
    #[arg(long, value_name = "UNIT")]
    systemd: Option<Option<String>>,

    /// Print the same variables as JSON
    #[arg(long)]
    json: bool,
}

/// Prints all of the variables, or none.
pub fn print(options: &Options) -> Result<(), Failure> {
    let mut variables =
        if options.systemd.is_some() { for_a_service(&options.tuning) } else { for_a_shell(&options.tuning) }?;
    variables.sort();
    let needs = options.systemd.iter().flatten().next().map(|name| fit_to_unit(name, &mut variables)).transpose()?;
    let text = match options {
        Options { json: true, .. } => format::json(&variables, needs.as_deref())?.into_bytes(),
        Options { systemd: Some(_), .. } => format::drop_in(&variables, &needs.unwrap_or_default())?.into_bytes(),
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

/// Keeps the unit's own preloads in the variables, and gives the further lines that its sandbox needs.
fn fit_to_unit(name: &str, variables: &mut [(OsString, OsString)]) -> Result<Vec<Need>, Failure> {
    let unit = Unit::load(name).map_err(Failure::own)?;
    if unit.values("ExecStart").iter().any(|command| command.contains("pg_ctlcluster")) {
        let step = advice::postgresql_cluster(&unit.name).unwrap_or_default();
        return Err(Failure::own(format_args!(
            "pg_ctlcluster empties the environment, so no drop-in can work. Run: {step}"
        )));
    }
    if let Some(file) = sandbox::overriding_file(&unit) {
        let file = printable(file);
        failure::warn(format_args!(
            "{file} sets LD_PRELOAD, and wins over a drop-in: add the library at the end of that list"
        ));
    }
    let value = |name: &OsStr| variables.iter().find(|(key, _)| key == name).map(|(_, value)| value.to_string_lossy());
    let spelled = |name| value(name).map(|value| format::escaped(&value));
    let library = spelled(preload::VARIABLE.as_ref()).unwrap_or_default();
    let folder = spelled(OsStr::from_bytes(settings::RENDEZVOUS.to_bytes())).unwrap_or(Rendezvous::USUAL.into());
    let needs = sandbox::needs(&unit, &library, Some(&*folder).filter(|&folder| folder != "off"));
    for (_, list) in variables.iter_mut().filter(|(name, _)| name == preload::VARIABLE) {
        let others = sandbox::other_preloads(&unit).into_iter().map(OsString::from);
        *list = others.chain([list.clone()]).collect::<Vec<_>>().join(OsStr::new(":"));
    }
    Ok(needs)
}
