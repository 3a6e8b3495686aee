//! A program's file, with any headers, as a start and `doctor` read it.
//!
//! Each run of code that is found must lie inside its segment, in memory and in the file.

#![no_main]

use std::ffi::CString;
use std::os::fd::AsRawFd;

use arbitrary::Arbitrary;
use tollfree_fuzz::{Number, memory_file};
use tollfree_raw::objects::{Calls, Found};
use tollfree_startup::elf::Elf;
use tollfree_startup::file::File;
use tollfree_startup::program::{HEAD, Target};
use tollfree_trap::layout::{self, Span};

/// The file starts with the header and these names. The rest of the image follows at `BODY`.
const NAMES: &str = "\0.text\0.gopclntab\0.data.rel.ro.gopclntab\0.go.buildinfo\0GLIBC_2.34\0libasan.so.8\0ld-musl\0";
const BODY: usize = 256;
const TAGS: [u64; 6] = [0, 1, 5, 10, 14, 0x6fff_fffb];

#[derive(Debug, Arbitrary)]
struct Image<'a> {
    is_movable: bool,
    /// The type, the flags, the offset, the address and the size.
    segments: Vec<(u8, u8, Number, Number, Number)>,
    /// The name, the flags, the address, the offset and the size.
    sections: Vec<(u8, u8, Number, Number, Number)>,
    /// Entries of the dynamic section, or the head of Go's table of functions.
    pairs: Vec<(Option<u8>, Number)>,
    flips: Vec<(u16, u8)>,
    code: &'a [u8],
}

impl Image<'_> {
    fn bytes(&self) -> Vec<u8> {
        let mut body = Vec::new();
        for &(tag, value) in &self.pairs {
            body.extend([tag.map_or(0xffff_fff1, |tag| TAGS[usize::from(tag) % TAGS.len()]), value.get()]);
        }
        let segments = BODY + 8 * body.len();
        for &(kind, flags, offset, address, size) in &self.segments {
            let first = u64::from(kind % 4) | u64::from(flags) << 32;
            body.extend([first, offset.get(), address.get(), 0, size.get(), size.get(), 0]);
        }
        let sections = BODY + 8 * body.len();
        body.extend([[0; 8], [0, 0, 0, 64, NAMES.len() as u64, 0, 0, 0]].as_flattened());
        let names: Vec<_> = NAMES.match_indices("\0.").map(|(place, _)| place as u64 + 1).collect();
        for &(name, flags, address, offset, size) in &self.sections {
            let name = names[usize::from(name) % names.len()];
            body.extend([name, flags.into(), address.get(), offset.get(), size.get(), 0, 0, 0]);
        }

        let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        bytes.extend([2 + u8::from(self.is_movable), 0, libc::EM_X86_64 as u8, 0, 1, 0, 0, 0]);
        bytes.extend([0, segments as u64, sections as u64].map(u64::to_le_bytes).as_flattened());
        let counts = [0, 0, 64, 56, self.segments.len(), 64, self.sections.len() + 2, 1];
        bytes.extend(counts.map(|count| (count as u16).to_le_bytes()).as_flattened());
        bytes.extend(NAMES.bytes());
        bytes.resize(BODY, 0);
        bytes.extend(body.into_iter().flat_map(u64::to_le_bytes).chain(self.code.iter().copied()));
        let length = bytes.len();
        self.flips.iter().for_each(|&(place, bits)| bytes[usize::from(place) % length] ^= bits);
        bytes
    }
}

libfuzzer_sys::fuzz_target!(|image: Image<'_>| {
    let contents = image.bytes();
    let memory = memory_file(&contents);
    let path = CString::new(format!("/proc/self/fd/{}", memory.as_raw_fd())).unwrap();
    let _ = Target::new(&path).format(&mut [0; HEAD]);
    let file = File::open(libc::AT_FDCWD, &path).unwrap();
    let Ok(elf) = Elf::read(&file) else { return };
    let _ = (elf.is_program(), elf.newest_glibc(), elf.starts_with_asan(), elf.mentions(b"GLIBC_"));

    let _ = elf.for_each_segment(|segment| {
        if !layout::is_code(&segment) {
            return;
        }
        layout::for_each_span(&file, &elf, &segment, |span| {
            let distance = span.address as u64 - segment.p_vaddr;
            assert!(u128::from(distance) + span.size as u128 <= segment.p_filesz.into(), "{span:?}");
            assert_eq!(span.offset as u128, u128::from(segment.p_offset) + u128::from(distance));
            assert!(span.go.start <= span.go.end && span.go.end <= span.size, "{span:?}");
        });
        let bytes = |span: &Span| contents.get(span.offset..)?.get(..span.size);
        let _ = Found::default().add(Some((&file, &elf)), &segment, Calls::All, bytes);
    });
});
