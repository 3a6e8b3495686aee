//! Returning to C: a value, or -1 or null with errno set. Every function's body runs inside [`answer`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{io, ptr};

use crate::failure::{Failure, Result};

export!(tollfree_error);

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
    /// The errno that went with that text, unless a callback has begun since.
    static LAST_ERRNO: Cell<c_int> = const { Cell::new(0) };
}

extern "C" fn tollfree_error() -> *const c_char {
    // A thread that is ending may have dropped it already.
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A C return type, and the value that means failure.
pub trait Returned {
    const FAILED: Self;
}

impl Returned for c_int {
    const FAILED: Self = -1;
}

impl Returned for i64 {
    const FAILED: Self = -1;
}

impl Returned for isize {
    const FAILED: Self = -1;
}

impl<T> Returned for *mut T {
    const FAILED: Self = ptr::null_mut();
}

/// Runs a function's body. A panic ends here, as `ENOTRECOVERABLE`.
#[inline(always)]
pub fn answer<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(from_panic(panic)));
    outcome.unwrap_or_else(|failure| {
        record(failure);
        T::FAILED
    })
}

/// [`answer`] for a function that returns 0.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| body().map(|()| 0))
}

/// [`answer`] for a function that returns a new handle.
#[inline(always)]
pub fn handle<T>(body: impl FnOnce() -> Result<T>) -> *mut T {
    answer(|| body().map(|value| Box::into_raw(Box::new(value))))
}

/// [`handle`] for one that a waiter will [share](crate::arguments::shared).
pub fn shared_handle<T>(body: impl FnOnce() -> Result<T>) -> *mut T {
    answer(|| body().map(|value| Arc::into_raw(Arc::new(value)).cast_mut()))
}

/// Calls a callback that returns 0, or anything else with errno set. If it is passing on the failure of
/// one of these functions, the text is kept too.
#[inline]
pub fn run_callback(callback: impl FnOnce() -> c_int) -> io::Result<()> {
    LAST_ERRNO.set(0);
    if callback() == 0 { Ok(()) } else { Err(callbacks_failure().into_error()) }
}

#[cold]
fn callbacks_failure() -> Failure {
    let error = io::Error::last_os_error();
    let Some(errno @ 1..) = error.raw_os_error() else {
        return Failure { errno: libc::EIO, text: "a callback has failed without setting errno".into() };
    };
    let text = LAST.try_with(|last| last.borrow().to_string_lossy().into_owned()).ok();
    let text = text.filter(|_| LAST_ERRNO.get() == errno);
    Failure { errno, text: text.unwrap_or_else(|| format!("a callback has failed: {error}")) }
}

#[cold]
pub fn from_panic(panic: Box<dyn Any + Send>) -> Failure {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Failure { errno: libc::ENOTRECOVERABLE, text: format!("a bug in tollfree: {}", text.unwrap_or("it panicked")) }
}

#[cold]
fn record(Failure { errno, text }: Failure) {
    // A peer's text may hold a NUL.
    let _ = LAST.try_with(|last| last.replace(CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()));
    drop(text);
    LAST_ERRNO.set(errno);
    // SAFETY: this thread's `errno` lasts as long as the thread. It is set last, since `free` may change it.
    unsafe { *libc::__errno_location() = errno };
}
