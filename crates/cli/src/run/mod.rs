//! `tollfree run`: sets `LD_PRELOAD` and the `TOLLFREE_*` variables, then becomes the program.

mod exec;
mod options;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

pub use options::Options;
use tollfree_stream::settings::Settings;

use crate::failure::Failure;
use crate::{delivery, preload};

/// Returns only if the program did not start.
pub fn run(options: &Options) -> Result<Infallible, Failure> {
    let mut changes = options.variables();
    // The library prints nothing, so this is the one chance to point out a bad inherited variable.
    let environment: BTreeMap<_, _> = env::vars_os().chain(changes.clone()).collect();
    let variable = |name: &CStr| environment.get(OsStr::from_bytes(name.to_bytes())).map(|value| value.as_bytes());
    let settings = Settings::from_variables(variable).map_err(Failure::own)?;

    let library = (!settings.off).then(delivery::library).transpose().map_err(Failure::own)?;
    changes.push((preload::VARIABLE.into(), preload::list_with(library.as_deref())));
    let error = exec::become_program(&options.command, &changes);
    Err(Failure::to_start(&options.command[0], &error))
}
