//! What all of the header's functions share: node numbers, and noting which node a failure is about.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::{io, slice};

use libc::{EAGAIN, EINVAL};
use tollfree::job::failed_node;

use crate::arguments::{given, text};
use crate::failure::{Result, refuse};
use crate::outcome::{self, Returned};
use crate::waits;

export!(tollfree_failed_node);

thread_local! {
    static FAILED_NODE: Cell<c_int> = const { Cell::new(-1) };
    /// What it becomes if the call that is under way fails.
    static SUSPECT: Cell<c_int> = const { Cell::new(-1) };
}

extern "C" fn tollfree_failed_node() -> c_int {
    FAILED_NODE.get()
}

/// As [`outcome::answer`], and a failure sets the failed node.
#[inline(always)]
pub fn answer<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    outcome::answer(|| body().inspect_err(|_| FAILED_NODE.set(SUSPECT.replace(-1))))
}

#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    answer(|| body().map(|()| 0))
}

pub fn handle<T>(body: impl FnOnce() -> Result<T>) -> *mut T {
    answer(|| body().map(|value| Box::into_raw(Box::new(value))))
}

/// Takes an outcome whose error will be the function's.
#[inline(always)]
fn noted<T>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.inspect_err(|error| SUSPECT.set(failed_node(error).map_or(-1, |node| node as c_int)))
}

/// Makes a call that may wait, and can be made again after a signal has ended it.
#[inline(always)]
pub fn waiting<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T> {
    waits::waiting(|| noted(call()))
}

/// Makes one that could not be made again, and so is not ended by a signal.
#[inline(always)]
pub fn completing<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T> {
    Ok(noted(waits::within_timeout(call))?)
}

/// Makes a call that gives `None` instead of waiting.
#[inline(always)]
pub fn polling<T>(call: impl FnOnce() -> io::Result<Option<T>>) -> Result<T> {
    noted(call())?.map_or_else(|| refuse(EAGAIN, "there is nothing yet"), Ok)
}

#[inline(always)]
pub fn natural<T: TryFrom<i64>>(number: impl Into<i64>, name: &str) -> Result<T> {
    let number = number.into();
    T::try_from(number).or_else(|_| refuse(EINVAL, format!("{name} is {number}, which is negative")))
}

pub unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count > isize::MAX as usize / size_of::<T>() {
        return refuse(EINVAL, format!("count is {count}, which is more than any object has"));
    }
    if count == 0 { Ok(&[]) } else { given(start.as_ref(), name).map(|_| slice::from_raw_parts(start, count)) }
}

/// The counter that `key` names.
pub unsafe fn counter(key: *const c_char, counters: &[(&str, u64)]) -> Result<i64> {
    let key = text(key, "key")?;
    let unknown = || {
        refuse(
            EINVAL,
            format!("key is {key:?}, and not one of {:?}", counters.iter().map(|it| it.0).collect::<Vec<_>>()),
        )
    };
    counters.iter().find(|(name, _)| *name == key).map_or_else(unknown, |&(_, count)| Ok(count as i64))
}
