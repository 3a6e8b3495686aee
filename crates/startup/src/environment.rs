//! The environment that a child gets in place of the one that its parent chose.
//!
//! Usually the two are the same array. Otherwise the child gets a copy of the array with a few strings replaced, and the
//! caller's own is never written.

#![allow(unsafe_code)] // An environment is an array of C strings.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::program::Linkage;
use crate::{library, preload};

/// An array of `NAME=VALUE` strings that ends in a null pointer, as `execve` takes it.
pub type List = *const *const c_char;

/// AddressSanitizer's option to let another library be loaded ahead of its runtime. The check guards against a library
/// that takes over `malloc`, which ours does not.
pub const ASAN_OPTION: &CStr = c"verify_asan_link_order=0";
const ASAN_VARIABLE: &str = "ASAN_OPTIONS";

/// A copy of up to this many words is made on the stack. A crash handler may have only 8 KiB, with its signal's frame.
const WORDS_ON_STACK: usize = 96;

/// How a child's environment differs from the one that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Take the library out of `LD_PRELOAD`, and drop the variable if that empties it.
    LeaveOut,
    /// Add [`ASAN_OPTION`] to `ASAN_OPTIONS`.
    AllowAsan,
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

    /// What must change for the child to start, if anything. `linkage` looks at the child's file, and is called only if
    /// the library is in `LD_PRELOAD`.
    pub fn edit_for(self, linkage: impl FnOnce() -> Result<Linkage>) -> Option<Edit> {
        let mut ours = self.values(preload::VARIABLE).flat_map(preload::entries).filter(|it| preload::is_ours(it));
        let first = ours.next()?;
        match linkage() {
            // The `exec` will fail, as it does for each wrong guess of a search through `PATH`.
            Err(Errno::NOENT) => None,
            Ok(Linkage::Dynamic { loader, asan })
                if [first].into_iter().chain(ours).all(|it| library::fits(it, loader)) =>
            {
                let is_allowed = || self.get(ASAN_VARIABLE).is_some_and(|it| it.ends_with(ASAN_OPTION.to_bytes()));
                (asan && !is_allowed()).then_some(Edit::AllowAsan)
            }
            // A static or Go program would start, but would pass the variable on to children that nobody has looked at.
            _ => Some(Edit::LeaveOut),
        }
    }

    /// Calls `start` with an edited copy. A copy that is too large for the stack is mapped, and is noted in `leftover`
    /// for as long as `start` runs. The only error is that there is no memory for it.
    #[inline(never)]
    pub fn with_edit<T>(self, edit: Edit, leftover: &Leftover, start: impl FnOnce(List) -> T) -> Result<T> {
        let name = if edit == Edit::LeaveOut { preload::VARIABLE } else { ASAN_VARIABLE };
        // Each variable of that name is rewritten, or one is added. None grows by more than the option and a colon.
        let longest = |value: &[u8]| name.len() + value.len() + ASAN_OPTION.count_bytes() + "=:\0".len();
        let text = self.values(name).chain([&b""[..]]).map(longest).sum::<usize>();
        let words = self.0.len() + 2 + text.div_ceil(size_of::<usize>());
        if words <= WORDS_ON_STACK {
            return Ok(start(self.copy(edit, name, &mut [ptr::null(); WORDS_ON_STACK])));
        }
        let (size, access) = (words * size_of::<usize>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address. The mapping is this call's alone, and zeros are null pointers.
        let space = unsafe {
            slice::from_raw_parts_mut(
                mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE)?.cast(),
                words,
            )
        };
        let list = self.copy(edit, name, space);
        leftover.release();
        leftover.0.set((list as usize, size));
        let result = start(list);
        leftover.release();
        Ok(result)
    }

    /// Writes the array at the front of `space`, which holds null pointers, and the new strings behind it.
    fn copy(self, edit: Edit, name: &str, space: &mut [*const c_char]) -> List {
        let (array, rest) = (space.as_mut_ptr(), self.0.len() + 2);
        let size = size_of_val(&space[rest..]);
        // SAFETY: the two parts of `space` are disjoint, and the second is initialised, so it can be taken for bytes.
        let (slots, text) = unsafe {
            (slice::from_raw_parts_mut(array, rest), slice::from_raw_parts_mut(array.add(rest).cast(), size))
        };
        let mut strings = Strings(text);
        let added = (edit == Edit::AllowAsan && self.get(name).is_none()).then(|| strings.with_option(b""));
        let kept = self.variables(name).filter_map(|(variable, value)| match (value, edit) {
            (None, _) => Some(variable),
            (Some(list), Edit::LeaveOut) => strings.without_library(list),
            (Some(options), Edit::AllowAsan) => Some(strings.with_option(options)),
        });
        slots.iter_mut().zip(kept.chain(added)).for_each(|(slot, variable)| *slot = variable);
        array.cast_const()
    }

    fn values(self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.variables(name).filter_map(|(_, value)| value)
    }

    /// Each string, with its value if the string sets `name`.
    fn variables(self, name: &str) -> impl Iterator<Item = (*const c_char, Option<&'a [u8]>)> {
        // SAFETY: `new`'s caller answers for the strings. A NUL matches nothing, so the comparison stops at the end.
        self.0.iter().map(move |&variable| unsafe {
            let mut prefix = name.bytes().chain([b'=']).enumerate();
            let matches = prefix.all(|(index, byte)| byte != 0 && *variable.add(index).cast::<u8>() == byte);
            (variable, matches.then(|| CStr::from_ptr(variable.add(name.len() + 1)).to_bytes()))
        })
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
    fn without_library(&mut self, list: &[u8]) -> Option<*const c_char> {
        let mut others = preload::entries(list).filter(|entry| !preload::is_ours(entry)).peekable();
        others.peek().is_some().then(|| self.add(preload::VARIABLE, others))
    }

    fn with_option(&mut self, options: &[u8]) -> *const c_char {
        self.add(ASAN_VARIABLE, [options, ASAN_OPTION.to_bytes()].into_iter().filter(|part| !part.is_empty()))
    }

    /// Adds a variable whose value is these parts, with colons between them.
    fn add<'b>(&mut self, name: &'b str, parts: impl Iterator<Item = &'b [u8]>) -> *const c_char {
        let separators = [&b"="[..]].into_iter().chain(std::iter::repeat(&b":"[..]));
        let value = separators.zip(parts).flat_map(|(separator, part)| [separator, part]).flatten();
        let length = self.0.iter_mut().zip(name.as_bytes().iter().chain(value)).map(|(to, from)| *to = *from).count();
        let (string, rest) = std::mem::take(&mut self.0).split_at_mut(length + 1);
        self.0 = rest;
        string.as_ptr().cast()
    }
}

/// The address and size of a mapped copy. All zeros is none.
///
/// A child of `vfork` maps it in its parent's memory, and a successful `exec` leaves it there. The two share their
/// thread's storage, so the parent finds it in this cell.
#[derive(Default)]
pub struct Leftover(Cell<(usize, usize)>);

impl Leftover {
    /// Unmaps the copy, if there is one.
    pub fn release(&self) {
        let (address, size) = self.0.take();
        if size != 0 {
            // SAFETY: `with_edit` mapped it, and kept no reference to it. Only the kernel reads it, during an `exec`.
            let _ = unsafe { mm::munmap(address as *mut _, size) };
        }
    }
}
