//! The stubs: where the jump beside a `syscall` instruction leads.
//!
//! ```text
//!   the program                 its stub
//!   jmp stub  --------------->  the instructions that the jump covers
//!                               lea r11, [this stub]; jmp entry       the hook
//!   syscall   <---------------  `kernel`, for a call that is left to the kernel
//!   the rest  <---------------  `resume`, with the result of any other
//! ```
//!
//! A stub uses no stack, and no register but the two that `syscall` itself overwrites. If the jump had to cover the
//! `syscall`, both ways lead to a copy in the stub.

#![allow(unsafe_code)] // It takes a stub for bytes.

use core::mem::offset_of;
use core::{ptr, slice};

use super::jump::displacement;
use super::site::SYSCALL_SIZE;
use super::trampoline::Trampoline;
use crate::Refusal;

/// One stub, as it lies in memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stub {
    before: Trampoline,
    after: Trampoline,
    hook: [u8; 16],
    entry: usize,
    /// The `syscall` instruction that makes the call for real.
    pub kernel: usize,
    /// The instruction after that.
    pub resume: usize,
    /// The program's own `syscall` instruction.
    pub site: usize,
    /// Whatever the front end has noted about the site.
    pub note: usize,
}

impl Stub {
    /// The stub at `address`, for the instructions `moved`. The site is `before` bytes from their start, or follows them.
    pub(crate) fn new(moved: &[u8], before: usize, address: usize, entry: usize, note: usize) -> Result<Self, Refusal> {
        let (before, after) = moved.split_at(before);
        let (site, hook) = (after.as_ptr().addr(), address + offset_of!(Self, hook));
        let kernel = if after.is_empty() { site } else { address + offset_of!(Self, after) };
        let ([a, b, c, d], [e, f, g, h]) =
            (displacement(hook + 7, address)?, displacement(hook + 13, address + offset_of!(Self, entry))?);
        Ok(Self {
            before: Trampoline::leading_to(hook, before, address)?,
            after: if after.is_empty() { Trampoline::EMPTY } else { Trampoline::new(after, kernel)? },
            hook: [0x4c, 0x8d, 0x1d, a, b, c, d, 0xff, 0x25, e, f, g, h, 0xcc, 0xcc, 0xcc],
            entry,
            kernel,
            resume: kernel + SYSCALL_SIZE,
            site,
            note,
        })
    }

    /// Where a call starts again, once the covered instructions have run.
    pub fn hook(&self) -> usize {
        self.hook.as_ptr().addr()
    }

    /// Whether an address is in the hook.
    pub fn is_in_hook(&self, address: usize) -> bool {
        address.wrapping_sub(self.hook()) < self.hook.len()
    }

    /// Where the program would be without the jump, when it is at this address in the stub.
    pub fn origin_of(&self, address: usize) -> usize {
        let within = |part: &Trampoline| part.origin_of(address.wrapping_sub(ptr::from_ref(part).addr()));
        within(&self.before).or(within(&self.after)).unwrap_or(self.site)
    }

    pub(crate) fn as_bytes(all: &[Self]) -> &[u8] {
        // SAFETY: a stub is plain bytes and words, with no padding.
        unsafe { slice::from_raw_parts(all.as_ptr().cast(), size_of_val(all)) }
    }
}
