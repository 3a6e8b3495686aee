//! The program's mapping of a space, and the faults in it.
//!
//! Faults come as `SIGSEGV`, since `userfaultfd` takes a privilege or is filtered out in containers. The handler may be
//! on a small stack, and under any lock. So it only passes the address to the space's **pager** thread, and sleeps.

use std::ffi::{c_int, c_void};
use std::io::{self, Error, PipeWriter, Read, Result, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Once, OnceLock};
use std::thread::JoinHandle;
use std::{mem, process, ptr};

use tollfree_rma::paged::{self, IN_USE, RANGES};
use tollfree_rma::{Region, port};
use tollfree_sys::arch::syscall;
use tollfree_sys::page_size;

/// What the handler knows of a range. Relaxed: a thread that faults there got its address after these were set.
struct Paged {
    /// Zero unless it has a pager.
    len: AtomicUsize,
    pipe: AtomicI32,
    process: AtomicU32,
}

static PAGED: [Paged; RANGES] =
    [const { Paged { len: AtomicUsize::new(0), pipe: AtomicI32::new(-1), process: AtomicU32::new(0) } }; RANGES];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// A second mapping of a region, at one of the ranges that are set aside. It starts out writable.
pub struct View {
    range: usize,
    pub start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for View {}

impl View {
    pub fn map(region: &Region, range: usize) -> Result<Self> {
        let (wanted, len) = (ptr::without_provenance_mut(paged::start_of(range)), region.len());
        let refused = |what| {
            Error::new(
                Error::last_os_error().kind(),
                format!("cannot {what} at {wanted:?}: {}", Error::last_os_error()),
            )
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the first call replaces nothing, and the others change only what it has mapped. With an old length of
        // zero, `mremap` leaves the region's own mapping as it is.
        unsafe {
            if libc::mmap(wanted, len, libc::PROT_NONE, flags, -1, 0) != wanted {
                return Err(refused("reserve the space"));
            }
            IN_USE.fetch_or(1 << range, Relaxed);
            let view = Self { range, start: ptr::with_exposed_provenance_mut(wanted.addr()), len };
            if libc::mremap(region.as_ptr().cast(), 0, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, wanted) != wanted
            {
                return Err(refused("map the space"));
            }
            // A child would write to this node's pages unseen.
            libc::madvise(wanted, len, libc::MADV_DONTFORK);
            Ok(view)
        }
    }

    pub fn protect(&self, pages: Range<usize>, protection: c_int) -> Result<()> {
        assert!(pages.end * page_size() <= self.len);
        let start = self.start.wrapping_add(pages.start * page_size());
        // SAFETY: the pages are this mapping's, and the pager serves whoever faults on them.
        let has_failed = unsafe { libc::mprotect(start.cast(), pages.len() * page_size(), protection) } != 0;
        if has_failed { Err(Error::last_os_error()) } else { Ok(()) }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own. In a forked child, it is one that nothing else is put at.
        unsafe { libc::munmap(self.start.cast(), self.len) };
        IN_USE.fetch_and(!(1 << self.range), Relaxed);
    }
}

/// The thread that serves a view's faults.
pub struct Pager {
    range: usize,
    pipe: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

impl Pager {
    /// `serve` is given each fault's page. If it fails, the access can neither go on nor fail, and the process ends.
    pub fn start(
        range: usize,
        len: usize,
        mut serve: impl FnMut(usize) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (mut faults, pipe) = io::pipe()?;
        let thread = port::spawn_thread("tollfree-pager", move || {
            let mut fault = [[0; 8]; 2];
            while faults.read_exact(fault.as_flattened_mut()).is_ok()
                && let [offset, served] = fault.map(usize::from_ne_bytes)
                && served != 0
            {
                serve(offset / page_size()).unwrap_or_else(|error| end_process(&error));
                // SAFETY: the word is on the stack of a thread that stays in its handler until this store. The wake-up
                // only passes the address.
                unsafe {
                    // Release: pairs with the load in `await_pager`.
                    AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(served)).store(1, Release);
                    let _ =
                        syscall(libc::SYS_futex, [served, (libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG) as usize, 1]);
                }
            }
        })?;
        install_handler();
        PAGED[range].pipe.store(pipe.as_raw_fd(), Relaxed);
        PAGED[range].process.store(process::id(), Relaxed);
        PAGED[range].len.store(len, Relaxed);
        Ok(Self { range, pipe, thread: Some(thread) })
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        let (paged, thread) = (&PAGED[self.range], self.thread.take());
        paged.len.store(0, Relaxed);
        // A child may hold the pipe open, so a fault of zeros ends the thread. A forked child has no such thread.
        if paged.process.load(Relaxed) == process::id() && self.pipe.write_all(&[0; 16]).is_ok() {
            port::join_thread(thread);
        } else {
            mem::forget(thread);
        }
    }
}

/// The thread that has faulted may hold the lock on standard error, or any that `exit` needs.
fn end_process(error: &Error) -> ! {
    let line = format!("tollfree: a page of shared virtual memory cannot be had: {error}\n");
    // SAFETY: it writes the line's bytes, and ends the process.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        libc::_exit(1)
    }
}

fn install_handler() {
    static INSTALLED: Once = Once::new();
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only system calls.
    INSTALLED.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut action);
        PREVIOUS.get_or_init(|| action);
        // The earlier handler's mask stays, for the faults that are passed on to it.
        (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
    });
}

/// Returns whether a pager has served the fault.
fn await_pager(address: usize) -> bool {
    let Some(range) = paged::range_at(address) else { return false };
    let (paged, offset, served) = (&PAGED[range], address - paged::start_of(range), AtomicU32::new(0));
    if offset >= paged.len.load(Relaxed) || paged.process.load(Relaxed) != process::id() {
        return false;
    }
    let fault = [offset, served.as_ptr().expose_provenance()];
    let write = [paged.pipe.load(Relaxed) as usize, fault.as_ptr().expose_provenance(), size_of_val(&fault)];
    let wait = [fault[1], (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as usize, 0, 0];
    let all = u64::MAX;
    // SAFETY: the calls only read this frame. They are raw, so they leave `errno` alone and park no fiber.
    unsafe {
        // A handler that jumped out would leave the pager a dead frame. Returning from this one restores the mask.
        let _ =
            syscall(libc::SYS_rt_sigprocmask, [libc::SIG_BLOCK as usize, (&raw const all).expose_provenance(), 0, 8]);
        while let Err(error) = syscall(libc::SYS_write, write) {
            if error.raw_os_error() != libc::EINTR {
                return false;
            }
        }
        // Acquire: pairs with the pager's store.
        while served.load(Acquire) == 0 {
            let _ = syscall(libc::SYS_futex, wait);
        }
    }
    true
}

/// # Safety
///
/// The arguments must be those of a signal handler with `SA_SIGINFO`.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid record, and the earlier handler is called in the form that its flags declare.
    unsafe {
        let is_fault = (*info).si_code > 0;
        let Some(previous) = PREVIOUS.get().filter(|_| !(is_fault && await_pager((*info).si_addr().addr()))) else {
            return;
        };
        let handler = previous.sa_sigaction;
        if handler == libc::SIG_DFL || (handler == libc::SIG_IGN && is_fault) {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        } else if handler != libc::SIG_IGN {
            // A handler that takes only the signal ignores the other registers.
            mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                signal, info, context,
            );
        }
    }
}
