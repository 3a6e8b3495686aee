//! What the core needs from glibc: sleeping, and calls that never return because their thread is
//! cancelled or a signal handler jumps out of them.

use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, transmute};
use std::ptr;

use libc::{msghdr, nfds_t, pollfd, timespec};
use tollfree_blocking::abi::sets;
use tollfree_blocking::calls;
use tollfree_process::{Class, Frontend, thread};
use tollfree_socket::WaitRequest;
use tollfree_sys::clock::Nanos;
use tollfree_sys::errno::checked;
use tollfree_sys::{RawFd, Result, arch};
use tollfree_trap::Object;

use crate::cleanup;
use crate::next::{PPOLL, SENDMSG, SET_CANCEL_TYPE};

const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;

unsafe extern "C-unwind" {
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
        let (state, body) = (ptr::from_mut(state), &ManuallyDrop::new(body));
        // SAFETY: `listed` calls the second closure once. The first runs only if that will never resume. It was left
        // inside a call that may unwind, so its stores to the state have been made.
        unsafe {
            cleanup::listed(
                &|| undo(&mut *state),
                #[inline(always)]
                |entry| {
                    cleanup::guarded(
                        entry,
                        #[inline(always)]
                        || ptr::read(&**body)(&mut *state),
                    )
                },
            )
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

    fn holds_libuv(caller: usize) -> bool {
        Object::find(|object| object.contains(caller).then(|| object.defines(c"uv_loop_init"))) == Some(true)
    }

    #[inline(always)]
    fn cooperate(fd: RawFd, flags: c_int) -> Result<()> {
        calls::sockets::cooperate(fd, flags)
    }
}

/// Has copies use glibc's own `memmove`. A sanitizer's has no version, so this look-up passes it by.
pub fn find_memmove() {
    // SAFETY: both names end in a NUL, and only glibc defines that version.
    unsafe {
        let found = libc::dlvsym(libc::RTLD_NEXT, c"memmove".as_ptr(), c"GLIBC_2.2.5".as_ptr());
        if !found.is_null() {
            arch::use_memmove(found);
        }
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
    /// A frame with a guard cannot be left from any instruction, so this one lies wholly inside the deferral.
    #[inline(never)]
    fn guarded<T: Copy>(entry: cleanup::Listed, wrapper: impl FnOnce() -> T + Copy) -> T {
        cleanup::guarded(entry, wrapper)
    }
    if !thread::current().may_use_table() {
        return wrapper();
    }
    // A signal handler that leaves the call must not leave cancellation deferred.
    let restore =
        || _ = set_cancel_type(if thread::current().cancels_anywhere.get() { ASYNCHRONOUS } else { DEFERRED });
    cleanup::listed(&restore, move |entry| under(DEFERRED, move || guarded(entry, wrapper)))
}

/// Makes a call that may block, but is no cancellation point, under the type that the program asked for.
#[inline(always)]
pub fn cancellable_as_asked(call: impl FnOnce() -> isize + Copy) -> Result<usize> {
    #[inline(never)]
    fn asynchronously(call: impl FnOnce() -> isize + Copy) -> isize {
        under(ASYNCHRONOUS, call)
    }
    checked(|| if thread::current().cancels_anywhere.get() { asynchronously(call) } else { call() })
}

/// The caller's frame may be left from any instruction, so it must have no entries for unwinding. `Copy` adds none.
#[inline(always)]
fn under<T: Copy>(kind: c_int, call: impl FnOnce() -> T + Copy) -> T {
    // A critical section is deferring already. A `vfork` child would change its parent's type, and may never change it back.
    if !thread::current().may_use_table() {
        return call();
    }
    let before = set_cancel_type(kind);
    let result = call();
    set_cancel_type(before);
    result
}

/// Sets one of the two types behind the program's back, and returns the old one.
fn set_cancel_type(kind: c_int) -> c_int {
    type Set = unsafe extern "C-unwind" fn(c_int, &mut c_int) -> c_int;
    let mut old = DEFERRED;
    // SAFETY: that is the function's type.
    unsafe { transmute::<*mut c_void, Set>(SET_CANCEL_TYPE.address())(kind, &mut old) };
    old
}
