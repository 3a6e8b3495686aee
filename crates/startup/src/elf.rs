//! The few facts about an ELF file that decide how tollfree enters it. A damaged file gives `NOEXEC`.

#![allow(unsafe_code)] // It declares ELF's structures plain.

use core::ffi::CStr;
use core::ops::Range;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr};
use rustix::io::{Errno, Result};

use crate::arch::ELF_MACHINE;
use crate::file::{self, File, Plain};

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;
const DT_SONAME: u64 = 14;
const DT_FLAGS_1: u64 = 0x6fff_fffb;
const DF_1_PIE: u64 = 1 << 27;

/// Upper bound on the bytes of a table that are read, so that a damaged size cannot hold up an `exec`.
const LARGEST_TABLE: u64 = 8 << 20;

// SAFETY: ELF's structures are integers with no padding.
unsafe impl Plain for Elf64_Ehdr {}
// SAFETY: as above.
unsafe impl Plain for Elf64_Phdr {}
// SAFETY: as above.
unsafe impl Plain for Elf64_Shdr {}
// SAFETY: as above. This is an entry of the dynamic section: a tag and a value.
unsafe impl Plain for [u64; 2] {}
// SAFETY: as above.
unsafe impl Plain for [u32; 2] {}

/// A 64-bit file for this machine.
pub struct Elf<'a> {
    file: &'a File,
    header: Elf64_Ehdr,
    interpreter: Option<u64>,
    dynamic: Range<u64>,
}

/// What the dynamic section says. Names are offsets in the string table.
#[derive(Default)]
struct Dynamic {
    strings_address: u64,
    strings_size: u64,
    first_needed: Option<u64>,
    has_soname: bool,
    is_pie: bool,
}

impl<'a> Elf<'a> {
    /// Reads the program headers of a file that starts with `head`. A file of another class or machine gives `None`.
    pub fn new(file: &'a File, head: &[u8]) -> Result<Option<Self>> {
        let is_native = |header: &Elf64_Ehdr| {
            header.e_ident.starts_with(b"\x7fELF")
                && header.e_ident[libc::EI_CLASS] == libc::ELFCLASS64
                && header.e_machine == ELF_MACHINE
        };
        let Some(header) = file::parse(head).filter(is_native) else { return Ok(None) };
        // The kernel refuses these too.
        let is_executable = matches!(header.e_type, libc::ET_EXEC | libc::ET_DYN);
        let table_size = usize::from(header.e_phnum) * size_of::<Elf64_Phdr>();
        if !is_executable
            || usize::from(header.e_phentsize) != size_of::<Elf64_Phdr>()
            || !(1..=4096).contains(&table_size)
        {
            return Err(Errno::NOEXEC);
        }
        let (mut interpreter, mut dynamic) = (None, 0..0);
        file.for_each(program_headers(&header), |segment: Elf64_Phdr| match segment.p_type {
            libc::PT_INTERP => interpreter = interpreter.or(Some(segment.p_offset)),
            libc::PT_DYNAMIC => dynamic = table(segment.p_offset, segment.p_filesz),
            _ => {}
        })?;
        Ok(Some(Self { file, header, interpreter, dynamic }))
    }

    /// The path of its loader, unless it has none.
    pub fn interpreter<'b>(&self, buffer: &'b mut [u8]) -> Result<Option<&'b CStr>> {
        self.interpreter.map(|offset| self.file.string(offset, buffer)).transpose()
    }

    /// Whether it is a shared library, as a loader is and a static position-independent program is not.
    pub fn has_soname(&self) -> Result<bool> {
        Ok(self.dynamic()?.has_soname)
    }

    /// Reads the program headers of a file. One of another class or machine gives `NOEXEC`.
    pub fn read(file: &'a File) -> Result<Self> {
        Self::new(file, file.read(0, &mut [0; size_of::<Elf64_Ehdr>()])?)?.ok_or(Errno::NOEXEC)
    }

    /// Its header.
    pub fn header(&self) -> &Elf64_Ehdr {
        &self.header
    }

    /// Shows `visit` each program header.
    pub fn for_each_segment(&self, visit: impl FnMut(Elf64_Phdr)) -> Result<()> {
        self.file.for_each(program_headers(&self.header), visit)
    }

    /// Reads what will be at an address, and returns how many bytes the file has there.
    pub fn read_address(&self, address: u64, buffer: &mut [u8]) -> usize {
        let found = self.file_part(address, buffer.len() as u64);
        found.and_then(|part| self.file.read(part.start, buffer)).map_or(0, <[u8]>::len)
    }

    /// Shows `visit` each section header.
    pub fn for_each_section(&self, visit: impl FnMut(Elf64_Shdr)) -> Result<()> {
        let size = u64::from(self.header.e_shnum) * size_of::<Elf64_Shdr>() as u64;
        self.file.for_each(table(self.header.e_shoff, size), visit)
    }

    /// The section of this name. The kernel ignores section headers, so damage there is no error.
    pub fn section(&self, name: &CStr) -> Option<Elf64_Shdr> {
        let (index, name) = (u64::from(self.header.e_shstrndx), name.to_bytes_with_nul());
        let header = self.header.e_shoff.saturating_add(index * size_of::<Elf64_Shdr>() as u64);
        let names: Elf64_Shdr = self.file.value(header).ok().filter(|_| index != 0)?;
        let end = self.file.find(table(names.sh_offset, names.sh_size), name).ok()??;
        let (start, mut found) = (end - name.len() as u64 - names.sh_offset, None);
        let keep = |section: Elf64_Shdr| found = found.or(Some(section).filter(|it| u64::from(it.sh_name) == start));
        self.for_each_section(keep).ok().and(found)
    }

    /// Whether it is a program, and neither a library nor a loader.
    pub fn is_program(&self) -> bool {
        let is_movable_program =
            |dynamic: Dynamic| dynamic.is_pie || (self.interpreter.is_some() && !dynamic.has_soname);
        self.header.e_type == libc::ET_EXEC || self.dynamic().is_ok_and(is_movable_program)
    }

    /// Whether Go's linker made it.
    pub fn is_go(&self) -> bool {
        [c".go.buildinfo", c".gopclntab"].into_iter().any(|name| self.section(name).is_some())
    }

    /// Whether this short text is among the names of its dynamic symbols and libraries.
    pub fn mentions(&self, text: &[u8]) -> bool {
        let strings = self.dynamic().and_then(|dynamic| self.strings(&dynamic));
        matches!(strings.and_then(|strings| self.file.find(strings, text)), Ok(Some(_)))
    }

    /// Whether the first library that it needs is AddressSanitizer's.
    pub fn starts_with_asan(&self) -> Result<bool> {
        let dynamic = self.dynamic()?;
        let Some(name) = dynamic.first_needed else { return Ok(false) };
        let (offset, mut buffer) = (self.strings(&dynamic)?.start.saturating_add(name), [0; 16]);
        let name = self.file.read(offset, &mut buffer)?;
        Ok(name.starts_with(b"libasan.so") || name.starts_with(b"libclang_rt.asan"))
    }

    /// The greatest N among the symbol versions `GLIBC_2.N` that it names.
    pub fn newest_glibc(&self) -> Result<u32> {
        let (mut strings, mut newest) = (self.strings(&self.dynamic()?)?, 0);
        while let Some(offset) = self.file.find(strings.clone(), b"\0GLIBC_")? {
            let mut buffer = [0; 32];
            let version = match self.file.string(offset, &mut buffer)?.to_bytes() {
                b"ABI_DT_RELR" => Some(36),
                name => minor_version(name),
            };
            // A version with no number cannot be compared, so no other glibc is known to have it.
            newest = newest.max(version.unwrap_or(u32::MAX));
            strings.start = offset;
        }
        Ok(newest)
    }

    fn dynamic(&self) -> Result<Dynamic> {
        let (mut found, mut has_ended) = (Dynamic::default(), false);
        self.file.for_each(self.dynamic.clone(), |[tag, value]: [u64; 2]| match tag {
            _ if has_ended => {}
            DT_NULL => has_ended = true,
            DT_NEEDED => found.first_needed = found.first_needed.or(Some(value)),
            DT_STRTAB => found.strings_address = value,
            DT_STRSZ => found.strings_size = value,
            DT_SONAME => found.has_soname = true,
            DT_FLAGS_1 => found.is_pie = value & DF_1_PIE != 0,
            _ => {}
        })?;
        Ok(found)
    }

    /// Where the dynamic string table lies in the file.
    fn strings(&self, dynamic: &Dynamic) -> Result<Range<u64>> {
        self.file_part(dynamic.strings_address, dynamic.strings_size)
    }

    fn file_part(&self, address: u64, size: u64) -> Result<Range<u64>> {
        let mut found = None;
        self.for_each_segment(|segment| {
            let distance = address.wrapping_sub(segment.p_vaddr);
            if segment.p_type == libc::PT_LOAD && distance < segment.p_filesz {
                found = Some(table(segment.p_offset.saturating_add(distance), size));
            }
        })?;
        found.ok_or(Errno::NOEXEC)
    }
}

/// The N of a text that starts with `2.N`.
pub(crate) fn minor_version(text: &[u8]) -> Option<u32> {
    let digits = text.strip_prefix(b"2.")?.split(|byte| !byte.is_ascii_digit()).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn program_headers(header: &Elf64_Ehdr) -> Range<u64> {
    table(header.e_phoff, u64::from(header.e_phnum) * size_of::<Elf64_Phdr>() as u64)
}

fn table(offset: u64, size: u64) -> Range<u64> {
    offset..offset.saturating_add(size.min(LARGEST_TABLE))
}
