//! The image as a program of its own: a [stopover](tollfree_startup::stopover) on the way to another.

use core::cell::UnsafeCell;
use core::ffi::CStr;

use tollfree_startup::Leftover;
use tollfree_startup::environment::{List, Place};
use tollfree_startup::launch::{self, Start};
use tollfree_startup::program::Target;
use tollfree_startup::stopover::PATH_SIZE;
use tollfree_sys::arch::syscall;
use tollfree_sys::{Errno, fd, text};

struct Path(UnsafeCell<[u8; PATH_SIZE]>);

// SAFETY: nothing writes it in memory.
unsafe impl Sync for Path {}

/// The program's path, which was written to this copy's file.
#[unsafe(link_section = ".stopover")]
#[used]
static PATH: Path = Path(UnsafeCell::new([0; PATH_SIZE]));

/// Executes the program, with this process's own arguments and environment.
///
/// # Safety
///
/// Both lists must be the kernel's.
pub unsafe fn go_on(arguments: List, variables: List) -> ! {
    // SAFETY: the path ends in a NUL, and the compiler cannot know its bytes. The caller answers for the lists.
    unsafe {
        let path = CStr::from_ptr(core::hint::black_box(PATH.0.get()).cast());
        let start = |ready: Start<'_>| match ready.stopover {
            Some(_) => Err(Errno::PERM),
            None => syscall(libc::SYS_execve, [path.as_ptr().addr(), arguments.addr(), ready.variables().addr()]),
        };
        let outcome =
            launch::exec(Target::new(path), (variables, &Leftover::default()), Some(Place::Variable), || true, start);
        let (error, name) = (outcome.err().unwrap_or(Errno::NOEXEC), path.to_bytes().escape_ascii());
        let line = &mut [0; 512];
        let line = text::format(line, format_args!("tollfree: cannot run '{name}': error {}\n", error.raw_os_error()));
        let _ = rustix::io::write(fd::borrow(libc::STDERR_FILENO), line);
        loop {
            let _ = syscall(libc::SYS_exit_group, [if error == Errno::NOENT { 127 } else { 126 }]);
        }
    }
}
