//! Patching functions of this test's own.

#![allow(unsafe_code)] // It patches and calls machine code.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tollfree_trap::{Object, Patches, Refusal};

type Sample = unsafe extern "C" fn(u64) -> u64;

static FORTY: AtomicU64 = AtomicU64::new(40);

macro_rules! sample {
    ($name:ident: $($line:literal),* $(; $($operands:tt)*)?) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name(_: u64) -> u64 {
            std::arch::naked_asm!(".cfi_startproc", $($line),*, ".cfi_endproc", "int3" $(, $($operands)*)?)
        }
    };
}

sample!(adds_a_variable: "endbr64", "mov rax, [rip + {}]", "add rax, rdi", "ret"; sym FORTY);
sample!(branches_early: "test edi, edi", "jz 2f", "push rdi", "pop rax", "ret", "2: mov eax, 7", "ret");
sample!(calls_early: "push rbx", ".cfi_adjust_cfa_offset 8", "call {}", "pop rbx", "ret"; sym count_frames);
sample!(loops_to_its_start: "2: dec rdi", "test rdi, rdi", "jnz 2b", "ret");
sample!(too_short: "ret");

extern "C" fn count_frames(_: u64) -> u64 {
    unsafe extern "C" {
        fn backtrace(frames: *mut *mut c_void, room: c_int) -> c_int;
    }
    // SAFETY: there is room for that many.
    unsafe { backtrace([std::ptr::null_mut(); 100].as_mut_ptr(), 100) as u64 }
}

/// A sample's instructions, up to the `int3` that ends it.
fn code(sample: Sample) -> &'static [u8] {
    let start = sample as *const u8;
    // SAFETY: each sample ends in `ret; int3`.
    unsafe {
        std::slice::from_raw_parts(
            start,
            (1..).find(|&at| *start.add(at - 1).cast::<[u8; 2]>() == [0xc3, 0xcc]).unwrap(),
        )
    }
}

static ORIGINALS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

fn original(index: usize) -> Sample {
    // SAFETY: it is the trampoline of a sample.
    unsafe { std::mem::transmute(ORIGINALS[index].load(Relaxed)) }
}

extern "C" fn hook<const INDEX: usize>(argument: u64) -> u64 {
    // SAFETY: the samples take any number.
    1000 + unsafe { original(INDEX)(argument) }
}

#[test]
fn a_patched_function_runs_its_hook_and_can_be_unwound() {
    let hooks: [(Sample, Sample); 3] =
        [(adds_a_variable, hook::<0>), (branches_early, hook::<1>), (calls_early, hook::<2>)];
    let mut patches = Patches::default();
    for (index, (sample, hook)) in hooks.into_iter().enumerate() {
        ORIGINALS[index].store(patches.add(code(sample), hook as usize).unwrap(), Relaxed);
    }
    // SAFETY: no other test writes patches or runs these samples, which take any number.
    unsafe {
        let frames = calls_early(0);
        patches.write(|| ()).unwrap();
        assert_eq!([adds_a_variable(2), branches_early(0), branches_early(3)], [1042, 1007, 1003]);
        assert_eq!(original(2)(0), frames + 1, "the trampoline's frame comes before all the others");
    }
    let again = Patches::default().add(code(adds_a_variable), hook::<0> as *const () as usize);
    assert_eq!(again, Err(Refusal::UnknownCode), "it is hooked already");
}

#[test]
fn code_that_cannot_take_a_jump_is_refused() {
    let add = |code: &[u8], hook: usize| Patches::default().add(code, hook).map(drop);
    let near = count_frames as *const () as usize;
    assert_eq!(add(code(loops_to_its_start), near), Err(Refusal::NoRoom));
    let far_loop = [&[0x90; 200][..], &[0xe9], &(2 - 205i32).to_le_bytes()].concat();
    assert_eq!(add(&far_loop, near), Err(Refusal::NoRoom));
    assert_eq!(add(code(too_short), near), Err(Refusal::NoRoom));
    assert_eq!(add(&[0xcc, 0x90, 0x90, 0x90, 0x90, 0xc3], near), Err(Refusal::UnknownCode));
    assert_eq!(add(&[0x90; 6], near + (1 << 32)), Err(Refusal::OutOfReach));
}

#[test]
fn each_version_of_a_function_is_found() {
    let found = Object::find(|object| {
        let versions = object.functions(c"posix_spawn").map(|found| (found.is_default, found.code.as_ptr() as usize));
        Some(versions.collect::<Vec<_>>()).filter(|versions| !versions.is_empty())
    });
    let mut versions = found.unwrap();
    versions.sort();
    assert!(matches!(versions[..], [(false, _), (true, at)] if at == libc::posix_spawn as *const () as usize));
    assert_eq!(Object::find(|object| object.defines(c"no_such_function").then_some(())), None);
}

#[test]
fn a_branch_to_the_first_bytes_is_found_from_any_distance() {
    for length in [5, 100, 126, 200, 5000, 70_000] {
        for target in [0, 4, 5] {
            let mut function = vec![0x90; length];
            match i8::try_from(target - length as i32 - 2) {
                Ok(distance) => function.extend([0x75, distance as u8]),
                Err(_) => function.extend([0xe9].into_iter().chain((target - length as i32 - 5).to_le_bytes())),
            }
            let refusal = Patches::default().add(&function, function.as_ptr().addr()).err();
            assert_eq!(refusal == Some(Refusal::NoRoom), target < 5, "{length} {target}");
        }
    }
}
