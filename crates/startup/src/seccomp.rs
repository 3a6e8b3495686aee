//! Whether the seccomp filters that a process was started under let the library work.
//!
//! An unprivileged process cannot read its filters, and a filter may kill for a call that it does not know. So the only
//! way to learn is to make the library's calls in a process that may die. `tollfree run` does that once, and tells its
//! descendants how many filters it tried. A program that was preloaded by hand does it at its own start.

#![allow(unsafe_code)] // It forks without libc, and makes system calls by number.

use core::ffi::{CStr, c_long};

use libc::*;
use rustix::io::retry_on_intr;
use tollfree_sys::arch::syscall;
use tollfree_sys::text;

use crate::{arch, file};

/// The filters of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filters {
    /// The process has this many.
    Count(u32),
    /// The process has some. Linux counts them since 5.9.
    Uncounted,
    /// The process's status cannot be read, as where `/proc` is not mounted.
    Unknown,
}

impl Filters {
    /// The filters of the calling thread.
    pub fn current() -> Self {
        Self::listed_in(c"/proc/thread-self/status")
    }

    /// The filters that a status file lists. A kernel without seccomp has neither line.
    pub fn listed_in(status: &CStr) -> Self {
        let mut filters = Self::Count(0);
        let read = text::for_each_line(status, &mut [0; 2048], |line| {
            let number = |label: &[u8]| Some(str::from_utf8(line.strip_prefix(label)?).ok()?.trim().parse::<u32>());
            if number(b"Seccomp:").is_some_and(|mode| mode != Ok(0)) {
                filters = Self::Uncounted;
            } else if let Some(count) = number(b"Seccomp_filters:") {
                filters = count.map_or(Self::Unknown, Self::Count);
            }
        });
        read.map_or(Self::Unknown, |()| filters)
    }

    /// How many there are, if that is known.
    pub fn count(self) -> Option<u32> {
        if let Self::Count(count) = self { Some(count) } else { None }
    }

    /// Whether the library may work under these, which are the caller's own. `tried` is how many the launcher found
    /// harmless, if there was a launcher.
    ///
    /// A filter that came after the launcher is a program's own sandbox, which may well kill for the trial's `clone`.
    pub fn allow_library(self, tried: Option<u32>) -> bool {
        match (self, tried) {
            (Self::Count(0), _) => true,
            (Self::Count(count), Some(tried)) => count <= tried,
            (Self::Count(_) | Self::Uncounted, None) => survives_calls(calls()),
            (Self::Uncounted, Some(_)) | (Self::Unknown, _) => false,
        }
    }
}

/// As a descriptor or an address, this names nothing. A filter runs before the kernel finds that out.
const BAD: c_int = -1;

/// The system calls that the library may make of its own accord, whatever the arguments. **Add each new one here or
/// below.** The relay's are left out: it is a process of its own, and hardened services forbid some of them.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    SYS_accept4, SYS_bind, SYS_clock_gettime, SYS_close, SYS_connect, SYS_dup3, SYS_epoll_ctl,
    SYS_fgetxattr, SYS_fstat, SYS_fstatfs, SYS_ftruncate, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getpeername,
    SYS_getpid, SYS_getrandom, SYS_getsockname, SYS_getsockopt, SYS_gettid, SYS_getuid, SYS_listen, SYS_lseek,
    SYS_madvise, SYS_memfd_create, SYS_mremap, SYS_munlock, SYS_munmap, SYS_nanosleep, SYS_newfstatat, SYS_pread64,
    SYS_preadv, SYS_pwrite64, SYS_pwritev, SYS_read, SYS_recvfrom, SYS_recvmsg, SYS_rt_sigaction, SYS_rt_tgsigqueueinfo,
    SYS_sched_yield, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown, SYS_tgkill, SYS_write,
    // For the rendezvous.
    SYS_faccessat, SYS_fchmodat, SYS_getdents64, SYS_getrusage, SYS_readlinkat, SYS_unlinkat,
    // For dormant sockets.
    SYS_shmat, SYS_shmctl, SYS_shmget,
    // For a tap.
    SYS_pipe2, SYS_tee,
];

/// The calls whose arguments filters commonly test, with the values that the library gives them.
const CALLS_WITH_ARGUMENTS: &[(c_long, [c_int; 4])] = &[
    (SYS_socket, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, 0]),
    (SYS_socket, [AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, 0]),
    (SYS_socket, [AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG, 0]),
    (SYS_socket, [AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_ROUTE, 0]),
    (SYS_socketpair, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, BAD]),
    (SYS_openat, [AT_FDCWD, BAD, O_WRONLY | O_CLOEXEC, 0]),
    (SYS_openat, [AT_FDCWD, BAD, O_RDWR | O_CLOEXEC, 0]),
    (SYS_mmap, [0, 0, PROT_READ | PROT_WRITE, MAP_SHARED]),
    (SYS_mprotect, [BAD, 0, PROT_READ | PROT_WRITE | PROT_EXEC, 0]),
    (SYS_fcntl, [BAD, F_DUPFD_CLOEXEC, 0, 0]),
    (SYS_fcntl, [BAD, F_GETFD, 0, 0]),
    (SYS_fcntl, [BAD, F_SETFD, 0, 0]),
    (SYS_fcntl, [BAD, F_OFD_GETLK, 0, 0]),
    (SYS_fcntl, [BAD, F_OFD_SETLK, 0, 0]),
    (SYS_fcntl, [BAD, F_GETLK, 0, 0]),
    (SYS_fcntl, [BAD, F_SETLK, 0, 0]),
    (SYS_fcntl, [BAD, F_GETFL, 0, 0]),
    (SYS_fcntl, [BAD, F_ADD_SEALS, 0, 0]),
    (SYS_fcntl, [BAD, F_GET_SEALS, 0, 0]),
    (SYS_fcntl, [BAD, F_GETPIPE_SZ, 0, 0]),
    (SYS_fcntl, [BAD, F_SETPIPE_SZ, 0, 0]),
    (SYS_ioctl, [BAD, FIONREAD as c_int, 0, 0]),
    (SYS_ioctl, [BAD, TIOCOUTQ as c_int, 0, 0]),
    (SYS_futex, [BAD, FUTEX_WAIT, 0, 0]),
    (SYS_futex, [BAD, FUTEX_WAKE, 0, 0]),
    // No process has this number, and signal 0 only asks.
    (SYS_kill, [c_int::MAX, 0, 0, 0]),
    // With no descriptor and no time-out it would wait for ever.
    (SYS_ppoll, [BAD, 1, 0, 0]),
    (SYS_prlimit64, [0, RLIMIT_NOFILE as c_int, BAD, 0]),
    (SYS_prlimit64, [0, RLIMIT_LOCKS as c_int, 0, 0]),
];

/// What the tracer and the image need besides. Many filters that allow the library kill for `ptrace`.
const TRACER_CALLS: &[(c_long, [c_int; 4])] = &[
    (SYS_ptrace, [PTRACE_SEIZE as c_int, BAD, 0, 0]),
    (SYS_prctl, [PR_SET_PTRACER, 0, 0, 0]),
    (SYS_prctl, [PR_GET_DUMPABLE, 0, 0, 0]),
    (SYS_sendfile, [BAD, BAD, 0, 0]),
    (SYS_execveat, [BAD, BAD, 0, 0]),
    (SYS_set_tid_address, [0, 0, 0, 0]),
    (SYS_rt_sigtimedwait, [BAD, 0, 0, 0]),
    (SYS_rt_sigqueueinfo, [BAD, 0, 0, 0]),
];

/// The variable in which the launcher says whether its filters spare a tracer, as `1` or `0`.
pub const PTRACE_VARIABLE: &str = "TOLLFREE_SECCOMP_PTRACE";

/// Whether a child can make the tracer's calls and live.
pub fn survives_tracing() -> bool {
    let calls = arch::IMAGE_CALLS.iter().map(|&number| (number, [BAD, 0, 0, 0])).chain(TRACER_CALLS.iter().copied());
    survives_calls(calls)
}

/// The number of each system call that the trial makes.
pub fn tried_calls() -> impl Iterator<Item = c_long> {
    calls().map(|(number, _)| number).chain([SYS_rt_sigprocmask, SYS_clone, SYS_wait4, SYS_exit_group])
}

fn calls() -> impl Iterator<Item = (c_long, [c_int; 4])> {
    let plain = CALLS.iter().chain(arch::LEGACY_CALLS).map(|&number| (number, [BAD, 0, 0, 0]));
    plain.chain(CALLS_WITH_ARGUMENTS.iter().copied())
}

/// Whether a child can make these calls and live. A call that only fails does no harm: the library then leaves
/// the connection in the kernel.
fn survives_calls(calls: impl Iterator<Item = (c_long, [c_int; 4])>) -> bool {
    // SAFETY: the child makes only system calls. None names any memory, and nothing uses what they open.
    unsafe { survives(|| calls.for_each(|(number, arguments)| _ = syscall(number, arguments.map(|it| it as usize)))) }
}

/// Whether a child, made for the purpose, lives through `work`.
///
/// # Safety
///
/// No fork handler runs. So unless this is the only thread, `work` must not allocate or take a lock. It must not unwind.
pub unsafe fn survives(work: impl FnOnce()) -> bool {
    if !children_share_our_pid_namespace() {
        return false;
    }
    // With no exit signal the program gets no SIGCHLD, and its own waits skip the child. A debugger is not told either.
    // SAFETY: the child has a copy of the memory, and never returns.
    let child = match unsafe { syscall(SYS_clone, [CLONE_UNTRACED as usize]) } {
        Ok(0) => run_without_core_dump(work),
        Ok(child) => child,
        Err(_) => return false,
    };
    let mut status: c_int = -1;
    // SAFETY: the kernel writes one integer.
    let waited = retry_on_intr(|| unsafe { syscall(SYS_wait4, [child, &raw mut status as usize, __WALL as usize]) });
    waited.is_ok() && status == 0
}

/// After `unshare(CLONE_NEWPID)` the first child is the namespace's init, and once that exits no `fork` succeeds.
pub(crate) fn children_share_our_pid_namespace() -> bool {
    let inode = |path: &CStr| file::status(AT_FDCWD, path.as_ptr(), 0).map(|status| status.st_ino).ok();
    inode(c"/proc/thread-self/ns/pid") == inode(c"/proc/thread-self/ns/pid_for_children")
}

fn run_without_core_dump(work: impl FnOnce()) -> ! {
    // A blocked SIGSYS kills, whatever handler the program has. At a limit of one byte no core is dumped, even to a pipe.
    let (signals, core) = (u64::MAX, rlimit { rlim_cur: 1, rlim_max: 1 });
    // SAFETY: the kernel only reads the two values above.
    unsafe {
        let _ = syscall(SYS_rt_sigprocmask, [SIG_BLOCK as usize, &raw const signals as usize, 0, size_of::<u64>()]);
        let _ = syscall(SYS_prlimit64, [0, RLIMIT_CORE as usize, &raw const core as usize]);
        work();
        loop {
            let _ = syscall(SYS_exit_group, [0]);
        }
    }
}
