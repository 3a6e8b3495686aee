//! Calls that never return: their thread is cancelled, or a signal handler jumps out of them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::entry::processes::pthread_setcanceltype;
use crate::{redirect, thread};

const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;

type Cleanup = [usize; 4];

unsafe extern "C-unwind" {
    // glibc runs handlers of this older kind on `longjmp` as well as on cancellation.
    fn _pthread_cleanup_push(buffer: *mut Cleanup, routine: unsafe extern "C" fn(*mut c_void), argument: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut Cleanup, execute: c_int);
    fn pthread_testcancel();
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs `body`. If the thread is cancelled in it, or a signal handler jumps out of it, `undo` runs instead of the rest.
///
/// Neither closure, nor anything alive in `body` outside a section, may have a destructor.
#[inline(always)]
pub fn with_cleanup<S, T>(state: &mut S, undo: fn(&mut S), body: impl FnOnce(&mut S) -> T) -> T {
    unsafe extern "C" fn run<S>(argument: *mut c_void) {
        // SAFETY: this is `pending` below. Its frame still stands, and `body` will never resume. It was left
        // inside a call that may unwind, so its stores to the state have been made.
        unsafe {
            let (state, undo) = *argument.cast::<(*mut S, fn(&mut S))>();
            undo(&mut *state);
        }
    }
    // glibc keeps one list for the thread, in the order of one stack. A fiber is left only by returning.
    let listed = !redirect::parks();
    let (mut buffer, mut pending) = (MaybeUninit::uninit(), (ptr::from_mut(state), undo));
    // SAFETY: the buffer and its argument stay in place until it is popped, here or by glibc.
    unsafe {
        let state = pending.0;
        if listed {
            _pthread_cleanup_push(buffer.as_mut_ptr(), run::<S>, (&raw mut pending).cast());
        }
        let result = body(&mut *state);
        if listed {
            _pthread_cleanup_pop(buffer.as_mut_ptr(), 0);
        }
        result
    }
}

/// Makes a call that may never enter the kernel a cancellation point all the same.
#[inline]
pub fn allow() {
    // SAFETY: it is called outside sections, with no destructor alive.
    unsafe { pthread_testcancel() }
}

/// Runs a wrapper for a caller that must not be cancelled.
pub fn disabled<T>(wrapper: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    // SAFETY: both states are valid, and `old` is ours to write.
    let set = |new, old: &mut c_int| unsafe { pthread_setcancelstate(new, old) };
    let mut before = DISABLE;
    set(DISABLE, &mut before);
    let result = wrapper();
    set(before, &mut 0);
    result
}

/// For the condition of `pthread_setcanceltype`. It is always true.
#[inline(always)]
pub fn note_type(kind: c_int) -> bool {
    if matches!(kind, DEFERRED | ASYNCHRONOUS) {
        thread::current().asynchronous.set(kind == ASYNCHRONOUS);
    }
    true
}

/// Whether this thread's wrappers must run under [`deferring`].
#[inline(always)]
pub fn is_asynchronous() -> bool {
    thread::current().asynchronous.get()
}

/// Runs a wrapper so that it can be cancelled only where it is ready to be.
///
/// Asynchronous cancellation unwinds from any instruction: out of a section, with its locks held, and through frames
/// that have no entry for that instruction, which aborts the process.
#[inline(always)]
pub fn deferring<T: Copy>(wrapper: impl FnOnce() -> T + Copy) -> T {
    under(DEFERRED, wrapper)
}

/// Makes a call that may block, but is no cancellation point, under the type that the program asked for.
#[inline(always)]
pub fn as_asked<T: Copy>(call: impl FnOnce() -> T + Copy) -> T {
    if is_asynchronous() { under(ASYNCHRONOUS, call) } else { call() }
}

/// `Copy` keeps entries for unwinding out of this frame, so that it can be left from any instruction.
#[inline(never)]
fn under<T: Copy>(kind: c_int, call: impl FnOnce() -> T + Copy) -> T {
    // A section is deferring already. A `vfork` child would change its parent's type, and may never change it back.
    if !thread::current().may_use_table() {
        return call();
    }
    // SAFETY: both types are valid, and `old` is ours to write.
    let set = |new, old: &mut c_int| unsafe { pthread_setcanceltype::next(new, old) };
    let mut before = DEFERRED;
    set(kind, &mut before);
    let result = call();
    set(before, &mut 0);
    result
}
