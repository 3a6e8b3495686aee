//! Preparing the jumps, and writing them once all are known to fit.

#![allow(unsafe_code)] // It changes code.

use std::slice;

use crate::Refusal;
use crate::text::Text;
use crate::trampoline::{self, COUNT, JUMP, Trampoline, displacement};
use crate::x86::{self, Branch, Kind};

/// It stays in front of the jump, so that the function is still a valid target of an indirect call.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// Jumps within this many bytes of each other are written in one call.
const RUN: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Jump {
    address: usize,
    displacement: [u8; 4],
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
        let code = function.strip_prefix(&ENDBR64).unwrap_or(function);
        let (address, original) = (code.as_ptr() as usize, trampoline::address(self.count));
        let moved = &code[..covered_length(code)?];
        *self.trampolines.get_mut(self.count).ok_or(Refusal::NoRoom)? = Trampoline::new(moved, original)?;
        self.jumps[self.count] = Jump { address, displacement: displacement(address + JUMP, hook)? };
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
        unsafe { text.write(trampoline::address(0), Trampoline::as_bytes(&self.trampolines[..self.count]))? };
        ready();
        self.jumps[..self.count].sort_unstable_by_key(|jump| jump.address);
        let mut buffer = [0; RUN + JUMP];
        for run in self.jumps[..self.count].chunk_by(|one, other| one.address / RUN == other.address / RUN) {
            let start = run[0].address;
            let bytes = &mut buffer[..run[run.len() - 1].address + JUMP - start];
            // SAFETY: these bytes lie between two functions' entries on one page of code.
            bytes.copy_from_slice(unsafe { slice::from_raw_parts(start as *const u8, bytes.len()) });
            for jump in run {
                let [a, b, c, d] = jump.displacement;
                bytes[jump.address - start..][..JUMP].copy_from_slice(&[0xe9, a, b, c, d]);
            }
            // SAFETY: only the jumps differ from what is there, and the caller answers for those.
            unsafe { text.write(start, bytes)? };
        }
        Ok(())
    }
}

/// The length of the instructions that a jump at the start of `code` covers, if they can be moved.
fn covered_length(code: &[u8]) -> Result<usize, Refusal> {
    let mut covered = 0;
    while covered < JUMP {
        let rest = code.get(covered..).filter(|rest| !rest.is_empty()).ok_or(Refusal::NoRoom)?;
        let instruction = x86::decode(rest).ok_or(Refusal::UnknownCode)?;
        // A jump in first place is someone else's hook.
        if covered == 0 && matches!(instruction.kind, Kind::Branch(Branch::Always, _)) {
            return Err(Refusal::UnknownCode);
        }
        covered += instruction.length;
    }
    // Decoding whole functions would add a tenth to the library's start, and few hold anything like such a branch.
    if x86::may_branch_before(code, covered) && branches_before(code, covered)? {
        return Err(Refusal::NoRoom);
    }
    Ok(covered)
}

/// Whether a function has a branch to one of its first `limit` bytes.
fn branches_before(code: &[u8], limit: usize) -> Result<bool, Refusal> {
    let mut end = 0;
    while end < code.len() {
        let instruction = x86::decode(&code[end..]).ok_or(Refusal::UnknownCode)?;
        end += instruction.length;
        if matches!(instruction.kind, Kind::Branch(_, distance) if end.wrapping_add_signed(distance as isize) < limit) {
            return Ok(true);
        }
    }
    Ok(false)
}
