//! Copies into shared memory, and out of it.

use std::cell::RefCell;

use tollfree_shm::bulk::{Chooser, LONG};
use tollfree_shm::window::Window;

/// Copies `bytes` to where another CPU is about to read them.
#[inline]
pub fn fill(room: Window<'_>, bytes: &[u8]) {
    thread_local! {
        static CHOOSER: RefCell<Chooser> = RefCell::default();
    }
    if bytes.len() < LONG {
        room.write(bytes)
    } else {
        CHOOSER.with_borrow_mut(|chooser| room.write_by(chooser, bytes))
    }
}

/// A private copy of all of `window`.
#[inline(always)]
#[allow(unsafe_code)] // It fills a vector without zeroing it first.
pub fn copy_out<A: Copy>(window: Window<'_, A>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(window.size());
    // SAFETY: a window is readable, the vector has room, and the copy initialises that room.
    unsafe {
        tollfree_sys::arch::copy_untorn(window.as_ptr(), bytes.as_mut_ptr(), window.size());
        bytes.set_len(window.size());
    }
    bytes
}
