//! Putting the wrappers inside libc, so that they see every call that it makes.
//!
//! Each entry point that is marked as patched gets a [jump](tollfree_trap) on libc's own function. The wrappers then lie
//! beneath everything else: stdio, the aliases and fortified forms, `dlsym` on libc's handle, `RTLD_DEEPBIND`, and any
//! other preloaded library. An exported wrapper only saves the program that jump, and lets a fiber redirect the call.
//!
//! A missed `close` would send a file's bytes to an old peer, so a process promotes only if every patch was made.

use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_observe::Unpatched;
use tollfree_process::{platform, sandbox, start, thread};
use tollfree_trap::{Function, Object, Patches, Refusal, makes_system_call};

pub use crate::next::IN_LIBPTHREAD;
use crate::next::{EntryPoint, IN_LIBC, Reach};

/// Room for every entry point that is patched.
const MOST_PATCHES: usize = 128;

/// Relaxed, both: they change while there is one thread.
static PATCHED: AtomicBool = AtomicBool::new(false);
static FIBERS_ARE_DUE: AtomicBool = AtomicBool::new(false);

/// Before glibc 2.28 this is not exported, and `fclose` cannot be seen.
const NEEDED: &CStr = c"__close_nocancel";

/// Whether libc's own calls reach the wrappers.
pub fn is_patched() -> bool {
    PATCHED.load(Relaxed)
}

/// Patches libc, or else leaves the reason where `tollfree doctor` finds it. Returns whether it did.
///
/// # Safety
///
/// Call it once. If there is another thread, `has_threads` must say so.
pub unsafe fn patch_libc(points: impl Iterator<Item = &'static EntryPoint> + Clone, has_threads: bool) -> bool {
    let points = points.filter(|point| !matches!(point.reach, Reach::Exported | Reach::IfPossible));
    let outcome = match has_threads {
        true => Err(Unpatched::Threads),
        false => with_object(IN_LIBC, |libc| {
            let libc = libc.filter(|libc| libc.defines(NEEDED)).ok_or(Unpatched::UnknownCode)?;
            // SAFETY: the caller answers for it.
            let patch = |libpthread: Option<Object<'_>>| unsafe {
                patch(points.clone(), libc, libpthread.filter(|found| !found.defines(IN_LIBC)))
            };
            with_object(IN_LIBPTHREAD, patch).map_err(Unpatched::from)
        }),
    };
    if let Err(why) = outcome {
        start::show_unpatched(why);
    }
    PATCHED.store(outcome.is_ok(), Relaxed);
    outcome.is_ok()
}

/// Lets [`patch_for_fibers`] go ahead. Call it if calls reach this library, and the process's filters allow its own.
pub fn allow_fibers() {
    FIBERS_ARE_DUE.store(true, Relaxed);
}

/// Makes the patches that only fibers need, if it can. They copy three more of libc's pages, so a launched program
/// waits for the last moment: its first redirection, thread or seccomp filter.
pub fn patch_for_fibers(points: impl Iterator<Item = &'static EntryPoint> + Clone) {
    let is_possible = platform::is_single_threaded() && thread::current().may_use_table() && !sandbox::is_confined();
    if is_possible && FIBERS_ARE_DUE.swap(false, Relaxed) {
        let points = points.filter(|point| point.reach == Reach::IfPossible);
        // SAFETY: there is one thread, and no other call has had these entry points.
        with_object(IN_LIBC, |libc| libc.map(|libc| unsafe { patch(points.clone(), libc, None) }));
    }
}

/// Runs `body` on the object that defines a name, or on none.
fn with_object<T>(name: &CStr, body: impl Fn(Option<Object<'_>>) -> T) -> T {
    Object::find(|object| object.defines(name).then(|| body(Some(object)))).unwrap_or_else(|| body(None))
}

/// # Safety
///
/// This must be the only thread, and each entry point must come only once.
unsafe fn patch(
    points: impl Iterator<Item = &'static EntryPoint> + Clone,
    libc: Object<'_>,
    libpthread: Option<Object<'_>>,
) -> Result<(), Refusal> {
    // As a pair they would be built and then copied, and each page of stack costs a fault.
    let mut patches = Patches::default();
    let mut trampolines = [None::<NonZeroUsize>; MOST_PATCHES];
    assert!(points.clone().count() <= MOST_PATCHES);
    let mut is_possible = true;
    for (point, trampoline) in points.clone().zip(&mut trampolines) {
        if point.reach == Reach::IfPossible {
            let function = point.find_in(&libc).filter(|_| is_possible);
            *trampoline =
                function.and_then(|function| NonZeroUsize::new(patches.add(function.code, point.hook as usize).ok()?));
            is_possible = trampoline.is_some();
            continue;
        }
        // libpthread's copies either make the call themselves, or go on to libc's function.
        let copy = libpthread.as_ref().and_then(|libpthread| point.find_in(libpthread));
        let own = point.find_in(&libc);
        for function in copy.filter(|copy| own.is_none() || makes_system_call(copy.code)).into_iter().chain(own) {
            *trampoline = NonZeroUsize::new(patches.add(function.code, point.hook as usize)?);
        }
    }
    let is_glibc = |address: usize| libc.contains(address) || libpthread.is_some_and(|found| found.contains(address));
    let use_trampolines = || {
        for (point, trampoline) in points.clone().zip(&trampolines) {
            let Some(trampoline) = trampoline else { continue };
            let next = (point.reach == Reach::Both).then(|| point.next().address() as usize);
            // SAFETY: both stand for the function of this name.
            unsafe { point.next().set_patched(trampoline.get(), next.filter(|&next| !is_glibc(next)).unwrap_or(0)) };
        }
    };
    // SAFETY: the caller answers for other threads, and the section holds signals back. With the trampolines in
    // place, each wrapper does what its function does.
    thread::critical(|| unsafe { patches.write(use_trampolines) })
}

impl EntryPoint {
    fn find_in<'a>(&self, object: &'a Object<'_>) -> Option<Function<'a>> {
        object.functions(self.next().name()).find(|function| function.is_default == (self.reach != Reach::OlderVersion))
    }
}
