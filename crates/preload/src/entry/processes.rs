//! New processes, new images, threads, exits and sandboxes.
//!
//! Inside libc, every way to a new image ends in `execve`, `execveat` or `fexecve`, and `system` and `popen` use
//! `posix_spawn`.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::null_mut;

use libc::{AT_EMPTY_PATH, AT_FDCWD, pid_t};
use rustix::io::{Errno, Result};
use tollfree_mem::arch::syscall;
use tollfree_observe::Reason;
use tollfree_startup::environment::List;
use tollfree_startup::program::Linkage;

use super::{EntryPoint, Next, Reach, after, fail, finish_int};
use crate::arch::{detour, vfork_between};
use crate::hand_back::{before_exec, before_vfork};
use crate::{cancellation, child, fork, hidden, process, sandbox, table};

pub type Text = *const c_char;
pub type Opaque = *mut c_void;
pub type Spawn = unsafe extern "C-unwind" fn(Opaque, Text, Opaque, Opaque, List, List) -> c_int;

entries! {
    #[patched]
    fn execve(path: Text, arguments: List, variables: List) -> c_int => match is_tried_in_vain(path) {
        true => fail(Errno::NOENT) as c_int,
        false => exec(variables, || child::at(AT_FDCWD, path, 0), |list| real(path, arguments, list)),
    };
    #[patched]
    fn fexecve(fd: c_int, arguments: List, variables: List) -> c_int =>
        exec(variables, || child::at(fd, c"".as_ptr(), AT_EMPTY_PATH), |list| real(fd, arguments, list));
    #[patched]
    fn execveat(folder: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int =>
        exec(variables, || child::at(folder, path, flags), |list| real(folder, path, arguments, list, flags));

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
        after(sandbox::before_filter(), || real!());
}

pub unsafe fn register_atfork(prepare: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    __register_atfork::real(prepare as Opaque, parent as Opaque, child as Opaque, null_mut());
}

/// Whether an `exec` would have sockets to look through, and then find no file. A search of `PATH` tries many such.
unsafe fn is_tried_in_vain(path: Text) -> bool {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    let arguments = [AT_FDCWD as usize, path as usize, status.as_mut_ptr() as usize, 0];
    let has_sockets = table::has_been_used() && process::is_active() && !sandbox::is_confined();
    has_sockets && syscall(libc::SYS_newfstatat, arguments) == Err(Errno::NOENT)
}

/// Gives the process a new image: `start` makes the call, with the environment that suits a program of this linkage.
pub unsafe fn exec(
    variables: List,
    linkage: impl FnOnce() -> Result<Linkage>,
    start: impl FnOnce(List) -> c_int,
) -> c_int {
    let started = before_exec().and_then(|()| child::with_variables(variables, linkage, start));
    started.unwrap_or_else(|error| fail(error) as c_int)
}

/// `execveat` as a system call. libc has that function only since 2.34.
pub unsafe fn exec_at(folder: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int {
    let start = |list: List| {
        let arguments = [folder as usize, path as usize, arguments as usize, list as usize, flags as usize];
        finish_int(syscall(libc::SYS_execveat, arguments))
    };
    exec(variables, || child::at(folder, path, flags), start)
}

/// Defines the wrapper of each version of each function that spawns. Its child runs in its parent's memory, as the child
/// of `vfork` does, and reaches the wrapper of `execve` there.
macro_rules! spawns {
    ($($module:ident: $name:literal, $reach:ident;)*) => {
        $(
            mod $module {
                use super::*;

                pub static NEXT: Next = Next::new(concat!($name, "\0"));

                pub unsafe extern "C-unwind" fn hook(
                    child: Opaque, path: Text, actions: Opaque, attributes: Opaque, arguments: List, variables: List,
                ) -> c_int {
                    if let Err(error) = before_vfork() {
                        return error.raw_os_error();
                    }
                    let real = transmute::<Opaque, Spawn>(NEXT.address());
                    let result = real(child, path, actions, attributes, arguments, variables);
                    child::clear_traces();
                    result
                }
            }
        )*

        /// The entry points that `entries!` cannot define.
        pub const DETOURS: &[EntryPoint] = &[
            EntryPoint::new(&VFORK, Reach::Patched, vfork_hook as _),
            EntryPoint::new(&CLONE, Reach::Patched, clone_hook as _),
            $(EntryPoint::new(&$module::NEXT, Reach::$reach, $module::hook as _)),*
        ];
    };
}

spawns! {
    spawn: "posix_spawn", Patched;
    spawnp: "posix_spawnp", Patched;
    old_spawn: "posix_spawn", OlderVersion;
    old_spawnp: "posix_spawnp", OlderVersion;
    pidfd_spawn: "pidfd_spawn", Patched;
    pidfd_spawnp: "pidfd_spawnp", Patched;
}

static VFORK: Next = Next::new("vfork\0");
vfork_between!(vfork_hook, prepare_vfork, finish_vfork);

/// Gives zero, or the negated error that `vfork` is to fail with.
extern "C" fn prepare_vfork() -> isize {
    before_vfork().map_or_else(|error| -error.raw_os_error() as isize, |()| 0)
}

/// Takes the kernel's result, first in the child and then in the parent.
extern "C" fn finish_vfork(result: isize) -> pid_t {
    if result > 0 {
        child::clear_traces();
    }
    finish_int(usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result as c_int)))
}

static CLONE: Next = Next::new("clone\0");
detour!(clone_hook, prepare_clone);

extern "C" fn prepare_clone(_start: Opaque, _stack: Opaque, flags: c_int) -> *mut c_void {
    extern "C" fn refuse() -> c_int {
        -1
    }
    before_clone(flags).map_err(fail).map_or(refuse as *mut c_void, |()| CLONE.address())
}

/// A process made by `clone` runs no fork handler, so it can share a connection only if it is as good as a thread, or as
/// the child of `vfork`.
pub fn before_clone(flags: c_int) -> Result<()> {
    const THREAD: c_int = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS;
    if flags & !libc::CSIGNAL == libc::CLONE_VM | libc::CLONE_VFORK {
        // Nothing of ours runs when this call returns, so each one clears up after the one before.
        child::clear_traces();
        return before_vfork();
    }
    if flags & libc::CLONE_VM != 0 {
        process::note_raw_thread();
    }
    if flags & THREAD == THREAD { Ok(()) } else { process::stop(Reason::Shared) }
}
