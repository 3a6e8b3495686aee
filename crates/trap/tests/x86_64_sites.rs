//! Finding `syscall` instructions and room for a jump, in made-up code and against objdump.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::ops::Range;
use std::process::Command;

use tollfree_startup::elf::Elf;
use tollfree_startup::file::File;
use tollfree_trap::Refusal;
use tollfree_trap::layout::{Span, for_each_span, is_code};
use tollfree_trap::sites::{Code, Hooks};

/// Two wide moves and a `ret`, as the end of the function before.
const BEFORE: &str = "48 89 fb 48 89 f5 c3";

fn bytes(hex: &str) -> Vec<u8> {
    hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

fn code(bytes: &[u8]) -> Code<'_> {
    Code::new(bytes, &Span::default(), &|_, _| 0)
}

/// The number and the cover of each site, with offsets from the start of `hex`.
fn sites(hex: &str) -> Vec<(Option<u32>, Option<Range<usize>>)> {
    let (bytes, start) = (bytes(&format!("{BEFORE} {hex}")), bytes(BEFORE).len());
    let found = code(&bytes).sites(|_| true).unwrap();
    found.iter().map(|site| (site.number(), site.cover(&bytes, 0).map(|it| it.start - start..it.end - start))).collect()
}

#[test]
fn a_jump_ends_at_the_site_if_it_can() {
    assert_eq!(sites("b8 01 00 00 00  0f 05  c3"), [(Some(1), Some(0..5))]);
    assert_eq!(sites("48 89 df  31 c0  0f 05  c3"), [(Some(0), Some(0..5))]);
    assert_eq!(sites("b8 03 00 00 00  48 89 c8  48 89 df  0f 05  c3"), [(None, Some(5..11))]);
}

#[test]
fn a_jump_never_covers_a_branchs_target_or_a_call() {
    // The site itself is a target, so its number is unknown too.
    assert_eq!(sites("74 05  b8 27 00 00 00  0f 05  48 89 c7  c3"), [(None, Some(7..12))]);
    assert_eq!(sites("e8 00 10 00 00  31 c0  0f 05  c3  90"), [(Some(0), Some(5..10))]);
    assert_eq!(sites("74 02  31 c0  0f 05  c3  0f 1f 00"), [(None, Some(4..10))]);
    assert_eq!(sites("31 c0  0f 05  e8 00 10 00 00"), [(Some(0), None)]);
    assert_eq!(sites("74 04  72 04  31 c0  0f 05  c3"), [(None, None)]);
}

#[test]
fn a_jump_from_afar_counts_too() {
    let far = format!("b8 27 00 00 00  0f 05  48 89 c7  c3 {} e9 {}", "90 ".repeat(1000), "0d fc ff ff");
    assert_eq!(sites(&far), [(None, Some(5..10))]);
}

#[test]
fn a_jump_does_not_start_in_the_padding_before_a_function() {
    assert_eq!(sites("0f 1f 00  31 c0  0f 05  c3"), [(Some(0), Some(3..8))]);
    assert_eq!(sites("0f 1f 80 00 00 00 00  31 c0  0f 05  c3"), [(Some(0), Some(7..12))]);
}

#[test]
fn a_jump_does_not_cover_a_case_that_the_one_before_runs_into() {
    const TABLE: i32 = 0x1000;
    let cases = "49 89 50 28  31 c0  0f 05  48 89 c7  c3";
    for (jump, width, base) in
        [("48 8d 15 f9 0f 00 00  48 63 04 ba  48 01 d0  ff e0", 4, TABLE), ("ff 24 fd 00 10 00 00", 8, 0)]
    {
        let (start, bytes) = (bytes(jump).len(), bytes(&format!("{jump} {cases}")));
        let table = |address: usize, buffer: &mut [u8]| {
            let entries = [start, start + 4].map(|target| (target as i64 - i64::from(base)).to_le_bytes());
            buffer[..2 * width].copy_from_slice(&[&entries[0][..width], &entries[1][..width]].concat());
            if address == TABLE as usize { 2 * width } else { 0 }
        };
        let found = Code::new(&bytes, &Span::default(), &table).sites(|_| true).unwrap();
        assert_eq!(found[0].cover(&bytes, 0), Some(start + 4..start + 11), "{jump}");
    }
}

#[test]
fn operands_and_tables_are_not_sites() {
    assert_eq!(sites("b8 0f 05 00 00  c3"), []);
    assert_eq!(sites("48 8d 05 0f 05 00 00  c3"), []);
    // A row of BLAKE2's permutation.
    assert_eq!(sites("0c 0b 01 0f 0e 0d 04 0a 01 07 06 03 09 02 08 0b 04 01 0f 05 0e 0d 04 0a"), []);
    let mut state = 1u64;
    let noise: Vec<_> = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    })
    .take(16 << 20)
    .collect();
    assert!(code(&noise).sites(|_| true).unwrap().is_empty());
}

#[test]
fn code_with_a_copy_of_tollfree_is_refused() {
    let own = std::env::current_exe().unwrap();
    let contents = std::fs::read(&own).unwrap();
    let refusals = spans(own.to_str().unwrap())
        .into_iter()
        .map(|(_, range)| Hooks::default().add(&code(&contents[range]), |_| true));
    assert!(refusals.into_iter().any(|outcome| outcome == Err(Refusal::Tollfree)));
}

/// The address of each span of a file's code, and where it lies in the file.
fn spans(path: &str) -> Vec<(usize, Range<usize>)> {
    let (file, mut spans) = (File::open(libc::AT_FDCWD, &CString::new(path).unwrap()).unwrap(), Vec::new());
    let elf = Elf::read(&file).unwrap();
    let mut add = |span: Span| spans.push((span.address, span.offset..span.offset + span.size));
    elf.for_each_segment(|segment| _ = is_code(&segment) && for_each_span(&file, &elf, &segment, &mut add)).unwrap();
    spans
}

#[test]
fn it_finds_what_objdump_does_in_each_libc_and_has_room_at_every_site() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let glibc = maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
    for path in [glibc, "/lib/ld-musl-x86_64.so.1"] {
        let Ok(contents) = std::fs::read(path) else { continue };
        let listing =
            Command::new("objdump").args(["--disassemble", "--no-show-raw-insn", path]).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        let address = |line: &str| usize::from_str_radix(line.trim().strip_suffix(":\tsyscall")?, 16).ok();
        let (expected, mut found) = (listing.lines().filter_map(address).collect::<BTreeSet<_>>(), BTreeSet::new());
        for (address, range) in spans(path) {
            let code = code(&contents[range]);
            found.extend(code.sites(|_| true).unwrap().iter().map(|site| address + site.at));
            assert_eq!(Hooks::default().add(&code, |_| true), Ok(()), "{path}");
        }
        assert!(expected.len() > 300 && found == expected, "{path}: {:x?}", &found ^ &expected);
    }
}
