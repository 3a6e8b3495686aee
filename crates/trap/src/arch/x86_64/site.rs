//! Telling a `syscall` instruction from two bytes that look like one, and finding room for a jump beside it.
//!
//! Stripped code has no symbols, and musl has no unwind tables either. But x86 code synchronises itself: decodings that
//! start at different bytes soon meet. So this starts one at each of fifteen bytes in a row, some way before the pair. One of
//! those is right, and wherever only one is left, an instruction begins.
//!
//! Assembly keeps tables among its code, and a table can decode too. So a site must also look like a call: its number is
//! loaded on the way to it, or it lies among the moves that fill compiled code and an instruction beside it fits a call.

use core::ops::Range;

use super::decoder::{self, Branch, Instruction, Kind};
use super::jump::JUMP_SIZE;
use super::search;

/// The length of the instruction.
pub const SYSCALL_SIZE: usize = 2;
/// How much is remembered of the code around a site. Each byte is one bit of a mask.
const BEFORE: usize = 48;
const AFTER: usize = 16;
/// How far a short branch reaches.
const SHORT: usize = 130;
/// Decodings nearly always meet within this many bytes.
const RUN_UP: usize = 40;
/// The moves before the one instruction through which Go makes the calls of its packages. The number is its caller's.
const GO_MOVES: &[u8] = b"\x49\x89\xf2\x48\x89\xfa\x48\x89\xce\x48\x89\xdf";
/// How Go's other sites load the number, from their first argument.
const GO_NUMBER: &[u8] = b"\x48\x8b\x44\x24\x08";
/// No system call has a greater number.
const HIGHEST_NUMBER: u32 = 1023;

/// A `syscall` instruction, and what is known of its surroundings. Places are offsets in the code that was searched.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// Where the instruction is.
    pub at: usize,
    /// Where instructions begin, and where branches land.
    starts: u64,
    targets: u64,
    /// The number that the code before it loads, and where it does so, if that is a constant.
    number: Option<(u32, usize)>,
}

/// What an instruction does to the register that holds a call's number.
enum Effect {
    Sets(u32),
    Loads,
    Keeps,
    Unknown,
}

impl Site {
    /// The site at `at`, where `code` has the bytes of `syscall`, if they are that instruction.
    pub fn at(code: &[u8], at: usize) -> Option<Self> {
        let Some(mut site) = Self::examine(code, at, 0) else { return Self::examine(code, at, SHORT) };
        let nearby = at.saturating_sub(BEFORE + SHORT)..code.len().min(at + AFTER + SHORT);
        search::short_targets(&code[nearby.clone()], |target| site.add_target(target.wrapping_add(nearby.start)));
        // Many of those are no branches. Decoding that far takes three times as long, so it is done only if it matters.
        let first = site.straight_run(code).find(|start| at - start >= JUMP_SIZE).unwrap_or(0);
        let first = site.number.map_or(first, |(_, start)| start.min(first));
        if first == 0 || site.is_entered_after(first) { Self::examine(code, at, SHORT) } else { Some(site) }
    }

    /// Decodes the surroundings, and this many bytes more on either side.
    fn examine(code: &[u8], at: usize, margin: usize) -> Option<Self> {
        let mut site = Self { at, starts: 0, targets: 0, number: None };
        let moves = site.decode_around(code, margin)?;
        let mut fits = code[..at].ends_with(GO_MOVES) || uses_result(&code[at + SYSCALL_SIZE..]);
        let mut is_constant = true;
        for start in site.straight_run(code) {
            match effect(&code[start..]) {
                Effect::Sets(number) if number <= HIGHEST_NUMBER => {
                    site.number = is_constant.then_some((number, start));
                    return Some(site);
                }
                Effect::Loads => (fits, is_constant) = (true, false),
                Effect::Keeps => {}
                Effect::Sets(_) | Effect::Unknown => is_constant = false,
            }
            fits |= uses_stack(&code[start..]);
        }
        (fits && moves >= 2).then_some(site)
    }

    /// Whether this is one of Go's for calls that cannot fail, such as `getpid`. It stores the results and returns.
    pub fn is_go_without_errors(&self, code: &[u8]) -> bool {
        code[..self.at].ends_with(GO_NUMBER)
            && code[self.at + SYSCALL_SIZE..].starts_with(b"\x48\x89\x44\x24\x28\x48\x89\x54\x24\x30")
    }

    /// Whether `syscall` bytes at this place are like those in the assembly of Go's package `syscall`.
    pub fn is_like_gos_package(code: &[u8], at: usize) -> bool {
        // For `vfork`, it pops its return address first.
        code[..at].strip_suffix(b"\x41\x5c").unwrap_or(&code[..at]).ends_with(GO_NUMBER)
    }

    /// The number of every call that is made here, if that is known.
    pub fn number(&self) -> Option<u32> {
        self.number.filter(|&(_, start)| !self.is_entered_after(start)).map(|(number, _)| number)
    }

    /// The places at which a branch would matter to it.
    pub fn surroundings(&self) -> Range<usize> {
        self.at.saturating_sub(BEFORE)..self.at + AFTER
    }

    /// Notes that a branch lands here.
    pub fn add_target(&mut self, place: usize) {
        self.targets |= self.bit(place);
    }

    /// The instructions that a jump must cover, so that every way to the site passes it. They begin no earlier than `floor`.
    ///
    /// They end at the site if they can. A call that goes on to the kernel then sleeps at its own instruction, where
    /// unwinders and cancellation expect it.
    pub fn cover(&self, code: &[u8], floor: usize) -> Option<Range<usize>> {
        let mut start = self.at;
        for earlier in self.straight_run(code).take_while(|&earlier| earlier >= floor) {
            if self.is_target(start) || self.at - start >= JUMP_SIZE {
                break;
            }
            start = earlier;
        }
        let (mut end, mut is_reached) = (self.at, true);
        while end - start < JUMP_SIZE {
            let (length, flow) = step(&code[end..]).filter(|_| end == start || !self.is_target(end))?;
            let is_free = if is_reached { matches!(flow, Flow::Next | Flow::Leaves) } else { is_padding(&code[end..]) };
            (is_free || end == self.at).then_some(())?;
            (end, is_reached) = (end + length, is_reached && flow != Flow::Leaves);
        }
        (start >= floor).then_some(start..end)
    }

    /// How many bytes of a cover can run. The rest is padding.
    pub fn live_length(cover: &[u8]) -> usize {
        let mut length = 0;
        while let Some((more, flow)) = step(&cover[length..]) {
            length += more;
            if flow == Flow::Leaves {
                break;
            }
        }
        length
    }

    /// Finds the instructions and the branches around it. Returns `None` unless one of those instructions is the site,
    /// and otherwise how many [wide moves](is_wide_move) the unbroken code around it has.
    fn decode_around(&mut self, code: &[u8], margin: usize) -> Option<usize> {
        const ANYWHERE: u16 = 0x7fff;
        let first = self.at.saturating_sub(BEFORE + margin + RUN_UP);
        // Where the decodings that are left have their next instruction, counted from `place`.
        let (mut place, mut decodings) = (first, if first == 0 { 1 } else { ANYWHERE });
        let (mut moves, mut has_ended) = (0, false);
        while place < code.len().min(self.at + AFTER + margin) {
            if decodings == 1 {
                self.starts |= self.bit(place);
                moves += usize::from(!has_ended && is_wide_move(&code[place..]));
            }
            let instruction = decoder::decode(&code[place..]).filter(|_| !code[place..].starts_with(&[0, 0]));
            if let Some(Instruction { length, kind: Kind::Branch(_, distance) }) = instruction {
                self.add_target((place + length).wrapping_add_signed(distance as isize));
            }
            let length = instruction.map(|it| it.length).or_else(|| decoder::fixed_length(&code[place..]));
            decodings = decodings & !1 | length.map_or(0, |length| 1 << length);
            if decodings == 0 {
                // This is data or zeros, and code may begin again at the very next byte.
                (decodings, has_ended) = (2, place > self.at);
                moves *= usize::from(has_ended);
            }
            place += decodings.trailing_zeros() as usize;
            decodings >>= decodings.trailing_zeros();
            if place > self.at && self.starts & self.bit(self.at) == 0 {
                return None;
            }
        }
        Some(moves)
    }

    /// The instructions that lead straight to the site and can be moved, from the last to the first.
    fn straight_run(&self, code: &[u8]) -> impl Iterator<Item = usize> + use<> {
        let (mut next, mut run) = (self.at, 0);
        for start in (self.surroundings().start..self.at).rev().filter(|&it| self.starts & self.bit(it) != 0) {
            // What follows padding may be reached through a pointer.
            if step(&code[start..]) != Some((next - start, Flow::Next)) || is_padding(&code[start..]) {
                break;
            }
            (next, run) = (start, run | self.bit(start));
        }
        let site = *self;
        (next..site.at).rev().filter(move |&start| run & site.bit(start) != 0)
    }

    /// Whether a branch lands on the site, or on an instruction between it and `start`.
    fn is_entered_after(&self, start: usize) -> bool {
        self.targets & self.starts & (2 * self.bit(self.at) - 2 * self.bit(start)) != 0
    }

    fn is_target(&self, place: usize) -> bool {
        self.targets & self.bit(place) != 0
    }

    fn bit(&self, place: usize) -> u64 {
        let index = place.wrapping_sub(self.at).wrapping_add(BEFORE);
        if index < BEFORE + AFTER { 1 << index } else { 0 }
    }
}

/// Where an instruction leads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    /// It can be moved, and may go on to the next.
    Next,
    /// It can be moved, and never goes on to the next.
    Leaves,
    /// It must stay where it is. A call's next instruction is a return address.
    Fixed,
}

fn step(code: &[u8]) -> Option<(usize, Flow)> {
    let Some(instruction) = decoder::decode(code) else { return Some((decoder::fixed_length(code)?, Flow::Fixed)) };
    let flow = match (instruction.kind, split_prefixes(code).1) {
        (Kind::SystemCall | Kind::Branch(Branch::Call, _), _) => Flow::Fixed,
        // An indirect call, the target of one, and what a stray zero of padding makes of the instruction after it.
        (_, [0xff, modrm, ..]) if modrm >> 3 & 6 == 2 => Flow::Fixed,
        (_, [0x0f, 0x1e, ..] | [0x00, ..]) => Flow::Fixed,
        (Kind::Branch(Branch::Always, _), _) | (_, [0xc3 | 0xf4, ..] | [0x0f, 0x0b, ..]) => Flow::Leaves,
        (_, [0xff, modrm, ..]) if modrm >> 3 & 6 == 4 => Flow::Leaves,
        _ => Flow::Next,
    };
    Some((instruction.length, flow))
}

/// An instruction's REX prefix, or zero, and its bytes from the opcode on.
fn split_prefixes(code: &[u8]) -> (u8, &[u8]) {
    match &code[code.iter().take_while(|byte| decoder::is_prefix(**byte)).count()..] {
        [rex @ 0x40..=0x4f, rest @ ..] => (*rex, rest),
        rest => (0, rest),
    }
}

fn is_padding(code: &[u8]) -> bool {
    matches!(split_prefixes(code), (0, [0x90 | 0xcc, ..] | [0x0f, 0x1f, ..]))
}

fn effect(code: &[u8]) -> Effect {
    let (rex, opcode) = split_prefixes(code);
    let is_in_reg = |modrm: u8| modrm & 0x38 == 0 && rex & 4 == 0;
    let is_in_rm = |modrm: u8| modrm & 0xc7 == 0xc0 && rex & 1 == 0;
    let loads_if = |is_written| if is_written { Effect::Loads } else { Effect::Keeps };
    match (code, opcode) {
        (&[0xb8, a, b, c, d, ..] | &[0x48, 0xc7, 0xc0, a, b, c, d, ..], _) => {
            Effect::Sets(u32::from_le_bytes([a, b, c, d]))
        }
        ([0x31 | 0x33, 0xc0, ..] | [0x48, 0x31 | 0x33, 0xc0, ..], _) => Effect::Sets(0),
        // `mov`, `movsxd`, `lea`, `movzx`, `movsx` and `cmov`.
        (_, &[0x89 | 0xc7, modrm, ..]) => loads_if(is_in_rm(modrm)),
        (_, &[0x8b | 0x63 | 0x8d, modrm, ..] | &[0x0f, 0xb6 | 0xb7 | 0xbe | 0xbf | 0x40..=0x4f, modrm, ..]) => {
            loads_if(is_in_reg(modrm))
        }
        // `pop`, and `mov` of a constant.
        (_, &[register @ (0x58..=0x5f | 0xb8..=0xbf), ..]) => loads_if(register & 7 == 0 && rex & 1 == 0),
        // `or`, `and`, `xor`, `add` and `sub` on another register.
        (_, &[0x01 | 0x09 | 0x21 | 0x29 | 0x31 | 0x81 | 0x83, modrm, ..]) if !is_in_rm(modrm) => Effect::Keeps,
        // `push`, `cmp`, `test` and conditional jumps.
        (_, [0x50..=0x57 | 0x6a | 0x39 | 0x3b | 0x85 | 0x70..=0x7f, ..] | [0x0f, 0x80..=0x8f, ..]) => Effect::Keeps,
        _ => Effect::Unknown,
    }
}

/// Whether an instruction compares, tests or copies the register of a call's result.
fn uses_result(code: &[u8]) -> bool {
    match code {
        [0x48, 0x3d, _, _, 0xff, 0xff, ..] | [0x3d, _, _, 0xff, 0xff, ..] | [0x48, 0x83, 0xf8, ..] => true,
        [0x48, 0x85, 0xc0, ..] | [0x85, 0xc0, ..] | [0x83, 0xf8, ..] => true,
        [0x41 | 0x48 | 0x49, 0x89, modrm, ..] | [0x89, modrm @ 0xc0..=0xff, ..] => modrm & 0x38 == 0,
        _ => false,
    }
}

/// Whether an instruction is a `mov` or a `lea` of 64 bits. One in five is, and hardly any place in a table.
fn is_wide_move(code: &[u8]) -> bool {
    matches!(code, [0x48 | 0x49 | 0x4c | 0x4d, 0x89 | 0x8b | 0x8d | 0xc7, ..])
}

fn uses_stack(code: &[u8]) -> bool {
    matches!(split_prefixes(code).1, [0x0f, _, modrm, 0x24, ..] | [_, modrm, 0x24, ..] if modrm & 7 == 4)
}
