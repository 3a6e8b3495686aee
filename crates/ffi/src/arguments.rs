//! Checking what C passes in. `name` is always the argument's name in the header.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use libc::EINVAL;
use tollfree::mem::{Departure, Peer};

use crate::failure::{Result, refuse};
use crate::outcome::status;

/// A pointer of the program's, which is only ever returned to the program.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Opaque(*mut c_void);

impl Opaque {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn of<T>(pointer: *mut T) -> Self {
        Self(pointer.cast())
    }

    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }
}

// SAFETY: nothing here follows it.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

/// A place for a result. It is no `&mut`, because the program may use that place while the function waits.
pub type Out<T> = Option<NonNull<T>>;

/// Callbacks may unwind only so that a stray C++ exception ends the process, rather than being undefined.
pub type Rule = extern "C-unwind" fn(libc::uid_t, libc::pid_t, Opaque) -> c_int;

/// The program's rule, in the form that regions and servers take.
pub fn peer_filter(rule: Rule, arg: Opaque) -> impl Fn(&Peer) -> bool + Send + Sync {
    move |&peer| {
        let CPeer { user, process, .. } = peer.into();
        rule(user, process, arg) != 0
    }
}

#[inline(always)]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.map_or_else(|| null(name), Ok)
}

#[cold]
fn null<T>(name: &str) -> Result<T> {
    refuse(EINVAL, format!("{name} is null"))
}

/// Stores a result, if the caller wants it.
#[inline(always)]
pub unsafe fn store_result<T>(place: Out<T>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

/// The whole of a function that frees a handle.
pub fn free<T>(handle: Option<Box<T>>, name: &str) -> c_int {
    status(|| given(handle, name).map(drop))
}

/// A new reference to a handle that is an `Arc`. It keeps the object for a waiter that has been woken and has yet to run, since
/// C programs free what they have just signalled.
pub unsafe fn shared<T>(handle: *const T, name: &str) -> Result<Arc<T>> {
    given(handle.as_ref(), name)?;
    Arc::increment_strong_count(handle);
    Ok(Arc::from_raw(handle))
}

/// [`free`] for such a handle.
pub unsafe fn free_shared<T>(handle: *const T, name: &str) -> c_int {
    status(|| given(handle.as_ref(), name).map(|_| Arc::decrement_strong_count(handle)))
}

pub unsafe fn c_string<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    if start.is_null() { null(name) } else { Ok(CStr::from_ptr(start)) }
}

pub unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    let text = c_string(start, name)?;
    text.to_str().or_else(|_| refuse(EINVAL, format!("{name} is not UTF-8: {text:?}")))
}

/// These bytes, like a [`buffer`]'s, may be uninitialised, or a region's that a peer is writing. So only copy them:
/// never check them and then use them.
#[inline(always)]
pub unsafe fn bytes<'a>(start: *const u8, length: usize) -> Result<&'a [u8]> {
    Ok(if has_any(start, length, "bytes")? { slice::from_raw_parts(start, length) } else { &[] })
}

#[inline(always)]
pub unsafe fn buffer<'a>(start: *mut u8, length: usize) -> Result<&'a mut [u8]> {
    Ok(if has_any(start, length, "buffer")? { slice::from_raw_parts_mut(start, length) } else { &mut [] })
}

#[inline(always)]
fn has_any(start: *const u8, length: usize, name: &str) -> Result<bool> {
    match isize::try_from(length) {
        Ok(0) => Ok(false),
        Ok(_) if start.is_null() => null(name),
        Ok(_) => Ok(true),
        Err(_) => refuse(EINVAL, format!("length is {length}, which is more than any object has")),
    }
}

pub fn time(nanoseconds: i64) -> Result<Duration> {
    let negative = |_| refuse(EINVAL, format!("nanoseconds is {nanoseconds}, which is negative"));
    u64::try_from(nanoseconds).map(Duration::from_nanos).or_else(negative)
}

/// A time, or -1 for none.
pub fn time_or_none(nanoseconds: i64) -> Result<Option<Duration>> {
    (nanoseconds != -1).then(|| time(nanoseconds)).transpose()
}

/// An array of the program's.
pub unsafe fn array<'a, T>(start: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    match count {
        0 => Ok(&mut []),
        _ if start.is_null() => null(name),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            refuse(EINVAL, format!("count is {count}, which is too many"))
        }
        _ => Ok(slice::from_raw_parts_mut(start, count)),
    }
}

/// `tollfree_peer`.
#[repr(C)]
pub struct CPeer {
    pub id: u64,
    pub user: libc::uid_t,
    pub process: libc::pid_t,
    is_remote: c_int,
    node: c_int,
}

impl From<Peer> for CPeer {
    fn from(peer: Peer) -> Self {
        let (user, process) = (peer.user().unwrap_or(u32::MAX), peer.process().map_or(-1, u32::cast_signed));
        let node = peer.node().and_then(|node| node.try_into().ok()).unwrap_or(-1);
        Self { id: peer.id(), user, process, is_remote: peer.is_remote().into(), node }
    }
}

/// How a peer left, as an errno.
pub fn departure_errno(departure: Departure) -> c_int {
    match departure {
        Departure::Closed => 0,
        Departure::Died => libc::ECONNRESET,
        _ => libc::EPROTO,
    }
}
