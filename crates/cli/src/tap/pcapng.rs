//! The three blocks of the pcapng format that a capture needs.

use std::io::{self, Write};

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
/// Packets start with an IPv4 or IPv6 header.
const LINKTYPE_RAW: u32 = 101;
const COMMENT: u32 = 1;

/// Starts a section of version 1.0 and unknown length, with one interface whose packets are never cut.
pub fn begin(output: &mut impl Write) -> io::Result<()> {
    block(output, SECTION_HEADER, &[&words([BYTE_ORDER, 1, u32::MAX, u32::MAX])])?;
    block(output, INTERFACE, &[&words([LINKTYPE_RAW, 0])])
}

/// `time` is in nanoseconds on the wall clock.
pub fn packet(output: &mut impl Write, time: u64, packet: &[u8], comment: Option<&str>) -> io::Result<()> {
    let (micros, size) = (time / 1000, packet.len() as u32);
    let head = words([0, (micros >> 32) as u32, micros as u32, size, size]);
    match comment {
        None => block(output, ENHANCED_PACKET, &[&head, packet]),
        Some(text) => {
            let option = words([COMMENT | (text.len() as u32) << 16]);
            block(output, ENHANCED_PACKET, &[&head, packet, &option, text.as_bytes(), &words([0])])
        }
    }
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_le_bytes).concat()
}

/// Each part is padded to a whole word.
fn block(output: &mut impl Write, kind: u32, parts: &[&[u8]]) -> io::Result<()> {
    let length = 12 + parts.iter().map(|part| part.len().next_multiple_of(4)).sum::<usize>() as u32;
    output.write_all(&words([kind, length]))?;
    for part in parts {
        output.write_all(part)?;
        output.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
    }
    output.write_all(&length.to_le_bytes())
}
