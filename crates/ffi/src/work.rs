//! Scopes, parallel loops and the sequential mode, which pass a callback's error on to their caller.

use std::ffi::c_int;
use std::io;

use libc::EINVAL;
use tollfree::Chunks;

use crate::arguments::{Opaque, given};
use crate::failure::{Result, refuse};
use crate::fiber::{Caller, require_fiber};
use crate::outcome::{run_callback, status};

export!(tollfree_scope_run, tollfree_scope_spawn, tollfree_scope_cancel, tollfree_parallel_for, tollfree_sequentially);

type Work = extern "C-unwind" fn(Opaque) -> c_int;
type Body = extern "C-unwind" fn(&Scope<'_, '_>, Opaque) -> c_int;
type Chunk = extern "C-unwind" fn(usize, usize, Opaque) -> c_int;

/// A scope's handle. It lives until the scope's last fiber has ended, since fibers may use it after the body returns.
struct Scope<'scope, 'env> {
    /// The only field that another thread may read.
    thread: libc::pthread_t,
    scope: &'scope tollfree::Scope<'scope, 'env>,
}

fn local<'a>(scope: Option<&'a Scope<'a, 'a>>) -> Result<&'a tollfree::Scope<'a, 'a>> {
    let scope = given(scope, "scope")?;
    if scope.thread != Caller::current().thread {
        return refuse(libc::EPERM, "only the thread that runs a scope can use its handle");
    }
    Ok(scope.scope)
}

extern "C" fn tollfree_scope_run(body: Option<Body>, arg: Opaque) -> c_int {
    status(|| {
        let body = given(body, "body")?;
        let mut place = std::ptr::null_mut::<Scope<'_, '_>>();
        let outcome = tollfree::scope(|scope| {
            let handle = Box::into_raw(Box::new(Scope { thread: Caller::current().thread, scope }));
            place = handle.cast();
            // SAFETY: it was just made, and is freed only after `scope` has returned.
            run_callback(|| body(unsafe { &*handle }, arg))
        });
        // SAFETY: the body has been called, and every fiber that could have had the handle has ended.
        drop(unsafe { Box::from_raw(place) });
        Ok(outcome?)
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
