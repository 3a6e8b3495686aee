//! Setting the library up, and the wrappers that can come before its constructor.

#![allow(unsafe_op_in_unsafe_fn)] // The wrappers rest on the contract in `entry`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_blocking::abi::{Hooks, Services};
use tollfree_blocking::calls;
use tollfree_observe::Reason;
use tollfree_process::start::read_settings;
use tollfree_process::{Platform, descriptors, exec, lifecycle, platform, program, sandbox, sockets};
use tollfree_raw::objects;
use tollfree_startup::environment::ASAN_OPTION;
use tollfree_startup::preload;
use tollfree_sys::fork::{self, Outcome, Stage};
use tollfree_trap::Object;

use crate::next::{self, EntryPoint, Reach};
use crate::{entry, glibc, patching, sites};

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

type Opaque = *mut c_void;

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

entries! {
    // Another library's constructor may have come first, and libc can be patched only while there is one thread.
    #[patched]
    fn pthread_create(thread: Opaque, attributes: Opaque, routine: Opaque, argument: Opaque) -> c_int => {
        start();
        descriptors::grow_table_once();
        patch_for_fibers();
        real!()
    };
    fn __register_atfork(prepare: Opaque, parent: Opaque, child: Opaque, owner: Opaque) -> c_int, else register_fork_handlers();
}

fn entry_points() -> impl Iterator<Item = &'static EntryPoint> + Clone {
    entry::LISTS.iter().copied().flatten().chain(ENTRY_POINTS)
}

fn patch_for_fibers() {
    patching::patch_for_fibers(entry_points());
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
    next::look_up_all(
        entry_points().filter(|point| matches!(point.reach, Reach::Exported | Reach::Both)).map(EntryPoint::next),
    );
    glibc::find_memmove();
    // SAFETY: it takes no argument. An older libc lacks some of the names, which is no error of the program's.
    unsafe { libc::dlerror() };
    let settings = read_settings(variable);
    let platform = PLATFORM.get_or_init(|| Platform {
        settings,
        before_first_use: sites::hook_all,
        before_filter: patch_for_fibers,
        sees_every_call: objects::sees_every_call,
        before_close: calls::before_close,
    });
    platform::install(platform);
    let has_threads = single_threaded.is_some_and(|flag| !flag.load(Relaxed));
    let preloaded = variable(c"LD_PRELOAD").and_then(preload::first_of_ours);
    if settings.off {
        // A program that links the library wants its fibers, with or without mapped sockets.
        if preloaded.is_none() && !has_threads && stands_in_front() && sandbox::admits_library(&settings) {
            // Nothing else is patched, so a first thread or a filter could come unseen.
            patching::allow_fibers();
            patch_for_fibers();
        }
    } else {
        if stands_in_front() && sandbox::admits_library(&settings) {
            // SAFETY: this runs once, and there is no other thread unless glibc says so.
            let is_patched = unsafe { patching::patch_libc(entry_points(), has_threads) };
            if is_patched {
                lifecycle::activate();
                patching::allow_fibers();
                match preloaded {
                    Some(entry) => program::note_own_file(entry),
                    // It is linked for its fibers, and may lose the means to patch before it starts any.
                    None => patch_for_fibers(),
                }
                sites::hook_small_program(single_threaded);
            }
            // The last image could not know that the code would resist.
            if exec::inherit(lifecycle::activate) && !(is_patched && objects::sees_every_call()) {
                let _ = lifecycle::stop(Reason::Escaped);
            }
        }
        register_fork_handlers();
    }
    if !patching::is_patched() {
        sites::keep_out_of_go_children();
    }
}

fn variable(name: &'static CStr) -> Option<&'static [u8]> {
    // SAFETY: the name is a C string, and so is the result unless it is null.
    unsafe { Some(CStr::from_ptr(secure_getenv(name.as_ptr()).as_ref()?).to_bytes()) }
}

/// AddressSanitizer asks for this before it reads `ASAN_OPTIONS`, so a program starts even if it was preloaded by hand.
/// A definition in the program itself takes precedence.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    ASAN_OPTION.as_ptr()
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
extern "C" fn tollfree_host_v4() -> &'static Services {
    extern "C" fn attach(hooks: &'static Hooks) -> bool {
        if !calls::is_possible() {
            if !stands_in_front() {
                return false;
            }
            patch_for_fibers();
        }
        calls::attach(hooks);
        true
    }

    unsafe extern "C" fn release(fd: RawFd) {
        sockets::release(fd);
    }

    &Services { attach, release }
}
