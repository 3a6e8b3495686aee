//! The vector registers beyond SSE's, which the entry leaves alone and which glibc's `memmove` does not.

use core::arch::asm;
use core::arch::x86_64::__cpuid;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

/// The upper halves of AVX, and the three parts of AVX-512.
const COMPONENTS: u32 = 0b1110_0100;

/// Those in `xsave`'s standard layout.
#[repr(C, align(64))]
struct Area {
    legacy: MaybeUninit<[u8; 512]>,
    header: [u8; 64],
    components: MaybeUninit<[u8; 2112]>,
}

/// Runs `body`, and leaves those registers as they were.
#[inline(always)]
pub fn keeping_wide_vectors<T>(body: impl FnOnce() -> T) -> T {
    let mut area = Area { legacy: MaybeUninit::uninit(), header: [0; 64], components: MaybeUninit::uninit() };
    let (area, is_needed) = (&raw mut area, has_xsave());
    // SAFETY: the area is aligned and large enough. This crate's own code is built for SSE, so it holds nothing in them.
    unsafe {
        if is_needed {
            asm!("xsave64 [{}]", in(reg) area, in("eax") COMPONENTS, in("edx") 0, options(nostack, preserves_flags));
        }
        let result = body();
        if is_needed {
            asm!("xrstor64 [{}]", in(reg) area, in("eax") COMPONENTS, in("edx") 0, clobber_abi("C"), options(nostack));
        }
        result
    }
}

fn has_xsave() -> bool {
    // Under a hypervisor `cpuid` takes tens of microseconds. Relaxed: every thread finds the same.
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(Relaxed) == 0 {
        #[allow(unused_unsafe)] // It is safe since Rust 1.94.
        // SAFETY: every x86-64 processor has the instruction.
        ANSWER.store(1 + (unsafe { __cpuid(1) }.ecx >> 27 & 1) as u8, Relaxed);
    }
    ANSWER.load(Relaxed) == 2
}
