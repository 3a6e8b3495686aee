//! The functions that take the place of libc's.
//!
//! Every `unsafe` operation in this module and below rests on one contract, so it is stated once: the program's
//! arguments are valid for the function that it called, as that function's manual page requires. A wrapper touches
//! only memory that the function may touch.

#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result};
use tollfree_observe::Reason;
use tollfree_stream::Stream;

use crate::conn::Conn;
use crate::table::{self, Entry};
use crate::{hand_back, thread};

/// Defines entry points. `name::real` is libc's function, `real!()` is the program's own call to it, and `resolve`
/// looks them all up.
///
/// With `parks EXPRESSION`, `real` first offers the call to [redirection](crate::redirect). There, `name::next` and
/// `next!()` are libc's function itself.
///
/// With `when CONDITION`, a call that does not meet it jumps straight to libc. It is a jump and not a call because a
/// return that follows a system call is mispredicted, which costs more than the rest of the wrapper.
macro_rules! entries {
    (@first $first:expr $(, $second:expr)?) => { $first };
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $(, when $condition:expr)? $(, parks $parked:expr)? $(=> $body:expr)?;)*) => {
        $(
            #[allow(non_snake_case, unused_imports, dead_code)]
            #[allow(clippy::too_many_arguments, clippy::unnecessary_literal_unwrap)]
            pub mod $name {
                use super::*;

                pub static NEXT: $crate::entry::Next = $crate::entry::Next::new(concat!(stringify!($name), "\0"));

                #[inline(always)]
                pub unsafe fn real($($argument: $kind),*) -> $result {
                    #[inline(never)]
                    #[allow(unused_macros)]
                    unsafe extern "C-unwind" fn redirected($($argument: $kind),*) -> $result {
                        macro_rules! next {
                            () => { next($($argument),*) };
                        }
                        None$(.or($parked))?.unwrap_or_else(|| next!())
                    }
                    let may_park = !stringify!($($parked)?).is_empty() && $crate::redirect::is_possible();
                    if may_park { redirected($($argument),*) } else { next($($argument),*) }
                }

                #[inline(always)]
                pub unsafe fn next($($argument: $kind),*) -> $result {
                    type Real = unsafe extern "C-unwind" fn($($kind),*) -> $result;
                    std::mem::transmute::<*mut std::ffi::c_void, Real>(NEXT.address())($($argument),*)
                }
            }

            #[unsafe(no_mangle)]
            pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
                #[inline(never)]
                #[allow(unused_variables, unused_macros)]
                unsafe extern "C-unwind" fn wrapped($($argument: $kind),*) -> $result {
                    macro_rules! real {
                        () => { $name::real($($argument),*) };
                    }
                    entries!(@first $($body,)? real!())
                }
                #[cold]
                #[inline(never)]
                unsafe extern "C-unwind" fn sheltered($($argument: $kind),*) -> $result {
                    $crate::cancellation::deferring(move || wrapped($($argument),*))
                }
                let has_body = !stringify!($($body)?).is_empty();
                if !(has_body $(&& $condition)?) {
                    $name::real($($argument),*)
                } else if $crate::cancellation::is_asynchronous() {
                    sheltered($($argument),*)
                } else {
                    wrapped($($argument),*)
                }
            }
        )*

        pub fn resolve() {
            $($name::NEXT.address();)*
        }
    };
}

mod descriptors;
mod opening;
mod parking;
pub mod processes;
mod reads;
mod signals;
mod sockets;
mod splicing;
mod stdio;
mod syscall;
pub mod waits;
mod writes;

/// Looks libc's functions up while that is safe. Later, it could be in a signal handler.
pub fn resolve_all() {
    descriptors::resolve();
    opening::resolve();
    parking::resolve();
    processes::resolve();
    processes::resolve_detours();
    reads::resolve();
    signals::resolve();
    sockets::resolve();
    splicing::resolve();
    stdio::resolve();
    syscall::resolve();
    waits::resolve();
    writes::resolve();
    // SAFETY: it takes no argument. An older libc lacks some of the names, which is no error of the program's.
    unsafe { libc::dlerror() };
}

/// Whether the program's calls reach this library, as they do not if it was loaded after libc.
pub fn stands_in_front() -> bool {
    // SAFETY: the name ends in a NUL.
    let first = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"recvmmsg".as_ptr()) };
    // SAFETY: as above. If this library follows libc, nothing follows it that has the name.
    let next = unsafe { libc::dlsym(libc::RTLD_NEXT, c"recvmmsg".as_ptr()) };
    !next.is_null() && first != next
}

/// The next definition of a name: libc's, or another preloaded library's.
pub struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline(always)]
    fn address(&self) -> *mut c_void {
        // Relaxed: every thread finds the same address.
        let address = self.address.load(Relaxed);
        if address.is_null() { self.look_up() } else { address }
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            fail(Errno::NOSYS)
        }
        // SAFETY: the name ends in a NUL.
        let find =
            |from| Some(unsafe { libc::dlsym(from, self.name.as_ptr().cast()) }).filter(|found| !found.is_null());
        // Behind another library this one follows libc. Only its own runtime calls the wrappers then.
        let earlier = || find(libc::RTLD_DEFAULT).filter(|&found| !is_own(found));
        let address = find(libc::RTLD_NEXT).or_else(earlier).unwrap_or(missing as *mut c_void);
        self.address.store(address, Relaxed);
        address
    }
}

/// Whether this is the address of some of the library's own code.
fn is_own(address: *mut c_void) -> bool {
    unsafe extern "C" {
        // The linker defines both, for this file alone.
        static __ehdr_start: u8;
        static __init_array_start: u8;
    }
    (&raw const __ehdr_start..&raw const __init_array_start).contains(&address.cast_const().cast())
}

/// Runs a libc call that fails with -1, and leaves `errno` as it was.
#[inline]
pub fn checked(call: impl FnOnce() -> isize) -> Result<usize> {
    // SAFETY: this thread's `errno` lasts as long as the thread.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        usize::try_from(call()).map_err(|_| Errno::from_raw_os_error(errno.replace(before).clamp(1, 4095)))
    }
}

/// Gives a result in C's form.
#[inline]
pub fn finish(result: Result<usize>) -> isize {
    result.map_or_else(fail, |value| value as isize)
}

#[inline]
pub fn finish_int(result: Result<usize>) -> c_int {
    finish(result) as c_int
}

fn fail(error: Errno) -> isize {
    // SAFETY: this thread's `errno` lasts as long as the thread.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

/// Makes the program's own call, unless preparing for it failed.
fn after(prepared: Result<()>, direct: impl FnOnce() -> c_int) -> c_int {
    prepared.map_or_else(|error| fail(error) as c_int, |()| direct())
}

/// Keeps a slow path's frame and registers out of the fast one's.
#[inline(never)]
fn out_of_line<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Whether a number is in the table.
#[inline(always)]
fn known(fd: c_int) -> bool {
    !table::is_vacant(fd)
}

/// Like [`known`], for a call that may make something else ready in the kernel.
#[inline(always)]
fn known_or_disturb(fd: c_int) -> bool {
    known(fd) || !disturb()
}

/// For the condition of a call that may make something else ready in the kernel. It is always true.
#[inline(always)]
fn disturb() -> bool {
    thread::current().disturb();
    true
}

/// Runs `emulate` if the number names a connection that this thread may use, and otherwise the program's own call.
#[inline(always)]
fn on_connection(fd: c_int, direct: impl Fn() -> isize, emulate: impl FnOnce() -> Result<usize>) -> isize {
    match table::get(fd) {
        Entry::Conn(_) if thread::current().may_use_table() => finish(emulate()),
        Entry::Conn(_) => after_hand_back(fd, Reason::Escaped, direct),
        Entry::Hidden(_) if !thread::current().is_vfork_child() => fail(Errno::BADF),
        _ => direct(),
    }
}

/// Makes the program's own call once the descriptor is the kernel's alone.
fn after_hand_back(fd: c_int, reason: Reason, direct: impl FnOnce() -> isize) -> isize {
    hand_back::one(fd, reason).map_or_else(fail, |()| direct())
}

/// Runs `body` on the connection that a number names, if this thread may. It counts as using the connection.
fn use_stream<T>(fd: c_int, body: impl FnOnce(&mut Stream<'_>) -> T) -> Option<T> {
    thread::current().may_use_table().then_some(())?;
    thread::section(|_| Some(body(&mut Conn::hold_number(fd)?.stream())))
}

/// Like [`use_stream`], for bookkeeping that does not count as use.
fn with_stream<T>(fd: c_int, body: impl FnOnce(&mut Stream<'_>) -> T) -> Option<T> {
    thread::current().may_use_table().then_some(())?;
    thread::section(|_| Some(body(&mut Conn::lock_number(fd)?.stream())))
}
