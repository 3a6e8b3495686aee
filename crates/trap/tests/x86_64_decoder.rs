//! The decoder, against known encodings and against objdump.

use std::process::Command;

use tollfree_trap::arch::{Branch, Instruction, Kind, decode};

fn bytes(hex: &str) -> Vec<u8> {
    hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

#[test]
fn it_finds_the_operand_that_depends_on_the_address() {
    let known = [
        ("80 3d 11 2c 0e 00 00", Kind::Relative(2)),
        ("4c 8b 05 b9 e2 0f 00", Kind::Relative(3)),
        ("64 48 8b 04 25 28 00 00 00", Kind::Plain),
        ("74 fe", Kind::Branch(Branch::If(4), -2)),
        ("0f 87 00 01 00 00", Kind::Branch(Branch::If(7), 256)),
        ("e8 fb ff ff ff", Kind::Branch(Branch::Call, -5)),
        ("0f 05", Kind::SystemCall),
    ];
    for (hex, kind) in known {
        let code = bytes(hex);
        assert_eq!(decode(&code), Some(Instruction { length: code.len(), kind }), "{hex}");
        assert!((0..code.len()).all(|length| decode(&code[..length]).is_none()), "{hex}, cut short");
    }
}

#[test]
fn it_refuses_breakpoints_and_branches_that_it_cannot_move() {
    for hex in ["cc", "e2 fe", "e3 00", "c7 f8 00 00 00 00", "66 e9 00 00 00 00"] {
        assert_eq!(decode(&bytes(hex)), None, "{hex}");
    }
}

#[test]
fn it_agrees_with_objdump_on_all_of_libc() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
    let listing = Command::new("objdump").args(["--disassemble", "--insn-width=15", libc]).output();
    let listing = String::from_utf8(listing.expect("objdump comes with the C compiler").stdout).unwrap();
    let (mut decoded, mut refused) = (0, 0);
    for line in listing.lines() {
        let [_, hex, text] = line.split('\t').collect::<Vec<_>>()[..] else { continue };
        let code = bytes(hex);
        let Some(instruction) = decode(&[&code[..], &[0x90; 15]].concat()) else {
            refused += 1;
            continue;
        };
        decoded += 1;
        assert_eq!(instruction.length, code.len(), "{line}");
        assert_eq!(matches!(instruction.kind, Kind::Relative(_)), text.contains("(%rip)"), "{line}");
    }
    assert!(decoded > 100_000 && refused < decoded / 100, "{decoded} were decoded and {refused} refused");
}
