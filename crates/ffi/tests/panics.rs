//! No argument makes the library panic, so this gives its guard a body that does.

#![allow(unsafe_code, dead_code)] // It uses a part of the two modules.

macro_rules! export {
    ($error:ident) => {
        pub const ERROR: extern "C" fn() -> *const c_char = $error;
    };
}

#[path = "../src/failure.rs"]
mod failure;
#[path = "../src/outcome.rs"]
mod outcome;

use std::ffi::CStr;
use std::io;

#[test]
fn a_panic_becomes_a_failure_with_its_text() {
    assert_eq!(outcome::status(|| panic!("a\0b")), -1);
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::ENOTRECOVERABLE));
    // SAFETY: the text lasts until the next failure.
    assert_eq!(unsafe { CStr::from_ptr(outcome::ERROR()) }, c"a bug in tollfree: a\u{fffd}b");
    assert!(outcome::handle::<u8>(|| std::panic::panic_any(7)).is_null());
}
