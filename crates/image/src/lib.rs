//! The image: what a [tracer](tollfree_startup::tracer) maps into a program that has no glibc to preload into.
//!
//! It is the core and [the front end for `syscall` instructions](tollfree_raw), with no libc and no use of the program's thread
//! storage. It runs before the program's first instruction, or its loader's, and patches both.
//!
//! The library's build script builds it with `--cfg freestanding`, and embeds it. In any other build this crate is empty.

#![no_std]
#![cfg(freestanding)]
#![allow(unsafe_code)] // It starts with nothing but a stack.

mod stopover;
mod x86_64;

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_int};
use core::slice;

use libc::{AT_BASE, AT_PHDR, AT_PHNUM, Elf64_Ehdr, Elf64_Phdr};
use tollfree_observe::{Reason, Unpatched};
use tollfree_process::{Platform, exec, lifecycle, platform, program, sandbox, start};
use tollfree_raw::objects::{self, Calls, Loaded};
use tollfree_startup::environment::{Environment, List};
use tollfree_startup::tracer::{self, Arrival};
use tollfree_sys::{fd, page_size};
use tollfree_trap::Refusal;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    tollfree_sys::arch::abort()
}

/// Sets everything up, or nothing. `stack` is where the kernel has put the count of arguments.
///
/// # Safety
///
/// Only the entry point may call it, once the image's data is in place.
unsafe extern "C" fn start(arrival: &Arrival, stack: *const usize) {
    // SAFETY: the descriptor was left for the image. The arguments and a null pointer come first on the stack, then the
    // environment and another, and then the auxiliary vector.
    unsafe {
        let variables: List = stack.add(*stack + 2).cast();
        rustix::param::init(variables.cast_mut().cast());
        if arrival.entry == 0 {
            stopover::go_on(stack.add(1).cast(), variables);
        }
        let _ = fd::close(arrival.file as c_int);
        tracer::reap(arrival.tracer as c_int);
        if tollfree_raw::adopt_first_thread().is_ok() {
            enter(variables);
        }
    }
}

/// # Safety
///
/// `variables` must be the kernel's list, and the program must not have run yet.
#[inline(never)] // The thread's storage is new.
unsafe fn enter(variables: List) {
    struct Place(UnsafeCell<Option<Platform>>);
    // SAFETY: it is written once, before there is a second thread.
    unsafe impl Sync for Place {}
    static PLATFORM: Place = Place(UnsafeCell::new(None));
    static IS_ALONE: core::sync::atomic::AtomicBool = core::sync::atomic::AtomicBool::new(true);

    // SAFETY: the caller answers for it. Every `clone` is seen, and the core stops trusting the flag at the first thread.
    unsafe {
        let environment = Environment::new(variables);
        let settings = start::read_settings(|name| environment.get(name.to_str().ok()?));
        let (sees_every_call, before_first_use, before_close) = (objects::sees_every_call, || (), |_, _| ());
        platform::install((*PLATFORM.0.get()).insert(Platform {
            settings,
            before_first_use,
            before_filter: || (),
            sees_every_call,
            before_close,
        }));
        platform::trust_single_threaded(&IS_ALONE);
        if settings.off || !sandbox::admits_library(&settings) {
            return;
        }
        let outcome = patch(variables);
        match outcome {
            Ok(()) => lifecycle::activate(),
            // A program that has its own copy of tollfree is right to be left alone.
            Err(refusal) => objects::give_up((refusal != Refusal::Tollfree).then(|| Unpatched::from(refusal))),
        }
        environment.library().inspect(|path| program::note_own_file(path));
        // The last image could not know that the code would resist.
        if exec::inherit(lifecycle::activate) && outcome.is_err() {
            let _ = lifecycle::stop(Reason::Escaped);
        }
    }
}

/// Patches the program, and its loader if it has one.
///
/// # Safety
///
/// As for [`enter`].
unsafe fn patch(variables: List) -> Result<(), Refusal> {
    // SAFETY: the kernel has mapped both as their headers say, and the auxiliary vector says where those are.
    unsafe {
        let pairs = variables.add((0..).take_while(|&index| !(*variables.add(index)).is_null()).count() + 1);
        let entries = || (0..).map(|index| *pairs.cast::<[usize; 2]>().add(index)).take_while(|entry| entry[0] != 0);
        let [table, count, loader] =
            [AT_PHDR, AT_PHNUM, AT_BASE].map(|kind| entries().find(|it| it[0] == kind as usize).map_or(0, |it| it[1]));
        let segments = mapped_headers(table, count).ok_or(Refusal::UnknownCode)?;
        let find = |kind| segments.iter().find(|segment| segment.p_type == kind);
        // Without a header of its own, the table is in the file's first page.
        let first_page =
            || find(libc::PT_LOAD).filter(|it| it.p_offset == 0).map(|it| it.p_vaddr as usize + table % page_size());
        let unmoved =
            find(libc::PT_PHDR).map(|it| it.p_vaddr as usize).or_else(first_page).ok_or(Refusal::UnknownCode)?;
        let base = table.wrapping_sub(unmoved);
        let program = Loaded { path: c"", base, segments }.find(Calls::All)?;
        if let Some(name) = find(libc::PT_INTERP).filter(|_| loader != 0) {
            let (path, header) =
                (CStr::from_ptr(base.wrapping_add(name.p_vaddr as usize) as _), &*(loader as *const Elf64_Ehdr));
            let segments = mapped_headers(loader + header.e_phoff as usize, header.e_phnum.into());
            Loaded { path, base: loader, segments: segments.ok_or(Refusal::UnknownCode)? }.find(Calls::All)?.write()?;
        }
        program.write()
    }
}

/// Program headers, unless no segment has brought them into memory.
///
/// # Safety
///
/// If they are mapped, they must stay so.
unsafe fn mapped_headers(table: usize, count: usize) -> Option<&'static [Elf64_Phdr]> {
    // SAFETY: the first call only asks, and the caller answers for the rest.
    unsafe {
        let pages = [table / page_size() * page_size(), table % page_size() + count * size_of::<Elf64_Phdr>()];
        tollfree_sys::arch::syscall(libc::SYS_madvise, [pages[0], pages[1], libc::MADV_NORMAL as usize]).ok()?;
        (table.is_multiple_of(8) && table != 0).then(|| slice::from_raw_parts(table as *const Elf64_Phdr, count))
    }
}
