//! New processes, new images, threads, exits and sandboxes.
//!
//! Inside libc, every way to a new image ends in `execve`, `execveat` or `fexecve`, and `system` and `popen` use
//! `posix_spawn`.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use libc::pid_t;
use rustix::io::Result;
use tollfree_observe::Reason;

use super::{EntryPoint, Next, Reach, after, fail};
use crate::arch::detour;
use crate::hand_back::{before_exec, before_vfork};
use crate::{cancellation, fork, hidden, process};

type Text = *const c_char;
type List = *const Text;
type Opaque = *mut c_void;

entries! {
    #[patched]
    fn execve(path: Text, arguments: List, variables: List) -> c_int => after(before_exec(), || real!());
    #[patched]
    fn fexecve(fd: c_int, arguments: List, variables: List) -> c_int => after(before_exec(), || real!());
    #[patched]
    fn execveat(folder: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int =>
        after(before_exec(), || real!());

    fn __register_atfork(prepare: Opaque, parent: Opaque, child: Opaque, owner: Opaque) -> c_int => {
        fork::register_handlers();
        real!()
    };
    #[patched_only]
    fn _Fork() -> pid_t => fork::around(|| real!().into()) as pid_t;
    #[patched_only]
    fn _exit(status: c_int) -> () => {
        fork::depart(true);
        real!()
    };
    fn pthread_create(thread: Opaque, attributes: Opaque, start: Opaque, argument: Opaque) -> c_int => {
        // Another library's constructor may have come first, and libc can be patched only while there is one thread.
        process::start();
        hidden::grow_table_once();
        real!()
    };
    #[patched]
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int, when !cancellation::note_type(kind) => real!();
    #[patched_only]
    fn unshare(flags: c_int) -> c_int, when flags & libc::CLONE_FILES != 0 =>
        after(process::stop(Reason::Shared), || real!());
    #[patched]
    fn prctl(option: c_int, mode: c_ulong, filter: c_ulong, fourth: c_ulong, fifth: c_ulong) -> c_int,
        when option == libc::PR_SET_SECCOMP && (filter != 0 || mode == libc::SECCOMP_MODE_STRICT.into()) =>
        after(process::stop(Reason::Sandboxed), || real!());
}

pub unsafe fn register_atfork(prepare: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    __register_atfork::real(prepare as Opaque, parent as Opaque, child as Opaque, null_mut());
}

/// Defines entry points that prepare, and then jump to libc's function with every argument as it was. If preparing
/// fails, the function that follows `or` returns in its place.
macro_rules! detours {
    ($($module:ident: $name:literal, $reach:ident, ($($argument:ident: $kind:ty),*) => $prepare:expr, or $refuse:ident;)*) => {
        $(
            mod $module {
                use super::*;

                pub static NEXT: Next = Next::new(concat!($name, "\0"));

                extern "C" fn prepare($($argument: $kind),*) -> *mut c_void {
                    $prepare.map_err(fail).map_or($refuse as *mut c_void, |()| NEXT.address())
                }

                detour!(hook, prepare);
            }
        )*

        pub const DETOURS: &[EntryPoint] = &[$(EntryPoint::new(&$module::NEXT, Reach::$reach, $module::hook as _)),*];
    };
}

// A spawned child runs in its parent's memory, as the child of `vfork` does.
detours! {
    vfork: "vfork", Patched, () => before_vfork(), or minus_one;
    clone: "clone", Patched, (_start: Opaque, _stack: Opaque, flags: c_int) => before_clone(flags), or minus_one;
    spawn: "posix_spawn", Patched, () => before_vfork(), or error_number;
    spawnp: "posix_spawnp", Patched, () => before_vfork(), or error_number;
    old_spawn: "posix_spawn", OlderVersion, () => before_vfork(), or error_number;
    old_spawnp: "posix_spawnp", OlderVersion, () => before_vfork(), or error_number;
    pidfd_spawn: "pidfd_spawn", Patched, () => before_vfork(), or error_number;
    pidfd_spawnp: "pidfd_spawnp", Patched, () => before_vfork(), or error_number;
}

extern "C" fn minus_one() -> c_int {
    -1
}

extern "C" fn error_number() -> c_int {
    // SAFETY: this thread's `errno` lasts as long as the thread.
    unsafe { *libc::__errno_location() }
}

/// A process made by `clone` runs no fork handler, so it can share a connection only if it is as good as a thread, or as
/// the child of `vfork`.
pub fn before_clone(flags: c_int) -> Result<()> {
    const THREAD: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS;
    if flags & !libc::CSIGNAL == libc::CLONE_VM | libc::CLONE_VFORK {
        return before_vfork();
    }
    if flags & libc::CLONE_VM != 0 {
        process::note_raw_thread();
    }
    if flags & THREAD == THREAD { Ok(()) } else { process::stop(Reason::Shared) }
}
