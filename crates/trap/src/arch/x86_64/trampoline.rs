//! The trampolines: a function's first instructions, moved, and a jump back to the rest.
//!
//! They lie in this library's own text, so they need no executable mapping and have unwind data. That data shows a
//! trampoline as a signal frame whose "interrupted" address is that of the same instruction in the function. An unwinder
//! then goes on with the function's own data, whatever the moved instructions have pushed. So cancellation, debuggers and
//! profilers work from any instruction.

#![allow(unsafe_code)] // It reserves space in the text.

use core::mem::offset_of;

use super::decoder::{self, Branch, Instruction, Kind};
use super::jump::displacement;
use crate::Refusal;

const CODE: usize = 28;

/// One trampoline, as it lies in the text.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Trampoline {
    code: [u8; CODE],
    /// For the unwinder: where each instruction of `code` came from, as an offset from `origin`.
    offsets: [u8; CODE],
    origin: usize,
}

core::arch::global_asm!(
    ".pushsection .text.tollfree_trampolines, \"ax\", @progbits",
    ".balign {size}",
    ".globl tollfree_trampolines",
    ".hidden tollfree_trampolines",
    ".type tollfree_trampolines, @function",
    "tollfree_trampolines:",
    ".cfi_startproc",
    ".cfi_signal_frame",
    ".cfi_def_cfa rsp, 0",
    // DW_CFA_val_expression for the return address: *((rip & -size) + origin) + *(u8 *)(rip + offsets).
    ".cfi_escape 0x16, 16, 13, 0x80, 0, 0x09, {mask}, 0x1a, 0x23, {origin}, 0x06, 0x80, {offsets}, 0x94, 1, 0x22",
    ".fill {count} * {size}, 1, 0xcc",
    ".cfi_endproc",
    ".size tollfree_trampolines, . - tollfree_trampolines",
    ".popsection",
    count = const Trampoline::COUNT,
    size = const size_of::<Trampoline>(),
    mask = const 256 - size_of::<Trampoline>(),
    origin = const offset_of!(Trampoline, origin),
    offsets = const offset_of!(Trampoline, offsets),
);

unsafe extern "C" {
    fn tollfree_trampolines();
}

impl Trampoline {
    /// How many trampolines there is room for.
    pub const COUNT: usize = 96;
    /// What fills a place that is not in use yet.
    pub const ZEROS: Self = Self { code: [0; CODE], offsets: [0; CODE], origin: 0 };
    pub(super) const EMPTY: Self = Self { code: [0xcc; CODE], offsets: [0; CODE], origin: 0 };

    /// Where the trampoline with this index lies.
    pub fn address(index: usize) -> usize {
        tollfree_trampolines as *const () as usize + index * size_of::<Self>()
    }

    /// Moves whole instructions to `address`, and adds the jump back to the instruction that follows them.
    pub fn new(moved: &[u8], address: usize) -> Result<Self, Refusal> {
        Self::leading_to(moved.as_ptr_range().end as usize, moved, address)
    }

    /// As [`new`](Self::new), but the last jump goes to `next`.
    pub fn leading_to(next: usize, moved: &[u8], address: usize) -> Result<Self, Refusal> {
        let origin = moved.as_ptr() as usize;
        let mut builder = Builder { trampoline: Self { origin, ..Self::EMPTY }, address, length: 0 };
        let mut offset = 0;
        while offset < moved.len() {
            let Instruction { length, kind } = decoder::decode(&moved[offset..]).ok_or(Refusal::UnknownCode)?;
            let bytes = &moved[offset..offset + length];
            let target = |distance: i32| (origin + offset + length).wrapping_add_signed(distance as isize);
            match kind {
                Kind::Plain | Kind::SystemCall => builder.push(offset, bytes, None)?,
                Kind::Relative(at) => {
                    let distance = i32::from_le_bytes(*bytes[at..].first_chunk().ok_or(Refusal::UnknownCode)?);
                    builder.push(offset, bytes, Some((at, target(distance))))?;
                }
                Kind::Branch(branch, distance) => builder.branch(offset, branch, target(distance))?,
            }
            offset += length;
        }
        builder.branch(offset, Branch::Always, next)?;
        Ok(builder.trampoline)
    }

    /// Where the instruction that starts at this offset came from.
    pub fn origin_of(&self, offset: usize) -> Option<usize> {
        self.offsets.get(offset).map(|&moved| self.origin + usize::from(moved))
    }

    /// The bytes to write to the text.
    pub fn as_bytes(all: &[Self]) -> &[u8] {
        // SAFETY: a trampoline is plain bytes, with no padding.
        unsafe { core::slice::from_raw_parts(all.as_ptr().cast(), size_of_val(all)) }
    }
}

struct Builder {
    trampoline: Trampoline,
    address: usize,
    length: usize,
}

impl Builder {
    /// Adds the instruction that came from `offset`. `relative` is where its displacement starts, and what that reaches.
    fn push(&mut self, offset: usize, bytes: &[u8], relative: Option<(usize, usize)>) -> Result<(), Refusal> {
        let place = self.length..self.length + bytes.len();
        let code = self.trampoline.code.get_mut(place.clone()).ok_or(Refusal::NoRoom)?;
        code.copy_from_slice(bytes);
        if let Some((at, target)) = relative {
            code[at..at + 4].copy_from_slice(&displacement(self.address + place.end, target)?);
        }
        self.length = place.end;
        self.trampoline.offsets[place].fill(offset as u8);
        Ok(())
    }

    /// Adds a branch in its long form, since the short one would not reach back.
    fn branch(&mut self, offset: usize, branch: Branch, target: usize) -> Result<(), Refusal> {
        match branch {
            Branch::Always => self.push(offset, &[0xe9, 0, 0, 0, 0], Some((1, target))),
            Branch::Call => self.push(offset, &[0xe8, 0, 0, 0, 0], Some((1, target))),
            Branch::If(condition) => self.push(offset, &[0x0f, 0x80 | condition, 0, 0, 0, 0], Some((2, target))),
        }
    }
}
