//! Fibers, and what running code can ask for itself.

use std::cell::Cell;
use std::ffi::c_int;

use libc::{EDEADLK, EINVAL, EPERM};
use tollfree::JoinHandle;
use tollfree_fiber::host::{Host, caller_id, set_host};
use tollfree_fiber::{FiberId, await_end, id_of};

use crate::arguments::{Opaque, Out, given, store_result, time};
use crate::failure::{Result, refuse};
use crate::outcome::{from_panic, handle, status};
use crate::waits::{until_signal, without_timeout};

export!(tollfree_spawn, tollfree_join, tollfree_detach, tollfree_cancel);
export!(tollfree_yield, tollfree_sleep, tollfree_with_timeout, tollfree_shielded, tollfree_blocking);

/// What a Rust program's clients find by name, so that these functions see its fibers.
#[unsafe(no_mangle)]
extern "C" fn tollfree_fibers_v1(host: &'static Host) {
    set_host(host);
}

pub type Task = extern "C-unwind" fn(Opaque) -> Opaque;

/// The running fiber or thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    pub thread: libc::pthread_t,
    fiber: Option<FiberId>,
}

impl Caller {
    pub fn current() -> Self {
        // SAFETY: it has no precondition.
        Self { thread: unsafe { libc::pthread_self() }, fiber: caller_id() }
    }
}

struct Fiber {
    /// The only field that another thread may read.
    client: libc::pthread_t,
    handle: JoinHandle<Opaque>,
    has_joiner: Cell<bool>,
}

/// The fiber behind a handle, if the caller may touch it.
unsafe fn sibling<'a>(fiber: *const Fiber) -> Result<&'a Fiber> {
    let fiber = given(fiber.as_ref(), "fiber")?;
    match Caller::current() {
        Caller { thread, fiber: Some(_) } if thread == fiber.client => Ok(fiber),
        _ => refuse(EPERM, "only the fibers of the client that spawned a fiber can use its handle"),
    }
}

/// As [`sibling`], for a caller that is going to free the handle.
unsafe fn unclaimed<'a>(fiber: *const Fiber) -> Result<&'a Fiber> {
    let fiber = sibling(fiber)?;
    if fiber.has_joiner.get() { refuse(EINVAL, "another fiber is joining this one") } else { Ok(fiber) }
}

pub fn require_fiber(what: &str) -> Result<()> {
    if caller_id().is_some() {
        Ok(())
    } else {
        refuse(EPERM, format!("only a fiber can {what}: use tollfree_group_run"))
    }
}

extern "C" fn tollfree_spawn(task: Option<Task>, arg: Opaque) -> *mut Fiber {
    handle(|| {
        let task = given(task, "task")?;
        require_fiber("spawn")?;
        let handle = tollfree::spawn(move || task(arg))?;
        Ok(Fiber { client: Caller::current().thread, handle, has_joiner: Cell::new(false) })
    })
}

unsafe extern "C" fn tollfree_join(fiber: *const Fiber, result: Out<Opaque>) -> c_int {
    status(|| {
        let joined = unclaimed(fiber)?;
        if id_of(&joined.handle) == caller_id() {
            return refuse(EDEADLK, "a fiber cannot join itself");
        }
        joined.has_joiner.set(true);
        // The handle stays in place meanwhile, so that a sibling can cancel with it.
        await_end(&joined.handle);
        store_result(result, Box::from_raw(fiber.cast_mut()).handle.join().map_err(from_panic)?);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_detach(fiber: *const Fiber) -> c_int {
    status(|| {
        unclaimed(fiber)?;
        drop(Box::from_raw(fiber.cast_mut()));
        Ok(())
    })
}

unsafe extern "C" fn tollfree_cancel(fiber: *const Fiber) -> c_int {
    status(|| sibling(fiber).map(|fiber| fiber.handle.cancel()))
}

extern "C" fn tollfree_yield() -> c_int {
    status(|| {
        tollfree::yield_now();
        Ok(())
    })
}

extern "C" fn tollfree_sleep(nanoseconds: i64) -> c_int {
    status(|| time(nanoseconds).and_then(|time| until_signal(|| tollfree::sleep(time))))
}

unsafe extern "C" fn tollfree_with_timeout(
    nanoseconds: i64,
    task: Option<Task>,
    arg: Opaque,
    result: Out<Opaque>,
) -> c_int {
    status(|| {
        let (limit, task) = (time(nanoseconds)?, given(task, "task")?);
        store_result(result, tollfree::with_timeout(limit, || task(arg)));
        Ok(())
    })
}

unsafe extern "C" fn tollfree_shielded(task: Option<Task>, arg: Opaque, result: Out<Opaque>) -> c_int {
    status(|| {
        given(task, "task").map(|task| store_result(result, tollfree::shielded(|| without_timeout(|| task(arg)))))
    })
}

unsafe extern "C" fn tollfree_blocking(task: Option<Task>, arg: Opaque, result: Out<Opaque>) -> c_int {
    status(|| given(task, "task").map(|task| store_result(result, tollfree::blocking(|| task(arg)))))
}
