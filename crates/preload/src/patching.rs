//! Putting the wrappers inside libc, so that they see every call that it makes.
//!
//! Each entry point that is marked as patched gets a [jump](tollfree_trap) on libc's own function. The wrappers then lie
//! beneath everything else: stdio, the aliases and fortified forms, `dlsym` on libc's handle, `RTLD_DEEPBIND`, and any
//! other preloaded library. An exported wrapper only saves the program that jump, and lets a fiber redirect the call.
//!
//! A missed `close` would send a file's bytes to an old peer, so a process promotes only if every patch was made.

use std::ffi::CStr;
use std::mem;

use tollfree_mem::region::{PAGE, Region};
use tollfree_observe::Unpatched;
use tollfree_trap::{Function, Object, Patches, Refusal, makes_system_call};

use crate::entry::{self, EntryPoint, Reach};
use crate::process;
use crate::thread::section;

/// Only libc defines the first name. Before glibc 2.34 the second is libpthread's.
const IN_LIBC: &CStr = c"gnu_get_libc_version";
const IN_LIBPTHREAD: &CStr = c"__pthread_unwind_next";
/// Before glibc 2.28 this is not exported, and `fclose` cannot be seen.
const NEEDED: &CStr = c"__close_nocancel";

/// Patches libc, or else leaves the reason where `tollfree doctor` finds it. Returns whether it did.
pub fn patch_libc() -> bool {
    let outcome = match process::has_threads() {
        true => Err(Unpatched::Threads),
        false => with_object(IN_LIBC, |libc| {
            let libc = libc.filter(|libc| libc.defines(NEEDED)).ok_or(Unpatched::UnknownCode)?;
            let patch =
                |libpthread: Option<Object<'_>>| patch(libc, libpthread.filter(|found| !found.defines(IN_LIBC)));
            with_object(IN_LIBPTHREAD, patch).map_err(|refusal| match refusal {
                Refusal::ReadOnly => Unpatched::ReadOnly,
                _ => Unpatched::UnknownCode,
            })
        }),
    };
    if let Err(why) = outcome {
        mem::forget(Region::create(why.mapping_name(), PAGE).map(|(mapping, _)| mapping));
    }
    outcome.is_ok()
}

/// Runs `body` on the object that defines a name, or on none.
fn with_object<T>(name: &CStr, body: impl Fn(Option<Object<'_>>) -> T) -> T {
    Object::find(|object| object.defines(name).then(|| body(Some(object)))).unwrap_or_else(|| body(None))
}

fn patch(libc: Object<'_>, libpthread: Option<Object<'_>>) -> Result<(), Refusal> {
    let (mut patches, mut trampolines) = (Patches::default(), [None; entry::COUNT]);
    for (point, trampoline) in entry::all().zip(&mut trampolines).filter(|(point, _)| point.reach != Reach::Exported) {
        // libpthread's copies either make the call themselves, or go on to libc's function.
        let copy = libpthread.as_ref().and_then(|libpthread| point.find_in(libpthread));
        let own = point.find_in(&libc);
        for function in copy.filter(|copy| own.is_none() || makes_system_call(copy.code)).into_iter().chain(own) {
            *trampoline = Some(patches.add(function.code, point.hook as usize)?);
        }
    }
    let is_glibc = |address: usize| libc.contains(address) || libpthread.is_some_and(|found| found.contains(address));
    let use_trampolines = || {
        for (point, trampoline) in entry::all().zip(trampolines) {
            let Some(trampoline) = trampoline else { continue };
            let next = (point.reach == Reach::Both).then(|| point.next().address() as usize);
            point.next().set_patched(trampoline, next.filter(|&next| !is_glibc(next)).unwrap_or(0));
        }
    };
    // SAFETY: this is the only thread, the section holds its signals back, and it runs once. With the trampolines in
    // place, each wrapper does what its function does.
    section(|_| unsafe { patches.write(use_trampolines) })
}

impl EntryPoint {
    fn find_in<'a>(&self, object: &'a Object<'_>) -> Option<Function<'a>> {
        object.functions(self.next().name()).find(|function| function.is_default == (self.reach != Reach::OlderVersion))
    }
}
