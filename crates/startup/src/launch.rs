//! Starting one program, by the way that suits it.

#![allow(unsafe_code)] // An environment is an array of C strings.

use rustix::io::{Errno, Result};
use tollfree_sys::RawFd;

use crate::environment::{Environment, List, Place};
use crate::leftover::Leftover;
use crate::program::{Linkage, Target};
use crate::tracer::{self, Tracer};
use crate::{library, preload, stopover};

/// Where a program of this linkage should find the library, or `None` if its environment is to stay as it is. `linkage` is
/// called only if that names the library.
pub fn place(environment: Environment<'_>, linkage: impl FnOnce() -> Result<Linkage>) -> Option<Place> {
    let path = environment.library()?;
    let fits = |loader| {
        let is_entry = preload::is_ours(path) && preload::entries(path).eq([path]);
        is_entry && [path].into_iter().chain(environment.preloaded().skip(1)).all(|it| library::fits(it, loader))
    };
    match linkage() {
        // The `exec` will fail, as it does for each wrong guess of a search through `PATH`.
        Err(Errno::NOENT) => None,
        Ok(Linkage::Dynamic { loader, asan }) if fits(loader) => Some(Place::Preload { asan }),
        Ok(Linkage::Foreign) | Err(_) => Some(Place::Nowhere),
        Ok(_) => Some(Place::Variable),
    }
}

/// Calls `start`, which executes `program`, with the environment for that place and with a tracer if it needs one.
/// `may_trace` is asked before any call that only a tracer needs.
///
/// # Safety
///
/// `variables` must be valid for `execve`.
pub unsafe fn exec<T>(
    program: Target<'_>,
    (variables, leftover): (List, &Leftover),
    place: Option<Place>,
    may_trace: impl FnOnce() -> bool,
    mut start: impl FnMut(Start<'_>) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller answers for it.
    let environment = unsafe { Environment::new(variables) };
    let (Some(place), Some(library)) = (place, environment.library()) else {
        return start(Start { variables, enters: false, tracer: None, stopover: None });
    };
    let mut start = |place, tracer: Option<&Tracer>, stopover: Option<RawFd>| {
        // A stopover's own tracer may yet be refused.
        let enters = matches!(place, Place::Preload { .. }) || tracer.is_some();
        let start = |variables| start(Start { variables, enters, tracer, stopover });
        environment.with_library(variables, place, leftover, start)?
    };
    if place != Place::Variable {
        return start(place, None, None);
    }
    if may_trace() && !program.is_privileged() {
        let by_stopover = |path| stopover::make(library, path).ok();
        let outcome = match Tracer::start(library) {
            Ok(tracer) => Some(leftover.with_tracer(tracer.pid(), || start(place, Some(&tracer), None))),
            // That may be the tracer of a `tollfree run` that is itself launched.
            Err(_) if tracer::is_traced() => Some(start(place, None, None)),
            Err(_) if !stopover::is_needed() => None,
            Err(_) => program.path().and_then(by_stopover).map(|file| start(place, None, Some(file.raw()))),
        };
        // A security module may refuse to start a program that is being traced, or one that is only in memory.
        if let Some(outcome) = outcome.filter(|outcome| !matches!(outcome, Err(Errno::PERM | Errno::ACCESS))) {
            return outcome;
        }
    }
    start(Place::Nowhere, None, None)
}

/// An `exec` that is ready to be made.
pub struct Start<'a> {
    variables: List,
    tracer: Option<&'a Tracer>,
    /// Whether tollfree is sure to enter the program.
    pub enters: bool,
    /// The [`stopover`] to execute in the program's place, if it needs one. A caller that cannot do so fails with `PERM`.
    pub stopover: Option<RawFd>,
}

impl Start<'_> {
    /// The environment. Ask for it last: from here on, the image's descriptor would be inherited.
    pub fn variables(self) -> List {
        self.tracer.inspect(|tracer| tracer.pass_image());
        self.variables
    }
}
