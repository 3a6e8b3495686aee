//! Scopes, parallel loops and the sequential mode, which pass a callback's error on to their caller.

use std::ffi::{CString, c_char, c_int};
use std::io;

use libc::EINVAL;
use tollfree::Chunks;

use crate::arguments::{Opaque, given, time};
use crate::failure::{Failure, Result, refuse};
use crate::fiber::{Caller, require_fiber};
use crate::outcome::{answer, run_callback, status};

export!(tollfree_scope_run, tollfree_scope_spawn, tollfree_scope_cancel, tollfree_parallel_for, tollfree_sequentially);
export!(tollfree_scope_supervise, tollfree_scope_drain);

type Work = extern "C-unwind" fn(Opaque) -> c_int;
type Body = extern "C-unwind" fn(&Scope<'_, '_>, Opaque) -> c_int;
type Report = extern "C-unwind" fn(c_int, *const c_char, Opaque);
type Chunk = extern "C-unwind" fn(usize, usize, Opaque) -> c_int;

/// A scope's handle. It lives until the scope's last fiber has ended, since fibers may use it after the body returns.
struct Scope<'scope, 'env> {
    /// The only field that another thread may read.
    owner: Caller,
    scope: &'scope tollfree::Scope<'scope, 'env>,
}

fn local<'a>(scope: Option<&'a Scope<'a, 'a>>) -> Result<&'a tollfree::Scope<'a, 'a>> {
    let scope = given(scope, "scope")?;
    if scope.owner.thread != Caller::current().thread {
        return refuse(libc::EPERM, "only the thread that runs a scope can use its handle");
    }
    Ok(scope.scope)
}

extern "C" fn tollfree_scope_run(body: Option<Body>, arg: Opaque) -> c_int {
    status(|| run_scope(given(body, "body")?, None, arg))
}

extern "C" fn tollfree_scope_supervise(body: Option<Body>, failed: Option<Report>, arg: Opaque) -> c_int {
    status(|| run_scope(given(body, "body")?, Some(given(failed, "failed")?), arg))
}

fn run_scope(body: Body, failed: Option<Report>, arg: Opaque) -> Result<()> {
    fn call_body(scope: &tollfree::Scope<'_, '_>, place: &mut Opaque, body: Body, arg: Opaque) -> io::Result<()> {
        // SAFETY: only the lifetimes change. The handle is used only while the scope is open.
        let scope = unsafe { &*std::ptr::from_ref(scope).cast::<tollfree::Scope<'static, 'static>>() };
        let handle = Box::into_raw(Box::new(Scope { owner: Caller::current(), scope }));
        *place = Opaque::of(handle);
        // SAFETY: it was just made, and is freed only after the scope has ended.
        run_callback(|| body(unsafe { &*handle }, arg))
    }
    let mut place = Opaque::NULL;
    let outcome = match failed {
        None => tollfree::scope(|scope| call_body(scope, &mut place, body, arg)),
        Some(failed) => {
            let report = |error: io::Error| {
                let Failure { errno, text } = error.into();
                failed(errno, CString::new(text).unwrap_or_default().as_ptr(), arg);
            };
            tollfree::supervise(report, |scope| call_body(scope, &mut place, body, arg))
        }
    };
    // SAFETY: the body has been called, and every fiber that could have had the handle has ended.
    drop(unsafe { Box::from_raw(place.cast::<Scope<'_, '_>>()) });
    Ok(outcome?)
}

extern "C" fn tollfree_scope_drain<'a>(scope: Option<&'a Scope<'a, 'a>>, nanoseconds: i64) -> isize {
    answer(|| {
        let (drained, limit) = (local(scope)?, time(nanoseconds)?);
        if given(scope, "scope")?.owner != Caller::current() {
            return refuse(libc::EPERM, "only the body of a scope can drain it");
        }
        Ok(drained.drain(limit).cast_signed())
    })
}

extern "C" fn tollfree_scope_spawn<'a>(scope: Option<&'a Scope<'a, 'a>>, work: Option<Work>, arg: Opaque) -> c_int {
    status(|| {
        let (scope, work) = (local(scope)?, given(work, "work")?);
        scope.spawn(move || run_callback(|| work(arg))).or_else(|error| require_fiber("spawn").and(Err(error.into())))
    })
}

extern "C" fn tollfree_scope_cancel<'a>(scope: Option<&'a Scope<'a, 'a>>) -> c_int {
    status(|| local(scope).map(tollfree::Scope::cancel))
}

extern "C" fn tollfree_parallel_for(count: usize, how: c_int, size: usize, chunk: Option<Chunk>, arg: Opaque) -> c_int {
    status(|| {
        let chunk = given(chunk, "chunk")?;
        let chunks = match (how, size) {
            (0, 0) => Chunks::Blocked,
            (0, _) => return refuse(EINVAL, format!("size is {size}, but must be 0 with TOLLFREE_BLOCKED")),
            (1, _) => Chunks::Cyclic(size),
            (2, _) => Chunks::Dynamic(size),
            _ => return refuse(EINVAL, format!("how is {how}, which is not TOLLFREE_BLOCKED, _CYCLIC or _DYNAMIC")),
        };
        let body =
            |begin, items: &mut [()]| -> io::Result<()> { run_callback(|| chunk(begin, begin + items.len(), arg)) };
        Ok(tollfree::parallel_for(&mut vec![(); count], chunks, body)?)
    })
}

extern "C" fn tollfree_sequentially(work: Option<Work>, arg: Opaque) -> c_int {
    status(|| {
        let work = given(work, "work")?;
        Ok(tollfree::sequentially(|| run_callback(|| work(arg)))?)
    })
}
