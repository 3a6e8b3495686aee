//! Starting one program, by the way that suits it.

#![allow(unsafe_code)] // An environment is an array of C strings.

use rustix::io::{Errno, Result};

use crate::environment::{Environment, Leftover, List, Place};
use crate::program::{Linkage, Target};
use crate::tracer::Tracer;
use crate::{library, preload};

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
    let (Some(mut place), Some(library)) = (place, environment.library()) else {
        return start(Start { variables, enters: false, tracer: None });
    };
    let mut start = |place, tracer: Option<&Tracer>| {
        let enters = place != Place::Nowhere;
        environment.with_library(variables, place, leftover, |variables| start(Start { variables, enters, tracer }))?
    };
    if place == Place::Variable {
        let tracer = (may_trace() && !program.is_privileged()).then(|| Tracer::start(library).ok()).flatten();
        match tracer.map(|tracer| start(place, Some(&tracer))) {
            // A security module may refuse to start a program that is being traced.
            None | Some(Err(Errno::PERM | Errno::ACCESS)) => place = Place::Nowhere,
            Some(outcome) => return outcome,
        }
    }
    start(place, None)
}

/// An `exec` that is ready to be made.
pub struct Start<'a> {
    variables: List,
    tracer: Option<&'a Tracer>,
    /// Whether tollfree will enter the program.
    pub enters: bool,
}

impl Start<'_> {
    /// The environment. Ask for it last: from here on, the image's descriptor would be inherited.
    pub fn variables(self) -> List {
        self.tracer.inspect(|tracer| tracer.pass_image());
        self.variables
    }
}
