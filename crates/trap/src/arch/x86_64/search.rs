//! Searching megabytes of code for pairs of bytes, 64 places at a time.

#![allow(unsafe_code)] // SSE2, which every x86-64 processor has.

use core::arch::x86_64::{
    __m128i, _mm_and_si128, _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_or_si128, _mm_set1_epi8,
};

const STEP: usize = 64;

/// Shows `visit` the offset of each `0f 05`, whether or not it is an instruction. Returns whether the code may also take
/// the register through which the image reaches a thread's storage.
pub fn syscall_bytes(code: &[u8], mut visit: impl FnMut(usize)) -> bool {
    // SAFETY: the processor has SSE2.
    let is_either = |first, second| unsafe {
        let is_second = if cfg!(freestanding) {
            _mm_or_si128(equal(second, 0x05), equal(second, 0xae))
        } else {
            equal(second, 0x05)
        };
        _mm_and_si128(equal(first, 0x0f), is_second)
    };
    let mut has_wrgsbase = false;
    pairs(code, is_either, |at| match code[at + 1..] {
        [0x05, ..] => visit(at),
        [_, 0xd8..=0xdf, ..] => has_wrgsbase |= matches!(code[..at], [.., 0xf3] | [.., 0xf3, 0x41 | 0x48 | 0x49]),
        _ => {}
    });
    has_wrgsbase
}

/// Shows `visit` the offset of all that looks like a jump through a register or a table.
pub fn indirect_jumps(code: &[u8], visit: impl FnMut(usize)) {
    // SAFETY: the processor has SSE2.
    let is_jump = |first, second| unsafe {
        let is_by_register = equal(_mm_and_si128(second, splat(0xf8)), 0xe0);
        _mm_and_si128(equal(first, 0xff), _mm_or_si128(is_by_register, equal(second, 0x24)))
    };
    pairs(code, is_jump, visit);
}

/// Shows `visit` the offset of each of these two bytes.
pub fn byte_pairs(code: &[u8], [one, other]: [u8; 2], visit: impl FnMut(usize)) {
    // SAFETY: the processor has SSE2.
    pairs(code, |first, second| unsafe { _mm_and_si128(equal(first, one), equal(second, other)) }, visit);
}

/// Shows `visit` the target of all that looks like a jump with 32 bits of displacement, whether or not it is an instruction.
pub fn far_targets(code: &[u8], mut visit: impl FnMut(usize)) {
    // SAFETY: the processor has SSE2.
    let is_jump = |first, second| unsafe {
        let is_conditional = _mm_and_si128(equal(first, 0x0f), equal(_mm_and_si128(second, splat(0xf0)), 0x80));
        _mm_or_si128(equal(first, 0xe9), is_conditional)
    };
    pairs(code, is_jump, |at| {
        let end = at + 5 + usize::from(code[at] == 0x0f);
        if let Some(&[a, b, c, d]) = code.get(end - 4..end) {
            visit(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize));
        }
    });
}

/// As [`far_targets`], for jumps with 8 bits of displacement.
pub fn short_targets(code: &[u8], mut visit: impl FnMut(usize)) {
    // SAFETY: the processor has SSE2.
    let is_jump = |first, _| unsafe {
        let [conditional, looping] =
            [(0xf0, 0x70), (0xfc, 0xe0)].map(|(mask, opcode)| equal(_mm_and_si128(first, splat(mask)), opcode));
        _mm_or_si128(equal(first, 0xeb), _mm_or_si128(conditional, looping))
    };
    pairs(code, is_jump, |at| {
        code.get(at + 1).inspect(|&&distance| visit((at + 2).wrapping_add_signed((distance as i8).into())));
    });
}

/// `test` is given sixteen bytes and the sixteen that follow each, and marks those to visit.
#[inline(always)]
fn pairs(code: &[u8], test: impl Fn(__m128i, __m128i) -> __m128i, mut visit: impl FnMut(usize)) {
    let mut last = [0; STEP + 1];
    for start in (0..code.len()).step_by(STEP) {
        let block = code[start..].first_chunk().unwrap_or_else(|| {
            last[..code.len() - start].copy_from_slice(&code[start..]);
            &last
        });
        // SAFETY: each load ends within the block, and the processor has SSE2.
        let mut found = [0, 16, 32, 48].into_iter().fold(0, |found, part| unsafe {
            let load = |offset: usize| _mm_loadu_si128(block.as_ptr().add(offset).cast());
            found | (_mm_movemask_epi8(test(load(part), load(part + 1))) as u64) << part
        });
        while found != 0 {
            visit(start + found.trailing_zeros() as usize);
            found &= found - 1;
        }
    }
}

#[inline(always)]
fn splat(byte: u8) -> __m128i {
    // SAFETY: the processor has SSE2.
    unsafe { _mm_set1_epi8(byte as i8) }
}

#[inline(always)]
fn equal(bytes: __m128i, byte: u8) -> __m128i {
    // SAFETY: the processor has SSE2.
    unsafe { _mm_cmpeq_epi8(bytes, splat(byte)) }
}
