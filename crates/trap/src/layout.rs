//! Where a file's instructions are.
//!
//! An executable segment may hold constants too, and those may be another program. So the section headers decide.

use core::ops::Range;

use libc::{Elf64_Phdr, Elf64_Shdr};
use tollfree_startup::elf::Elf;
use tollfree_startup::file::File;

const SHF_EXECINSTR: u64 = 4;

/// A run of executable sections.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// Where it starts, before the loader's base is added.
    pub address: usize,
    /// Where it lies in the file.
    pub offset: usize,
    /// Its size.
    pub size: usize,
    /// The part that is known to be Go's, counted from its start.
    pub go: Range<usize>,
}

impl Span {
    /// All of a segment, for a file whose sections cannot be read. Returns `None` if it may hold more than code.
    pub fn of_segment(segment: &Elf64_Phdr) -> Option<Self> {
        let (address, offset, size) = (segment.p_vaddr as usize, segment.p_offset as usize, segment.p_filesz as usize);
        (offset != 0).then_some(Self { address, offset, size, go: 0..0 })
    }
}

/// Whether a segment is mapped as code.
pub fn is_code(segment: &Elf64_Phdr) -> bool {
    segment.p_type == libc::PT_LOAD && segment.p_flags & (libc::PF_R | libc::PF_X) == libc::PF_R | libc::PF_X
}

/// Shows `visit` each span in a segment. Returns whether there was any.
pub fn for_each_span(file: &File, elf: &Elf<'_>, segment: &Elf64_Phdr, mut visit: impl FnMut(Span)) -> bool {
    let (go, mut run, mut is_any) = (go_text(file, elf).unwrap_or_default(), None::<Range<u64>>, false);
    let mut end_run = |run: Option<Range<u64>>| {
        if let Some(Range { start, end }) = run {
            let go = if start <= go.start && go.end <= end { go.start - start..go.end - start } else { 0..0 };
            let [address, offset, size] =
                [start, start - segment.p_vaddr + segment.p_offset, end - start].map(|it| it as usize);
            visit(Span { address, offset, size, go: go.start as usize..go.end as usize });
            is_any = true;
        }
    };
    let _ = elf.for_each_section(|section| {
        let (start, end) = (section.sh_addr, section.sh_addr.saturating_add(section.sh_size));
        let is_inside =
            segment.p_vaddr <= start && end - segment.p_vaddr <= segment.p_filesz.min(u64::MAX - segment.p_offset);
        let is_code = is_inside && section.sh_flags & SHF_EXECINSTR != 0;
        match &mut run {
            Some(run) if is_code && run.end <= start => run.end = end,
            _ => end_run(core::mem::replace(&mut run, is_code.then_some(start..end))),
        }
    });
    end_run(run);
    is_any
}

/// Addresses that hold only Go's functions. Its table of functions gives their extent, and C code may lie on either side.
fn go_text(file: &File, elf: &Elf<'_>) -> Option<Range<u64>> {
    let table = elf.section(c".gopclntab").or_else(|| elf.section(c".data.rel.ro.gopclntab"))?.sh_offset;
    // The layouts since Go 1.18.
    let [magic, count]: [u64; 2] = file.value(table).ok()?;
    matches!(magic as u32, 0xffff_fff0 | 0xffff_fff1).then_some(())?;
    let [functions, _]: [u64; 2] = file.value(table.checked_add(64)?).ok()?;
    let [size, _]: [u32; 2] = file.value(table.checked_add(functions)?.checked_add(count.checked_mul(8)?)?).ok()?;
    let Elf64_Shdr { sh_addr, sh_size, .. } = elf.section(c".text")?;
    let foreign = sh_size.checked_sub(size.into())?;
    Some(sh_addr.checked_add(foreign)?..sh_addr.checked_add(size.into())?).filter(|range| !range.is_empty())
}
