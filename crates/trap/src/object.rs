//! The objects that the loader has mapped, and their dynamic symbols.
//!
//! `dlsym` will not do: a handle for libc comes only from `dlopen`, which allocates, and it gives neither a function's
//! size nor all its versions.

#![allow(unsafe_code)] // It reads the tables that the loader has mapped and already relies on.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::marker::PhantomData;
use core::{iter, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const STT_FUNC: u8 = 2;
const VERSYM_HIDDEN: u16 = 0x8000;

/// The program or a shared library.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    base: usize,
    path: &'a CStr,
    segments: &'a [Elf64_Phdr],
    symbols: Option<Symbols<'a>>,
}

/// The tables of an object that stays mapped during `'a`.
#[derive(Clone, Copy)]
struct Symbols<'a> {
    hash: *const u32,
    entries: *const Elf64_Sym,
    names: *const c_char,
    versions: Option<*const u16>,
    object: PhantomData<&'a ()>,
}

/// One version of an exported function.
#[derive(Clone, Copy, Debug)]
pub struct Function<'a> {
    /// The function's instructions, where they are mapped.
    pub code: &'a [u8],
    /// Whether newly linked programs get this version.
    pub is_default: bool,
}

impl<'a> Object<'a> {
    /// Offers each loaded object to `visit`, in the loader's order, until that returns something. No object can be
    /// unloaded meanwhile.
    pub fn find<T>(mut visit: impl FnMut(Object<'_>) -> Option<T>) -> Option<T> {
        type Step<'a> = &'a mut dyn FnMut(Object<'_>) -> bool;
        unsafe extern "C" fn callback(info: *mut dl_phdr_info, _: usize, step: *mut c_void) -> c_int {
            // SAFETY: the loader describes an object that stays mapped during this call, and `step` is the one below.
            unsafe { (*step.cast::<Step<'_>>())(Object::new(&*info)).into() }
        }
        let mut found = None;
        let mut step: Step<'_> = &mut |object| {
            found = visit(object);
            found.is_some()
        };
        // SAFETY: the callback uses `step` only until this returns.
        unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut step).cast()) };
        found
    }

    /// # Safety
    ///
    /// `info` must be the loader's, and the object must stay mapped for as long as the result lives.
    unsafe fn new(info: &dl_phdr_info) -> Self {
        // SAFETY: the caller answers for the program headers and the name.
        let (segments, path) = unsafe {
            let path = info.dlpi_name.as_ref().map_or(c"", |name| CStr::from_ptr(name));
            (slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()), path)
        };
        let mut object = Self { base: info.dlpi_addr as usize, path, segments, symbols: None };
        object.symbols = object.locate_symbols();
        object
    }

    fn locate_symbols(&self) -> Option<Symbols<'a>> {
        Some(Symbols {
            hash: self.table(DT_GNU_HASH)? as _,
            entries: self.table(DT_SYMTAB)? as _,
            names: self.table(DT_STRTAB)? as _,
            versions: self.table(DT_VERSYM).map(|address| address as _),
            object: PhantomData,
        })
    }

    /// The address that an entry of the dynamic section gives.
    fn table(&self, tag: usize) -> Option<usize> {
        let dynamic = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)?;
        let start = self.base.wrapping_add(dynamic.p_vaddr as usize) as *const [usize; 2];
        // SAFETY: the segment is mapped, and holds pairs of words.
        let entries = unsafe { slice::from_raw_parts(start, dynamic.p_memsz as usize / size_of::<[usize; 2]>()) };
        let [_, value] = *entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The loader adds the base to these entries, unless the section is read-only.
        [value, self.base.wrapping_add(value)].into_iter().find(|&address| self.contains(address))
    }

    /// What was added to the addresses in its file.
    pub fn base(&self) -> usize {
        self.base
    }

    /// Its program headers.
    pub fn segments(&self) -> &'a [Elf64_Phdr] {
        self.segments
    }

    /// The path that it was loaded from, which is empty for the program.
    pub fn path(&self) -> &'a CStr {
        self.path
    }

    /// Whether one of its segments holds this address.
    pub fn contains(&self, address: usize) -> bool {
        let mut loaded = self.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        loaded.any(|segment| (address.wrapping_sub(self.base) as u64).wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    /// Whether it has the note that holds a Go program's build id.
    pub fn is_go(&self) -> bool {
        self.segments.iter().filter(|segment| segment.p_type == libc::PT_NOTE).any(|notes| {
            let (start, size) = (self.base.wrapping_add(notes.p_vaddr as usize), notes.p_filesz as usize);
            // SAFETY: one of its segments holds those bytes.
            let words = || unsafe { slice::from_raw_parts(start as *const u8, size) }.windows(8);
            self.contains(start) && self.contains(start + size - 1) && words().any(|it| it == b"\x04\0\0\0Go\0\0")
        })
    }

    /// Whether it exports a function of this name.
    pub fn defines(&self, name: &CStr) -> bool {
        self.functions(name).next().is_some()
    }

    /// Whether the loader could find this name in it, as anything.
    pub fn may_define(&self, name: &CStr) -> bool {
        self.symbols.is_none_or(|symbols| symbols.candidates(name).next().is_some())
    }

    /// Each version of the function that it exports under this name. An object without a GNU hash table shows none.
    pub fn functions(&self, name: &CStr) -> impl Iterator<Item = Function<'_>> {
        self.symbols.into_iter().flat_map(move |symbols| {
            symbols.candidates(name).filter_map(move |index| {
                // SAFETY: the hash table gives indices of the symbol and version tables. A symbol gives the offset of
                // its name, and a function's symbol the extent of its code.
                unsafe {
                    let symbol = &*symbols.entries.add(index);
                    let matches = symbol.st_info & 0xf == STT_FUNC
                        && symbol.st_shndx != 0
                        && CStr::from_ptr(symbols.names.add(symbol.st_name as usize)) == name;
                    let start = self.base.wrapping_add(symbol.st_value as usize) as *const u8;
                    matches.then(|| Function {
                        code: slice::from_raw_parts(start, symbol.st_size as usize),
                        is_default: symbols.versions.is_none_or(|versions| *versions.add(index) & VERSYM_HIDDEN == 0),
                    })
                }
            })
        })
    }
}

impl Symbols<'_> {
    /// The indices of the symbols whose names hash as this one does.
    fn candidates(self, name: &CStr) -> impl Iterator<Item = usize> {
        let hash = name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: the table has four words of header, a Bloom filter of 64-bit words, the buckets and the chains. Each
        // index below is within one of those.
        let word = move |index: usize| unsafe { *self.hash.add(index) } as usize;
        let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
        let chained = move |index: usize| word(buckets + bucket_count + index - first_symbol);
        let start = (hash as usize).checked_rem(bucket_count).map(|bucket| word(buckets + bucket));
        // The low bit of a symbol's hash ends its chain.
        let chain = iter::successors(start.filter(|&index| index != 0), move |&index| {
            (chained(index) & 1 == 0).then_some(index + 1)
        });
        chain.filter(move |&index| chained(index) | 1 == hash as usize | 1)
    }
}
