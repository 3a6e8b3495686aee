//! When the `syscall` instructions outside glibc get their jumps.
//!
//! Searching costs about 0.1 ms for each megabyte of code. So it waits for the first socket or the first thread, which spares
//! most short programs and is the last moment at which no other thread can be in that code. Only a small program is searched
//! at its start, since it may make even its first socket by an instruction of its own. From then on the loader's `mmap`
//! has a jump too, which shows each object that `dlopen` brings before any of its code runs.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_observe::Unpatched;
use tollfree_process::thread;
use tollfree_raw::objects::{self, Calls, Loaded};
use tollfree_startup::preload;
use tollfree_trap::{Object, Refusal, layout};

use crate::next::IN_LIBC;
use crate::patching::{IN_LIBPTHREAD, is_patched};

/// The most code that is searched at the start.
const SMALL: u64 = 2 << 20;

/// glibc's note that there is one thread, if it keeps one.
static SINGLE_THREADED: OnceLock<&AtomicBool> = OnceLock::new();

/// Call this at the start, once libc is patched.
pub fn hook_small_program(single_threaded: Option<&'static AtomicBool>) {
    single_threaded.map(|flag| SINGLE_THREADED.set(flag));
    thread::critical(|| Object::find(|program| Some(is_small(&program).then(|| hook(&program, Calls::All)))));
}

/// Call this before the first socket or thread, in a critical section.
pub fn hook_all() {
    // SAFETY: `getauxval` only reads, and a missing entry is zero.
    let vdso = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as usize;
    let mut is_program = true;
    Object::find(|object| {
        let is_done = std::mem::take(&mut is_program) && is_small(&object);
        let is_libc = object.defines(IN_LIBC) || object.defines(IN_LIBPTHREAD);
        if object.defines(c"_dl_allocate_tls") {
            hook(&object, Calls::Mappings);
        } else if !(is_done || is_libc || object.contains(vdso) || object.contains(hook_all as *const () as usize)) {
            hook(&object, Calls::All);
        }
        None::<()>
    });
}

fn is_small(object: &Object<'_>) -> bool {
    object.segments().iter().filter(|it| layout::is_code(it)).map(|it| it.p_filesz).sum::<u64>() <= SMALL
}

fn hook(object: &Object<'_>, calls: Calls) {
    let loaded = Loaded { path: object.path(), base: object.base(), segments: object.segments() };
    // Most objects have no site at all, and then their files need not be read.
    // SAFETY: the loader keeps the object mapped meanwhile.
    if !is_patched() || (is_small(object) && !unsafe { loaded.may_make(calls) }) {
        return;
    }
    // Relaxed: it is false from before a second thread starts.
    let is_alone = SINGLE_THREADED.get().is_none_or(|flag| flag.load(Relaxed));
    // SAFETY: as above. No other thread is in the code, and the critical section keeps handlers out of it.
    let outcome = unsafe {
        loaded.find(calls).and_then(|found| if is_alone { found.write().map(|()| true) } else { Ok(found.is_empty()) })
    };
    match outcome {
        Ok(true) | Err(Refusal::Tollfree) => return,
        Ok(false) => objects::refuse(Unpatched::Threads),
        Err(refusal) => objects::refuse(refusal.into()),
    }
    keep_out_of_go_children();
}

/// Call this if the program's own `execve` may go unseen. Go's would pass `LD_PRELOAD` on to programs that nobody has
/// looked at, so this blanks the library's entry, which Go has not copied yet.
pub fn keep_out_of_go_children() {
    if Object::find(|program| Some(program.is_go())) != Some(true) {
        return;
    }
    // SAFETY: the value is a C string that the process may write, and each entry lies within it.
    unsafe {
        let list = libc::getenv(c"LD_PRELOAD".as_ptr());
        let ours = |list| preload::first_of_ours(CStr::from_ptr(list).to_bytes()).map(|it| (it.as_ptr(), it.len()));
        while let Some((entry, length)) = (!list.is_null()).then(|| ours(list)).flatten() {
            list.with_addr(entry.addr()).write_bytes(b' ', length);
        }
    }
}
