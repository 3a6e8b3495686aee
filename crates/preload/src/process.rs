//! What holds for the whole process: its settings, and whether it promotes at all.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64};
use std::{mem, slice};

use rustix::io::Result;
use tollfree_mem::clock;
use tollfree_mem::region::Region;
use tollfree_observe::Reason;
use tollfree_socket::settings::Settings;
use tollfree_socket::sys;

use crate::table::{self, Entry};
use crate::{counters, entry, fork, hand_back, patching, sandbox, thread};

// These order nothing: each is a single fact, so every access is relaxed.
static ACTIVE: AtomicBool = AtomicBool::new(false);
static PATCHED: AtomicBool = AtomicBool::new(false);
static PID: AtomicI32 = AtomicI32::new(0);
static IDENTITY: AtomicU64 = AtomicU64::new(0);
/// Points at glibc's `__libc_single_threaded`. Before 2.32 there is none, and the answer stays no.
static SINGLE_THREADED: AtomicPtr<AtomicBool> = AtomicPtr::new((&raw const NO).cast_mut());
static NO: AtomicBool = AtomicBool::new(false);

static SETTINGS: OnceLock<Settings<'static>> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

#[used]
#[unsafe(link_section = ".fini_array")]
static FINISH: extern "C" fn() = finish;

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

/// Sets the library up, once.
pub extern "C" fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the name ends in a NUL.
    let flag = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
    if !flag.is_null() {
        SINGLE_THREADED.store(flag.cast(), Relaxed);
    }
    entry::resolve_all();
    match Settings::from_variables(variable) {
        Ok(settings) if settings.off => _ = SETTINGS.set(settings),
        Ok(settings) => {
            counters::switches().set_spin(settings.spin);
            let _ = SETTINGS.set(settings);
            if entry::stands_in_front() && sandbox::admits_library(&settings) {
                take_identity();
                PATCHED.store(patching::patch_libc(), Relaxed);
                ACTIVE.store(is_patched(), Relaxed);
            }
            fork::register_handlers();
        }
        Err(invalid) => {
            let mut line = [0; 512];
            let line = sys::format(&mut line, format_args!("tollfree: off in this process: {invalid}\n"));
            let _ = rustix::io::write(sys::borrow(libc::STDERR_FILENO), line);
        }
    }
}

extern "C" fn finish() {
    fork::depart(false);
}

/// A copy of a variable's value, since programs overwrite their environment to set their title.
fn variable(name: &'static CStr) -> Option<&'static [u8]> {
    // SAFETY: the name is a C string, and so is the result unless it is null. The copy is never unmapped.
    unsafe {
        let value = CStr::from_ptr(secure_getenv(name.as_ptr()).as_ref()?).to_bytes();
        let Ok(copy) = Region::private(value.len()).map(mem::ManuallyDrop::new) else { return Some(value) };
        copy.as_ptr().copy_from_nonoverlapping(value.as_ptr(), value.len());
        Some(slice::from_raw_parts(copy.as_ptr(), value.len()))
    }
}

pub fn settings() -> &'static Settings<'static> {
    SETTINGS.get().unwrap_or(&Settings::DEFAULT)
}

/// Whether this is known to be the process's only thread.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    // SAFETY: it points at a byte that lasts for ever, and that glibc keeps at 0 or 1.
    unsafe { &*SINGLE_THREADED.load(Relaxed) }.load(Relaxed)
}

/// Whether glibc says that there has been a second thread. Before 2.32 it does not say.
pub fn has_threads() -> bool {
    !std::ptr::eq(SINGLE_THREADED.load(Relaxed), &NO) && !is_single_threaded()
}

/// Notes that a thread is about to start without glibc's knowledge.
pub fn note_raw_thread() {
    SINGLE_THREADED.store((&raw const NO).cast_mut(), Relaxed);
}

/// Whether new sockets are entered in the table.
pub fn is_active() -> bool {
    ACTIVE.load(Relaxed)
}

/// Whether libc's own calls reach the wrappers.
pub fn is_patched() -> bool {
    PATCHED.load(Relaxed)
}

/// Like [`is_active`], but first stops for good if a seccomp filter has been installed behind the wrappers' backs.
pub fn may_track() -> bool {
    static CHECKED: AtomicBool = AtomicBool::new(false);
    if is_active() && !CHECKED.swap(true, Relaxed) && !sandbox::is_unchanged() {
        ACTIVE.store(false, Relaxed);
    }
    is_active()
}

/// Notes that this is a new process.
pub fn take_identity() {
    let pid = rustix::process::getpid().as_raw_pid();
    PID.store(pid, Relaxed);
    IDENTITY.store(clock::now() << 22 | pid as u64, Relaxed);
}

/// Tells this process from its relatives, even those in other pid namespaces.
pub fn identity() -> u64 {
    IDENTITY.load(Relaxed)
}

pub fn is_own_pid() -> bool {
    rustix::process::getpid().as_raw_pid() == PID.load(Relaxed)
}

/// Hands every connection back to the kernel, and empties the table. From then on the wrappers make no system call of
/// their own, so that a seccomp filter sees only the program's.
pub fn stop(reason: Reason) -> Result<()> {
    if !is_active() || thread::current().is_inside() {
        return Ok(());
    }
    if thread::current().is_vfork_child() {
        return hand_back::before_exec();
    }
    ACTIVE.store(false, Relaxed);
    hand_back::all(reason, |_| true).inspect_err(|_| ACTIVE.store(true, Relaxed))?;
    for (fd, _) in table::scan(0).filter(|(_, entry)| !matches!(entry, Entry::Hidden(_))) {
        table::replace(fd, Entry::Vacant);
    }
    Ok(())
}
