//! New processes, new images, exits and sandboxes.
//!
//! Inside libc, every way to a new image ends in `execve`, `execveat` or `fexecve`, and `system` and `popen` use
//! `posix_spawn`.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::mem::transmute;

use libc::{AT_EMPTY_PATH, AT_FDCWD, pid_t};
use tollfree_process::program::execute;
use tollfree_process::{fork, lifecycle, sandbox};
use tollfree_startup::environment::List;
use tollfree_startup::program::Target;
use tollfree_sys::arch::syscall;
use tollfree_sys::errno::{checked, finish_int};
use tollfree_sys::{Result, clone_then, detour, vfork_between};

use crate::glibc;
use crate::next::{EntryPoint, Next, Reach};

pub type Text = *const c_char;
pub type Opaque = *mut c_void;
pub type Spawn = unsafe extern "C-unwind" fn(Opaque, Text, Opaque, Opaque, List, List) -> c_int;

entries! {
    #[patched]
    fn execve(path: Text, arguments: List, variables: List) -> c_int => {
        let start = |list| checked(|| real(path, arguments, list) as isize);
        exec(Target::at(AT_FDCWD, path, 0), arguments, variables, start)
    };
    #[patched]
    fn fexecve(fd: c_int, arguments: List, variables: List) -> c_int => {
        let start = |list| checked(|| real(fd, arguments, list) as isize);
        exec(Target::at(fd, c"".as_ptr(), AT_EMPTY_PATH), arguments, variables, start)
    };
    #[patched]
    fn execveat(folder: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int => {
        let start = |list| checked(|| real(folder, path, arguments, list, flags) as isize);
        exec(Target::at(folder, path, flags), arguments, variables, start)
    };
    #[patched_only]
    fn _Fork() -> pid_t => finish_int(fork::fork(direct!()));
    #[patched_only]
    fn _exit(status: c_int) -> () => {
        lifecycle::depart(true);
        real!()
    };
    #[patched]
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int, behind SET_CANCEL_TYPE, else glibc::note_cancel_type(kind);
    #[patched_only]
    fn unshare(flags: c_int) -> c_int, when flags & libc::CLONE_FILES != 0 =>
        finish_int(lifecycle::before_unsharing_files().and_then(|()| direct!()()));
    #[patched]
    fn prctl(option: c_int, mode: c_ulong, filter: c_ulong, fourth: c_ulong, fifth: c_ulong) -> c_int,
        when sandbox::is_filter(option, mode, filter) => finish_int(lifecycle::before_filter().and_then(|()| direct!()()));
}

unsafe fn exec(program: Target<'_>, arguments: List, variables: List, start: impl Fn(List) -> Result<usize>) -> c_int {
    finish_int(execute(program, (arguments, variables), start, |number, arguments| syscall(number, arguments)))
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
                    lifecycle::before_vfork();
                    let real = transmute::<Opaque, Spawn>(NEXT.address());
                    let result = real(child, path, actions, attributes, arguments, variables);
                    lifecycle::after_vfork();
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

/// Gives zero, to let the `vfork` go ahead.
extern "C" fn prepare_vfork() -> isize {
    lifecycle::before_vfork();
    0
}

/// Takes the kernel's result, first in the child and then in the parent.
extern "C" fn finish_vfork(result: isize) -> pid_t {
    if result > 0 {
        lifecycle::after_vfork();
    }
    finish_int(tollfree_sys::decode(result))
}

static CLONE: Next = Next::new("clone\0");
detour!(clone_hook, prepare_clone);
clone_then!(clone_like_vfork, finish_vfork);

extern "C" fn prepare_clone(start: Opaque, stack: Opaque, flags: c_int) -> *mut c_void {
    extern "C" fn refuse() -> c_int {
        -1
    }
    match finish_int(lifecycle::before_clone(flags).map(|()| 0)) {
        0 if lifecycle::is_vfork(flags) && !start.is_null() && stack.addr() >= 16 => clone_like_vfork as *mut c_void,
        0 => CLONE.address(),
        _ => refuse as *mut c_void,
    }
}
