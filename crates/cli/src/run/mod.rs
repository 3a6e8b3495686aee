//! `tollfree run`: sets `LD_PRELOAD` and the `TOLLFREE_*` variables, then becomes the program.

mod exec;
mod options;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

pub use options::{Options, Tuning};
use tollfree_stream::settings::{self, Settings};
use tollfree_stream::sys;

use crate::failure::Failure;
use crate::{delivery, doctor, preload};

/// Returns only if the program did not start.
pub fn run(options: &Options) -> Result<Infallible, Failure> {
    let mut changes = changes(&options.tuning)?;
    if doctor::is_musl(&options.command[0]) {
        changes.push((preload::VARIABLE.into(), preload::list_with(None)));
    }
    let error = exec::become_program(&options.command, &changes);
    Err(Failure::to_start(&options.command[0], &error))
}

/// The variables to set on top of this process's own, so that what it starts runs under tollfree.
pub fn changes(tuning: &Tuning) -> Result<Vec<(OsString, OsString)>, Failure> {
    let mut changes = tuning.variables();
    if let Some(count) = sys::seccomp_filters() {
        changes.push((OsStr::from_bytes(settings::SECCOMP_FILTERS.to_bytes()).into(), count.to_string().into()));
    }
    // The library prints nothing, so this is the one chance to point out a bad inherited variable.
    let environment: BTreeMap<_, _> = env::vars_os().chain(changes.clone()).collect();
    let variable = |name: &CStr| environment.get(OsStr::from_bytes(name.to_bytes())).map(|value| value.as_bytes());
    let settings = Settings::from_variables(variable).map_err(Failure::own)?;

    let library = (!settings.off).then(delivery::library).transpose().map_err(Failure::own)?;
    changes.push((preload::VARIABLE.into(), preload::list_with(library.as_deref())));
    Ok(changes)
}
