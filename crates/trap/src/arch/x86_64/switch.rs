//! Where a `switch` leads. One case may run on into the next, so a table's target can lie in the middle of straight code.

use super::search;

/// A table has this many entries at most, and leads no further than this.
const MOST_ENTRIES: usize = 4096;
pub const REACH: usize = 16 << 10;

/// Shows `visit` each target of the jump at `at`, if that goes through a table as compilers make them. `code` has this
/// `address`, and `read` fetches the bytes at one. Tables have no end mark, so some targets may be false.
pub fn table_targets(
    (code, address): (&[u8], usize),
    at: usize,
    read: impl Fn(usize, &mut [u8]) -> usize,
    mut visit: impl FnMut(usize),
) {
    let word = |bytes: &[u8]| bytes.first_chunk().map_or(0, |bytes| i32::from_le_bytes(*bytes) as usize);
    // An entry has eight bytes with an address, or four with a distance from the table.
    let mut walk = |table: usize, width: usize| {
        let mut buffer = [0; 512];
        for start in (table..table.saturating_add(width * MOST_ENTRIES)).step_by(buffer.len()) {
            let length = read(start, &mut buffer);
            for entry in buffer[..length].chunks_exact(width) {
                let target = word(entry).wrapping_add(if width == 4 { table } else { 0 }).wrapping_sub(address);
                if target.abs_diff(at) > REACH {
                    return;
                }
                visit(target);
            }
            if length < buffer.len() {
                return;
            }
        }
    };
    // `jmp [8 * index + table]`.
    if let [_, 0x24, sib, rest @ ..] = &code[at..] {
        if sib & 0xc7 == 0xc5 {
            walk(word(rest), 8);
        }
        return;
    }
    // `lea base, [rip + table]`, perhaps outside a loop, then `movsxd entry, [base + 4 * index]`, and `add`.
    let base = code[at.saturating_sub(48)..at].windows(4).rev().find_map(|bytes| match *bytes {
        [rex @ 0x48..=0x4f, 0x63, modrm, sib] if modrm & 0x87 == 4 && sib >> 6 == 2 => Some((rex & 1) << 3 | sib & 7),
        _ => None,
    });
    let Some(lea) = base.map(|base| [0x48 | base >> 3 << 2, 0x8d, (base & 7) << 3 | 5]) else { return };
    let (first, mut latest) = (at.saturating_sub(4096), [None; 2]);
    search::byte_pairs(&code[first..at], [lea[1], lea[2]], |opcode| {
        if code[..first + opcode].last() == Some(&lea[0]) {
            latest = [Some(first + opcode - 1), latest[0]];
        }
    });
    latest
        .into_iter()
        .flatten()
        .for_each(|place| walk((address + place + 7).wrapping_add(word(&code[place + 3..])), 4));
}
