//! Clean-up for calls that never return: their thread is cancelled, or a signal handler leaves them.
//!
//! Such a call puts an entry on glibc's list of clean-up handlers, which the thread keeps in the order of one stack.
//!
//! | way out | who runs the entry |
//! |---|---|
//! | cancellation, `longjmp` | glibc |
//! | `longjmp` from an alternate stack that lies above the call's frame | [`before_jump`]. glibc takes the entry for a stale one. |
//! | an exception | a [guard](Unwound) in the call's frame. glibc would leave the entry dangling. |
//! | `swapcontext`, `setcontext` | Nobody, since the call may be resumed. The entry is [off the list](suspend) meanwhile. |

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ptr::{self, null_mut};

use tollfree_blocking::calls;
use tollfree_process::thread;
use tollfree_sys::arch::{jump_target, syscall};

/// glibc's `struct _pthread_cleanup_buffer`.
#[repr(C)]
struct Entry {
    routine: usize,
    argument: *mut c_void,
    cancel_type: c_int,
    outer: *mut Entry,
}

type Routine = unsafe extern "C-unwind" fn(*mut c_void);

unsafe extern "C-unwind" {
    // glibc runs handlers of this older kind on `longjmp` as well as on cancellation.
    fn _pthread_cleanup_push(entry: *mut Entry, routine: Routine, argument: *mut c_void);
    /// Makes the entry's outer one the innermost.
    fn _pthread_cleanup_pop(entry: *mut Entry, execute: c_int);
}

/// The routine of every entry of this library's, by which they are known.
#[inline(never)]
unsafe extern "C-unwind" fn run(argument: *mut c_void) {
    // SAFETY: this is `undo` in `listed`. Its frame still stands, and its body will never resume.
    unsafe { (*argument.cast::<&dyn Fn()>())() }
}

/// Runs `body` with an entry on the list, unless this is a fiber, which is left only by returning. `body` must [guard](guarded)
/// the entry that it is given. This frame has no destructor, so it can be unwound from any instruction.
#[inline(always)]
pub fn listed<T>(undo: &dyn Fn(), body: impl FnOnce(Listed) -> T + Copy) -> T {
    let (mut entry, is_listed) = (MaybeUninit::uninit(), calls::hooks(u32::MAX).is_none());
    let entry = if is_listed { entry.as_mut_ptr() } else { null_mut() };
    // SAFETY: the entry and its argument stay in place until it is popped, here or in one of the ways above.
    unsafe {
        if is_listed {
            _pthread_cleanup_push(entry, run, (&raw const undo).cast_mut().cast());
        }
        let result = ManuallyDrop::new(body(Listed(entry)));
        if is_listed {
            _pthread_cleanup_pop(entry, 0);
        }
        ManuallyDrop::into_inner(result)
    }
}

/// The entry that [`listed`] has made, or null.
#[derive(Clone, Copy)]
pub struct Listed(*mut Entry);

struct Unwound(Listed);

impl Drop for Unwound {
    fn drop(&mut self) {
        // Cancellation unwinds too, and glibc may have run the entry already.
        if !self.0.0.is_null() && innermost() == self.0.0 {
            // SAFETY: it is on the list, so its frame still stands.
            unsafe { _pthread_cleanup_pop(self.0.0, 1) };
        }
    }
}

/// Runs `body`, and the entry if that unwinds.
#[inline(always)]
pub fn guarded<T>(entry: Listed, body: impl FnOnce() -> T) -> T {
    let guard = Unwound(entry);
    let result = body();
    mem::forget(guard);
    result
}

/// The head of the thread's list, which glibc shows only to a new entry.
fn innermost() -> *mut Entry {
    extern "C-unwind" fn nothing(_: *mut c_void) {}
    let mut entry = MaybeUninit::uninit();
    // SAFETY: the push fills in the link, and the entry is popped at once.
    unsafe {
        _pthread_cleanup_push(entry.as_mut_ptr(), nothing, null_mut());
        _pthread_cleanup_pop(entry.as_mut_ptr(), 0);
        (*entry.as_ptr()).outer
    }
}

/// The entry, if it is this library's. It must be null or on the list.
unsafe fn own(entry: *mut Entry) -> Option<*mut Entry> {
    // SAFETY: the caller answers for it.
    (!entry.is_null() && unsafe { (*entry).routine } == run as Routine as usize).then_some(entry)
}

/// Whether this is a signal handler that has interrupted a call with an entry.
#[inline]
pub fn has_interrupted_call() -> bool {
    // SAFETY: the head is on the list.
    thread::current().has_run_handler() && unsafe { own(innermost()) }.is_some()
}

/// Runs the entries of the calls that a jump from the alternate signal stack is about to leave.
///
/// # Safety
///
/// The thread must be about to jump to this `jmp_buf`.
pub unsafe fn before_jump(buffer: *const c_void) {
    let mut stack = libc::stack_t { ss_sp: null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: the kernel writes one description. The caller answers for the buffer, and each entry is on the list.
    unsafe {
        let (_, target) = (syscall(libc::SYS_sigaltstack, [0, &raw mut stack as usize]), jump_target(buffer));
        // The stack may be the lowest thing in the target's own frame, so its first byte is outside.
        let is_inside = |address: usize| address.wrapping_sub(stack.ss_sp.addr() + 1) < stack.ss_size;
        if stack.ss_flags & libc::SS_ONSTACK != 0 && !is_inside(target) {
            while let Some(entry) = own(innermost()).filter(|entry| entry.addr() < target || is_inside(entry.addr())) {
                _pthread_cleanup_pop(entry, 1);
            }
        }
    }
}

/// Runs a switch to another context, with the entries of this one's calls off the list until it returns.
pub fn suspend<T>(switch: impl FnOnce() -> T) -> T {
    // SAFETY: each entry is on the list when it is read, and its frame stands for as long as this one does.
    unsafe {
        let Some(first) = own(innermost()) else { return switch() };
        let mut last = first;
        while let Some(outer) = own((*last).outer) {
            last = outer;
        }
        _pthread_cleanup_pop(last, 0);
        let result = switch();
        (*last).outer = innermost();
        let mut above = Entry { routine: 0, argument: null_mut(), cancel_type: 0, outer: first };
        _pthread_cleanup_pop(ptr::from_mut(&mut above), 0);
        result
    }
}
