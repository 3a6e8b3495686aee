//! What lies behind an entry point: libc's function, and any other library that wraps it too.

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_sys::Errno;
use tollfree_sys::errno::finish;
use tollfree_trap::Object;

/// Only libc defines this name.
pub const IN_LIBC: &CStr = c"gnu_get_libc_version";
/// Before glibc 2.34 this name is libpthread's.
pub const IN_LIBPTHREAD: &CStr = c"__pthread_unwind_next";
/// Any beyond these are left to `dlsym`.
const MOST_NAMES: usize = 256;

// The functions that the front end itself calls.
pub static PPOLL: Next = Next::new("ppoll\0");
pub static SENDMSG: Next = Next::new("sendmsg\0");
pub static SET_CANCEL_TYPE: Next = Next::new("pthread_setcanceltype\0");

/// How the program's calls come to a wrapper.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// By its exported name.
    Exported,
    /// By a jump from libc's function.
    Patched,
    Both,
    /// By a jump from the version of libc's function that only old programs call.
    OlderVersion,
    /// By a jump that only fibers need. If one cannot be made, nor are the later ones, and nothing else changes.
    IfPossible,
}

/// A wrapper, and the function that it stands for.
pub struct EntryPoint {
    /// In Rust 1.88 a constant cannot hold a reference to a static that has atomics.
    next: *const Next,
    pub reach: Reach,
    /// Where libc's function is to jump, unless the wrapper is only exported.
    pub hook: *const (),
}

impl EntryPoint {
    pub const fn new(next: &'static Next, reach: Reach, hook: *const ()) -> Self {
        Self { next, reach, hook: if matches!(reach, Reach::Exported) { ptr::null() } else { hook } }
    }

    pub fn next(&self) -> &'static Next {
        // SAFETY: `new` took it from such a reference.
        unsafe { &*self.next }
    }
}

/// The functions behind one name. Each access is relaxed: all threads find the same address, and libc is patched
/// before there is a second one.
pub struct Next {
    name: &'static CStr,
    /// The version that the wrapper stands for, if libc also has a first one that differs.
    version: Option<&'static &'static CStr>,
    /// What the wrapper calls: the name's next definition or, once libc's is patched, its trampoline.
    address: AtomicPtr<c_void>,
    /// The wrapper of a library that was loaded between this one and a patched libc, if there is one.
    interposer: AtomicPtr<c_void>,
}

impl Next {
    /// The name must end in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a name ends in a NUL") };
        Self { name, version: None, address: AtomicPtr::new(null_mut()), interposer: AtomicPtr::new(null_mut()) }
    }

    pub const fn versioned(name: &'static str, version: &'static &'static CStr) -> Self {
        Self { version: Some(version), ..Self::new(name) }
    }

    pub fn name(&self) -> &'static CStr {
        self.name
    }

    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() { self.look_up() } else { address }
    }

    #[inline(always)]
    pub fn interposer(&self) -> *mut c_void {
        self.interposer.load(Relaxed)
    }

    /// Notes that libc's function is about to jump to the wrapper.
    ///
    /// # Safety
    ///
    /// Each address must be that of a function of the same type, or `interposer` zero.
    pub unsafe fn set_patched(&self, trampoline: usize, interposer: usize) {
        self.address.store(trampoline as *mut c_void, Relaxed);
        self.interposer.store(interposer as *mut c_void, Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self) -> *mut c_void {
        // Before glibc 2.34 `dlsym` may allocate, and the allocator may take a lock through this very wrapper.
        let found = self.find_in_tables().inspect(|&address| self.address.store(address, Relaxed));
        found.unwrap_or_else(|| self.ask_loader())
    }

    /// The next definition, if it is a plain function in an object that cannot be unloaded.
    fn find_in_tables(&self) -> Option<*mut c_void> {
        let (mut is_behind, mut is_past_libc) = (false, false);
        Object::find(|object| {
            if is_behind && object.may_define(self.name) {
                let found = object.functions(self.name).find(|it| it.is_default);
                let found = found.filter(|_| !is_past_libc || object.defines(IN_LIBPTHREAD));
                return Some(found.map(|found| found.code.as_ptr().cast_mut().cast()));
            }
            is_behind |= object.contains(is_own as *const () as usize);
            is_past_libc |= object.defines(IN_LIBC);
            None
        })?
    }

    fn ask_loader(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            finish(Err(Errno::NOSYS))
        }
        // SAFETY: the name ends in a NUL.
        let find = |from| Some(unsafe { libc::dlsym(from, self.name.as_ptr()) }).filter(|found| !found.is_null());
        // Behind another library this one follows libc. Only its own runtime calls the wrappers then.
        let earlier = || find(libc::RTLD_DEFAULT).filter(|&found| !is_own(found));
        let address = find(libc::RTLD_NEXT).or_else(earlier).unwrap_or(missing as *mut c_void);
        // SAFETY: both names end in a NUL.
        let of = |version: &CStr| unsafe { libc::dlvsym(libc::RTLD_NEXT, self.name.as_ptr(), version.as_ptr()) };
        // Before glibc 2.36, `RTLD_NEXT` finds the first version. `dlvsym` alone would skip another library's wrapper.
        let address = self.version.filter(|_| address == of(c"GLIBC_2.2.5")).map_or(address, |version| of(version));
        self.address.store(address, Relaxed);
        address
    }
}

/// Looks all these names up. Most are libc's alone, and its table gives those in a fraction of the time that `dlsym` takes.
pub fn look_up_all(names: impl Iterator<Item = &'static Next> + Clone) {
    let (mut is_behind, mut is_contested) = (false, [false; MOST_NAMES]);
    Object::find(|object| {
        let is_libc = object.defines(IN_LIBC);
        for (next, is_contested) in names.clone().zip(&mut is_contested).filter(|_| is_behind) {
            if !is_libc {
                *is_contested = *is_contested || object.may_define(next.name());
            } else if !*is_contested && let Some(found) = object.functions(next.name()).find(|it| it.is_default) {
                next.address.store(found.code.as_ptr().cast_mut().cast(), Relaxed);
            }
        }
        is_behind |= object.contains(is_own as *const () as usize);
        is_libc.then_some(())
    });
    names.filter(|next| next.address.load(Relaxed).is_null()).for_each(|next| _ = next.ask_loader());
}

/// Whether this is the address of some of the library's own code.
fn is_own(address: *mut c_void) -> bool {
    unsafe extern "C" {
        // The linker defines both, for this file alone.
        static __ehdr_start: u8;
        static __init_array_start: u8;
    }
    (&raw const __ehdr_start..&raw const __init_array_start).contains(&address.cast_const().cast())
}
