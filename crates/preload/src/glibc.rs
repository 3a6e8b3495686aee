//! What the core needs from glibc: sleeping, and calls that never return because their thread is
//! cancelled or a signal handler jumps out of them.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;

use libc::{msghdr, nfds_t, pollfd, timespec};
use tollfree_blocking::abi::sets;
use tollfree_blocking::calls;
use tollfree_process::{Class, Frontend, thread};
use tollfree_socket::WaitRequest;
use tollfree_sys::clock::Nanos;
use tollfree_sys::errno::checked;
use tollfree_sys::{RawFd, Result};

use crate::next::{PPOLL, SENDMSG, SET_CANCEL_TYPE};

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

pub struct Glibc;

impl Frontend for Glibc {
    fn ppoll(entries: &mut [pollfd], timeout: Option<&timespec>, mask: Option<&u64>) -> Result<usize> {
        type Ppoll = unsafe extern "C-unwind" fn(*mut pollfd, nfds_t, Option<&timespec>, Option<&u64>) -> c_int;
        // SAFETY: that is the function's type, and the kernel reads only the first word of a signal set.
        checked(|| unsafe {
            transmute::<*mut c_void, Ppoll>(PPOLL.address())(entries.as_mut_ptr(), entries.len() as _, timeout, mask)
        } as isize)
    }

    unsafe fn sendmsg(fd: RawFd, message: &msghdr, flags: c_int) -> Result<usize> {
        type Sendmsg = unsafe extern "C-unwind" fn(RawFd, &msghdr, c_int) -> isize;
        #[inline(never)]
        unsafe fn redirected(fd: RawFd, message: &msghdr, flags: c_int) -> Option<isize> {
            // SAFETY: the caller answers for the message.
            unsafe { calls::sockets::send_message(fd, message, flags) }
        }
        // SAFETY: that is the function's type, and the caller answers for the message.
        checked(|| unsafe {
            let redirected = if calls::is_possible() { redirected(fd, message, flags) } else { None };
            redirected.unwrap_or_else(|| transmute::<*mut c_void, Sendmsg>(SENDMSG.address())(fd, message, flags))
        })
    }

    #[inline(always)]
    fn cancellation_point() {
        // SAFETY: it is called outside critical sections, with no destructor alive.
        unsafe { pthread_testcancel() }
    }

    #[inline(always)]
    fn with_cleanup<S, T>(state: &mut S, undo: impl Fn(&mut S), body: impl FnOnce(&mut S) -> T) -> T {
        type Pending<'a, S> = (*mut S, &'a dyn Fn(&mut S));

        unsafe extern "C" fn run<S>(argument: *mut c_void) {
            // SAFETY: this is `pending` below. Its frame still stands, and `body` will never resume. It was left
            // inside a call that may unwind, so its stores to the state have been made.
            unsafe {
                let (state, undo) = *argument.cast::<Pending<'_, S>>();
                undo(&mut *state);
            }
        }
        // glibc keeps one list for the thread, in the order of one stack. A fiber is left only by returning.
        let is_listed = calls::hooks(u32::MAX).is_none();
        let (mut buffer, mut pending): (_, Pending<'_, S>) = (MaybeUninit::uninit(), (state, &undo));
        // SAFETY: the buffer and its argument stay in place until it is popped, here or by glibc.
        unsafe {
            let state = pending.0;
            if is_listed {
                _pthread_cleanup_push(buffer.as_mut_ptr(), run::<S>, (&raw mut pending).cast());
            }
            let result = body(&mut *state);
            if is_listed {
                _pthread_cleanup_pop(buffer.as_mut_ptr(), 0);
            }
            result
        }
    }

    #[inline(always)]
    fn parks(class: Class) -> bool {
        calls::hooks(if class == Class::Sockets { sets::SOCKETS } else { sets::WAITS }).is_some()
    }

    fn park_in_poll(entries: &mut [pollfd], deadline: Nanos, mask: Option<&u64>) -> Result<usize> {
        let (list, mut look) = (entries.to_vec(), || Self::ppoll(entries, Some(&calls::AT_ONCE), mask));
        calls::hooks(u32::MAX).map_or(Ok(0), |hooks| calls::waits::wait(hooks, deadline, mask, &mut look, || list))
    }

    fn park(request: &mut WaitRequest<'_>) -> Result<()> {
        calls::park(request)
    }

    #[inline(always)]
    fn cooperate(fd: RawFd, flags: c_int) -> Result<()> {
        calls::sockets::cooperate(fd, flags)
    }
}

/// Runs a wrapper for a caller that must not be cancelled.
pub fn without_cancellation<T>(wrapper: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    // SAFETY: both states are valid, and `old` is ours to write.
    let set = |new, old: &mut c_int| unsafe { pthread_setcancelstate(new, old) };
    let mut before = DISABLE;
    set(DISABLE, &mut before);
    let result = wrapper();
    set(before, &mut 0);
    result
}

/// Notes what the program gives to `pthread_setcanceltype`.
#[inline(always)]
pub fn note_cancel_type(kind: c_int) {
    if matches!(kind, DEFERRED | ASYNCHRONOUS) {
        thread::current().cancels_anywhere.set(kind == ASYNCHRONOUS);
    }
}

/// Runs a wrapper so that it can be cancelled only where it is ready to be.
///
/// Asynchronous cancellation unwinds from any instruction: out of a critical section, with its locks held, and through
/// frames that have no entry for that instruction, which aborts the process.
#[inline(always)]
pub fn deferring_cancellation<T: Copy>(wrapper: impl FnOnce() -> T + Copy) -> T {
    under(DEFERRED, wrapper)
}

/// Makes a call that may block, but is no cancellation point, under the type that the program asked for.
#[inline(always)]
pub fn cancellable_as_asked(call: impl FnOnce() -> isize + Copy) -> Result<usize> {
    checked(|| if thread::current().cancels_anywhere.get() { under(ASYNCHRONOUS, call) } else { call() })
}

/// `Copy` keeps entries for unwinding out of this frame, so that it can be left from any instruction.
#[inline(never)]
fn under<T: Copy>(kind: c_int, call: impl FnOnce() -> T + Copy) -> T {
    // A critical section is deferring already. A `vfork` child would change its parent's type, and may never change it back.
    if !thread::current().may_use_table() {
        return call();
    }
    // SAFETY: that is the function's type, both kinds are valid, and `old` is ours to write.
    let set = |new, old: &mut c_int| unsafe {
        transmute::<*mut c_void, unsafe extern "C-unwind" fn(c_int, *mut c_int) -> c_int>(SET_CANCEL_TYPE.address())(
            new,
            ptr::from_mut(old),
        )
    };
    let mut before = DEFERRED;
    set(kind, &mut before);
    let result = call();
    set(before, &mut 0);
    result
}
