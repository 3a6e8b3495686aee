//! One call, from its frame to its result.

use core::ffi::c_long;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::compiler_fence;

use tollfree_observe::Reason;
use tollfree_process::syscall::{self, is_served};
use tollfree_process::{epoll, io, lifecycle, platform, sandbox, signals, table, thread};
use tollfree_sys::arch::{LEAVING, modern_form};
use tollfree_sys::{Errno, RawFd, Result, encode};

use crate::arch::{self, Frame};
use crate::clone::{self, Child};
use crate::frontend::{self, ABORTED, Raw};
use crate::stacks;
use crate::state::state;

/// The bit of a stub's note for a site in a Go program.
pub const GO: usize = 1;
/// The bit for a site in an object that links tollfree's crates.
pub const LINKS_CRATE: usize = 2;
/// How many writes a goroutine may make before one of its reads has to wait, which lets the others run.
const LONGEST_STREAK: u8 = 4;

/// Serves an `mmap` of code, given its arguments. `None` leaves it to the kernel.
pub type Mapper = unsafe fn([usize; 6]) -> Option<Result<usize>>;

/// Whether a site that makes calls of this number needs a jump, `mmap` apart.
pub fn is_wanted(number: c_long) -> bool {
    is_served(number) || arch::OWN_CALLS.contains(&number)
}

/// Serves the call in a frame, and sets where the thread goes on. `map` serves `mmap`.
///
/// # Safety
///
/// The entry must just have made the frame.
#[inline(always)]
pub unsafe fn dispatch(frame: &mut Frame, map: Mapper) {
    // SAFETY: a stub lasts as long as its object's code, which this thread is in.
    let (state, stub) = (state(), unsafe { &*frame.stub });
    let (is_go, number) = (stub.note & GO != 0, frame.number);
    let links_crate = !cfg!(freestanding) && stub.note & LINKS_CRATE != 0;
    state.is_go.store(is_go, Relaxed);
    state.has_slept.set(false);
    stacks::list_if_new();
    // SAFETY: the caller answers for the frame.
    let outcome = unsafe {
        // In a critical section the call is that of a sanitizer, which stands in for a function that the library has called.
        if thread::current().is_critical() || is_plainly_the_kernels(frame) || (links_crate && may_be_the_crates(frame))
        {
            None
        } else if cfg!(freestanding) {
            serve(frame, map)
        } else {
            beside_glibc(frame, is_go, map)
        }
    };
    (frame.number, frame.next) = match outcome {
        None => (number, stub.kernel),
        Some(Err(ABORTED)) if state.is_interrupted.load(Relaxed) => {
            // A signal that has come before any sleep may as well have come before the call.
            let ends_call = state.has_slept.get() && (frontend::is_wait(number) || state.ends_call.load(Relaxed));
            if ends_call { (encode(Err(Errno::INTR)) as c_long, stub.resume) } else { (number, stub.hook()) }
        }
        Some(result) => (encode(result) as c_long, stub.resume),
    };
    state.ends_call.store(false, Relaxed);
}

/// Whether a call is one of the many that need no further look.
#[inline(always)]
fn is_plainly_the_kernels(frame: &Frame) -> bool {
    match frame.number {
        libc::SYS_read => !table::contains(frame.arguments[0] as RawFd),
        libc::SYS_mmap => frame.arguments[2] as i32 & libc::PROT_EXEC == 0,
        number => !is_wanted(number),
    }
}

/// Whether a call must go to the kernel because the crate, and not the program around it, may have made it.
///
/// Both use rustix. The crate's sockets, sets and rings have one owner because they never enter the table, so nothing that such
/// an object opens does. Any other call is served, which does nothing unless it names a descriptor of the table's. Where the
/// crate uses one of those on the library's behalf, [its instruction has no jump](tollfree_sys::arch::OWN_CALL).
#[allow(non_upper_case_globals)]
fn may_be_the_crates(frame: &Frame) -> bool {
    use libc::*;
    let fd = frame.arguments[0] as RawFd;
    match modern_form(frame.number) {
        SYS_socket | SYS_socketpair | SYS_accept | SYS_accept4 | SYS_epoll_create1 | SYS_io_uring_setup => true,
        SYS_openat | SYS_openat2 | SYS_pipe2 | SYS_eventfd2 | SYS_memfd_create => true,
        SYS_fcntl => !table::contains(fd),
        SYS_close if fd == LEAVING => {
            arch::decline_all();
            true
        }
        _ => false,
    }
}

/// # Safety
///
/// As for [`dispatch`].
#[inline(always)]
unsafe fn beside_glibc(frame: &Frame, is_go: bool, map: Mapper) -> Option<Result<usize>> {
    // A fiber cannot park on this stack. Go keeps nothing in vector registers across a call.
    let has_fibers = thread::current().has_fibers.take();
    // SAFETY: the caller answers for it.
    let outcome = unsafe { if is_go { serve(frame, map) } else { arch::keeping_wide_vectors(|| serve(frame, map)) } };
    thread::current().has_fibers.set(has_fibers);
    outcome
}

/// # Safety
///
/// As for [`dispatch`].
#[inline(never)]
unsafe fn serve(frame: &Frame, map: Mapper) -> Option<Result<usize>> {
    let Frame { number, arguments, .. } = *frame;
    let (state, is_go) = (state(), state().is_go.load(Relaxed));
    // SAFETY: these are the arguments of a call that the program has just made.
    unsafe {
        let kernel = |number, arguments| frontend::kernel(number, arguments);
        match number {
            libc::SYS_read if is_go => return Some(read_fairly(arguments)),
            libc::SYS_read => {}
            libc::SYS_write | libc::SYS_writev => state.writes.set(state.writes.get().saturating_add(1)),
            libc::SYS_mmap => return map(arguments),
            libc::SYS_execve | libc::SYS_execveat => {
                return outside(|| syscall::serve::<Raw>(number, arguments, kernel));
            }
            _ if is_go && frontend::is_wait(number) => state.writes.set(0),
            _ if arch::takes_thread_storage(number, arguments) => return withdraw(Reason::Unpatched).err().map(Err),
            _ if sandbox::confines(number, arguments) => return before_filter(is_go).err().map(Err),
            _ => match clone::request(number, arguments) {
                Some((Child::Intruder, _)) => return withdraw(Reason::Shared).err().map(Err),
                Some((Child::Other, _)) | None => {}
                // A filter could kill for the calls that give a child its storage.
                Some(_) if cfg!(freestanding) && sandbox::is_confined() => {
                    return withdraw(Reason::Sandboxed).err().map(Err);
                }
                Some((child, flags)) => return Some(clone::start(frame, child, flags)),
            },
        }
        syscall::serve::<Raw>(number, arguments, kernel)
    }
}

/// Runs an `exec`, and lets handlers run meanwhile. The new program would inherit the blocking of a signal that was put off,
/// and the parent of a `vfork` child the state of its thread.
fn outside(exec: impl FnOnce() -> Option<Result<usize>>) -> Option<Result<usize>> {
    state().is_inside.store(false, Relaxed);
    // SeqCst, both: they keep the call between the stores, for `signals::intercept`.
    compiler_fence(SeqCst);
    let outcome = if state().is_interrupted.load(Relaxed) { Some(Err(ABORTED)) } else { exec() };
    compiler_fence(SeqCst);
    state().is_inside.store(true, Relaxed);
    outcome
}

/// Go runs another goroutine when a read has to wait. With a quick peer none does, and one connection would keep its
/// thread for a whole time slice.
///
/// # Safety
///
/// These must be the arguments of a `read` that the program has just made.
#[inline(always)]
unsafe fn read_fairly(arguments: [usize; 6]) -> Result<usize> {
    let ([fd, start, size, ..], writes) = (arguments, &state().writes);
    if writes.get() >= LONGEST_STREAK {
        writes.set(0);
        if epoll::postpone_read(fd as RawFd) {
            return Err(Errno::AGAIN);
        }
    }
    // SAFETY: the caller answers for them.
    let result =
        unsafe { io::read::<Raw>(fd as RawFd, start as _, size, || frontend::kernel(libc::SYS_read, arguments)) };
    result.inspect_err(|_| writes.set(0))
}

/// A filter could kill for this front end's own calls, so it stops seeing any. Beside glibc, Go's `execve` must still be
/// seen, to keep `LD_PRELOAD` from its children. In the image another thread may be asleep inside, and needs the trampoline
/// before any handler that is to cancel it, so calls are seen until the next `clone`.
fn before_filter(is_go: bool) -> Result<()> {
    lifecycle::before_filter()?;
    let goes_on = if cfg!(freestanding) { !is_go && !platform::is_single_threaded() } else { is_go };
    if goes_on || thread::current().is_vfork_child() { Ok(()) } else { withdraw(Reason::Sandboxed) }
}

/// Leaves the program to the kernel for good.
pub fn withdraw(reason: Reason) -> Result<()> {
    lifecycle::stop(reason)?;
    // A thread that is asleep inside needs the trampoline to get out. It can have that unless its storage is being taken.
    if cfg!(freestanding) && (reason != Reason::Sandboxed || platform::is_single_threaded()) {
        signals::unwrap_all();
    }
    arch::decline_all();
    Ok(())
}
