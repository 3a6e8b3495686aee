//! `pthread_once`, whose routine may park. libc would make a sibling that comes meanwhile block the client.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::pthread_once_t;
use tollfree_sys::clock::{self, MICRO, MILLI};

use super::context::{attached_fiber, context, counted_in, describe, is_possible, keeping_errno, parks_for};

/// libc's `pthread_once`.
pub type Once = unsafe fn(*mut pthread_once_t, extern "C" fn()) -> c_int;

const IN_PROGRESS: c_int = 1;
const DONE: c_int = 2;

/// Makes `call`, which is the program's own, when that would not block the client for a sibling. Relaxed: libc's own call
/// orders what the routine has done.
pub unsafe fn run<T>(
    control: *mut pthread_once_t,
    routine: extern "C" fn(),
    libc: Once,
    call: impl FnOnce() -> T,
) -> Option<T> {
    let state = AtomicI32::from_ptr(control);
    match state.load(Relaxed) {
        DONE => return None,
        seen if seen & IN_PROGRESS != 0 => _ = keeping_errno(|| wait(state, routine, libc)),
        _ => {}
    }
    let count = &context().in_once;
    if is_possible() {
        return Some(counted_in(count, call));
    }
    // A guard would resume an exception in this library's own unwinder, which cannot find a JIT's frames. Without one, an
    // exception leaves the count too high, so that a later fiber parks where it could have blocked.
    count.set(count.get().saturating_add(1));
    let outcome = call();
    count.set(count.get() - 1);
    Some(outcome)
}

#[cold]
unsafe fn wait(state: &AtomicI32, routine: extern "C" fn(), libc: Once) -> Option<()> {
    let hooks = attached_fiber().filter(|_| parks_for(state.as_ptr().cast(), &context().in_once))?;
    let saved = callable_of(routine).map(|places| places.map(|place| (place, *place)));
    let (running, mut interval) = (running_state(libc), 20 * MICRO);
    while state.load(Relaxed) == running {
        (hooks.fibers.park)(clock::now() + interval);
        interval = (2 * interval).min(2 * MILLI);
    }
    saved.into_iter().flatten().for_each(|(place, value)| *place = value);
    Some(())
}

/// The thread-locals in which `std::call_once` passes its callable, if the routine is libstdc++'s. Siblings overwrite them, and
/// the caller needs its own if the routine that it waits for throws.
unsafe fn callable_of(routine: extern "C" fn()) -> Option<[*mut usize; 2]> {
    let found = describe(routine as *const c_void).filter(|found| !found.dli_sname.is_null())?;
    (CStr::from_ptr(found.dli_sname) == c"__once_proxy").then_some(())?;
    let find = |scope| {
        let places = [c"_ZSt15__once_callable", c"_ZSt11__once_call"].map(|name| libc::dlsym(scope, name.as_ptr()));
        Some(places.map(|place| place.cast::<usize>())).filter(|places| places.iter().all(|place| !place.is_null()))
    };
    find(libc::RTLD_DEFAULT).or_else(|| {
        // It came with a plug-in, and is not in the global scope.
        let library = NonNull::new(libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?.as_ptr();
        let places = find(library);
        libc::dlclose(library);
        places
    })
}

/// The state of a control whose routine runs in this process. One that a `fork` has cut short has another.
unsafe fn running_state(libc: Once) -> c_int {
    thread_local!(static CONTROL_AND_SEEN: [AtomicI32; 2] = const { [AtomicI32::new(0), AtomicI32::new(0)] });
    extern "C" fn look() {
        CONTROL_AND_SEEN.with(|[control, seen]| seen.store(control.load(Relaxed), Relaxed));
    }
    CONTROL_AND_SEEN.with(|[control, seen]| {
        control.store(libc::PTHREAD_ONCE_INIT, Relaxed);
        libc(control.as_ptr(), look);
        seen.load(Relaxed)
    })
}
