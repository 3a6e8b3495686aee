//! `pthread_once`, whose routine may park. libc would make a sibling that comes meanwhile block the client.

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::pthread_once_t;
use tollfree_sys::clock::{self, MICRO, MILLI};

use super::context::{attached_fiber, keeping_errno};

/// libc's `pthread_once`.
pub type Once = unsafe fn(*mut pthread_once_t, extern "C" fn()) -> c_int;

const IN_PROGRESS: c_int = 1;

/// Comes before `pthread_once`, which is always libc's to make. Relaxed: libc's own call orders what the routine has done.
pub unsafe fn wait(control: *mut pthread_once_t, libc: Once) -> Option<c_int> {
    let state = AtomicI32::from_ptr(control);
    if state.load(Relaxed) & IN_PROGRESS != 0 {
        let (hooks, running, mut interval) = (attached_fiber()?, running_state(libc), 20 * MICRO);
        while state.load(Relaxed) == running {
            keeping_errno(|| (hooks.fibers.park)(clock::now() + interval));
            interval = (2 * interval).min(2 * MILLI);
        }
    }
    None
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
