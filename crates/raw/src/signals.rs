//! Making a signal find the thread where the kernel would have left it.
//!
//! One that comes during a call is put off until the way out. One that finds the thread in a stub is shown the site instead,
//! since runtimes look at the address: musl cancels a thread only if it is about to make a system call.

use core::mem::MaybeUninit;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use tollfree_process::signals::{Arrival, PutOff, REAL_TIME, Verdict};
use tollfree_process::{platform, sandbox, thread};
use tollfree_sys::arch::{mask_of, next_instruction};
use tollfree_sys::signals::{bit, change_mask};
use tollfree_trap::stubs;

use crate::arch::{self, Frame};
use crate::state::state;

/// glibc's signal for cancelling a thread.
const SIGCANCEL: i32 = 32;

/// A signal that a thread holds runs on the program's stack, which in Go has no room. Nor can Go tell one signal from the
/// next. Relaxed: it is set before Go's code has its jumps.
pub static HAS_GO: AtomicBool = AtomicBool::new(false);

/// The front end's part in every signal.
///
/// # Safety
///
/// The signal must just have come to this thread.
pub unsafe fn intercept(arrival: &Arrival) -> Verdict {
    // SAFETY: the caller answers for the context.
    let alternate = unsafe { (*arrival.context).uc_stack };
    state().alternate_start.set(alternate.ss_sp.addr());
    state().alternate_size.set(alternate.ss_size);
    if state().is_inside.load(Relaxed) {
        // SAFETY: the caller answers for it.
        unsafe {
            if !arrival.is_fault && !sandbox::is_confined() && put_off(arrival) {
                return Verdict::PutOff;
            }
            // A filter may kill for the calls that put a signal off. The core has stopped then, and needs no clean-up.
            if !platform::is_active() {
                arch::abandon_call(&mut *arrival.context, state());
            }
        }
    }
    if state().is_inside.load(Relaxed) {
        return Verdict::Deliver;
    }
    // SAFETY: the caller answers for the context, and the thread is in any stub that it names.
    unsafe {
        let context = &mut *arrival.context;
        arch::step_out(context, state());
        let at = *next_instruction(context) as usize;
        let Some(stub) = stubs::containing(at) else { return Verdict::Deliver };
        if !stub.is_in_hook(at) {
            return Verdict::DeliverAt(stub.origin_of(at));
        }
        // A static glibc's unwinder cannot pass a frame of the image's, so nothing can come back here to restart the call.
        // The handler does not return, or else libc cancels the thread on seeing the error.
        if cfg!(freestanding) && arrival.signal == SIGCANCEL {
            arch::interrupt_call(context, stub);
            return Verdict::Deliver;
        }
        Verdict::DeliverAt(stub.site)
    }
}

/// # Safety
///
/// As for [`intercept`].
unsafe fn put_off(arrival: &Arrival) -> bool {
    // libc's own real-time signals must see the site, and their order does not matter.
    let (state, may_hold) = (state(), bit(arrival.signal) & REAL_TIME != 0 && !HAS_GO.load(Relaxed));
    let Some(PutOff { blocked, handlers_mask }) = arrival.put_off(may_hold) else { return false };
    // SAFETY: the caller answers for the context, whose mask the kernel restores on return.
    let mask = unsafe { &mut *mask_of(arrival.context) };
    let mut to_unblock = state.blocked.load(Relaxed) | blocked;
    if *mask & bit(arrival.signal) != 0 {
        // Only a wait's own mask has let it in, with any that have interrupted this trampoline. They must stay blocked afterwards.
        state.wait_mask.store(handlers_mask & !(to_unblock & *mask) | bit(libc::SIGKILL), Relaxed);
        to_unblock &= !*mask;
    }
    // A trampoline that interrupted this one has blocked its signal only until this one returns.
    *mask |= to_unblock;
    state.blocked.store(to_unblock, Relaxed);
    state.is_interrupted.store(true, Relaxed);
    state.is_holding.store(thread::current().holds_signals(), Relaxed);
    state.ends_call.fetch_or(!arrival.restarts(), Relaxed);
    arrival.count();
    // SAFETY: as above.
    arch::notice_signal(unsafe { &mut *arrival.context }, state);
    true
}

/// Runs the handlers of the real-time signals that the thread holds, and then takes the way out.
///
/// # Safety
///
/// The thread must be inside, on the program's stack, and done with this frame's call.
pub unsafe extern "C-unwind" fn deliver_held(frame: &Frame) -> ! {
    let (mut copy, state) = (MaybeUninit::uninit(), state());
    arch::keeping_wide_vectors(|| {
        // A handler's own calls start at the top of the thread's stack again, where the frame is.
        copy.write(*frame);
        let mask = change_mask(libc::SIG_BLOCK, u64::MAX);
        let (wait_mask, blocked) = (state.wait_mask.load(Relaxed), state.forget_signals());
        state.is_inside.store(false, Relaxed);
        let mask = thread::current().deliver_held(mask & !(blocked & REAL_TIME));
        // Whatever comes from here on waits for the way out.
        change_mask(libc::SIG_BLOCK, u64::MAX);
        state.is_inside.store(true, Relaxed);
        state.unblock_later(blocked & !REAL_TIME | !mask);
        state.wait_mask.store(wait_mask, Relaxed);
    });
    // SAFETY: the copy has been written, and is this function's own.
    unsafe { arch::leave(copy.assume_init_ref()) }
}
