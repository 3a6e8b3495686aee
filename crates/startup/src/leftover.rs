//! What a child of `vfork` leaves behind when its `exec` succeeds. The two share their thread's storage, so the parent finds
//! it there.

#![allow(unsafe_code)] // It unmaps memory.

use core::cell::Cell;

use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MICRO, MILLI};

/// All zeros is nothing.
#[derive(Default)]
pub struct Leftover {
    /// The address and the size of a copy of the environment, in the parent's memory.
    mapping: Cell<(usize, usize)>,
    /// The child's tracer.
    tracer: Cell<usize>,
}

impl Leftover {
    /// Runs an `exec`, and unmaps these bytes afterwards.
    ///
    /// # Safety
    ///
    /// They must be a mapping that nothing else uses.
    pub(crate) unsafe fn with_mapping<T>(&self, address: usize, size: usize, exec: impl FnOnce() -> T) -> T {
        self.unmap();
        self.mapping.set((address, size));
        let result = exec();
        self.unmap();
        result
    }

    pub(crate) fn with_tracer<T>(&self, tracer: usize, exec: impl FnOnce() -> T) -> T {
        self.tracer.set(tracer);
        let result = exec();
        self.tracer.take();
        result
    }

    fn unmap(&self) {
        let (address, size) = self.mapping.take();
        if size != 0 {
            // SAFETY: the caller of `with_mapping` answers for it.
            let _ = unsafe { syscall(libc::SYS_munmap, [address, size]) };
        }
    }

    /// Clears up in the parent.
    pub fn release(&self) {
        self.unmap();
        // If the parent killed its child at once, the tracer would be left for some other process to reap.
        let tracer = self.tracer.take();
        let deadline = if tracer == 0 { 0 } else { clock::now() + 100 * MILLI };
        // SAFETY: signal 0 only asks.
        while tracer != 0 && unsafe { syscall(libc::SYS_kill, [tracer, 0]) }.is_ok() && clock::now() < deadline {
            let _ = rustix::thread::nanosleep(&clock::timespec(50 * MICRO));
        }
    }
}
