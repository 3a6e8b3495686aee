//! Flags, counters and barriers. Every call holds a count of its handle, since a waiter that it lets through may free
//! that at once.

use std::ffi::{c_char, c_int};
use std::io;

use tollfree::sync::{Barrier, Counter};

use crate::arguments::{Opaque, Out, free_shared, shared, store_result, text};
use crate::failure::{Result, refuse};
use crate::outcome::{shared_handle, status};
use crate::waits::{waiting, within_timeout};

export!(tollfree_flag_new, tollfree_flag_free, tollfree_flag_set, tollfree_flag_wait, tollfree_flag_fail);
export!(
    tollfree_counter_new,
    tollfree_counter_free,
    tollfree_counter_add,
    tollfree_counter_wait,
    tollfree_counter_fail
);
export!(tollfree_barrier_new, tollfree_barrier_free, tollfree_barrier_wait, tollfree_barrier_fail);

type Flag = tollfree::sync::Flag<Opaque>;

/// A producer that fails with the program's text.
unsafe fn failing(why: *const c_char) -> Result<impl FnOnce() -> io::Result<()>> {
    let error = io::Error::other(text(why, "why")?);
    Ok(|| Err(error))
}

extern "C" fn tollfree_flag_new() -> *mut Flag {
    shared_handle(|| Ok(Flag::new()))
}

unsafe extern "C" fn tollfree_flag_free(flag: *const Flag) -> c_int {
    free_shared(flag, "flag")
}

unsafe extern "C" fn tollfree_flag_set(flag: *const Flag, value: Opaque) -> c_int {
    status(|| Ok(shared(flag, "flag")?.set(value)?))
}

unsafe extern "C" fn tollfree_flag_wait(flag: *const Flag, value: Out<Opaque>) -> c_int {
    status(|| shared(flag, "flag").and_then(|flag| waiting(|| flag.wait().map(|&set| store_result(value, set)))))
}

unsafe extern "C" fn tollfree_flag_fail(flag: *const Flag, why: *const c_char) -> c_int {
    status(|| shared(flag, "flag").and_then(|flag| failing(why).map(|producer| _ = flag.guard(producer))))
}

extern "C" fn tollfree_counter_new() -> *mut Counter {
    shared_handle(|| Ok(Counter::new()))
}

unsafe extern "C" fn tollfree_counter_free(counter: *const Counter) -> c_int {
    free_shared(counter, "counter")
}

unsafe extern "C" fn tollfree_counter_add(counter: *const Counter, amount: u64) -> c_int {
    status(|| Ok(shared(counter, "counter")?.add(amount)?))
}

unsafe extern "C" fn tollfree_counter_wait(counter: *const Counter, value: u64) -> c_int {
    status(|| shared(counter, "counter").and_then(|counter| waiting(|| counter.wait(value))))
}

unsafe extern "C" fn tollfree_counter_fail(counter: *const Counter, why: *const c_char) -> c_int {
    status(|| shared(counter, "counter").and_then(|counter| failing(why).map(|producer| _ = counter.guard(producer))))
}

extern "C" fn tollfree_barrier_new(parties: usize) -> *mut Barrier {
    shared_handle(|| match parties.cast_signed() {
        1.. => Ok(Barrier::new(parties)),
        _ => refuse(libc::EINVAL, format!("a barrier cannot have {parties} parties")),
    })
}

unsafe extern "C" fn tollfree_barrier_free(barrier: *const Barrier) -> c_int {
    free_shared(barrier, "barrier")
}

unsafe extern "C" fn tollfree_barrier_wait(barrier: *const Barrier) -> c_int {
    status(|| shared(barrier, "barrier").and_then(|barrier| Ok(within_timeout(|| barrier.wait())?)))
}

unsafe extern "C" fn tollfree_barrier_fail(barrier: *const Barrier, why: *const c_char) -> c_int {
    status(|| shared(barrier, "barrier").and_then(|barrier| failing(why).map(|party| _ = barrier.guard(party))))
}
