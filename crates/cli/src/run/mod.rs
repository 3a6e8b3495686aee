//! `tollfree run`: sets `LD_PRELOAD` and the `TOLLFREE_*` variables, then becomes the program.

mod exec;
mod options;
pub mod rendezvous;
mod sandbox;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, io};

pub use options::{Options, Tuning, list_entry};
pub use sandbox::{allows_tollfree, allows_tracer};
use tollfree_socket::settings::{self, Rendezvous, Settings};
use tollfree_startup::environment::LIBRARY_VARIABLE;
use tollfree_startup::program::Linkage;
use tollfree_startup::seccomp::{self, Filters};

use crate::failure::Failure;
use crate::{delivery, preload};

/// Returns only if the program did not start.
///
/// # Safety
///
/// The process must have only one thread.
#[allow(unsafe_code)] // It forks without libc, and changes the environment.
pub unsafe fn run(options: &Options) -> Result<Infallible, Failure> {
    let (found, mut tried, mut may_trace) = (exec::find(&options.command[0]), Some(0), None);
    let needs_image = matches!(found, Some((_, Ok(Linkage::Static | Linkage::Musl | Linkage::Go))));
    let mut own_file = None;
    let mut changes = changes(&options.tuning, |settings| {
        let filters = Filters::current();
        // SAFETY: the caller answers for the threads, and nothing here starts one.
        if !unsafe { allows_tollfree(filters) } {
            return Ok(None);
        }
        match rendezvous::open(settings.rendezvous) {
            Ok(folder) => folder.iter().for_each(|folder| folder.sweep()),
            // The program has not asked for the default folder, and `doctor` can say what is wrong with it.
            Err(_) if settings.rendezvous == Rendezvous::Default => {}
            Err(complaint) => return Err(io::Error::other(complaint)),
        }
        // With no count to go by, each program makes its own trial.
        tried = filters.count();
        may_trace = Some(allows_tracer(filters));
        // A container may have nothing but the program, and no folder that can be written. The command holds the image too.
        match (!options.no_preload).then(delivery::library) {
            Some(Err(_)) if needs_image => {}
            Some(library) => return library.map(Some),
            None => {}
        }
        own_file = env::current_exe().ok();
        Ok(None)
    })?;
    let verdict = may_trace.filter(|_| tried != Some(0)).map(|may_trace| u8::from(may_trace).to_string());
    let tried = tried.map(|count| count.to_string());
    changes.extend([
        (OsStr::from_bytes(settings::SECCOMP_FILTERS.to_bytes()).into(), tried.unwrap_or_default().into()),
        (seccomp::PTRACE_VARIABLE.into(), verdict.unwrap_or_default().into()),
        (LIBRARY_VARIABLE.into(), own_file.unwrap_or_default().into()),
    ]);
    let program = exec::Program { command: &options.command, found, may_trace: may_trace == Some(true) };
    // SAFETY: as above.
    let error = unsafe { exec::become_program(program, &changes) };
    Err(Failure::to_start(&options.command[0], &error))
}

/// The variables to set on top of this process's own, so that what it starts runs under tollfree. `library` gives the path
/// to preload, if any.
pub fn changes(
    tuning: &Tuning,
    library: impl FnOnce(&Settings<'_>) -> io::Result<Option<PathBuf>>,
) -> Result<Vec<(OsString, OsString)>, Failure> {
    let mut changes = tuning.variables();
    // The library prints nothing, so this is the one chance to point out a bad inherited variable.
    let environment: BTreeMap<_, _> = env::vars_os().chain(changes.clone()).collect();
    let variable = |name: &CStr| environment.get(OsStr::from_bytes(name.to_bytes())).map(|value| value.as_bytes());
    let settings = Settings::from_variables(variable).map_err(Failure::own)?;

    let library = if settings.off { None } else { library(&settings).map_err(Failure::own)? };
    changes.push((preload::VARIABLE.into(), preload::list_with(library.as_deref())));
    Ok(changes)
}
