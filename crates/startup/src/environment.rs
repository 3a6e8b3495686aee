//! The environment that a child gets in place of the one that its parent chose.
//!
//! Usually the two are the same array. Otherwise the child gets a copy of the array with a few strings replaced, and the
//! caller's own is never written.

#![allow(unsafe_code)] // An environment is an array of C strings.

use core::ffi::{CStr, c_char};
use core::{ptr, slice};

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::leftover::Leftover;
use crate::preload;

/// An array of `NAME=VALUE` strings that ends in a null pointer, as `execve` takes it.
pub type List = *const *const c_char;

/// AddressSanitizer's option to let another library be loaded ahead of its runtime. The check guards against a library
/// that takes over `malloc`, which ours does not.
pub const ASAN_OPTION: &CStr = c"verify_asan_link_order=0";
const ASAN_VARIABLE: &str = "ASAN_OPTIONS";

/// A copy of up to this many words is made on the stack. A crash handler may have only 8 KiB, with its signal's frame.
const WORDS_ON_STACK: usize = 96;
/// A copy has room for two more variables, and for the null pointer.
const ADDED: usize = 3;

/// The variable that names the library while `LD_PRELOAD` cannot, because a loader would stop at it.
pub const LIBRARY_VARIABLE: &str = "TOLLFREE_LIBRARY";

/// Where a child's environment names the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In `LD_PRELOAD`.
    Preload {
        /// Whether `ASAN_OPTIONS` needs [`ASAN_OPTION`] too.
        asan: bool,
    },
    /// In [`LIBRARY_VARIABLE`], for the image to find.
    Variable,
    /// Nowhere. A variable that this empties is dropped.
    Nowhere,
}

/// An environment that is about to be given to a child.
#[derive(Clone, Copy)]
pub struct Environment<'a>(&'a [*const c_char]);

impl<'a> Environment<'a> {
    /// Borrows a list. To Linux, a null pointer is an empty one.
    ///
    /// # Safety
    ///
    /// The array and its strings must be valid, and must not change during `'a`.
    pub unsafe fn new(list: List) -> Self {
        if list.is_null() {
            return Self(&[]);
        }
        // SAFETY: the caller answers for every element up to the null pointer.
        Self(unsafe { slice::from_raw_parts(list, (0..).take_while(|&index| !(*list.add(index)).is_null()).count()) })
    }

    /// The first value of a variable, which is the one that `getenv` gives.
    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.values(name).next()
    }

    /// The entries of `LD_PRELOAD` that name some build of the library.
    pub fn preloaded(self) -> impl Iterator<Item = &'a [u8]> {
        self.values(preload::VARIABLE).flat_map(preload::entries).filter(|entry| preload::is_ours(entry))
    }

    /// The library that it names, in either place.
    pub fn library(self) -> Option<&'a [u8]> {
        self.preloaded().next().or_else(|| self.get(LIBRARY_VARIABLE).filter(|path| !path.is_empty()))
    }

    /// Calls `start` with `list`, which this borrows, or with a copy that names the library in the given place.
    pub fn with_library<T>(
        self,
        list: List,
        place: Place,
        leftover: &Leftover,
        start: impl FnOnce(List) -> T,
    ) -> Result<T> {
        let (is_preloaded, has_variable) = (self.preloaded().next().is_some(), self.get(LIBRARY_VARIABLE).is_some());
        let is_allowed = || self.get(ASAN_VARIABLE).is_some_and(|it| it.ends_with(ASAN_OPTION.to_bytes()));
        let place =
            if let Place::Preload { asan } = place { Place::Preload { asan: asan && !is_allowed() } } else { place };
        let is_so = match place {
            Place::Preload { asan } => is_preloaded && !has_variable && !asan,
            Place::Variable => !is_preloaded,
            Place::Nowhere => !is_preloaded && !has_variable,
        };
        if is_so { Ok(start(list)) } else { self.with_copy(place, leftover, start) }
    }

    /// A copy that is too large for the stack is mapped, and is noted in `leftover` for as long as `start` runs. The only
    /// error is that there is no memory for it.
    #[inline(never)]
    fn with_copy<T>(self, place: Place, leftover: &Leftover, start: impl FnOnce(List) -> T) -> Result<T> {
        // Each variable of these names may be rewritten, and one added. None grows by more than a colon and that.
        let growth = |name| match name {
            ASAN_VARIABLE => usize::from(place == Place::Preload { asan: true }) * ASAN_OPTION.count_bytes(),
            _ => self.library().map_or(0, <[u8]>::len),
        };
        let room = |name| {
            let longest = |value: &[u8]| LIBRARY_VARIABLE.len() + value.len() + growth(name) + "=:\0".len();
            self.values(name).chain([&b""[..]]).map(longest).sum::<usize>()
        };
        let text = room(preload::VARIABLE) + room(ASAN_VARIABLE);
        let words = self.0.len() + ADDED + text.div_ceil(size_of::<usize>());
        if words <= WORDS_ON_STACK {
            return Ok(start(self.copy(place, &mut [ptr::null(); WORDS_ON_STACK])));
        }
        let (size, access) = (words * size_of::<usize>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address. The mapping is this call's alone, and zeros are null pointers.
        let space = unsafe {
            slice::from_raw_parts_mut(
                mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE)?.cast(),
                words,
            )
        };
        let list = self.copy(place, space);
        // SAFETY: it was mapped above. Only the kernel reads it, during an `exec`.
        Ok(unsafe { leftover.with_mapping(list.addr(), size, || start(list)) })
    }

    /// Writes the array at the front of `space`, which holds null pointers, and the new strings behind it.
    fn copy(self, place: Place, space: &mut [*const c_char]) -> List {
        let (array, rest) = (space.as_mut_ptr(), self.0.len() + ADDED);
        let size = size_of_val(&space[rest..]);
        // SAFETY: the two parts of `space` are disjoint, and the second is initialised, so it can be taken for bytes.
        let (slots, text) = unsafe {
            (slice::from_raw_parts_mut(array, rest), slice::from_raw_parts_mut(array.add(rest).cast(), size))
        };
        let (mut strings, mut slots) = (Strings(text), slots.iter_mut());
        let mut keep =
            |variable: Option<*const c_char>| _ = variable.and_then(|it| slots.next().map(|slot| *slot = it));
        let (library, asan) = (self.library().unwrap_or_default(), place == Place::Preload { asan: true });
        let preloaded = matches!(place, Place::Preload { .. }).then_some(library);
        let names = [preload::VARIABLE, ASAN_VARIABLE, LIBRARY_VARIABLE];
        for &variable in self.0 {
            // SAFETY: `new`'s caller answers for the strings.
            keep(match names.map(|name| unsafe { value_of(variable, name) }) {
                [Some(list), ..] => strings.preload(list, preloaded),
                [_, Some(options), _] if asan => Some(strings.with_option(options)),
                [.., Some(_)] => None,
                _ => Some(variable),
            });
        }
        keep(self.get(preload::VARIABLE).is_none().then(|| strings.preload(b"", preloaded)).flatten());
        keep((asan && self.get(ASAN_VARIABLE).is_none()).then(|| strings.with_option(b"")));
        keep((place == Place::Variable).then(|| strings.add(LIBRARY_VARIABLE, [library].into_iter())));
        array.cast_const()
    }

    fn values(self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        // SAFETY: `new`'s caller answers for the strings.
        self.0.iter().filter_map(move |&variable| unsafe { value_of(variable, name) })
    }
}

/// A string's value, if it sets `name`.
///
/// # Safety
///
/// The string must be valid, and must not change during `'a`.
unsafe fn value_of<'a>(variable: *const c_char, name: &str) -> Option<&'a [u8]> {
    // SAFETY: the caller answers for it. A NUL matches nothing, so the comparison stops at the end.
    unsafe {
        let mut prefix = name.bytes().chain([b'=']).enumerate();
        let matches = prefix.all(|(index, byte)| byte != 0 && *variable.add(index).cast::<u8>() == byte);
        matches.then(|| CStr::from_ptr(variable.add(name.len() + 1)).to_bytes())
    }
}

#[test]
fn a_name_with_a_nul_does_not_match_past_the_end_of_a_string() {
    let adjacent_strings = b"A\0B=1\0";
    let list = [adjacent_strings.as_ptr().cast(), c"C=2".as_ptr(), ptr::null()];
    // SAFETY: the list ends in a null pointer, and its strings are constants.
    let environment = unsafe { Environment::new(list.as_ptr()) };
    assert_eq!([environment.get("A\0B"), environment.get("C")], [None, Some(&b"2"[..])]);
}

/// Zeroed room for the new strings.
struct Strings<'a>(&'a mut [u8]);

impl Strings<'_> {
    /// The list with `library` last, in the place of any build of ours, unless that leaves it empty.
    fn preload(&mut self, list: &[u8], library: Option<&[u8]>) -> Option<*const c_char> {
        let mut entries = preload::entries(list).filter(|entry| !preload::is_ours(entry)).chain(library).peekable();
        entries.peek().is_some().then(|| self.add(preload::VARIABLE, entries))
    }

    fn with_option(&mut self, options: &[u8]) -> *const c_char {
        self.add(ASAN_VARIABLE, [options, ASAN_OPTION.to_bytes()].into_iter().filter(|part| !part.is_empty()))
    }

    /// Adds a variable whose value is these parts, with colons between them.
    fn add<'b>(&mut self, name: &'b str, parts: impl Iterator<Item = &'b [u8]>) -> *const c_char {
        let separators = [&b"="[..]].into_iter().chain(core::iter::repeat(&b":"[..]));
        let value = separators.zip(parts).flat_map(|(separator, part)| [separator, part]).flatten();
        let length = self.0.iter_mut().zip(name.as_bytes().iter().chain(value)).map(|(to, from)| *to = *from).count();
        let (string, rest) = core::mem::take(&mut self.0).split_at_mut(length + 1);
        self.0 = rest;
        string.as_ptr().cast()
    }
}
