//! Starting a new program: its environment, its tracer if it needs one, and the sockets that it inherits.
//!
//! [`tollfree_startup`] decides the way in. This module supplies what that needs to know about the process.

use core::ffi::{CStr, c_long};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use tollfree_socket::settings::Settings;
use tollfree_startup::environment::{Environment, List, Place};
use tollfree_startup::launch::{self, Start};
use tollfree_startup::program::{Linkage, Target};
use tollfree_startup::seccomp::{self, Filters};
use tollfree_sys::{Errno, RawFd, Result, probe};

use crate::traces::traces;
use crate::{exec, platform, sandbox, start, table};

/// The device and inode of the file that this code came from, or zeros. An upgrade puts another file at its path.
/// Relaxed: they are set while there is one thread.
static OWN_FILE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// The start and the length of that file's path. Relaxed: as above.
static OWN_PATH: (AtomicPtr<u8>, AtomicUsize) = (AtomicPtr::new(ptr::null_mut()), AtomicUsize::new(0));

/// Call this with the path from which the library or the image was loaded.
pub fn note_own_file(path: &'static [u8]) {
    OWN_FILE.iter().zip(file_at(path).into_iter().flatten()).for_each(|(own, part)| own.store(part, Relaxed));
    OWN_PATH.0.store(start::keep(path).as_ptr().cast_mut(), Relaxed);
    OWN_PATH.1.store(path.len(), Relaxed);
}

fn own_path() -> Option<&'static [u8]> {
    // SAFETY: the two are null and zero, or those of a slice that is never freed.
    unsafe { ptr::slice_from_raw_parts(OWN_PATH.0.load(Relaxed), OWN_PATH.1.load(Relaxed)).as_ref() }
}

fn file_at(path: &[u8]) -> Option<[u64; 2]> {
    // The loader searches for a bare name. A long path would need the heap, which a `vfork` child must not use.
    let status = (path.contains(&b'/') && path.len() < 256).then(|| rustix::fs::stat(path).ok())??;
    Some([status.st_dev, status.st_ino])
}

/// Gives the process a new image: `start` makes the call, with the environment that suits that program. `kernel` makes any
/// other call for the program.
pub unsafe fn execute(
    program: Target<'_>,
    (arguments, variables): (List, List),
    start: impl Fn(List) -> Result<usize>,
    kernel: impl Fn(c_long, [usize; 6]) -> Result<usize>,
) -> Result<usize> {
    // A search of `PATH` tries many paths that name no file, which must not disturb the sockets.
    if table::has_been_used() && platform::is_active() && !sandbox::is_confined() && program.is_missing() {
        return Err(Errno::NOENT);
    }
    // SAFETY: the program lends the list.
    unsafe {
        if !is_readable(variables) {
            return start(variables);
        }
        let environment = Environment::new(variables);
        let place = place(environment, || program.linkage());
        let start = |ready: Start<'_>| {
            let Start { enters, stopover, .. } = ready;
            let by_descriptor = |fd: RawFd, list: List| {
                let flags = libc::AT_EMPTY_PATH as usize;
                kernel(libc::SYS_execveat, [fd as usize, c"".as_ptr().addr(), arguments.addr(), list.addr(), flags, 0])
            };
            let call = |list| stopover.map_or_else(|| start(list), |fd| by_descriptor(fd, list));
            exec::exec(&|| enters && is_launched(program, environment), || call(ready.variables()))
        };
        launch::exec(program, (variables, &traces().start), place, || may_trace(environment), start)
    }
}

/// Calls `start` with the environment for a program that something else will execute, so that it can have no tracer.
pub unsafe fn with_variables<T>(
    variables: List,
    linkage: impl FnOnce() -> Result<Linkage>,
    start: impl FnOnce(List) -> T,
) -> Result<T> {
    // SAFETY: the program lends the list.
    let environment = unsafe { Environment::new(variables) };
    match place(environment, linkage).map(|place| if place == Place::Variable { Place::Nowhere } else { place }) {
        None => Ok(start(variables)),
        Some(place) => environment.with_library(variables, place, &traces().start, start),
    }
}

/// # Safety
///
/// The program must lend the list.
unsafe fn is_readable(variables: List) -> bool {
    let slots = (0..).map(|index| variables.wrapping_add(index));
    // SAFETY: each is probed before it is read.
    let strings = slots.map(|slot| probe::is_readable(slot, 1).then(|| unsafe { *slot }));
    variables.is_null()
        || strings.take_while(|it| *it != Some(ptr::null())).all(|it| it.is_some_and(|it| probe::is_readable(it, 1)))
}

fn place(environment: Environment<'_>, linkage: impl FnOnce() -> Result<Linkage>) -> Option<Place> {
    // A program that cleans a stranger's environment knows of `LD_PRELOAD`, but not of our variable. So that may name only
    // the file that this code has come from.
    if environment.preloaded().next().is_none() && environment.library() != own_path() {
        return None;
    }
    // Under the program's own filter even a look at the file could be fatal.
    launch::place(environment, || if sandbox::is_confined() { Err(Errno::PERM) } else { linkage() })
}

/// The filters that a new program would be under, if it would promote under those with these variables.
fn admitted_filters(environment: Environment<'_>) -> Option<Filters> {
    let get = |name: &CStr| environment.get(name.to_str().ok()?);
    let settings = Settings::from_variables(get).ok().filter(|settings| !settings.off)?;
    Some(Filters::current()).filter(|&now| sandbox::would_admit_library(now, &settings))
}

fn may_trace(environment: Environment<'_>) -> bool {
    admitted_filters(environment).is_some_and(|filters| match environment.get(seccomp::PTRACE_VARIABLE) {
        _ if filters == Filters::Count(0) => true,
        Some(verdict) => verdict == b"1",
        None => seccomp::survives_tracing(),
    })
}

/// Whether a program that tollfree is about to enter is sure to get this very build, and to use it.
fn is_launched(program: Target<'_>, environment: Environment<'_>) -> bool {
    environment.library().and_then(file_at) == Some(OWN_FILE.each_ref().map(|part| part.load(Relaxed)))
        && admitted_filters(environment).is_some()
        && !program.is_privileged()
}
