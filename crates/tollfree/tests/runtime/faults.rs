//! A `SIGSEGV` that is no fiber's overflow goes where it would go without a group.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};

use crate::support::*;

#[test]
fn any_other_fault_is_still_a_fault() {
    let output = in_own_process(&[], || {
        // SAFETY: the page cannot be written, so the process ends here.
        On::Uring.run(|| unsafe {
            let page =
                libc::mmap(ptr::null_mut(), 4096, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
            page.cast::<u8>().write_volatile(1);
        })
    });
    assert_eq!((output.status.signal(), &output.stderr[..]), (Some(libc::SIGSEGV), &[][..]));
}

/// Relaxed: they are read after the group's threads have been joined.
static RAISED: AtomicU32 = AtomicU32::new(0);
static HANDLED: AtomicU32 = AtomicU32::new(0);

/// Makes the trapped call, and raises `SIGSEGV` before its caller can take another step.
///
/// # Safety
///
/// It must be the handler of a `SIGSYS` that `rt_sigaction` has raised.
unsafe extern "C" fn call_and_raise(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a context, which holds the arguments of a valid `rt_sigaction`.
    unsafe {
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let [signal, new, old, size] =
            [libc::REG_RDI, libc::REG_RSI, libc::REG_RDX, libc::REG_R10].map(|name| registers[name as usize]);
        // The kernel ignores the high half of the signal's number. The filter does not, and lets this call pass.
        asm!("syscall", inout("rax") libc::SYS_rt_sigaction => registers[libc::REG_RAX as usize],
            in("rdi") signal | 1 << 32, in("rsi") new, in("rdx") old, in("r10") size, out("rcx") _, out("r11") _);
        if new != 0 {
            RAISED.fetch_add(1, Relaxed);
            libc::raise(libc::SIGSEGV);
        }
    }
}

#[test]
fn the_programs_handler_serves_from_the_moment_that_it_is_replaced() {
    extern "C" fn count(_: c_int) {
        HANDLED.fetch_add(1, Relaxed);
    }
    passes_in_own_process(&[], || {
        // SAFETY: zeroes are a valid action, and each handler has the form that its flags declare.
        unsafe {
            libc::signal(libc::SIGSEGV, count as *const () as usize);
            let mut action: libc::sigaction = mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (call_and_raise as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGSYS, &action, ptr::null_mut());
        }
        let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, 0, offset as u32);
        install_filter(vec![
            load(offset_of!(seccomp_data, nr)),
            step(BPF_JMP | BPF_JEQ, 5, libc::SYS_rt_sigaction as u32),
            load(offset_of!(seccomp_data, args)),
            step(BPF_JMP | BPF_JEQ, 3, libc::SIGSEGV as u32),
            load(offset_of!(seccomp_data, args) + 4),
            step(BPF_JMP | BPF_JEQ, 1, 0),
            step(BPF_RET, 0, libc::SECCOMP_RET_TRAP),
        ]);
        On::Uring.run(|| ());
        assert_eq!((RAISED.load(Relaxed), HANDLED.load(Relaxed)), (1, 1));
    });
}
