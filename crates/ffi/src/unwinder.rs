//! What it takes to carry a private copy of GCC's unwinder.
//!
//! If the library needed `libgcc_s.so.1`, the loader would bring the system's into every process, ahead of a newer one
//! that a plugin has beside it. So `build.rs` links `libgcc_eh.a`, and routes two of its names through here.
//!
//! glibc's cancellation and C++ exceptions still use `libgcc_s`, and pass its context to our personality routine. The
//! two copies agree on that structure, whose layout GCC keeps fixed for this purpose.

use std::ffi::{c_int, c_void};
use std::slice;

const URC_END_OF_STACK: c_int = 5;

unsafe extern "C" {
    fn __real__Unwind_SetGR(context: *mut c_void, register: c_int, value: usize);
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, argument: *mut c_void) -> c_int;
}

// Like the C API's names these stay out of rustc's list, and `versions.map` does not export them either.
// SAFETY: each function has the signature of the one that it wraps.
tollfree_sys::jump_symbol!(unsafe hidden "__wrap__Unwind_SetGR" => set_register);
tollfree_sys::jump_symbol!(unsafe hidden "__wrap__dl_find_object" => find_object);

/// `_Unwind_SetGR`, which the personality routine calls to enter a landing pad. It aborts unless its own copy of the
/// unwinder has filled in a table of register sizes, which that does when it first walks a stack.
unsafe extern "C" fn set_register(context: *mut c_void, register: c_int, value: usize) {
    extern "C" fn stop(_: *mut c_void, _: *mut c_void) -> c_int {
        URC_END_OF_STACK
    }
    _Unwind_Backtrace(stop, std::ptr::null_mut());
    __real__Unwind_SetGR(context, register, value);
}

/// The start of `struct dl_find_object`. The unwinder reads only the last of these.
#[repr(C)]
struct FoundObject {
    flags: u64,
    map_start: usize,
    map_end: usize,
    link_map: usize,
    eh_frame: usize,
}

/// `_dl_find_object`, as far as the unwinder needs it. glibc has it only since 2.35, and the library loads on 2.34.
unsafe extern "C" fn find_object(address: usize, found: *mut FoundObject) -> c_int {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, query: *mut c_void) -> c_int {
        let ((address, eh_frame), object) = (&mut *query.cast::<(usize, usize)>(), &*object);
        let segments = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let start = |segment: &libc::Elf64_Phdr| object.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
        let of_type = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        let has_address = of_type(libc::PT_LOAD).any(|it| address.wrapping_sub(start(it)) < it.p_memsz as usize);
        if has_address {
            *eh_frame = of_type(libc::PT_GNU_EH_FRAME).next().map_or(0, start);
        }
        has_address.into()
    }
    let mut query = (address, 0_usize);
    if libc::dl_iterate_phdr(Some(visit), (&raw mut query).cast()) == 0 {
        return -1;
    }
    found.write(FoundObject { flags: 0, map_start: 0, map_end: 0, link_map: 0, eh_frame: query.1 });
    0
}
