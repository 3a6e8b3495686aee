//! Setting the library up, and the wrappers that can come before its constructor.

#![allow(unsafe_op_in_unsafe_fn)] // The wrappers rest on the contract in `entry`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, slice};

use tollfree_blocking::abi::{Hooks, Services};
use tollfree_blocking::calls;
use tollfree_observe::{Reason, own};
use tollfree_process::{Platform, descriptors, exec, lifecycle, platform, sockets};
use tollfree_shm::mapping::Mapping;
use tollfree_socket::settings::Settings;
use tollfree_startup::preload;
use tollfree_sys::fork::{self, Outcome, Stage};
use tollfree_sys::{fd, text};
use tollfree_trap::Object;

use crate::next::{EntryPoint, Reach};
use crate::{child, entry, glibc, patching, sandbox};

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

type Opaque = *mut c_void;

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

entries! {
    // Another library's constructor may have come first, and libc can be patched only while there is one thread.
    fn pthread_create(thread: Opaque, attributes: Opaque, routine: Opaque, argument: Opaque) -> c_int => {
        start();
        descriptors::grow_table_once();
        real!()
    };
    fn __register_atfork(prepare: Opaque, parent: Opaque, child: Opaque, owner: Opaque) -> c_int, else register_fork_handlers();
}

fn entry_points() -> impl Iterator<Item = &'static EntryPoint> + Clone {
    entry::LISTS.iter().copied().flatten().chain(ENTRY_POINTS)
}

extern "C" fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    static PLATFORM: OnceLock<Platform> = OnceLock::new();
    // Relaxed: the first call comes before there is a second thread that could make one.
    if STARTED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the name ends in a NUL. Since 2.32 glibc has this byte, and keeps it at 0 or 1 as the core needs.
    let single_threaded = unsafe {
        let flag = libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()).cast::<AtomicBool>().as_ref();
        flag.inspect(|flag| platform::trust_single_threaded(flag))
    };
    // The exported names are looked up while that is safe. Later, it could be in a signal handler.
    entry_points()
        .filter(|point| matches!(point.reach, Reach::Exported | Reach::Both))
        .for_each(|point| _ = point.next().address());
    glibc::find_memmove();
    // SAFETY: it takes no argument. An older libc lacks some of the names, which is no error of the program's.
    unsafe { libc::dlerror() };
    let settings = Settings::from_variables(variable).unwrap_or_else(|invalid| {
        let mut line = [0; 512];
        let line = text::format(&mut line, format_args!("tollfree: off in this process: {invalid}\n"));
        // SAFETY: any code may write to standard error.
        let _ = rustix::io::write(unsafe { fd::borrow(libc::STDERR_FILENO) }, line);
        Settings::OFF
    });
    let platform = PLATFORM.get_or_init(|| Platform {
        settings,
        is_unconfined: sandbox::is_unchanged,
        before_close: calls::before_close,
    });
    platform::install(platform);
    if !settings.off {
        own::set_initial_spin(settings.spin);
        let has_threads = single_threaded.is_some_and(|flag| !flag.load(Relaxed));
        // SAFETY: this runs once, and there is no other thread unless glibc says so.
        let patch = || unsafe { patching::patch_libc(entry_points(), has_threads) };
        if stands_in_front() && sandbox::admits_library(&settings) {
            let is_patched = patch();
            if is_patched {
                lifecycle::activate();
                variable(c"LD_PRELOAD").and_then(preload::first_of_ours).inspect(|entry| child::note_own_entry(entry));
            }
            // The last image could not know that libc would resist.
            if exec::inherit(lifecycle::activate) && !is_patched {
                let _ = lifecycle::stop(Reason::Escaped);
            }
        }
        register_fork_handlers();
    }
}

/// A copy of a variable's value, since programs overwrite their environment to set their title.
fn variable(name: &'static CStr) -> Option<&'static [u8]> {
    // SAFETY: the name is a C string, and so is the result unless it is null. The copy is never unmapped.
    unsafe {
        let value = CStr::from_ptr(secure_getenv(name.as_ptr()).as_ref()?).to_bytes();
        let Ok(copy) = Mapping::private(value.len()).map(mem::ManuallyDrop::new) else { return Some(value) };
        copy.as_ptr().copy_from_nonoverlapping(value.as_ptr(), value.len());
        Some(slice::from_raw_parts(copy.as_ptr(), value.len()))
    }
}

/// Whether the program's calls reach this library, as they do not if it was loaded after libc.
fn stands_in_front() -> bool {
    // SAFETY: the name ends in a NUL. If this library follows libc, nothing follows it that has the name.
    let [first, next] =
        [libc::RTLD_DEFAULT, libc::RTLD_NEXT].map(|from| unsafe { libc::dlsym(from, c"recvmmsg".as_ptr()) });
    !next.is_null() && first != next
}

/// Registers the innermost fork handlers if libc has no `_Fork` to wrap, as before 2.34. Being first makes them innermost.
fn register_fork_handlers() {
    extern "C" fn before() {
        fork::before(Stage::INNER);
    }

    unsafe extern "C" fn after<const IS_CHILD: bool>() {
        fork::after(Stage::INNER, if IS_CHILD { Outcome::Child } else { Outcome::Parent });
    }

    static REGISTERED: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders nothing.
    if !REGISTERED.swap(true, Relaxed) && Object::find(|object| object.defines(c"_Fork").then_some(())).is_none() {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe {
            __register_atfork::real(before as Opaque, after::<false> as Opaque, after::<true> as Opaque, null_mut())
        };
    }
}

/// What a program's runtime of fibers finds by name.
#[unsafe(no_mangle)]
extern "C" fn tollfree_host_v3() -> &'static Services {
    extern "C" fn attach(hooks: &'static Hooks) -> bool {
        (calls::is_possible() || stands_in_front()).then(|| calls::attach(hooks)).is_some()
    }

    unsafe extern "C" fn release(fd: RawFd) {
        sockets::release(fd);
    }

    &Services { attach, release }
}
