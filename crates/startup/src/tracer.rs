//! Getting the image into a program that would never load it.
//!
//! The thread that is about to `exec` starts a **tracer**: a process that shares its memory, and so costs the same whatever
//! that holds. The tracer attaches, and the thread then really executes the program. So the pid, `/proc/self/exe`, the
//! arguments and the exit status are all the kernel's own doing.
//!
//! ```text
//!   the thread                       the tracer
//!   clone, and allow it to attach    attach
//!   execve                           wait
//!   ... stopped at the entry point   have it map the image, point it there, detach and exit
//!   the image reaps the tracer, patches the program, and jumps to the entry point
//! ```
//!
//! If the tracer cannot attach, it ends before the `exec`. If the image cannot be mapped, the program starts without.

#![allow(unsafe_code)] // It clones a process, and changes another's registers.

use core::ffi::{c_int, c_uint};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::{mem, ptr};

use libc::{PTRACE_CONT, PTRACE_DETACH, PTRACE_EVENT_EXEC, PTRACE_EVENT_STOP, PTRACE_LISTEN, PTRACE_SYSCALL, SIGTRAP};
use rustix::io::{Errno, FdFlags, Result, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex::{self, Flags};
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, SECOND};
use tollfree_sys::signals::with_all_blocked;
use tollfree_sys::{decode, text};

pub use crate::arch::Arrival;
use crate::arch::{self, Registers};
use crate::library::{self, Image};
use crate::seccomp;

/// The size of the tracer's stack, which has the `Shared` at its top.
const STACK: usize = 64 << 10;

// The tracer's progress. Acquire and release pair with each other throughout. The kernel stores the zero.
const GONE: u32 = 0;
const STARTED: u32 = 1;
const ALLOWED: u32 = 2;
const ATTACHED: u32 = 3;

#[repr(C, align(16))]
struct Shared {
    progress: AtomicU32,
    thread: usize,
    image: Image,
}

/// A tracer that has attached to this thread. Dropping it, as after an `exec` that has failed, ends it.
pub struct Tracer {
    pid: usize,
    shared: *mut Shared,
}

impl Tracer {
    /// Starts one that will map the image from this library.
    #[inline(never)]
    pub fn start(library: &[u8]) -> Result<Self> {
        if !seccomp::children_share_our_pid_namespace() || would_lose_capabilities() {
            return Err(Errno::PERM);
        }
        let (image, thread) = (library::image(library)?, rustix::thread::gettid().as_raw_pid() as usize);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address. The tracer gets the rest of the mapping for a stack, has every signal
        // blocked, and reads the `Shared` only through a shared reference.
        unsafe {
            let stack = mm::mmap_anonymous(ptr::null_mut(), STACK, access, MapFlags::PRIVATE)?;
            let shared = stack.byte_add(STACK).cast::<Shared>().sub(1);
            shared.write(Shared { progress: AtomicU32::new(STARTED), thread, image });
            // With no exit signal, the program's own waits skip it.
            let flags = libc::CLONE_VM | libc::CLONE_UNTRACED | libc::CLONE_CHILD_CLEARTID;
            let pid = with_all_blocked(|| arch::spawn(flags, shared.addr(), (*shared).progress.as_ptr(), run));
            let tracer = Self { pid: pid.inspect_err(|_| release(shared))?, shared };
            // Under Yama only an ancestor may attach unasked. Without Yama this fails.
            let _ = syscall(libc::SYS_prctl, [libc::PR_SET_PTRACER as usize, tracer.pid]);
            let progress = &(*shared).progress;
            if progress.compare_exchange(STARTED, ALLOWED, Release, Acquire).is_ok() {
                let _ = futex::wake(progress, Flags::empty(), 1);
            }
            while progress.load(Acquire) == ALLOWED {
                let _ = futex::wait(progress, Flags::empty(), ALLOWED, None);
            }
            if progress.load(Acquire) == GONE { Err(Errno::PERM) } else { Ok(tracer) }
        }
    }

    pub(crate) fn pid(&self) -> usize {
        self.pid
    }

    /// Has the image's descriptor stay open across the `exec`.
    pub(crate) fn pass_image(&self) {
        // SAFETY: it is there until this is dropped.
        let _ = rustix::io::fcntl_setfd(unsafe { &(*self.shared).image.file }, FdFlags::empty());
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // A signal that the tracer has been shown would die with it.
        // SAFETY: the tracer is this process's child until it is reaped, and then nothing else uses its memory.
        with_all_blocked(|| unsafe {
            let _ = syscall(libc::SYS_kill, [self.pid, libc::SIGKILL as usize]);
            let _ = wait(self.pid);
            release(self.shared);
        });
    }
}

/// # Safety
///
/// No tracer may be using it.
unsafe fn release(shared: *mut Shared) {
    // SAFETY: `start` wrote it at the top of a mapping of this size.
    unsafe {
        shared.drop_in_place();
        let _ = mm::munmap(shared.add(1).byte_sub(STACK).cast(), STACK);
    }
}

/// Root gets its whole bounding set back at an `exec`, but not while an equally weak process traces it.
#[inline(never)]
fn would_lose_capabilities() -> bool {
    let (mut permitted, mut bounding) = (0, 0);
    let read = |line: &[u8]| {
        let set = |label: &[u8]| u64::from_str_radix(str::from_utf8(line.strip_prefix(label)?).ok()?.trim(), 16).ok();
        (permitted, bounding) = (set(b"CapPrm:").unwrap_or(permitted), set(b"CapBnd:").unwrap_or(bounding));
    };
    rustix::process::getuid().is_root()
        && (text::for_each_line(c"/proc/thread-self/status", &mut [0; 512], read).is_err()
            || bounding & !permitted != 0)
}

/// Whether this thread has a tracer, ours or any other.
#[inline(never)]
pub(crate) fn is_traced() -> bool {
    let mut is_traced = false;
    let read = |line: &[u8]| is_traced |= line.strip_prefix(b"TracerPid:").is_some_and(|pid| pid.trim_ascii() != b"0");
    text::for_each_line(c"/proc/thread-self/status", &mut [0; 512], read).is_ok() && is_traced
}

/// Waits for a child or a tracee. Returns which, and its status.
fn wait(pid: usize) -> Result<(usize, c_int)> {
    let mut status: c_int = 0;
    // SAFETY: the kernel writes one integer.
    let call = || unsafe { syscall(libc::SYS_wait4, [pid, &raw mut status as usize, libc::__WALL as usize]) };
    retry_on_intr(call).map(|pid| (pid, status))
}

/// The tracer's whole life. It has its parent's thread storage, and must not use it.
unsafe extern "C" fn run(shared: *const ()) -> ! {
    // SAFETY: `start` keeps it until this process has been reaped, or the thread has gone for good.
    let Shared { progress, thread, image } = unsafe { &*shared.cast() };
    // The time-out is for a parent that is killed meanwhile.
    let _ = futex::wait(progress, Flags::empty(), STARTED, Some(&clock::timespec(10 * SECOND)));
    let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;
    let mut tracee = Tracee(*thread);
    // SAFETY: the request takes no pointer.
    if progress.load(Acquire) != ALLOWED || unsafe { tracee.request(libc::PTRACE_SEIZE, 0, options as usize) }.is_err()
    {
        // SAFETY: it unmaps nothing.
        unsafe { arch::exit_without_stack(0, 0) };
    }
    progress.store(ATTACHED, Release);
    let _ = futex::wake(progress, Flags::empty(), 1);
    if tracee.next_stop(PTRACE_CONT) == Ok(SIGTRAP | PTRACE_EVENT_EXEC << 8) {
        let _ = tracee.enter(image);
        let _ = tracee.resume(PTRACE_DETACH, 0);
    }
    // The parent of a `vfork` child lives on in this memory.
    // SAFETY: the thread that mapped the stack has gone.
    unsafe { arch::exit_without_stack(shared.addr() + size_of::<Shared>() - STACK, STACK) }
}

struct Tracee(usize);

impl Tracee {
    /// # Safety
    ///
    /// `data` must be valid for that request.
    unsafe fn request(&self, request: c_uint, address: usize, data: usize) -> Result<usize> {
        // SAFETY: the caller answers for it.
        unsafe { syscall(libc::SYS_ptrace, [request as usize, self.0, address, data]) }
    }

    fn resume(&self, how: c_uint, signal: c_int) -> Result<usize> {
        // SAFETY: each of these requests takes a signal's number.
        unsafe { self.request(how, 0, signal as usize) }
    }

    /// Waits for the `exec` or a system call, and lets signals take their course meanwhile.
    fn next_stop(&mut self, how: c_uint) -> Result<c_int> {
        loop {
            // A thread takes its process's id at the `exec`.
            let (pid, status) = wait(usize::MAX)?;
            self.0 = pid;
            let _ = match (libc::WSTOPSIG(status), status >> 16) {
                _ if !libc::WIFSTOPPED(status) => return Err(Errno::SRCH),
                (SIGTRAP, PTRACE_EVENT_STOP) => self.resume(how, 0),
                (_, PTRACE_EVENT_STOP) => self.resume(PTRACE_LISTEN, 0),
                (signal, 0) if signal != SIGTRAP | 0x80 => self.resume(how, signal),
                _ => return Ok(status >> 8),
            };
        }
    }

    /// Has a tracee that has just been given its program map the image, and start there.
    fn enter(&mut self, image: &Image) -> Result<()> {
        let (at_entry, fd, mut code) = (self.registers()?, image.file.raw() as usize, 0usize);
        // SAFETY: the kernel writes one word.
        unsafe {
            self.request(libc::PTRACE_PEEKTEXT, at_entry.place_for_call().ok_or(Errno::NOEXEC)?, &raw mut code as usize)
        }?;
        let access = (libc::PROT_READ | libc::PROT_EXEC) as usize;
        let arguments = [0, image.size as usize, access, libc::MAP_PRIVATE as usize, fd, image.offset as usize];
        let registers = match self.call(&at_entry, libc::SYS_mmap, arguments) {
            Ok(base) => at_entry.arriving(base + image.entry as usize, fd, rustix::process::getpid().as_raw_pid()),
            Err(_) => {
                let _ = self.call(&at_entry, libc::SYS_close, [fd, 0, 0, 0, 0, 0]);
                at_entry.after_exec()
            }
        };
        let _ = self.write_code(&at_entry, code);
        self.set_registers(&registers)
    }

    /// Has the tracee make a system call, by code that replaces a word at its entry point.
    fn call(&mut self, at_entry: &Registers, number: i64, arguments: [usize; 6]) -> Result<usize> {
        let (code, registers) = at_entry.calling(number, arguments);
        self.write_code(at_entry, code)?;
        self.set_registers(&registers)?;
        loop {
            self.resume(PTRACE_SYSCALL, 0)?;
            self.next_stop(PTRACE_SYSCALL)?;
            if let Some(result) = self.registers()?.result_of_call(at_entry) {
                return decode(result);
            }
        }
    }

    fn write_code(&self, at_entry: &Registers, code: usize) -> Result<usize> {
        // SAFETY: the request takes the word itself.
        unsafe { self.request(libc::PTRACE_POKETEXT, at_entry.place_for_call().ok_or(Errno::NOEXEC)?, code) }
    }

    fn registers(&self) -> Result<Registers> {
        // SAFETY: zeros are valid registers, and the kernel writes one set.
        unsafe {
            let mut registers: Registers = mem::zeroed();
            self.request(libc::PTRACE_GETREGS, 0, &raw mut registers as usize).map(|_| registers)
        }
    }

    fn set_registers(&self, registers: &Registers) -> Result<()> {
        // SAFETY: the kernel reads one set.
        unsafe { self.request(libc::PTRACE_SETREGS, 0, ptr::from_ref(registers).addr()) }.map(drop)
    }
}

/// Leaves the new program with no sign of its tracer. The image calls this before the program's first instruction.
pub fn reap(tracer: c_int) {
    let _ = wait(tracer as usize);
    // After an `exec` every child's end raises SIGCHLD, which stays pending if the program inherited it blocked.
    let (wanted, at_once) = (1u64 << (libc::SIGCHLD - 1), clock::timespec(0));
    // SAFETY: zeros are a valid description. The kernel reads a mask and a time, and writes or reads one description.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        let arguments = [&raw const wanted as usize, &raw mut info as usize, &raw const at_once as usize, 8];
        if syscall(libc::SYS_rt_sigtimedwait, arguments).is_ok() && info.si_pid() != tracer {
            let own = rustix::process::getpid().as_raw_pid() as usize;
            let _ = syscall(libc::SYS_rt_sigqueueinfo, [own, libc::SIGCHLD as usize, &raw const info as usize]);
        }
    }
}
