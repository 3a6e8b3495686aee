//! Preparing the jumps, and writing them once all are known to fit.

#![allow(unsafe_code)] // It changes code.

use std::slice;

use crate::Refusal;
use crate::arch::{self, JUMP_SIZE, Trampoline};
use crate::text::Text;

const COUNT: usize = Trampoline::COUNT;
/// The jumps in one aligned block of this size are written in one call. Every page size is a multiple of it.
const RUN: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Jump {
    address: usize,
    code: [u8; JUMP_SIZE],
}

/// The jumps that a process is about to get. The trampolines' space serves one such set.
pub struct Patches {
    jumps: [Jump; COUNT],
    trampolines: [Trampoline; COUNT],
    count: usize,
}

impl Default for Patches {
    fn default() -> Self {
        Self { jumps: [Jump::default(); COUNT], trampolines: [Trampoline::EMPTY; COUNT], count: 0 }
    }
}

impl Patches {
    /// Prepares a jump from a function to `hook`. Returns the address that will run the function as it is now.
    pub fn add(&mut self, function: &[u8], hook: usize) -> Result<usize, Refusal> {
        let code = arch::patchable_part(function);
        let address = code.as_ptr() as usize;
        let original = Trampoline::address(self.count);
        let moved = &code[..arch::covered_length(code)?];
        *self.trampolines.get_mut(self.count).ok_or(Refusal::NoRoom)? = Trampoline::new(moved, original)?;
        self.jumps[self.count] = Jump { address, code: arch::jump(address, hook)? };
        self.count += 1;
        Ok(original)
    }

    /// Writes the trampolines, calls `ready`, and then writes the jumps. After a failure, some of the jumps may stand.
    ///
    /// # Safety
    ///
    /// Call it once in a process, while no other thread or signal handler can run. The functions must still be mapped,
    /// and no reference may cover them. Once `ready` has returned, each hook must behave as its function does.
    pub unsafe fn write(&mut self, ready: impl FnOnce()) -> Result<(), Refusal> {
        let mut text = Text::open();
        // SAFETY: nothing leads to the trampolines yet.
        unsafe { text.write(Trampoline::address(0), Trampoline::as_bytes(&self.trampolines[..self.count]))? };
        ready();
        self.jumps[..self.count].sort_unstable_by_key(|jump| jump.address);
        let mut buffer = [0; RUN + JUMP_SIZE];
        for run in self.jumps[..self.count].chunk_by(|one, other| one.address / RUN == other.address / RUN) {
            let start = run[0].address;
            let bytes = &mut buffer[..run[run.len() - 1].address + JUMP_SIZE - start];
            // SAFETY: these bytes lie between two functions' entries on one page of code.
            bytes.copy_from_slice(unsafe { slice::from_raw_parts(start as *const u8, bytes.len()) });
            for jump in run {
                bytes[jump.address - start..][..JUMP_SIZE].copy_from_slice(&jump.code);
            }
            // SAFETY: only the jumps differ from what is there, and the caller answers for those.
            unsafe { text.write(start, bytes)? };
        }
        Ok(())
    }
}
