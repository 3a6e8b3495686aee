//! The length of an x86-64 instruction, and the operand that depends on where the instruction lies.
//!
//! It knows what compilers emit for ordinary functions. Anything else is refused, `int3` included, so that a debugger's
//! breakpoint is never copied.

/// What is known of one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// The instruction's length in bytes.
    pub length: usize,
    /// What must change if it moves.
    pub kind: Kind,
}

/// How an instruction depends on its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The instruction can run anywhere.
    Plain,
    /// `syscall`, which can run anywhere too.
    SystemCall,
    /// The instruction has a RIP-relative operand, whose 32-bit displacement starts at this byte.
    Relative(usize),
    /// The instruction jumps or calls this far from its own end.
    Branch(Branch, i32),
}

/// The kinds of relative branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    /// `jmp`.
    Always,
    /// `jcc`, with its condition code.
    If(u8),
    /// `call`.
    Call,
}

const LONGEST: usize = 15;

/// What follows an opcode.
#[derive(Clone, Copy)]
enum Operands {
    /// An immediate of this many bytes.
    Immediate(usize),
    /// A ModRM byte with what it implies, then an immediate of this many bytes.
    ModRm(usize),
    /// A branch's displacement of this many bytes.
    Displacement(Branch, usize),
}

/// Decodes the instruction that `code` starts with. `None` means that it is unknown or cut short.
#[inline]
pub fn decode(code: &[u8]) -> Option<Instruction> {
    code.first_chunk().and_then(decode_common).or_else(|| decode_any(code))
}

/// Most instructions have no prefix but REX, and operands that depend on their first byte alone. A start decodes tens of
/// thousands, so these are looked up, with no branch that is hard to predict.
#[inline(always)]
fn decode_common(code: &[u8; LONGEST]) -> Option<Instruction> {
    const HAS_MODRM: u8 = 0x10;
    const OTHER: u8 = 0xff;
    /// The size of each opcode's immediate, and those marks.
    static FORMS: [u8; 256] = {
        let (mut forms, mut opcode) = ([OTHER; 256], 0);
        while opcode < 256 {
            forms[opcode] = match (opcode, one_byte(opcode as u8, 0, false, false)) {
                (0xc7 | 0xf6 | 0xf7, _) => OTHER,
                (_, Some(Operands::Immediate(size))) => size as u8,
                (_, Some(Operands::ModRm(size))) => size as u8 | HAS_MODRM,
                _ => OTHER,
            };
            opcode += 1;
        }
        forms
    };
    let at = usize::from(code[0] & 0xf0 == 0x40);
    let form = FORMS[usize::from(code[at])];
    if form == OTHER || (code[0] & 0xf8 == 0x48) & (code[at] & 0xf8 == 0xb8) {
        return None;
    }
    let (has_modrm, (modrm_length, relative)) = (form & HAS_MODRM != 0, modrm(&code[at + 1..])?);
    let length = at + 1 + usize::from(has_modrm) * modrm_length + usize::from(form & !HAS_MODRM);
    Some(Instruction { length, kind: if has_modrm & relative { Kind::Relative(at + 2) } else { Kind::Plain } })
}

#[inline(never)]
fn decode_any(code: &[u8]) -> Option<Instruction> {
    let code = &code[..code.len().min(LONGEST)];
    let mut at = code.iter().take_while(|byte| is_prefix(**byte)).count();
    let narrow = code[..at].contains(&0x66);
    let rex = Some(*code.get(at)?).filter(|byte| byte & 0xf0 == 0x40);
    at += usize::from(rex.is_some());
    let wide = rex.is_some_and(|rex| rex & 8 != 0);

    let (opcode_length, operands) = match code[at..] {
        [0x0f, 0x05, ..] => return Some(Instruction { length: at + 2, kind: Kind::SystemCall }),
        [0x0f, 0x38, ..] => (3, Operands::ModRm(0)),
        [0x0f, 0x3a, ..] => (3, Operands::ModRm(1)),
        [0x0f, opcode, ..] => (2, two_byte(opcode)?),
        [0xc5, _, opcode, ..] => (3, vector(1, opcode)?),
        [0xc4, map, _, opcode, ..] => (4, vector(map & 0x1f, opcode)?),
        [0x62, map, _, _, opcode, ..] => (5, vector(map & 7, opcode)?),
        [opcode, ..] => (1, one_byte(opcode, code.get(at + 1).map_or(0, |modrm| modrm >> 3 & 7), narrow, wide)?),
        [] => return None,
    };
    at += opcode_length;

    let (length, kind) = match operands {
        Operands::Immediate(size) => (at + size, Kind::Plain),
        Operands::ModRm(size) => {
            let (modrm_length, relative) = modrm(code.get(at..)?)?;
            (at + modrm_length + size, if relative { Kind::Relative(at + 1) } else { Kind::Plain })
        }
        // Intel and AMD disagree on the length of a branch with an operand-size prefix.
        Operands::Displacement(..) if narrow && !wide => return None,
        Operands::Displacement(branch, 1) => (at + 1, Kind::Branch(branch, (*code.get(at)? as i8).into())),
        Operands::Displacement(branch, size) => {
            (at + size, Kind::Branch(branch, i32::from_le_bytes(*code.get(at..)?.first_chunk()?)))
        }
    };
    (length <= code.len()).then_some(Instruction { length, kind })
}

/// Whether a byte is a legacy prefix.
pub(super) fn is_prefix(byte: u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
}

/// `extension` is the middle of the next byte, which some opcodes take for a part of themselves.
const fn one_byte(opcode: u8, extension: u8, narrow: bool, wide: bool) -> Option<Operands> {
    use Operands::{Displacement, Immediate, ModRm};
    let word = if narrow && !wide { 2 } else { 4 };
    Some(match opcode {
        // The eight arithmetic operations have the same six forms each.
        0x00..=0x3f => match opcode & 7 {
            0..=3 => ModRm(0),
            4 => Immediate(1),
            5 => Immediate(word),
            _ => return None,
        },
        0x50..=0x5f | 0x90..=0x99 | 0x9c..=0x9f | 0xa4..=0xa7 | 0xaa..=0xaf | 0xc3 | 0xc9 => Immediate(0),
        0xf4 | 0xf5 | 0xf8..=0xfd => Immediate(0),
        0x6a | 0xa8 | 0xb0..=0xb7 => Immediate(1),
        0xb8..=0xbf if wide => Immediate(8),
        0x68 | 0xa9 | 0xb8..=0xbf => Immediate(word),
        // `xbegin` hides a branch in the opcode of `mov`.
        0xc7 if extension != 0 => return None,
        // Only `test` has an immediate in these groups.
        0xf6 if extension < 2 => ModRm(1),
        0xf7 if extension < 2 => ModRm(word),
        0x63 | 0x84..=0x8e | 0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff => ModRm(0),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6 => ModRm(1),
        0x69 | 0x81 | 0xc7 => ModRm(word),
        0x70..=0x7f => Displacement(Branch::If(opcode & 0xf), 1),
        0xe8 => Displacement(Branch::Call, 4),
        0xe9 => Displacement(Branch::Always, 4),
        0xeb => Displacement(Branch::Always, 1),
        _ => return None,
    })
}

fn two_byte(opcode: u8) -> Option<Operands> {
    Some(match opcode {
        0x0b | 0x31 | 0x77 | 0xa2 | 0xc8..=0xcf => Operands::Immediate(0),
        0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6 => Operands::ModRm(1),
        0x0d | 0x10..=0x1f | 0x28..=0x2f | 0x40..=0x6f | 0x74..=0x76 | 0x7c..=0x7f | 0x90..=0x9f => Operands::ModRm(0),
        0xa3 | 0xa5 | 0xab | 0xad..=0xb8 | 0xbb..=0xc1 | 0xc3 | 0xc7 | 0xd0..=0xfe => Operands::ModRm(0),
        0x80..=0x8f => Operands::Displacement(Branch::If(opcode & 0xf), 4),
        _ => return None,
    })
}

/// An opcode behind a VEX or EVEX prefix, which names its map.
fn vector(map: u8, opcode: u8) -> Option<Operands> {
    match map {
        1 => two_byte(opcode).filter(|operands| !matches!(operands, Operands::Displacement(..))),
        2 => Some(Operands::ModRm(0)),
        3 => Some(Operands::ModRm(1)),
        _ => None,
    }
}

/// The length of a ModRM byte with its SIB byte and displacement, and whether it is RIP-relative.
#[inline(always)]
fn modrm(code: &[u8]) -> Option<(usize, bool)> {
    let (mode, base, sib) = (code.first()? >> 6, code.first()? & 7, code.get(1).map_or(0, |sib| sib & 7));
    let (has_sib, relative) = ((mode != 3) & (base == 4), (mode == 0) & (base == 5));
    let has_no_base = relative | has_sib & (mode == 0) & (sib == 5);
    let displacement = [0, 1, 4, 0][usize::from(mode)] + 4 * usize::from(has_no_base);
    Some((1 + usize::from(has_sib) + displacement, relative))
}

/// The length of an instruction that is found in code, but that [`decode`] refuses because it cannot be moved.
pub(super) fn fixed_length(code: &[u8]) -> Option<usize> {
    let with_modrm = |before: usize| Some(before + modrm(code.get(before..)?)?.0);
    match code {
        // `int3`, `fwait`, `int`, and the loops.
        [0xcc | 0x9b, ..] => Some(1),
        [0xcd | 0xe0..=0xe3, ..] => Some(2),
        // `xbegin`, and `pop` to memory.
        [0xc7, 0xf8, ..] => Some(6),
        [0x8f, ..] => with_modrm(1),
        // `xgetbv`, `rdtscp` and the like, and `ud1`.
        [0x0f, 0x01 | 0xb9, ..] => with_modrm(2),
        [0x67, 0x0f, 0xb9, ..] => with_modrm(3),
        _ => None,
    }
}

/// Whether a function enters the kernel by an instruction of its own.
pub fn makes_system_call(mut code: &[u8]) -> bool {
    while let Some(instruction) = decode(code) {
        if instruction.kind == Kind::SystemCall {
            return true;
        }
        code = &code[instruction.length..];
    }
    false
}

/// Whether any bytes of `code`, instructions or not, look like a relative branch to one of its first `limit` bytes.
pub fn may_branch_before(code: &[u8], limit: usize) -> bool {
    let lands = |end: usize, distance: i32| end.wrapping_add_signed(distance as isize) < limit;
    let is_short_branch = |opcode: u8| matches!(opcode, 0x70..=0x7f | 0xe0..=0xe3 | 0xeb);
    let short = |(at, pair): (usize, &[u8])| lands(at + 2, (pair[1] as i8).into()) && is_short_branch(pair[0]);
    let near = |at: usize| code[at..].first_chunk().is_some_and(|&word| lands(at + 4, i32::from_le_bytes(word)));
    // A short branch reaches back 128 bytes. A near one goes nowhere if it lies within the limit, and else has a negative
    // displacement, whose upper half is all ones unless the function is huge.
    let mut is_any = code.windows(2).take(limit + 128).enumerate().any(short) || (0..limit.min(code.len())).any(near);
    super::search::byte_pairs(code, [0xff; 2], |at| is_any |= at.checked_sub(2).is_some_and(near));
    is_any || code.len() > u16::MAX.into()
}
