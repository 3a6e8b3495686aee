//! New threads and processes.
//!
//! A child that shares this memory cannot return through its parent's frames. So it gets a copy of the call's frame, on a
//! stack of its own, and takes the way out with that.

use core::ffi::c_long;
use core::sync::atomic::Ordering::Relaxed;

use libc::{CLONE_FILES, CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM};
use tollfree_process::{fork, lifecycle, signals, thread};
use tollfree_sys::arch::{stack_pointer, syscall, thread_pointer};
use tollfree_sys::signals::change_mask;
use tollfree_sys::{Result, probe};

use crate::arch::{self, Frame};
use crate::frontend::ABORTED;
use crate::stacks;
use crate::state::{State, state};

/// What a call asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Child {
    Thread,
    /// It runs in its parent's stead, on the same memory, until its `exec`.
    Vfork,
    /// A copy of the process, which goes on from the same place.
    Fork,
    /// One that shares this memory, but would have no storage of its own.
    Intruder,
    /// One that the core must only hear of.
    Other,
}

/// What kind of child a call asks for and with which flags, if it asks for one.
///
/// # Safety
///
/// The arguments must be those of a call that the program has made.
pub unsafe fn request(number: c_long, arguments: [usize; 6]) -> Option<(Child, i32)> {
    let (flags, stack) = arch::clone_request(number, arguments).or_else(|| {
        let (fields, size) = (arguments[0] as *const [usize; 8], arguments[1]);
        let is_sound = number == libc::SYS_clone3 && size >= size_of::<[usize; 8]>() && probe::is_readable(fields, 1);
        // SAFETY: the program lends them. They start with the flags, and the sixth is the stack.
        is_sound.then(|| unsafe { fields.read_unaligned() }).map(|fields| (fields[0] as i32, fields[5]))
    })?;
    const THREAD: i32 = CLONE_VM | CLONE_FILES | CLONE_THREAD;
    let child = match () {
        () if flags & (CLONE_VM | CLONE_VFORK | CLONE_THREAD | CLONE_SETTLS) == CLONE_VM | CLONE_VFORK => Child::Vfork,
        // Beside glibc, a thread has storage only if glibc has made it.
        () if flags & (THREAD | CLONE_VFORK) == THREAD && stack != 0 && cfg!(freestanding) => Child::Thread,
        () if flags & CLONE_VM != 0 => Child::Intruder,
        () if flags & (CLONE_FILES | CLONE_SETTLS | CLONE_VFORK) == 0 && stack == 0 => Child::Fork,
        () => Child::Other,
    };
    Some((child, flags))
}

/// Starts a child of one of the first three kinds.
///
/// # Safety
///
/// The frame must be that of the call in progress, which asks for that kind with these flags.
pub unsafe fn start(frame: &Frame, child: Child, flags: i32) -> Result<usize> {
    if child == Child::Fork {
        // SAFETY: the child has a copy of this stack, so it can return as its parent does.
        return unsafe { fork::fork(|| syscall(frame.number, frame.arguments)) };
    }
    // A child must not meet a signal before it has its storage, nor inherit one that has been put off. The parent of a `vfork`
    // child may wait for long, and can be killed meanwhile.
    let mask = change_mask(libc::SIG_BLOCK, if child == Child::Vfork { signals::ever_handled() } else { u64::MAX });
    // SAFETY: the caller answers for the frame, and signals are blocked.
    let result = unsafe {
        match child {
            _ if state().is_interrupted.load(Relaxed) => Err(ABORTED),
            Child::Thread => lifecycle::before_clone(flags | CLONE_SETTLS).and_then(|()| start_thread(frame, mask)),
            _ => lifecycle::before_clone(flags).and_then(|()| vfork(frame, mask)),
        }
    };
    change_mask(libc::SIG_SETMASK, mask);
    result
}

/// Puts a child's frame below `top`, and has the child's way out restore the program's `mask`.
///
/// # Safety
///
/// `top` must be the aligned end of a free stack, and `state` the child's.
unsafe fn prepare(frame: &Frame, top: usize, state: &State, mask: u64) -> *mut Frame {
    let copy = (top as *mut Frame).wrapping_sub(1);
    state.stack.set(top);
    state.is_inside.store(true, Relaxed);
    state.unblock_later(!mask);
    // SAFETY: the caller answers for the place, and a frame's stub outlives its call.
    unsafe {
        copy.write(*frame);
        (*copy).next = (*frame.stub).resume;
    }
    copy
}

/// # Safety
///
/// As for [`start`], with every handler blocked.
unsafe fn start_thread(frame: &Frame, mask: u64) -> Result<usize> {
    let block = stacks::map()?;
    // SAFETY: a new block is all zeros, and has the state at the same offset as this thread's. It is listed or unmapped once.
    unsafe {
        let childs = &*((block + (&raw const *state()).addr() - thread_pointer()) as *const State);
        let result = arch::clone(frame.number, frame.arguments, prepare(frame, block, childs, mask), block);
        result.inspect(|&thread| stacks::list(block, thread as i32)).inspect_err(|_| stacks::unmap(block))
    }
}

/// # Safety
///
/// As for [`start`], with every handler blocked.
#[inline(never)]
unsafe fn vfork(frame: &Frame, mask: u64) -> Result<usize> {
    /// This function needs no more below its stack pointer.
    const MARGIN: usize = 4096;
    let (state, top) = (state(), state().stack.get());
    // SAFETY: this thread sleeps until the child is done with the rest of its stack, and with its state.
    let result = thread::current().around_vfork(|| unsafe {
        arch::clone(frame.number, frame.arguments, prepare(frame, (stack_pointer() - MARGIN) & !63, state, mask), 0)
    });
    state.stack.set(top);
    state.is_inside.store(true, Relaxed);
    state.forget_signals();
    lifecycle::after_vfork();
    result
}
