//! The jump that is written on a function's first bytes, and where one fits.

use super::decoder::{self, Branch, Kind};
use crate::Refusal;

/// The length of `jmp rel32`.
pub const JUMP_SIZE: usize = 5;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// A function without its leading `endbr64`, which must stay for the function to be a valid target of an indirect call.
pub fn patchable_part(function: &[u8]) -> &[u8] {
    function.strip_prefix(&ENDBR64).unwrap_or(function)
}

/// The bytes of a jump from `address` to `target`.
pub fn jump(address: usize, target: usize) -> Result<[u8; JUMP_SIZE], Refusal> {
    let [a, b, c, d] = displacement(address + JUMP_SIZE, target)?;
    Ok([0xe9, a, b, c, d])
}

/// The displacement that reaches `target` from an instruction that ends at `end`.
pub fn displacement(end: usize, target: usize) -> Result<[u8; 4], Refusal> {
    i32::try_from(target.wrapping_sub(end) as isize).map(i32::to_le_bytes).map_err(|_| Refusal::OutOfReach)
}

/// Makes the processor fetch the instructions that this thread has just stored. x86-64 does so unasked.
pub fn synchronize_instructions(_address: usize, _size: usize) {}

/// The length of the instructions that a jump at the start of `code` covers, if they can be moved.
pub fn covered_length(code: &[u8]) -> Result<usize, Refusal> {
    let mut covered = 0;
    while covered < JUMP_SIZE {
        let rest = code.get(covered..).filter(|rest| !rest.is_empty()).ok_or(Refusal::NoRoom)?;
        let instruction = decoder::decode(rest).ok_or(Refusal::UnknownCode)?;
        // A jump in first place is someone else's hook.
        if covered == 0 && matches!(instruction.kind, Kind::Branch(Branch::Always, _)) {
            return Err(Refusal::UnknownCode);
        }
        covered += instruction.length;
    }
    // Decoding whole functions would add a tenth to the library's start, and few hold anything like such a branch.
    if decoder::may_branch_before(code, covered) && branches_before(code, covered)? {
        return Err(Refusal::NoRoom);
    }
    Ok(covered)
}

/// Whether a function has a branch to one of its first `limit` bytes.
fn branches_before(code: &[u8], limit: usize) -> Result<bool, Refusal> {
    let mut end = 0;
    while end < code.len() {
        let instruction = decoder::decode(&code[end..]).ok_or(Refusal::UnknownCode)?;
        end += instruction.length;
        if matches!(instruction.kind, Kind::Branch(_, distance) if end.wrapping_add_signed(distance as isize) < limit) {
            return Ok(true);
        }
    }
    Ok(false)
}
