//! The way in from a stub and the way back, for x86-64.
//!
//! A signal can come at any instruction, and must find the thread either plainly inside or plainly at the site:
//!
//! | from | the thread is | a signal |
//! |---|---|---|
//! | `entry` | outside, and nothing has changed | takes it back to the stub |
//! | `inside` | inside | is put off |
//! | `check` | inside, and may have passed the test for signals | is put off, and takes it back to `check` |
//! | `unblock` | outside, with its last registers in a `Record` | finishes the way out for it |
//! | `left`, `unblocked` | outside, and about to jump | makes that jump for it |
//!
//! The signals that were put off arrive in `unblock`, so their handlers too see only the site.

use core::arch::{asm, global_asm};
use core::ffi::c_long;
use core::mem::offset_of;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use libc::{
    REG_EFL, REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RAX, REG_RBP, REG_RBX, REG_RDI,
    REG_RDX, REG_RIP, REG_RSI, REG_RSP, ucontext_t,
};
use tollfree_sys::arch::{self, syscall};
use tollfree_sys::{Errno, Result, decode, thread_offset, thread_segment};
use tollfree_trap::arch::Stub;

use crate::state::State;

/// The size of a thread's own stack, and of the block at its top.
pub const STACK_SIZE: usize = 128 << 10;
pub const BLOCK_SIZE: usize = 2 << 10;
/// A function may keep data this far below the stack pointer.
const RED_ZONE: usize = 128;
const ARCH_SET_GS: usize = 0x1001;
const ARCH_SET_FS: usize = 0x1002;

/// The registers of a call, as they will be restored.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Frame {
    vectors: [u128; 16],
    preserved: [usize; 6],
    /// The call's number, and then its result.
    pub number: c_long,
    pub arguments: [usize; 6],
    flags: usize,
    stack: usize,
    pub stub: *const Stub,
    /// Where to go on.
    pub next: usize,
}

/// What `unblock` keeps below the site's red zone.
#[repr(C)]
struct Record {
    /// The registers that its own calls need, in the order of [`RECORDED`].
    registers: [usize; 6],
    next: usize,
    blocked: u64,
    wait_mask: u64,
}

const RECORDED: [i32; 6] = [REG_RAX, REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8];

/// Where `entry` leads. Relaxed: it is code, and a thread that has yet to see a change is served once more.
static ROUTE: AtomicPtr<()> = AtomicPtr::new(tollfree_raw_serve as *mut ());
/// The arguments of [`entry`]. Relaxed: they are code, and are set before any jump is written.
static DISPATCH: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());
static DELIVER: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());
static AT_ONCE: [u64; 2] = [0; 2];

macro_rules! define {
    ($name:literal) => {
        concat!(".globl tollfree_raw_", $name, "; .hidden tollfree_raw_", $name, "; tollfree_raw_", $name, ":")
    };
}

/// A field of the thread's [`State`], once `find_state!()` has run.
macro_rules! own {
    ($field:literal) => {
        concat!(thread_segment!(), ":[rcx + {", $field, "}]")
    };
}

macro_rules! find_state {
    () => {
        thread_offset!("rcx", "tollfree_raw")
    };
}

/// Moves the six registers of a call's arguments to or from consecutive words.
macro_rules! arguments {
    (store $base:literal) => {
        concat!(".set at, ", $base, "\n.irp r, rdi, rsi, rdx, r10, r8, r9\nmov [rsp + at], \\r\n.set at, at + 8\n.endr")
    };
    (load $register:literal, $base:literal) => {
        concat!(
            ".set at, ",
            $base,
            "\n.irp r, rdi, rsi, rdx, r10, r8, r9\n",
            "mov \\r, [",
            $register,
            " + at]\n.set at, at + 8\n.endr"
        )
    };
}

// `lahf` and `sahf` carry all the arithmetic flags but overflow.
global_asm!(
    ".pushsection .text.tollfree_raw, \"ax\", @progbits",
    ".balign 64",
    // `r11` is the stub. Up to `lahf`, nothing may change the flags or any register but `rcx`.
    define!("entry"),
    "jmp [rip + {route}]",
    define!("serve"),
    find_state!(),
    concat!("movzx ecx, byte ptr ", own!("is_inside")),
    "jrcxz 2f",
    define!("decline"),
    "jmp [r11 + {kernel}]",
    "2:", find_state!(),
    concat!("mov byte ptr ", own!("is_inside"), ", 1"),
    define!("inside"),
    concat!("mov ", own!("number"), ", rax"),
    "lahf; seto al",
    concat!("mov ", own!("flags"), ", eax"),
    // A signal handler stays where it is. Off the alternate stack, the kernel would take that for free, and start the next
    // handler on top of this one.
    "mov rax, rsp", concat!("sub rax, ", own!("alternate_start")), concat!("cmp rax, ", own!("alternate_size")),
    "jb 24f",
    concat!("3: mov rax, ", own!("stack")),
    "test rax, rax", "jz 7f",
    "sub rax, rsp; cmp rax, {STACK}", "jb 25f",
    "add rax, rsp",
    "4: mov [rax - {FRAME} + {rsp}], rsp",
    "lea rsp, [rax - {FRAME}]",
    concat!("mov ", own!("frame"), ", rsp"),
    concat!("mov rax, ", own!("number")), "mov [rsp + {rax}], rax; mov [rsp + {stub}], r11",
    concat!("mov eax, ", own!("flags")), "mov [rsp + {saved_flags}], eax",
    arguments!(store "{arguments}"),
    ".set at, {preserved}", ".irp r, rbx, rbp, r12, r13, r14, r15", "mov [rsp + at], \\r", ".set at, at + 8", ".endr",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
    "mov rdi, rsp",
    "call [rip + {dispatch}]",

    // `rsp` is the frame.
    define!("leave"),
    find_state!(),
    concat!("mov ", own!("frame"), ", rsp"),
    ".set at, {preserved}", ".irp r, rbx, rbp, r12, r13, r14, r15", "mov \\r, [rsp + at]", ".set at, at + 8", ".endr",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
    define!("check"),
    find_state!(),
    arguments!(load "rsp", "{arguments}"),
    concat!("cmp byte ptr ", own!("is_interrupted"), ", 0"),
    "jne 5f",
    "mov eax, [rsp + {saved_flags}]; add al, 0x7f; sahf",
    "mov rax, [rsp + {rax}]; mov r11, [rsp + {next}]; mov rsp, [rsp + {rsp}]",
    concat!("mov byte ptr ", own!("is_inside"), ", 0"),
    define!("left"),
    "jmp r11",
    "5: mov r11, [rsp + {rsp}]; sub r11, {BELOW}",
    concat!("cmp byte ptr ", own!("is_holding"), ", 0"),
    "jne 23f",
    "mov rax, [rsp + {rax}]; mov [r11], rax",
    "mov [r11 + 8], rdi; mov [r11 + 16], rsi; mov [r11 + 24], rdx; mov [r11 + 32], r10; mov [r11 + 40], r8",
    "mov rax, [rsp + {next}]; mov [r11 + {recorded_next}], rax",
    concat!("mov rax, ", own!("blocked")), "mov [r11 + {recorded_blocked}], rax",
    concat!("mov rax, ", own!("wait_mask")), "mov [r11 + {recorded_wait_mask}], rax",
    "mov eax, [rsp + {saved_flags}]; add al, 0x7f; sahf",
    "mov rsp, r11",
    concat!("mov byte ptr ", own!("is_inside"), ", 0"),
    define!("unblock"),
    concat!("mov byte ptr ", own!("is_interrupted"), ", 0"),
    concat!("mov qword ptr ", own!("blocked"), ", 0"),
    concat!("mov qword ptr ", own!("wait_mask"), ", 0"),
    "mov rcx, [rsp + {recorded_wait_mask}]",
    "jrcxz 6f",
    "mov eax, {ppoll}; mov edi, 0; mov esi, 0; lea rdx, [rip + {at_once}]; lea r10, [rsp + {recorded_wait_mask}]; mov r8d, 8",
    "syscall",
    "6: mov eax, {sigprocmask}; mov edi, {unblock}; lea rsi, [rsp + {recorded_blocked}]; mov edx, 0; mov r10d, 8",
    "syscall",
    "mov rax, [rsp]; mov rdi, [rsp + 8]; mov rsi, [rsp + 16]; mov rdx, [rsp + 24]; mov r10, [rsp + 32]; mov r8, [rsp + 40]",
    "mov r11, [rsp + {recorded_next}]",
    "lea rsp, [rsp + {BELOW}]",
    define!("unblocked"),
    "jmp r11",

    // Go on below the record, and below the frame if that is on the same stack. The zero ends the chain for unwinders.
    "23: mov rdi, rsp; mov rax, r11; sub rax, rsp; cmp rax, 2 * {FRAME}; cmovb r11, rsp",
    "and r11, -16; mov rsp, r11; push 0",
    "jmp [rip + {deliver}]",

    // But the child of a `vfork` would overwrite its parent's frames there.
    concat!("24: mov rax, ", own!("number")),
    "cmp rax, {clone}", "je 3b", "cmp rax, {vfork}", "je 3b", "cmp rax, {clone3}", "je 3b",
    "25: lea rax, [rsp - {BELOW}]; and rax, -64",
    "jmp 4b",

    // A thread that glibc has made gets its stack here. That takes 192 bytes of the program's, which even a goroutine has.
    "7: sub rsp, {RED_ZONE} + 64",
    arguments!(store "0"), "mov [rsp + 48], r11",
    "mov eax, {mmap}; xor edi, edi; mov esi, {STACK}; mov edx, {access}; mov r10d, {kind}; mov r8, -1; xor r9d, r9d",
    "syscall",
    arguments!(load "rsp", "0"), "mov r11, [rsp + 48]",
    "add rsp, {RED_ZONE} + 64",
    find_state!(),
    "test rax, rax", "js 8f",
    "add rax, {STACK} - {BLOCK}",
    concat!("mov ", own!("stack"), ", rax"),
    "jmp 4b",
    // The call fails as the `mmap` did.
    concat!("8: mov ", own!("number"), ", rax"),
    concat!("mov eax, ", own!("flags")), "add al, 0x7f; sahf",
    concat!("mov rax, ", own!("number")),
    concat!("mov byte ptr ", own!("is_inside"), ", 0"),
    "jmp [r11 + {resume}]",

    // `rdi` is a number, and `rsi` points at its arguments.
    define!("abortable"),
    ".cfi_startproc",
    "mov rax, rdi; mov r11, rsi",
    arguments!(load "r11", "0"),
    find_state!(),
    define!("abortable_check"),
    concat!("cmp byte ptr ", own!("is_interrupted"), ", 0"),
    "jne tollfree_raw_abort",
    "syscall",
    define!("abortable_end"),
    "ret",
    define!("abort"),
    "mov rax, -{canceled}",
    "ret",
    ".cfi_endproc",
    ".popsection",
    route = sym ROUTE, dispatch = sym DISPATCH, deliver = sym DELIVER, at_once = sym AT_ONCE,
    kernel = const offset_of!(Stub, kernel), resume = const offset_of!(Stub, resume),
    is_inside = const offset_of!(State, is_inside), is_interrupted = const offset_of!(State, is_interrupted),
    is_holding = const offset_of!(State, is_holding), blocked = const offset_of!(State, blocked),
    wait_mask = const offset_of!(State, wait_mask),
    stack = const offset_of!(State, stack), frame = const offset_of!(State, frame),
    FRAME = const size_of::<Frame>(), preserved = const offset_of!(Frame, preserved),
    rax = const offset_of!(Frame, number), arguments = const offset_of!(Frame, arguments),
    number = const offset_of!(State, number), flags = const offset_of!(State, flags),
    alternate_start = const offset_of!(State, alternate_start), alternate_size = const offset_of!(State, alternate_size),
    clone = const libc::SYS_clone, vfork = const libc::SYS_vfork, clone3 = const libc::SYS_clone3,
    saved_flags = const offset_of!(Frame, flags), rsp = const offset_of!(Frame, stack),
    stub = const offset_of!(Frame, stub), next = const offset_of!(Frame, next),
    recorded_next = const offset_of!(Record, next), recorded_blocked = const offset_of!(Record, blocked),
    recorded_wait_mask = const offset_of!(Record, wait_mask), BELOW = const RED_ZONE + size_of::<Record>(),
    RED_ZONE = const RED_ZONE, STACK = const STACK_SIZE, BLOCK = const BLOCK_SIZE,
    access = const libc::PROT_READ | libc::PROT_WRITE, kind = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK,
    mmap = const libc::SYS_mmap, ppoll = const libc::SYS_ppoll, sigprocmask = const libc::SYS_rt_sigprocmask,
    unblock = const libc::SIG_UNBLOCK, canceled = const libc::ECANCELED,
);

unsafe extern "C" {
    fn tollfree_raw_entry();
    fn tollfree_raw_serve();
    fn tollfree_raw_decline();
    fn tollfree_raw_inside();
    fn tollfree_raw_leave();
    fn tollfree_raw_check();
    fn tollfree_raw_left();
    fn tollfree_raw_unblock();
    fn tollfree_raw_unblocked();
    fn tollfree_raw_abortable(number: c_long, arguments: &[usize; 6]) -> isize;
    fn tollfree_raw_abortable_check();
    fn tollfree_raw_abortable_end();
    fn tollfree_raw_abort();
}

fn address(label: unsafe extern "C" fn()) -> usize {
    label as usize
}

/// The address that stubs jump to. It calls `dispatch`. If the thread then holds signals, it goes on in `deliver`, on the
/// site's own stack.
pub fn entry(dispatch: unsafe extern "C" fn(&mut Frame), deliver: unsafe extern "C-unwind" fn(&Frame) -> !) -> usize {
    DISPATCH.store(dispatch as *mut (), Relaxed);
    DELIVER.store(deliver as *mut (), Relaxed);
    address(tollfree_raw_entry)
}

/// Sends every later call straight to the kernel, with no look at the thread's storage.
pub fn decline_all() {
    ROUTE.store(tollfree_raw_decline as *mut (), Relaxed);
}

/// Makes a call that may sleep. It fails with `CANCELED` if a signal has been put off before it, or would restart it.
///
/// # Safety
///
/// The arguments must be valid for that call.
pub unsafe fn abortable_syscall(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    // SAFETY: the caller answers for it.
    decode(unsafe { tollfree_raw_abortable(number, &arguments) })
}

/// Has a thread that is inside notice a signal that has just been put off, even if it has passed the test for that.
pub fn notice_signal(context: &mut ucontext_t, state: &State) {
    let registers = &mut context.uc_mcontext.gregs;
    let at = registers[REG_RIP as usize] as usize;
    // The kernel restarts a call by going back to its instruction.
    if (address(tollfree_raw_abortable_check)..address(tollfree_raw_abortable_end)).contains(&at) {
        registers[REG_RIP as usize] = address(tollfree_raw_abort) as i64;
    } else if (address(tollfree_raw_check)..address(tollfree_raw_unblock)).contains(&at) {
        registers[REG_RIP as usize] = address(tollfree_raw_check) as i64;
        registers[REG_RSP as usize] = state.frame.get() as i64;
    }
}

/// Moves a thread that is outside, but in this module's code, to a stub or to the program's own.
///
/// # Safety
///
/// The context must be the kernel's, for this thread.
pub unsafe fn step_out(context: &mut ucontext_t, state: &State) {
    let mask = arch::mask_of(context);
    let registers = &mut context.uc_mcontext.gregs;
    let [at, r11, stack] = [REG_RIP, REG_R11, REG_RSP].map(|register| registers[register as usize] as usize);
    // SAFETY: in the first range `r11` is the stub, and in the last the stack pointer is at the record.
    let next = unsafe {
        if (address(tollfree_raw_entry)..address(tollfree_raw_inside)).contains(&at) {
            (*(r11 as *const Stub)).hook()
        } else if at == address(tollfree_raw_left) || at == address(tollfree_raw_unblocked) {
            r11
        } else if (address(tollfree_raw_unblock)..address(tollfree_raw_unblocked)).contains(&at) {
            let record = (stack as *const Record).read_unaligned();
            RECORDED.into_iter().zip(record.registers).for_each(|(index, it)| registers[index as usize] = it as i64);
            registers[REG_RSP as usize] = (stack + size_of::<Record>() + RED_ZONE) as i64;
            state.forget_signals();
            *mask &= !record.blocked;
            record.next
        } else {
            return;
        }
    };
    registers[REG_RIP as usize] = next as i64;
}

/// If a thread that is inside is at a call that may sleep, moves it to its site as if that had made the call. Its frames
/// are abandoned.
///
/// # Safety
///
/// The context must be the kernel's, for this thread.
pub unsafe fn abandon_call(context: &mut ucontext_t, state: &State) {
    let (registers, start) = (&mut context.uc_mcontext.gregs, address(tollfree_raw_abortable_check));
    let (at, end) = (registers[REG_RIP as usize] as usize, address(tollfree_raw_abortable_end));
    let has_failed = at == end && registers[REG_RAX as usize] == -i64::from(libc::EINTR);
    if !((start..end).contains(&at) || has_failed) {
        return;
    }
    // SAFETY: the entry has noted the frame, a stub lasts as long as its site, and the kernel has saved the vectors.
    unsafe {
        let frame = &*(state.frame.get() as *const Frame);
        let names =
            [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9, REG_RBX, REG_RBP, REG_R12, REG_R13, REG_R14, REG_R15];
        let values = frame.arguments.into_iter().chain(frame.preserved);
        names.into_iter().zip(values).for_each(|(name, value)| registers[name as usize] = value as i64);
        registers[REG_RSP as usize] = frame.stack as i64;
        (registers[REG_RAX as usize], registers[REG_RIP as usize]) = match has_failed {
            true => (-i64::from(libc::EINTR), (*frame.stub).resume as i64),
            false => (frame.number, (*frame.stub).kernel as i64),
        };
        // The low byte has the overflow flag, and the next the rest.
        let flags = (frame.flags >> 8 & 0xd5 | (frame.flags & 1) << 11) as i64;
        registers[REG_EFL as usize] = registers[REG_EFL as usize] & !0x8d5 | flags;
        (&raw mut (*context.uc_mcontext.fpregs)._xmm).cast::<[u128; 16]>().write_unaligned(frame.vectors);
    }
    state.is_inside.store(false, Relaxed);
}

/// Has a call that is about to start at this stub fail with `EINTR` instead.
pub fn interrupt_call(context: &mut ucontext_t, stub: &Stub) {
    context.uc_mcontext.gregs[REG_RAX as usize] = tollfree_sys::encode(Err(Errno::INTR)) as i64;
    context.uc_mcontext.gregs[REG_RIP as usize] = stub.resume as i64;
}

/// Takes the way out with this frame.
///
/// # Safety
///
/// The thread must be inside, and the frame must lie on a stack that has room below it.
pub unsafe fn leave(frame: &Frame) -> ! {
    // SAFETY: the caller answers for it.
    unsafe { asm!("mov rsp, {}", "jmp {}", in(reg) frame, sym tollfree_raw_leave, options(noreturn)) }
}

/// Makes a `clone` whose child shares this memory. The child takes the way out with the frame at `child`, on the stack
/// that it was given if there is one. It first makes `block` its own, unless that is zero.
///
/// # Safety
///
/// The arguments must be valid, and every handler blocked. The frame must lie on a stack that nothing else uses meanwhile.
pub unsafe fn clone(number: c_long, arguments: [usize; 6], child: *mut Frame, block: usize) -> Result<usize> {
    let [a, b, c, d, e, f] = arguments;
    let result: isize;
    // SAFETY: the child touches no memory of this stack's, and the caller answers for the rest.
    unsafe {
        asm!(
            "mov r14, rsp", "syscall", "test rax, rax", "jnz 4f",
            "mov [r12 + {rax}], rax",
            "cmp r14, rsp", "je 2f", "mov [r12 + {rsp}], rsp",
            "2: mov rsp, r12",
            "test r13, r13", "jz 3f", "mov eax, {arch_prctl}; mov edi, {set_gs}; mov rsi, r13", "syscall",
            "3: jmp {leave}",
            "4:",
            rax = const offset_of!(Frame, number), rsp = const offset_of!(Frame, stack), leave = sym tollfree_raw_leave,
            arch_prctl = const libc::SYS_arch_prctl, set_gs = const ARCH_SET_GS,
            inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            in("r12") child, in("r13") block, out("r14") _, lateout("rcx") _, lateout("r11") _,
        );
    }
    decode(result)
}

/// Makes a block this thread's own, in the image.
///
/// # Safety
///
/// It must be one that the image's code can use from now on.
pub unsafe fn set_block(block: usize) -> Result<usize> {
    // SAFETY: the caller answers for it.
    unsafe { syscall(libc::SYS_arch_prctl, [ARCH_SET_GS, block]) }
}

/// The calls that only this architecture has, and that the front end must see.
pub const OWN_CALLS: [c_long; 2] = [libc::SYS_arch_prctl, libc::SYS_vfork];

/// Whether a call takes the register through which this code reaches a thread's storage.
pub fn takes_thread_storage(number: c_long, arguments: [usize; 6]) -> bool {
    number == libc::SYS_arch_prctl
        && arguments[0] as u32 as usize == if cfg!(freestanding) { ARCH_SET_GS } else { ARCH_SET_FS }
}

/// The flags and the stack of a call that starts a thread or a process, other than `clone3`.
pub fn clone_request(number: c_long, [flags, stack, ..]: [usize; 6]) -> Option<(i32, usize)> {
    match number {
        libc::SYS_clone => Some((flags as i32, stack)),
        libc::SYS_vfork => Some((libc::CLONE_VM | libc::CLONE_VFORK, 0)),
        _ => None,
    }
}
