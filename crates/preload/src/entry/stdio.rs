//! The three functions inside libc at which a fiber parks in stdio. On a thread, each is one test and a jump.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::atomic::AtomicU32;

use tollfree_blocking::calls;
use tollfree_blocking::calls::stdio::{self, Stream};

use crate::next::{EntryPoint, Next, Reach};

/// The first comes first, because no fiber may park under a stream's lock unless that one was patched.
pub const ENTRY_POINTS: &[EntryPoint] = &[
    EntryPoint::new(&WAIT_FOR_LOCK, Reach::IfPossible, wait_for_lock as *const ()),
    EntryPoint::new(&READ, Reach::IfPossible, read as *const ()),
    EntryPoint::new(&WRITE, Reach::IfPossible, write as *const ()),
];

macro_rules! hooks {
    ($($next:ident = $symbol:literal: fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        static $next: Next = Next::new($symbol);

        unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($kind),*) -> $result;
            #[inline(never)]
            unsafe fn redirected($($argument: $kind),*) -> Option<$result> {
                stdio::$name($($argument),*)
            }
            let parked = if calls::is_possible() { redirected($($argument),*) } else { None };
            parked.unwrap_or_else(|| transmute::<*mut c_void, Function>($next.address())($($argument),*))
        }
    )*};
}

hooks! {
    WAIT_FOR_LOCK = "__lll_lock_wait_private\0": fn wait_for_lock(word: *const AtomicU32) -> ();
    READ = "_IO_file_read\0": fn read(stream: *mut Stream, buffer: *mut u8, size: isize) -> isize;
    WRITE = "_IO_file_write\0": fn write(stream: *mut Stream, bytes: *const u8, size: isize) -> isize;
}
