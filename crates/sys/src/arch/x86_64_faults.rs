//! Access to memory that may be bad, for x86-64.
//!
//! As in the kernel, an **exception table** lists each instruction that may fault, and where to go on if it does. A handler of
//! `SIGSEGV` and `SIGBUS` calls [`recover`], and the access then reports failure. One that succeeds costs nothing extra.
//! In a process with no such handler, a fault is fatal as usual.
//!
//! A copy is made by libc's `memmove`, which is tuned to the processor. That function has no frame and saves no register,
//! so a fault in it is known by the return address on top of the stack, and is left by popping that address.

use core::arch::asm;
use core::ffi::c_void;
use core::slice;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use libc::{REG_RIP, REG_RSP, ucontext_t};

use super::x86_64::memmove;

/// The smallest page that this architecture's kernels use.
pub(crate) const MIN_PAGE_SIZE: usize = 4096;
/// No address space reaches this far, though a pointer with a tag may.
pub(crate) const ADDRESS_LIMIT: usize = 1 << 56;

/// Relaxed: either value works, and the code that it points to is there from the start.
static MEMMOVE: AtomicPtr<c_void> = AtomicPtr::new(memmove as *mut c_void);

/// An entry of the table. Each address is relative to its own field, so the loader has nothing to relocate.
#[repr(C)]
struct Entry {
    at: i32,
    landing: i32,
    /// Nonzero if `at` is the return address of a call of `memmove`, and zero if it is the faulting instruction.
    is_call: i32,
}

/// The text of an entry whose landing is the operand `failed`. `R` keeps the linker from discarding the section.
macro_rules! entry {
    ($at:literal, $is_call:literal) => {
        concat!(
            ".pushsection tollfree_faults, \"aR\", @progbits; .balign 4\n",
            concat!(".long ", $at, " - .; .long {failed} - .; .long ", $is_call, "\n"),
            ".popsection"
        )
    };
}

fn table() -> &'static [Entry] {
    let (start, end): (*const Entry, *const Entry);
    // SAFETY: the linker defines both symbols, around a section that holds only entries.
    unsafe {
        asm!(
            ".pushsection tollfree_faults, \"aR\", @progbits; .balign 4; .popsection",
            ".hidden __start_tollfree_faults, __stop_tollfree_faults",
            "lea {}, [rip + __start_tollfree_faults]",
            "lea {}, [rip + __stop_tollfree_faults]",
            out(reg) start, out(reg) end, options(nomem, nostack, preserves_flags),
        );
        slice::from_raw_parts(start, (end.addr() - start.addr()) / size_of::<Entry>())
    }
}

fn landing(at: usize, is_call: bool) -> Option<usize> {
    let absolute = |field: &i32| core::ptr::from_ref(field).addr().wrapping_add_signed(*field as isize);
    let entry = table().iter().find(|entry| absolute(&entry.at) == at && (entry.is_call != 0) == is_call)?;
    Some(absolute(&entry.landing))
}

/// Makes the access that has faulted at `address` report failure, if it is one of this module's. Returns whether it is.
///
/// # Safety
///
/// The context must be the kernel's, for that fault. `may_be_copying` must be false unless the thread was running code
/// in which any other fault is fatal: elsewhere, the top of the stack may hold a stale return address.
pub unsafe fn recover(context: &mut ucontext_t, address: usize, may_be_copying: bool) -> bool {
    let registers = &mut context.uc_mcontext.gregs;
    let (at, stack) = (registers[REG_RIP as usize] as usize, registers[REG_RSP as usize] as usize);
    // A fault in the stack pointer's page or just below is an overflow, and the top of that stack may not be readable.
    let is_overflow = (stack.wrapping_sub(MIN_PAGE_SIZE)..=stack | (MIN_PAGE_SIZE - 1)).contains(&address);
    let resume = match landing(at, false) {
        None if may_be_copying && !is_overflow => {
            // SAFETY: the caller answers for the context, so this is a thread's stack.
            landing(unsafe { (stack as *const usize).read() }, true).map(|landing| (landing, stack + 8))
        }
        found => found.map(|landing| (landing, stack)),
    };
    let Some((landing, stack)) = resume else { return false };
    (registers[REG_RIP as usize], registers[REG_RSP as usize]) = (landing as i64, stack as i64);
    true
}

/// Has [`try_copy`] call this function. The `memmove` that the loader binds may be a sanitizer's, which has a frame.
///
/// # Safety
///
/// It must be libc's own `memmove`.
pub unsafe fn use_memmove(function: *mut c_void) {
    MEMMOVE.store(function, Relaxed);
}

/// Like [`copy`](super::copy), but returns false if it faults. Any of the bytes may have been copied by then.
///
/// # Safety
///
/// As for `copy`, for those of the bytes that can be accessed.
#[inline(always)]
#[must_use]
pub unsafe fn try_copy(from: *const u8, to: *mut u8, size: usize) -> bool {
    // SAFETY: `memmove` touches just those bytes, and the call follows C's convention. `recover` leaves the stack and
    // the saved registers as a return would.
    unsafe {
        asm!(
            "call {memmove}", "2:", entry!("2b", 1),
            memmove = in(reg) MEMMOVE.load(Relaxed), failed = label { return false },
            in("rdi") to, in("rsi") from, in("rdx") size, clobber_abi("C"),
        );
    }
    true
}

/// Like [`try_copy`], but whole cache lines go straight to memory. A later release orders them as it does other stores.
///
/// # Safety
///
/// As for `try_copy`. Only the source may be bad.
#[inline(never)]
#[must_use]
pub unsafe fn try_copy_streaming(from: *const u8, to: *mut u8, size: usize) -> bool {
    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(size);
    let end = size - (size - start) % LINE;
    // SAFETY: every access is within the caller's `size` bytes, and each streaming store is aligned.
    let stream = |line: usize| unsafe {
        asm!(
            ".irp offset, 0, 16, 32, 48",
            "2: movdqu xmm0, [{from} + \\offset]", entry!("2b", 0),
            "movntdq [{to} + \\offset], xmm0",
            ".endr",
            from = in(reg) from.wrapping_add(line), to = in(reg) to.wrapping_add(line), failed = label { return false },
            out("xmm0") _, options(nostack, preserves_flags),
        );
        true
    };
    // SAFETY: as above. The fence ends the streaming stores before anything else can touch that memory, as they require.
    unsafe {
        let is_good = try_copy(from, to, start) && (start..end).step_by(LINE).all(stream);
        core::arch::x86_64::_mm_sfence();
        is_good && try_copy(from.wrapping_add(end), to.wrapping_add(end), size - end)
    }
}

/// Whether a byte can be read.
#[inline(always)]
pub(crate) fn can_read(address: usize) -> bool {
    // SAFETY: it only reads, and drops the value.
    unsafe {
        asm!(
            "2: cmp byte ptr [{address}], 0", entry!("2b", 0),
            address = in(reg) address, failed = label { return false }, options(nostack, readonly),
        );
    }
    true
}

/// Whether a byte can be written, which it finds out by writing the same value back.
///
/// # Safety
///
/// Nothing else may write the byte meanwhile.
#[inline(always)]
pub(crate) unsafe fn can_write(address: usize) -> bool {
    // SAFETY: the caller answers for it, so the byte keeps its value.
    unsafe {
        asm!(
            "2: or byte ptr [{address}], 0", entry!("2b", 0),
            address = in(reg) address, failed = label { return false }, options(nostack),
        );
    }
    true
}
