//! Preparing the jumps, and writing them once all are known to fit.

#![allow(unsafe_code)] // It changes code.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::Refusal;
use crate::arch::{self, Trampoline};
use crate::text::{Jump, Text};

const COUNT: usize = Trampoline::COUNT;

/// How many trampolines have been written. Relaxed: that happens while there is one thread.
static USED: AtomicUsize = AtomicUsize::new(0);

/// The jumps that a process is about to get. Each set takes the next trampolines, so only one may exist at a time.
pub struct Patches {
    jumps: [Jump; COUNT],
    trampolines: [Trampoline; COUNT],
    first: usize,
    count: usize,
}

impl Default for Patches {
    #[inline(always)]
    fn default() -> Self {
        Self {
            jumps: [Jump::default(); COUNT],
            trampolines: [Trampoline::ZEROS; COUNT],
            first: USED.load(Relaxed),
            count: 0,
        }
    }
}

impl Patches {
    /// Prepares a jump from a function to `hook`. Returns the address that will run the function as it is now.
    pub fn add(&mut self, function: &[u8], hook: usize) -> Result<usize, Refusal> {
        let code = arch::patchable_part(function);
        let address = code.as_ptr() as usize;
        let original = Trampoline::address(self.first + self.count);
        let moved = &code[..arch::covered_length(code)?];
        *self.trampolines[..COUNT - self.first].get_mut(self.count).ok_or(Refusal::NoRoom)? =
            Trampoline::new(moved, original)?;
        self.jumps[self.count] = Jump { address, code: arch::jump(address, hook)? };
        self.count += 1;
        Ok(original)
    }

    /// Writes the trampolines, calls `ready`, and then writes the jumps. After a failure, some of the jumps may stand.
    ///
    /// # Safety
    ///
    /// Call it once, while no other thread or signal handler can run. The functions must still be mapped,
    /// and no reference may cover them. Once `ready` has returned, each hook must behave as its function does.
    pub unsafe fn write(&mut self, ready: impl FnOnce()) -> Result<(), Refusal> {
        let mut text = Text::open();
        USED.store(self.first + self.count, Relaxed);
        // SAFETY: nothing leads to the trampolines yet.
        unsafe { text.write(Trampoline::address(self.first), Trampoline::as_bytes(&self.trampolines[..self.count]))? };
        ready();
        // SAFETY: the caller answers for the jumps.
        unsafe { text.write_jumps(&mut self.jumps[..self.count]) }
    }
}
