//! Any bytes as x86-64 code.
//!
//! Where iced-x86 finds an instruction, the decoder must refuse it or agree. A site must be a `syscall`, and the jump
//! beside it must cover whole instructions that can be moved.

#![no_main]

use iced_x86::{Code as Opcode, Decoder, DecoderOptions, FlowControl, OpKind};
use tollfree_trap::Patches;
use tollfree_trap::arch::{Branch, Kind, SYSCALL_SIZE, Site, decode};
use tollfree_trap::layout::Span;
use tollfree_trap::sites::{self, Code, Hooks};

fn compare(code: &[u8]) {
    let Some(ours) = decode(code) else { return };
    assert!((1..=code.len().min(15)).contains(&ours.length));
    assert_eq!(decode(&code[..ours.length]), Some(ours), "later bytes matter");
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let theirs = decoder.decode();
    if theirs.is_invalid() {
        return;
    }
    let kind = if theirs.code() == Opcode::Syscall {
        Kind::SystemCall
    } else if theirs.op0_kind() == OpKind::NearBranch64 {
        let branch = match (theirs.flow_control(), ours.kind) {
            (FlowControl::UnconditionalBranch, _) => Branch::Always,
            (FlowControl::Call, _) => Branch::Call,
            (_, Kind::Branch(branch @ Branch::If(_), _)) => branch,
            _ => panic!("{:02x?} is a conditional branch", &code[..theirs.len()]),
        };
        Kind::Branch(branch, theirs.near_branch64().wrapping_sub(theirs.next_ip()) as i32)
    } else if theirs.is_ip_rel_memory_operand() {
        Kind::Relative(decoder.get_constant_offsets(&theirs).displacement_offset())
    } else {
        Kind::Plain
    };
    assert_eq!((ours.length, ours.kind), (theirs.len(), kind), "{:?}: {:02x?}", theirs.code(), &code[..theirs.len()]);
}

fn check_cover(code: &[u8], site: &Site) {
    assert_eq!(code[site.at..][..SYSCALL_SIZE], [0x0f, 0x05]);
    let Some(cover) = site.cover(code, 0) else { return };
    assert!(cover.len() >= 5 && cover.start <= site.at && site.at <= cover.end && cover.end <= code.len(), "{cover:?}");
    let (mut place, end) = (cover.start, cover.start + Site::live_length(&code[cover.clone()]));
    let mut meets_site = place == site.at;
    while place < end {
        let instruction = decode(&code[place..end]).expect("a covered instruction cannot be moved");
        assert!(!matches!(instruction.kind, Kind::Branch(Branch::Call, _)), "a return address would be in the stub");
        place += instruction.length;
        meets_site |= place == site.at;
    }
    assert!(meets_site, "{cover:?} does not lead to {}", site.at);
}

libfuzzer_sys::fuzz_target!(|code: &[u8]| {
    (0..code.len().min(16)).for_each(|start| compare(&code[start..]));

    // The code is its own table of jumps, too.
    let constants = |address: usize, buffer: &mut [u8]| {
        let rest = code.get(address % 4096..).unwrap_or_default();
        buffer.iter_mut().zip(rest).map(|(to, from)| *to = *from).count()
    };
    for go in [0..0, code.len() / 3..code.len()] {
        let searched = Code::new(code, &Span { size: code.len(), go, ..Span::default() }, &constants);
        searched.sites(|_| true).iter().flat_map(|sites| sites.iter()).for_each(|site| check_cover(code, site));
        let _ = Hooks::default().add(&searched, |_| true);
        sites::hides_calls(searched.go_packages(), |_| true);
    }
    let _ = Patches::default().add(code, code.as_ptr().addr());
});
