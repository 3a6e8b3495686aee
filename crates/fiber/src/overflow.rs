//! Turns a fault in a fiber's guard into a message that names the fiber. Any other fault goes where it went before.

#![allow(unsafe_code)] // A signal handler.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{self, Cursor, Write};
use std::sync::{Once, OnceLock};
use std::{mem, process, ptr};

use crate::fiber::Identity;
use crate::running::with_running;

const SIGNAL_STACK: usize = 64 << 10;

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();
static STACK_SETTING: OnceLock<&'static str> = OnceLock::new();

thread_local! {
    static HAS_SIGNAL_STACK: Cell<bool> = const { Cell::new(false) };
}

/// Says what the report of an overflow tells the reader to raise, for a language other than Rust.
pub fn name_stack_setting(name: &'static str) {
    STACK_SETTING.get_or_init(|| name);
}

/// Where the handler runs on this thread, since the fiber's own stack is full.
pub struct SignalStack {
    _memory: Vec<u8>,
    previous: libc::stack_t,
}

impl SignalStack {
    /// Fails if the thread has one already: if two were dropped out of order, the second would restore freed memory.
    pub fn install() -> io::Result<Self> {
        if HAS_SIGNAL_STACK.get() {
            return Err(io::Error::other("this thread already has a scheduler"));
        }
        let mut memory = Vec::<u8>::with_capacity(SIGNAL_STACK);
        let stack = libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags: 0, ss_size: SIGNAL_STACK };
        let mut previous = stack;
        // SAFETY: `drop` takes the memory away from the kernel before freeing it.
        if unsafe { libc::sigaltstack(&stack, &mut previous) } != 0 {
            return Err(io::Error::last_os_error());
        }
        static HANDLER: Once = Once::new();
        // SAFETY: zeroes are a valid `sigaction`, and the handler is safe in a signal.
        HANDLER.call_once(|| unsafe {
            let (mut ours, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
            // Another thread may fault as soon as ours is in place, so the program's must be known by then.
            libc::sigaction(libc::SIGSEGV, ptr::null(), &mut previous);
            PREVIOUS.get_or_init(|| previous);
            ours.sa_sigaction = on_fault as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGSEGV, &ours, ptr::null_mut());
        });
        HAS_SIGNAL_STACK.set(true);
        Ok(Self { _memory: memory, previous })
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: this is what the thread had before.
        unsafe { libc::sigaltstack(&self.previous, ptr::null_mut()) };
        HAS_SIGNAL_STACK.set(false);
    }
}

/// # Safety
///
/// The arguments must be those of a signal handler with `SA_SIGINFO`.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid record.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    if let Some(fiber) = with_running(|fiber| fiber.identity.get()).flatten()
        && code > 0
        && (fiber.guard.0..fiber.guard.1).contains(&address)
    {
        with_running(|running| running.with_name(|name| report(fiber, name)));
        process::abort();
    }
    let (handler, flags) = PREVIOUS.get().map_or((libc::SIG_DFL, 0), |action| (action.sa_sigaction, action.sa_flags));
    type Detailed = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the previous handler is called in the form that its flags declare.
    unsafe {
        match handler {
            // Sent by a process, not by a fault.
            libc::SIG_IGN if code <= 0 => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            _ if flags & libc::SA_SIGINFO != 0 => mem::transmute::<usize, Detailed>(handler)(signal, info, context),
            _ => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// Writes to standard error without allocating or locking.
fn report(Identity { serial, spawned_at, .. }: Identity, own_name: Option<&str>) {
    let mut name = [0u8; 16];
    // SAFETY: a thread's name takes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let name = name.split(|&byte| byte == 0).next().and_then(|name| name.utf8_chunks().next());
    let name = name.map_or("", |chunk| chunk.valid());
    let mut line = Cursor::new([0; 1024]);
    let _ = write!(line, "tollfree: fiber {serial}");
    if let Some(own_name) = own_name {
        let _ = write!(line, " '{own_name:.100}'");
    }
    let _ = writeln!(
        line,
        " of client '{name}', spawned at {spawned_at}, has overflowed its stack; \
         raise {}",
        STACK_SETTING.get().unwrap_or(&"Group::stack_size")
    );
    let arguments = [libc::STDERR_FILENO as usize, line.get_ref().as_ptr() as usize, line.position() as usize];
    // SAFETY: the kernel reads only what has been written. The preloaded library would serve rustix's call on this small stack.
    let _ = unsafe { tollfree_sys::arch::syscall(libc::SYS_write, arguments) };
}
