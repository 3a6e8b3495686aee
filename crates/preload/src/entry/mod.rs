//! The functions that take the place of libc's.
//!
//! Every `unsafe` operation in this module and below rests on one contract, so it is stated once: the program's
//! arguments are valid for the function that it called, as that function's manual page requires. A wrapper touches
//! only memory that the function may touch.

#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::c_int;

use rustix::io::{Errno, Result};
use tollfree_observe::Reason;
use tollfree_socket::Stream;

use crate::conn::Conn;
use crate::table::{self, Entry};
use crate::{hand_back, thread};

/// Defines entry points. `name::serve` is the wrapper, `name::real` is libc's function, `real!()` is the program's own
/// call to it, and `ENTRY_POINTS` lists them all.
///
/// A name is exported. With `#[patched]`, libc's function [jumps to the wrapper](crate::patching) as well. With
/// `#[patched_only]` that is the only way in, which suits a wrapper that has nothing to do unless sockets are promoted.
/// `#[patched_with_prologue]` is `#[patched]`, but leaves exporting the name to a prologue in assembly.
///
/// With `parks EXPRESSION`, `real` first offers the call to [redirection](crate::redirect). There, `name::next` and
/// `next!()` are libc's function itself.
///
/// With `when CONDITION`, a call that does not meet it jumps straight to libc. It is a jump and not a call because a
/// return that follows a system call is mispredicted, which costs more than the rest of the wrapper.
macro_rules! entries {
    (@first $first:expr $(, $second:expr)?) => { $first };
    (@reach) => { $crate::entry::Reach::Exported };
    (@reach patched) => { $crate::entry::Reach::Both };
    (@reach patched_with_prologue) => { $crate::entry::Reach::Both };
    (@reach patched_only) => { $crate::entry::Reach::Patched };
    (@export [patched_only] $($rest:tt)*) => {};
    (@export [patched_with_prologue] $($rest:tt)*) => { entries!(@front #[inline(never)] [patched] $($rest)*); };
    (@export $($rest:tt)*) => { entries!(@front #[unsafe(no_mangle)] $($rest)*); };
    (@front #[$linkage:meta] [$($reach:ident)?] $name:ident($($argument:ident: $kind:ty),*) -> $result:ty) => {
        #[$linkage]
        pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            // Another library's wrapper comes first, and its call to libc then reaches this one.
            let is_patched = !stringify!($($reach)?).is_empty();
            if is_patched && !$name::NEXT.interposer().is_null() {
                return $name::interposed($($argument),*);
            }
            $name::serve($($argument),*)
        }
    };
    ($($(#[$reach:ident])? fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $(, when $condition:expr)? $(, parks $parked:expr)? $(=> $body:expr)?;)*) => {
        $(
            #[allow(non_snake_case, unused_imports, dead_code)]
            #[allow(clippy::too_many_arguments, clippy::unnecessary_literal_unwrap)]
            pub mod $name {
                use super::*;

                type Function = unsafe extern "C-unwind" fn($($kind),*) -> $result;

                pub static NEXT: $crate::entry::Next = $crate::entry::Next::new(concat!(stringify!($name), "\0"));

                #[inline(always)]
                pub unsafe fn serve($($argument: $kind),*) -> $result {
                    #[inline(never)]
                    #[allow(unused_variables, unused_macros)]
                    unsafe extern "C-unwind" fn wrapped($($argument: $kind),*) -> $result {
                        macro_rules! real {
                            () => { real($($argument),*) };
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
                        real($($argument),*)
                    } else if $crate::cancellation::is_asynchronous() {
                        sheltered($($argument),*)
                    } else {
                        wrapped($($argument),*)
                    }
                }

                /// Where libc's function jumps. libc may hold its locks, so a fiber must not park.
                pub unsafe extern "C-unwind" fn hook($($argument: $kind),*) -> $result {
                    #[cold]
                    #[inline(never)]
                    unsafe extern "C-unwind" fn not_redirected($($argument: $kind),*) -> $result {
                        $crate::thread::current().within_libc(|| serve($($argument),*))
                    }
                    if $crate::redirect::is_possible() { not_redirected($($argument),*) } else { serve($($argument),*) }
                }

                #[cold]
                #[inline(never)]
                pub unsafe extern "C-unwind" fn interposed($($argument: $kind),*) -> $result {
                    if $crate::redirect::parks() {
                        return serve($($argument),*);
                    }
                    std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.interposer())($($argument),*)
                }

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
                    std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.address())($($argument),*)
                }
            }

            entries!(@export [$($reach)?] $name($($argument: $kind),*) -> $result);
        )*

        pub const ENTRY_POINTS: &[$crate::entry::EntryPoint] = &[$(
            $crate::entry::EntryPoint::new(&$name::NEXT, entries!(@reach $($reach)?), $name::hook as *const ())
        ),*];
    };
}

mod descriptors;
mod next;
mod nocancel;
mod opening;
mod parking;
pub mod processes;
mod reads;
mod rights;
mod signals;
mod sockets;
mod splicing;
mod syscall;
pub mod unpatched;
pub mod waits;
mod writes;

use next::Next;

/// How the program's calls come to a wrapper.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// By its exported name.
    Exported,
    /// By a jump from libc's function.
    Patched,
    Both,
    /// By a jump from the version of libc's function that only old programs call.
    OlderVersion,
}

/// A wrapper, and the function that it stands for.
pub struct EntryPoint {
    /// In Rust 1.88 a constant cannot hold a reference to a static that has atomics.
    next: *const Next,
    pub reach: Reach,
    /// Where libc's function is to jump, unless the wrapper is only exported.
    pub hook: *const (),
}

impl EntryPoint {
    const fn new(next: &'static Next, reach: Reach, hook: *const ()) -> Self {
        Self { next, reach, hook: if matches!(reach, Reach::Exported) { std::ptr::null() } else { hook } }
    }

    pub fn next(&self) -> &'static Next {
        // SAFETY: `new` took it from such a reference.
        unsafe { &*self.next }
    }
}

const LISTS: &[&[EntryPoint]] = &[
    descriptors::ENTRY_POINTS,
    nocancel::ENTRY_POINTS,
    opening::ENTRY_POINTS,
    parking::ENTRY_POINTS,
    processes::ENTRY_POINTS,
    processes::DETOURS,
    reads::ENTRY_POINTS,
    signals::ENTRY_POINTS,
    sockets::ENTRY_POINTS,
    splicing::ENTRY_POINTS,
    syscall::ENTRY_POINTS,
    unpatched::ENTRY_POINTS,
    unpatched::SPAWNS,
    waits::ENTRY_POINTS,
    writes::ENTRY_POINTS,
];

/// How many entry points there are.
pub const COUNT: usize = {
    let (mut count, mut list) = (0, 0);
    while list < LISTS.len() {
        count += LISTS[list].len();
        list += 1;
    }
    count
};

pub fn all() -> impl Iterator<Item = &'static EntryPoint> {
    LISTS.iter().copied().flatten()
}

/// Looks the exported names up while that is safe. Later, it could be in a signal handler.
pub fn resolve_all() {
    for point in all().filter(|point| matches!(point.reach, Reach::Exported | Reach::Both)) {
        point.next().address();
    }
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
