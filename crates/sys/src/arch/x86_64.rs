//! x86-64.

use core::arch::asm;
use core::arch::x86_64::{__cpuid, __cpuid_count, _MM_HINT_T0, _mm_prefetch, _rdtsc};
use core::ffi::c_void;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use rustix::io::Result;

/// The largest page that this architecture's kernels use. Offsets that must be mapped on their own are multiples of it.
pub const MAX_PAGE_SIZE: usize = 4096;

/// The plainest call that waits on an epoll set, and so the one that a seccomp filter is likeliest to allow.
pub const SYS_EPOLL_WAIT: i64 = libc::SYS_epoll_wait;

/// Aligned to a pair of cache lines, which is what the prefetcher moves together.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(128))]
pub struct CacheAligned;

/// Enters the kernel without passing through libc. For calls, and caller-made arguments, that rustix has no form of, and for
/// those that the preloaded library [must not see](OWN_CALL). It does see a program's rustix calls, and so this project's too.
///
/// # Safety
///
/// The arguments must be valid for that system call.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: i64, arguments: [usize; N]) -> Result<usize> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: these are the registers that the kernel reads and clobbers, and the caller answers for the call.
    unsafe {
        asm!(
            "syscall",
            ".4byte {mark}",
            mark = const u32::from_le_bytes(OWN_CALL),
            inlateout("rax") number as isize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    crate::result::decode(result)
}

/// The call that newer architectures have in place of one that only older ones have. Any other stands for itself.
#[inline]
pub fn modern_form(number: i64) -> i64 {
    match number {
        libc::SYS_open => libc::SYS_openat,
        libc::SYS_pipe => libc::SYS_pipe2,
        libc::SYS_dup2 => libc::SYS_dup3,
        libc::SYS_poll => libc::SYS_ppoll,
        libc::SYS_select => libc::SYS_pselect6,
        libc::SYS_epoll_create => libc::SYS_epoll_create1,
        libc::SYS_epoll_wait => libc::SYS_epoll_pwait,
        libc::SYS_fork => libc::SYS_clone,
        libc::SYS_creat => libc::SYS_openat,
        libc::SYS_eventfd => libc::SYS_eventfd2,
        libc::SYS_signalfd => libc::SYS_signalfd4,
        libc::SYS_inotify_init => libc::SYS_inotify_init1,
        _ => number,
    }
}

/// The address of the top of the stack.
#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) address, options(nomem, nostack, preserves_flags)) };
    address
}

/// The processor's count of cycles, which runs at 1 GHz or more. Reading it waits for no other instruction.
#[inline(always)]
pub(crate) fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and the kernel's own clock uses it.
    unsafe { _rdtsc() }
}

/// The CPU that this thread is on. The kernel keeps its number where `rdpid` reads it, as the vDSO does.
#[inline(always)]
pub(crate) fn cpu() -> u32 {
    const UNKNOWN: u8 = 0;
    const PRESENT: u8 = 1;
    const ABSENT: u8 = 2;
    /// Whether the processor has that instruction. Relaxed: all threads find the same.
    static RDPID: AtomicU8 = AtomicU8::new(UNKNOWN);
    #[inline(never)]
    #[allow(unused_unsafe)] // Rust 1.88 needs it.
    fn ask_kernel() -> u32 {
        if RDPID.load(Relaxed) == UNKNOWN {
            // SAFETY: every x86-64 processor has `cpuid`.
            let is_present = unsafe { __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx & 1 << 22 != 0 };
            RDPID.store(if is_present { PRESENT } else { ABSENT }, Relaxed);
        }
        rustix::thread::sched_getcpu() as u32
    }
    if RDPID.load(Relaxed) != PRESENT {
        return ask_kernel();
    }
    let both: u64;
    // SAFETY: the processor has the instruction, which only reads a register.
    unsafe { asm!("rdpid {}", out(reg) both, options(nomem, nostack, preserves_flags)) };
    // The node's number lies above.
    both as u32 & 0xfff
}

/// Starts fetching a cache line.
#[inline]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address as *const i8) }
}

/// Starts fetching a cache line that is about to be written, and so takes it from the other CPUs.
#[inline]
pub fn prefetch_to_write(address: usize) {
    // SAFETY: as above. Processors that lack the instruction take it for a no-op.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags)) }
}

/// Ends the process with `SIGILL`.
pub fn abort() -> ! {
    // SAFETY: the instruction only traps.
    unsafe { asm!("ud2", options(noreturn, nomem, nostack)) }
}

/// What follows each instruction of [`syscall`], which therefore gets no jump. It is a `nop` that no compiler emits.
pub const OWN_CALL: [u8; 4] = [0x0f, 0x1f, 0x40, 0x74];

/// The number whose `close` is [`leave_library`]. No descriptor has it.
pub const LEAVING: i32 = -0x746f_6c6c;

/// Has the preloaded library pass all of this process's later `syscall` instructions to the kernel. It is for a copy of the
/// program that was made behind the library's back, where the table is wrong. Without a library it does nothing.
pub fn leave_library() {
    // SAFETY: the call fails with `EBADF`, and these are the registers that it clobbers.
    unsafe {
        asm!(
            "mov edi, {leaving}", "mov eax, {close}", "syscall",
            leaving = const LEAVING, close = const libc::SYS_close,
            out("rax") _, out("rdi") _, out("rcx") _, out("r11") _, options(nostack),
        );
    }
}

/// What marks code that links any of tollfree's crates. It starts like a `syscall`, so the search for those finds it.
pub const CRATE_SIGNATURE: &[u8] = b"\x0f\x05tollcrate";

#[used]
static SIGNED: unsafe extern "C" fn() = {
    #[unsafe(naked)]
    unsafe extern "C" fn signature() {
        // SAFETY: nothing calls it.
        core::arch::naked_asm!("syscall", ".ascii \"tollcrate\"", ".skip 16, 0xcc")
    }
    signature
};

unsafe extern "C" {
    pub(super) fn memmove(to: *mut c_void, from: *const c_void, size: usize) -> *mut c_void;
}

/// Copies to or from memory that another process may write meanwhile.
///
/// The compiler may assume that nothing races with `ptr::copy`, and read the source again in place of the copy. It
/// cannot see into this one, which acts as a relaxed atomic access to each byte. So only a fence, or a release or
/// acquire beside it, orders a copy.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `size` bytes, and no reference may cover bytes that are written,
/// except to atomics.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, size: usize) {
    // SAFETY: `memmove` touches just those bytes, and the call follows C's convention.
    unsafe {
        asm!("call {}", in(reg) memmove as *const (), in("rdi") to, in("rsi") from, in("rdx") size, clobber_abi("C"))
    }
}

/// Like [`copy`], but four or eight aligned bytes move as one.
///
/// # Safety
///
/// As for `copy`.
#[inline(always)]
pub unsafe fn copy_untorn(from: *const u8, to: *mut u8, size: usize) {
    // SAFETY: each form touches just those bytes.
    unsafe {
        match size {
            8 => asm!(
                "mov {word}, [{from}]", "mov [{to}], {word}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _, options(nostack, preserves_flags),
            ),
            4 => asm!(
                "mov {word:e}, [{from}]", "mov [{to}], {word:e}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _, options(nostack, preserves_flags),
            ),
            1 => asm!(
                "mov {byte}, [{from}]", "mov [{to}], {byte}",
                from = in(reg) from, to = in(reg) to, byte = out(reg_byte) _, options(nostack, preserves_flags),
            ),
            _ => copy(from, to, size),
        }
    }
}
