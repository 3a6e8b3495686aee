//! Each thread's own storage, for x86-64.
//!
//! In a program that has glibc it is the ABI's, at a fixed distance from FS. In the image (`--cfg freestanding`) FS is the
//! program's. There GS points at a block with the layout of the image's TLS segment, which the front end makes for each thread.

/// The segment register through which a thread reaches its storage.
#[cfg(not(freestanding))]
#[macro_export]
macro_rules! thread_segment {
    () => {
        "fs"
    };
}

/// The segment register through which a thread reaches its storage.
#[cfg(freestanding)]
#[macro_export]
macro_rules! thread_segment {
    () => {
        "gs"
    };
}

/// An instruction that loads a symbol's offset in [that segment](thread_segment), and keeps the flags.
#[cfg(not(freestanding))]
#[macro_export]
macro_rules! thread_offset {
    ($register:literal, $symbol:literal) => {
        concat!("mov ", $register, ", qword ptr [rip + ", $symbol, "@GOTTPOFF]")
    };
}

/// An instruction that loads a symbol's offset in [that segment](thread_segment), and keeps the flags.
#[cfg(freestanding)]
#[macro_export]
macro_rules! thread_offset {
    ($register:literal, $symbol:literal) => {
        // The block starts with a line of its own, which holds its address.
        concat!("lea ", $register, ", [", $symbol, "@DTPOFF + 64]")
    };
}

/// Where the image's TLS segment starts in a thread's block.
pub const BLOCK_HEADER: usize = 64;

/// The address from which this thread's variables are reached.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: either layout keeps the pointer's own value at that place.
    unsafe {
        core::arch::asm!(
            concat!("mov {}, qword ptr ", thread_segment!(), ":[0]"),
            out(reg) address, options(nostack, pure, readonly, preserves_flags),
        );
    }
    address
}

/// Defines `fn $function() -> &'static $type`, which gives each thread a value of its own that starts as all zeros.
///
/// `thread_local!` needs `std`, and in a shared library goes through `__tls_get_addr`, which may call `malloc`. This
/// value lies at a fixed distance from the [thread pointer](thread_pointer) instead.
///
/// The caller writes `unsafe` to promise that zeros are a valid `$type`, and that no reference to a part of it can reach
/// another thread.
#[macro_export]
macro_rules! thread_block {
    ($(#[$doc:meta])* unsafe $symbol:literal: $visibility:vis fn $function:ident() -> $type:ty) => {
        core::arch::global_asm!(
            concat!(".pushsection .tbss.", $symbol, ", \"awT\", @nobits"),
            ".balign {align}",
            concat!(".globl ", $symbol),
            concat!(".hidden ", $symbol),
            concat!($symbol, ": .zero {size}"),
            ".popsection",
            size = const size_of::<$type>(),
            align = const align_of::<$type>(),
        );

        $(#[$doc])*
        #[inline(always)]
        $visibility fn $function() -> &'static $type {
            // SAFETY: the symbol has that size and alignment, and the macro's caller answers for the type.
            unsafe { &*($crate::thread_address!($symbol) as *const $type) }
        }
    };
}

/// The address of this thread's instance of a symbol. FS never changes, so one function need work it out only once.
#[cfg(not(freestanding))]
#[macro_export]
macro_rules! thread_address {
    ($symbol:literal) => {{
        let address: usize;
        core::arch::asm!(
            $crate::thread_offset!("{0}", $symbol), "add {0}, qword ptr fs:[0]",
            out(reg) address, options(nostack, pure, nomem),
        );
        address
    }};
}

/// The address of this thread's instance of a symbol. It must not be worked out before the front end has set GS.
#[cfg(freestanding)]
#[macro_export]
macro_rules! thread_address {
    ($symbol:literal) => {{
        let address: usize;
        core::arch::asm!(
            $crate::thread_offset!("{0}", $symbol), "add {0}, qword ptr gs:[0]",
            out(reg) address, options(nostack, pure, readonly),
        );
        address
    }};
}
